"""The promises when products round their operands, as those of GPUs and TPUs do.

On a CPU the rounding is imitated. On an accelerator it is the card's own.
"""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn.datasets
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stiefax
import stiefax.linen
from benchmarks.common import imitation
from stiefax import demo
from stiefax._base import linalg
from tests import oracle
from tests.helpers import assert_close, noise, one_step, run
from tests.step import test_muon
from tests.step.test_promises import structured
from tests.step.test_structured import pattern

pytestmark = pytest.mark.optimized


def measured_roundoff():
    """The u of the device's own products, which is 0 on a card without TF32."""
    values = 1 + np.random.default_rng(0).random((256, 256), np.float32)
    rounded = jnp.matmul(values, np.eye(256, dtype="float32"))
    largest = float(np.abs(rounded - values).max())
    return largest and 2 ** np.ceil(np.log2(largest))


@pytest.fixture(params=["bfloat16", "tf32"])
def roundoff(request):
    if request.param == "a card without TF32":
        # The library then allows for a rounding that does not happen.
        with jax.default_matmul_precision("tensorfloat32"):
            yield measured_roundoff()
    elif jax.default_backend() == "cpu":
        with imitation.accelerator(request.param) as unit:
            yield unit
    elif request.param == "bfloat16":
        yield measured_roundoff()
    else:
        pytest.skip("an accelerator has one default")


def chained(kind):
    return lambda rate: optax.chain(optax.sgd(rate), stiefax.retraction(kind))


OPTIMIZERS = {
    "momentum": lambda rate: stiefax.cayley_sgd(rate, 0.9),
    "canonical": lambda rate: stiefax.cayley_sgd(rate, metric="canonical"),
    "adam": stiefax.cayley_adam,
    "muon": stiefax.cayley_muon,
    "short_cap": lambda rate: stiefax.cayley_sgd(rate, max_step=0.01),
    "pipeline": lambda rate: stiefax.on_manifold(optax.adam(rate)),
    **{kind: chained(kind) for kind in oracle.RETRACTIONS},
}


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        *((name, (128, 24), "float32") for name in OPTIMIZERS),
        *((name, (32, 32), "float32") for name in ("muon", "exponential", "adam")),
        ("momentum", (8, 128), "complex64"),
        ("momentum", (32, 32), "complex64"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_any_gradient_at_any_rate(name, shape, dtype, roundoff):
    is_wide = shape[0] < shape[1]

    @jax.jit
    def path(start, fixed, kind, normal, rate):
        def gradient(point, index):
            tall = point.T if is_wide else point
            drawn = structured(kind % 5, tall, index) / max(shape) ** 0.5
            drawn = jnp.where(kind < 5, drawn.T if is_wide else drawn, fixed)
            return drawn + normal * point

        return run(OPTIMIZERS[name](rate), start, gradient, 8, keep=True)[0]

    random = np.random.default_rng(0)
    patterns = [pattern(x, shape, random) for x in ("equal", "one-hot", "low rank")]
    cases = [(kind, patterns[0]) for kind in range(5)]
    cases += [(5, fixed / np.linalg.norm(fixed, 2)) for fixed in patterns]
    starts = oracle.point(shape, dtype), oracle.hadamard(shape).astype(dtype)
    rates = [*np.geomspace(1e-3, 2, 12).tolist(), 1e9]
    for start, (kind, fixed), normal, rate in itertools.product(
        starts, cases, (0.0, 30.0, 1e12), rates
    ):
        error = oracle.error(path(start, fixed.astype(dtype), kind, normal, rate))
        assert error <= 5e-6, (kind, normal, rate)


@pytest.mark.parametrize("shape", [(32, 6), (20, 20)], ids=str)
@pytest.mark.slow
def test_a_run_of_30_000_steps(shape, roundoff):
    def rate(count):
        return 10 ** (-3 + 3 * jnp.sin(count / 700))

    def gradient(point, index):
        return structured(index // 1000 % 5, point, index)

    tx = stiefax.cayley_sgd(rate, momentum=0.9)
    path, state = run(tx, oracle.point(shape), gradient, 30_000, keep=True)
    assert oracle.error(path) <= 5e-6
    assert 0 < stiefax.step_info(state)[""].capped < 30_000


@pytest.mark.parametrize("shape", [(96, 12), (24, 24)], ids=str)
@pytest.mark.parametrize(
    "roundoff", ["bfloat16", "tf32", "a card without TF32"], indirect=True
)
@pytest.mark.slow
def test_the_step_is_cayleys_but_for_rounding(shape, roundoff):
    point = oracle.point(shape)
    steps = {
        precision: jax.jit(
            functools.partial(one_step, stiefax.cayley_sgd(1.0, precision=precision))
        )
        for precision in ("mixed", "highest")
    }
    for size in (0.01, 0.3, 0.9):
        step = oracle.step(point, size)
        dense = oracle.retract(point, -step)
        gap = np.linalg.norm(steps["mixed"](point, step)[0] - dense, 2)
        if roundoff:
            assert 1e-5 * size < gap <= 3 * roundoff * size
        else:
            assert_close(steps["mixed"](point, step)[0], dense)
        assert_close(steps["highest"](point, step)[0], dense)


@pytest.mark.parametrize(
    "options", [{"repair": False}, {"method": "solve"}, {"iterations": 9}], ids=str
)
@pytest.mark.slow
def test_a_step_without_a_correction_stays_exact(options, roundoff):
    point = oracle.point((40, 6))
    step = oracle.step(point, 0.3)
    moved, _ = one_step(stiefax.cayley_retraction(**options), point, step)
    assert_close(moved, oracle.retract(point, step))


@pytest.mark.parametrize("shape", [(200, 16), (300, 128), (21, 21), (33, 32)], ids=str)
@pytest.mark.slow
def test_muon_still_finds_the_steepest_direction(shape, roundoff):
    point = oracle.point(shape)
    # The third from the end is mostly normal, so rounding hides its tangent part.
    gradients = list(test_muon.gradients(point))
    for gradient in gradients[:-3] + gradients[-2:]:
        found = oracle.wide(test_muon.direction(point, np.float32(gradient)))
        best = np.linalg.svdvals(test_muon.generator(point, gradient)).sum()
        spectral = np.linalg.norm(found, 2)
        assert np.vdot(oracle.project(point, gradient), found) >= 0.9 * best * spectral
        assert spectral == pytest.approx(1, abs=0.1)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("shape", [(4, 32, 32), (1, 256, 8)], ids=["owners", "thin"])
@pytest.mark.slow
def test_sharded_leaves(shape, roundoff):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    start = jax.device_put(oracle.point(shape), NamedSharding(mesh, P(None, "x")))
    tx = stiefax.cayley_sgd(lambda count: 1e-4 * 1.3**count, 0.9)
    path, _ = jax.jit(lambda start: run(tx, start, noise, 40, keep=True))(start)
    assert oracle.error(path) <= 5e-6


@pytest.mark.parametrize(("name", "peak"), [("momentum", 0.02), ("muon", 0.1)])
@pytest.mark.slow
def test_pca_converges(name, peak, roundoff):
    basis, values = oracle.point((64, 64), seed=1), np.linspace(10, 0, 64)
    covariance = np.float32((basis * values) @ basis.T)

    def gradient(point, _):
        return -2 * linalg.matmul(covariance, point, "mixed")

    tx = OPTIMIZERS[name](optax.cosine_decay_schedule(peak, 600))
    found = oracle.wide(run(tx, oracle.point((64, 8)), gradient, 600)[0])
    gap = values[:8].sum() - np.trace(found.T @ covariance @ found)
    assert gap <= 1e-4 * values[:8].sum()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.slow
def test_muon_without_momentum_reaches_the_optimum(dtype, roundoff):
    digits = sklearn.datasets.load_digits().data
    if dtype == "complex64":
        digits = digits * np.exp(1j * np.arange(64))
    moments = oracle.adjoint(digits) @ digits
    moments /= np.linalg.norm(moments, 2)

    def gradient(point, _):
        return -2 * linalg.matmul(moments.astype(dtype), point)

    tx = stiefax.cayley_muon(optax.linear_schedule(0.1, 0, 300), momentum=0)
    found = oracle.polar(run(tx, oracle.point((64, 8), dtype), gradient, 300)[0])
    best = np.linalg.eigvalsh(moments)[-8:].sum()
    assert best - np.vdot(found, moments @ found).real <= 3e-5 * best


@pytest.mark.parametrize("shape", [(64, 8), (24, 24)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.slow
def test_weight_decay_alone_does_not_move_muon(shape, dtype, roundoff):
    start = oracle.point(shape, dtype)
    for momentum in (0, 0.95):
        tx = stiefax.cayley_muon(0.1, momentum)
        assert_close(run(tx, start, lambda point, _: 0.1 * point, 50)[0], start, 1e-5)


@pytest.mark.parametrize("shape", [(96, 96), (96, 24)], ids=str)
@pytest.mark.parametrize("decay", [0.99, 0.999])
@pytest.mark.slow(keep=["bfloat16-0.99-(96, 96)"])
def test_a_long_momentum_is_not_worn_away(shape, decay, roundoff):
    point, gradient, steps = (
        oracle.point(shape),
        oracle.normal(shape),
        int(6 / (1 - decay)),
    )
    tx = stiefax.tangent_momentum(decay)

    def accumulate(_, state):
        return tx.update(gradient, state, point)[1]

    state = jax.lax.fori_loop(0, steps, accumulate, tx.init(point))
    exact = oracle.project(point, gradient) * (1 - decay**steps) / (1 - decay)
    assert np.linalg.norm(state.momentum - exact) <= 0.01 * np.linalg.norm(exact)


@pytest.mark.slow
def test_the_demo_learns(roundoff, capsys):
    demo.main(["--steps", "300"])
    *_, accuracy, _, _, error = capsys.readouterr().out.split()
    assert float(accuracy.rstrip("%,")) > 97 and float(error) < 1e-5


@pytest.mark.slow
def test_a_unitary_rnn_learns_to_delay_its_input(roundoff):
    model = nn.Sequential([nn.RNN(stiefax.linen.UnitaryCell(16)), nn.Dense(1)])
    mask, shape = "*/recurrent_kernel", (32, 12, 1)

    def loss(params, index):
        inputs = jnp.sign(noise(jnp.zeros(shape), index))
        return jnp.mean((model.apply(params, inputs)[:, 8:] - inputs[:, :-8]) ** 2)

    def gradient(params, index):
        return optax.tree.conj(jax.grad(loss)(params, index))

    tx = stiefax.constrain(stiefax.cayley_adam(0.1), optax.adam(0.01), mask)
    params, _ = run(tx, model.init(jax.random.key(0), jnp.ones(shape)), gradient, 400)
    assert loss(params, 1000) < 0.05
    assert stiefax.orthogonality_error(params, mask) <= 5e-6
