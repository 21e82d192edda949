"""On the manifold whatever the numbers, with independent matrices and linear memory."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, noise, one_step, promised_error, run, stepper


def structured(kind, point, index):
    """Noise, rank one, tangent, normal, or one fixed direction."""
    values, fixed = noise(point, index), noise(point, 2**30)
    along = point.conj().mT @ values
    symmetric = fixed.conj().mT @ fixed
    choices = (
        values,
        values[..., :1] * values[..., :1, :],
        values - point @ (along + along.conj().mT) / 2,
        point @ symmetric,
        fixed,
    )
    return jax.lax.select_n(jnp.int32(kind), *choices)


@pytest.mark.parametrize("shape", [(32, 6), (20, 20)], ids=str)
@pytest.mark.optimized
@pytest.mark.slow
def test_a_run_of_100_000_steps(shape):
    def rate(count):
        return 10 ** (-2.5 + 2.5 * jnp.sin(count / 700))

    def gradient(point, index):
        return structured(index // 1000 % 5, point, index)

    tx = stiefax.cayley_sgd(rate, momentum=0.9)
    path, state = run(tx, oracle.point(shape), gradient, 100_000, keep=True)
    assert oracle.error(path) <= 5e-6
    assert 0 < stiefax.step_info(state)[""].capped < 100_000


def check_every_gradient(create, shape, dtype):
    @jax.jit
    def path(kind, magnitude, rate):
        def gradient(point, index):
            return (magnitude * structured(kind, point, index)).astype(dtype)

        return run(create(rate), oracle.point(shape, dtype), gradient, 50, keep=True)[0]

    for kind in range(5):
        for magnitude in (0.0, 1e-42, 1e-20, 1.0, 1e2, 1e4, 1e8, 1e15):
            for rate in (1e-3, 0.1, 1e9):
                error = oracle.error(path(kind, magnitude, rate))
                assert error <= promised_error(dtype), (kind, magnitude, rate)


@pytest.mark.parametrize("shape", [(64, 8), (20, 20)], ids=str)
@pytest.mark.optimized
@pytest.mark.slow(keep=["float32-(64, 8)"])
def test_any_gradient_at_any_rate(shape, dtype):
    check_every_gradient(lambda rate: stiefax.cayley_sgd(rate, 0.9), shape, dtype)


@pytest.mark.parametrize("shape", [(64, 8), (9, 8), (70, 66)], ids=str)
@pytest.mark.parametrize(
    "create",
    [
        stiefax.cayley_sgd,
        stiefax.cayley_adam,
        lambda rate: optax.chain(optax.sgd(rate), stiefax.cayley_retraction()),
    ],
    ids=["sgd", "adam", "unprojected"],
)
@pytest.mark.optimized
@pytest.mark.slow
def test_any_gradient_with_the_other_rules(shape, create):
    check_every_gradient(create, shape, "float32")


@pytest.mark.parametrize(
    "shape",
    [
        (9, 1),
        (1, 9),
        (1, 1),
        (33, 32),
        (30_000, 3),
        (30_000, 1),
        (200_000, 2),
        (4096, 3, 3),
        (2, 5000, 1),
    ],
    ids=str,
)
@pytest.mark.optimized
@pytest.mark.slow
def test_edge_shapes(shape):
    tx = stiefax.cayley_sgd(lambda count: 1e-4 * 2.0**count, momentum=0.9)
    path, _ = run(tx, oracle.point(shape), noise, 16, keep=True)
    assert oracle.error(path) <= 5e-6


@pytest.mark.parametrize("rows", [3000, 30_000, 1_000_003])
@pytest.mark.optimized
@pytest.mark.slow(keep=["3000"])
def test_equal_entries_do_not_bias_the_repair(rows):
    point = np.full((rows, 1), rows**-0.5, np.float32)
    assert oracle.error(one_step(stiefax.cayley_sgd(0.1), point, 0 * point)[0]) <= 5e-6


@pytest.mark.parametrize("shape", [(3, 20, 20), (3, 12, 4)], ids=str)
@pytest.mark.parametrize(
    "create",
    [lambda: stiefax.cayley_sgd(0.01, 0.9), lambda: stiefax.cayley_adam(0.1)],
    ids=["sgd", "adam"],
)
@pytest.mark.slow(keep=["sgd-(3, 20, 20)"])
def test_matrices_are_independent(shape, create):
    tx, start = create(), oracle.point(shape)
    gradient = oracle.normal(shape)
    alone, _ = one_step(tx, start[0], gradient[0])
    for value in (0.0, 1e15, np.inf, np.nan):
        spoiled, off = gradient.copy(), start.copy()
        spoiled[1, 0, 0], off[2] = value, 3 * start[2]
        params = {"batch": off, "other": start}
        state = tx.init({"batch": start, "other": start})
        moved, _ = stepper(tx)(params, state, {"batch": spoiled, "other": gradient})
        assert_close((moved["batch"][0], moved["other"][0]), (alone, alone))
        assert oracle.error(moved["batch"][2]) <= 5e-6
        if np.isfinite(value):
            assert oracle.error(moved["batch"][1]) <= 5e-6
        else:
            assert np.isnan(moved["batch"][1]).all()


@pytest.mark.parametrize("shape", [(30_000, 50), (50, 30_000), (30_000, 80)], ids=str)
def test_no_array_is_much_larger_than_the_leaf(shape):
    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (variable.aval.size for variable in equation.outvars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from sizes(inner)

    leaf, tx = jax.ShapeDtypeStruct(shape, jnp.float32), stiefax.cayley_adam(0.1)
    traced = jax.make_jaxpr(stepper(tx))(leaf, jax.eval_shape(tx.init, leaf), leaf)
    assert leaf.size <= max(sizes(traced.jaxpr)) <= 2 * leaf.size


@pytest.mark.parametrize("shape", [(64, 8), (48, 48), (8, 64), (90, 70)], ids=str)
@pytest.mark.parametrize(
    "jit", [lambda function: function, jax.jit], ids=["eager", "jit"]
)
@pytest.mark.slow(keep=["eager-(64, 8)", "jit-(90, 70)"])
def test_a_start_off_the_manifold(shape, jit):
    tx = stiefax.cayley_sgd(0.01, momentum=0.9)
    step, gradient = jit(stepper(tx)), {"kernel": oracle.normal(shape)}
    flax_default = np.asarray(
        jax.nn.initializers.lecun_normal()(jax.random.key(0), shape)
    )
    left, values, right = np.linalg.svd(flax_default, full_matrices=False)
    ill_conditioned = (
        left * np.geomspace(1, 1e-5, len(values), dtype="float32")
    ) @ right
    for start in (
        flax_default,
        ill_conditioned,
        1e-20 * flax_default,
        0 * flax_default,
    ):
        with pytest.warns(UserWarning, match="'kernel'.*orthonormalize"):
            state = tx.init({"kernel": start})
        assert (
            oracle.error(step({"kernel": start}, state, gradient)[0]["kernel"]) <= 5e-6
        )

    state = jax.jit(tx.init)(gradient)
    for start in (np.ones(shape, "float32"), 1e6 * flax_default):
        params = {"kernel": start}
        for _ in range(3):
            params, state = step(params, state, gradient)
            assert np.isfinite(params["kernel"]).all()
        assert oracle.error(params["kernel"]) <= 5e-6


@pytest.mark.parametrize("shape", [(64, 8), (20, 20)], ids=str)
def test_a_leaf_overwritten_in_mid_run(shape):
    tx = stiefax.cayley_sgd(0.01)
    _, state = one_step(tx, oracle.point(shape), oracle.normal(shape))
    for new in (oracle.point(shape, seed=7), oracle.normal(shape, seed=8) / 4):
        moved, state = stepper(tx)(new, state, 0 * new)
        assert_close(moved, oracle.polar(new), 5e-6)
