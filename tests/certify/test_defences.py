"""Random programs attack the rules, and planted faults show each check failing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.robust import programs
from stiefax import lipschitz
from stiefax._certify import certificates, norms, program, rules, slopes
from tests import oracle

INPUTS, MATRIX = oracle.normal((8, 6)), oracle.normal((6, 6), seed=1)


@pytest.mark.parametrize("first", range(0, 4 * len(programs.BLOCKS), 9))
@pytest.mark.slow(keep=["0"])
def test_no_drawn_network_exceeds_its_bound(first):
    verdicts = [programs.attack(seed) for seed in range(first, first + 9)]
    assert {"bounded"} <= {each.outcome for each in verdicts} <= {"bounded", "refused"}


@pytest.mark.slow
def test_the_drawn_networks_use_every_rule():
    used = set()
    for seed in range(1000):
        network, shape = programs.network(seed)
        traced = certificates.traced(network, np.zeros((1, *shape), "float32"))
        used |= {operation.name for operation in traced.operations}
    # These three return their operand.
    assert rules.RULES.keys() - used <= {"name", "sharding_constraint", "stop_gradient"}


@pytest.mark.parametrize("name", slopes.RULES)
def test_an_interval_rule_holds_what_its_cells_give(name):
    random, primitive = np.random.default_rng(0), getattr(jax.lax, name)
    arity = 2 if name in ("add", "sub", "mul", "div", "max", "min") else 1
    # The value and the slope of each operand, on 2,000 cells, some of which end at 0.
    ends = random.standard_normal((arity, 2, 2, 2000)) * np.geomspace(0.01, 10, 2000)
    ends = np.sort(np.where(random.random(ends.shape) < 0.1, 0, ends), axis=2)
    shares = random.random((arity, 2, 20, 2000))
    samples = ends[:, :, :1] + shares * np.diff(ends, axis=2)
    for power in [[-2], [-1], [2], [3]] if name == "integer_pow" else [[]]:
        with np.errstate(all="ignore"):
            enclosed = slopes.RULES[name](*(slopes.Enclosure(*x) for x in ends), *power)
        with jax.enable_x64():
            found = jax.jvp(
                lambda *x, y=power: primitive(*x, *y),
                tuple(samples[:, 0]),
                tuple(samples[:, 1]),
            )
        # A cell that is a single point may sit on a kink, where any slope will do.
        is_claimed = np.isfinite(enclosed).all((0, 1)) & np.diff(
            ends[:, 0], axis=1
        ).all((0, 1))
        assert is_claimed.sum() > 200
        for (low, high), values in zip(enclosed, map(np.asarray, found), strict=True):
            slack = 1e-12 * (1 + np.abs(np.nan_to_num(values, posinf=0, neginf=0)))
            assert ((low <= values + slack) & (values - slack <= high))[
                :, is_claimed
            ].all()


@pytest.fixture
def low_norms(monkeypatch):
    true = norms.of_matrices
    monkeypatch.setattr(norms, "of_matrices", lambda matrices: 0.9 * true(matrices))


@pytest.mark.slow
def test_the_attack_catches_a_wrong_rule(low_norms):
    seeds = range(len(programs.BLOCKS))
    assert any(programs.attack(seed).outcome == "false" for seed in reversed(seeds))


def through_numpy(function):
    return lambda x: jax.pure_callback(function, x, x, vmap_method="sequential")


STEEP = np.diag(np.float32([3, 1, 1, 1, 1, 1]))


@pytest.mark.parametrize("call", [lipschitz.bound, lipschitz.certified_radius])
@pytest.mark.parametrize("wrap", [lambda x: x, through_numpy], ids=["jax", "callback"])
@pytest.mark.slow(keep=["callback-bound"])
def test_a_constant_that_is_too_small_in_one_direction(call, wrap):
    function = wrap(lambda x: x @ STEEP)
    assert np.all(call(lipschitz.assume(function, 3.0), INPUTS) > 0)
    with pytest.raises(ValueError, match="has a slope of .*assume"):
        call(lipschitz.assume(function, 2.8), INPUTS)


@pytest.mark.parametrize(
    "network",
    [
        lipschitz.assume(lambda x: jnp.cumsum(x, 0), 9),
        lipschitz.assume(through_numpy(lambda x: x + x[::-1] * (len(x) > 1)), 9),
        lipschitz.assume(lambda x: x * jnp.prod(jnp.tanh(x) ** 0), 9),
        lambda x: (
            x + jax.nn.relu(lipschitz.assume(through_numpy(np.abs), 1)(x).mean(0) - 1e9)
        ),
        lambda x: (
            x
            + jax.nn.relu(lipschitz.assume(lambda y: jnp.prod(y, 1), 1)(x).sum() - 1e30)
        ),
    ],
    ids=["cumsum", "callback", "product", "after a callback", "after a product"],
)
@pytest.mark.slow(keep=["after a callback"])
def test_an_unknown_operation_does_not_hide_that_examples_meet(network):
    with pytest.raises(ValueError, match="in a batch than alone"):
        lipschitz.bound(network, INPUTS[:1])


@pytest.mark.slow
def test_an_unknown_operation_within_each_example_is_accepted():
    network = lipschitz.assume(lambda x: jnp.cumsum(jax.lax.top_k(x, 3)[0], 1), 3)
    assert lipschitz.bound(network, INPUTS) == pytest.approx(3)


def test_running_the_network_catches_a_wrong_trace(monkeypatch):
    def forgetful(_, equation, operands, callers):
        return operands[-1:]

    def network(x):
        return jax.lax.scan(lambda x, _: (3 * x, None), x, length=2)[0]

    monkeypatch.setattr(program._Writer, "_scan", forgetful)
    for call in (lipschitz.bound, lipschitz.certified_radius):
        with pytest.raises(ValueError, match="too much for rounding"):
            call(network, INPUTS)


def test_the_reading_catches_a_rule_that_hides_a_pole(monkeypatch):
    """The rule for a power refuses the pole. Without that, the minimum hides it."""

    def network(x):
        return x + jnp.minimum((x * x - 2) ** -1, -1e3)

    with pytest.raises(ValueError, match="pole"):
        lipschitz.bound(network, INPUTS)
    monkeypatch.setattr(slopes, "_undefined", lambda x, _: x)
    assert lipschitz.bound(network, INPUTS) == pytest.approx(1)


@pytest.mark.parametrize(
    ("network", "slope"),
    [
        (lambda x: jnp.where(np.arange(4) < 2, x, -np.inf), 1),
        (lambda x: jnp.full_like(x, np.nan), 0),
        (jnp.sqrt, np.inf),
        (lambda x: x / 0, np.inf),
    ],
)
def test_the_attack_tells_a_constant_from_a_pole(network, slope):
    with np.errstate(all="ignore"):
        found = programs.steepest(network, (4,), seed=0)
    assert found == pytest.approx(slope, abs=1e-3)
