"""Fused leaves, and unit vectors with batch axes and a radius, in each entry point."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stiefax
import stiefax.plot
from stiefax import Layout
from tests import oracle
from tests.helpers import assert_close, one_step, run, stepper

# A leaf's shape, its layout, and its matrices without their scale, cut out by hand.
LEAVES = {
    "attention": ((8, 24), Layout(blocks=3), lambda x: np.stack(np.split(x, 3, 1))),
    "gru": ((24, 8), Layout(0, blocks=3), lambda x: np.stack(np.split(x.T, 3, 1))),
    "scanned gate": (
        (2, 4, 16),
        Layout(batch=0, blocks=2, scale="rms"),
        lambda x: np.stack(np.split(x, 2, 2), 1) / 2**0.5,
    ),
    "heads": (
        (12, 6, 2),
        Layout(columns=(1, 2), blocks=3),
        lambda x: np.stack(np.split(x, 3, 1)).reshape(3, 12, 4),
    ),
    "embeddings": ((2, 4, 6), Layout((), (0, 1)), lambda x: x[..., None]),
    "scanned columns": (
        (2, 6, 4),
        Layout((), (0, 2), scale=0.5),
        lambda x: 2 * x.mT[..., None],
    ),
    "radius": ((8,), Layout(columns=(), scale=3.0), lambda x: x[:, None] / 3),
}


@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.slow(keep=["float32-gru"])
def test_each_part_steps_as_a_matrix_of_its_own(name, dtype):
    shape, layout, matrices = LEAVES[name]
    raw, gradient = oracle.normal((2, *shape), dtype)
    start = np.asarray(stiefax.orthonormalize(raw, layout))
    assert_close(matrices(start), oracle.polar(matrices(raw)), 5e-6)
    expected = oracle.retract(matrices(start), -0.02 * matrices(gradient))
    scale = np.linalg.norm(start) / np.linalg.norm(matrices(start))
    for tx in (
        stiefax.constrain(stiefax.cayley_sgd(0.02 / scale**2), optax.sgd(1), layout),
        stiefax.on_manifold(optax.sgd(0.02), mask=layout),
    ):
        moved, state = one_step(tx, start, gradient)
        assert_close(matrices(np.asarray(moved)), expected, 2e-6)
        assert stiefax.step_info(state)[""].size.shape == expected.shape[:-2]
        stored = flax.serialization.to_bytes(state)
        assert_close(flax.serialization.from_bytes(tx.init(start), stored), state, 0)


@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.slow
def test_initialisers_diagnostics_and_plots(name):
    shape, layout, matrices = LEAVES[name]
    for initializer in stiefax.initializers.__all__:
        leaf = getattr(stiefax.initializers, initializer)(layout)(
            jax.random.key(0), shape
        )
        assert oracle.error(matrices(np.asarray(leaf))) <= 5e-6
    *batch, rows, columns = matrices(np.asarray(leaf)).shape
    assert f"{rows}x{columns}" in repr(stiefax.summary(leaf, layout))
    error = stiefax.orthogonality_error(2 * leaf, layout)
    assert error == pytest.approx(3 * min(rows, columns) ** 0.5)
    assert_close(
        stiefax.plot._matrices(leaf, layout),
        matrices(np.asarray(leaf)).reshape(-1, rows, columns),
    )


@pytest.mark.parametrize("name", ["attention", "scanned columns"])
@pytest.mark.slow
def test_half_precision_and_the_solver_reach_the_nearest_point(name):
    shape, layout, matrices = LEAVES[name]
    raw, target = oracle.normal((2, *shape))
    best = oracle.polar(matrices(target))
    found = stiefax.minimize(lambda x: -jnp.sum(x * target), raw, layout)
    assert found.converged
    assert_close(matrices(np.asarray(found.params)), best, 1e-4)

    start = stiefax.orthonormalize(target + raw / 20, layout).astype("bfloat16")
    for tx in (
        stiefax.constrain(stiefax.cayley_sgd(0.05, 0.9), optax.sgd(1), layout),
        stiefax.on_manifold(optax.sgd(0.05, 0.9), mask=layout),
    ):
        moved, _ = run(tx, start, lambda *_: -jnp.asarray(target), 300)
        assert moved.dtype == "bfloat16"
        assert_close(matrices(oracle.wide(moved)), best, 2**-7)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("shape", "layout", "spec"),
    [
        ((8, 24), Layout(blocks=3), P(None, "x")),
        ((8, 12), Layout(blocks=2), P(None, "x")),
        ((2, 64, 4), Layout((), (0, 2)), P(None, "x", None)),
        ((2, 8, 6), Layout((), (0, 1)), P(None, "x", None)),
    ],
    ids=["blocks", "narrow blocks", "within vectors", "between vectors"],
)
@pytest.mark.slow
def test_a_sharded_leaf_steps_as_on_one_device(shape, layout, spec, axis_type):
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), (axis_type,)), spec)
    raw, gradient = oracle.normal((2, *shape))
    start = stiefax.orthonormalize(raw, layout)
    for tx in (
        stiefax.constrain(stiefax.cayley_adam(0.1), optax.sgd(1), layout),
        stiefax.on_manifold(optax.sgd(0.1), mask=layout),
    ):
        point, given = jax.device_put((start, gradient), sharding)
        moved, _ = jax.jit(stepper(tx))(point, tx.init(point), given)
        assert moved.sharding.is_equivalent_to(sharding, len(shape))
        assert_close(moved, one_step(tx, start, gradient)[0])


def test_columns_that_the_blocks_do_not_divide():
    with pytest.raises(ValueError, match=r"'w' has shape \(4, 8\).*8 columns into 3"):
        stiefax.orthonormalize({"w": jnp.ones((4, 8))}, Layout(blocks=3))
    for blocks in (0, 1.5, True, "3"):
        with pytest.raises(ValueError, match="blocks=.*whole number"):
            Layout(blocks=blocks)


def test_state_for_another_number_of_blocks_is_refused():
    made, used = (
        stiefax.on_manifold(optax.sgd(0.1), mask=Layout(blocks=x)) for x in (1, 2)
    )
    with pytest.raises(ValueError, match=r"Layout\(columns=\(1,\), blocks=2\)"):
        used.update(jnp.eye(4), jax.eval_shape(made.init, jnp.eye(4)), jnp.eye(4))
