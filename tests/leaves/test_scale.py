"""Leaves that are a number times orthonormal matrices."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint
import pytest

import stiefax
import stiefax.plot
from stiefax import Layout, initializers
from tests import oracle
from tests.helpers import assert_close, run


@pytest.mark.parametrize(
    ("stiefel", "shape", "scale", "number", "dtype"),
    [
        (stiefax.cayley_sgd(0.02, 0.9), (2, 8, 4), "rms", 0.5, "float32"),
        (stiefax.cayley_adam(0.1, eps=1.0), (4, 36), "rms", 3, "complex64"),
        (stiefax.cayley_muon(0.05), (6, 6), 0.07, 0.07, "float32"),
        (stiefax.on_manifold(optax.sgd(1e-3)), (8, 3), 7, 7, "float32"),
    ],
    ids=["sgd", "adam", "muon", "on_manifold"],
)
@pytest.mark.slow(keep=["sgd"])
def test_it_trains_as_a_leaf_that_the_model_multiplies(
    stiefel, shape, scale, number, dtype
):
    start = stiefax.orthonormalize(oracle.normal(shape, dtype), "conv")
    target = oracle.normal(shape, dtype, 1)

    def train(layout, start, factor):
        slope = jax.grad(lambda x: jnp.sum(jnp.abs(factor * x - target) ** 2) / 8)
        tx = stiefax.constrain(stiefel, optax.sgd(0.1), layout)
        return run(tx, start, lambda x, _: slope(x).conj(), 10)[0]

    expected = train("conv", start, number)
    assert np.abs(expected - start).max() > 0.005
    assert_close(train(Layout(scale=scale), number * start, 1) / number, expected, 5e-6)


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("wrap", ["constrain", "on_manifold"])
@pytest.mark.slow
def test_a_half_leaf_adds_up_steps_below_its_rounding(half, wrap):
    layout, point = Layout(scale=0.7), oracle.point((64, 16))
    tx = stiefax.constrain(stiefax.cayley_sgd(1e-4), optax.sgd(0.1), layout)
    if wrap == "on_manifold":
        tx = stiefax.on_manifold(optax.sgd(1e-4), mask=layout)
    start, gradient = (0.7 * point).astype(half), oracle.step(point, 1.0).astype(half)
    expected, _ = run(
        tx, np.float32(0.7 * oracle.polar(start)), lambda *_: gradient, 1000
    )
    path, _ = run(tx, start, lambda *_: gradient, 1000, keep=True)
    rounded = np.linalg.norm(oracle.wide(expected.astype(half)) - expected)
    assert np.linalg.norm(expected - oracle.wide(start)) > 10 * rounded
    assert np.linalg.norm(oracle.wide(path[-1]) - expected) <= 2 * rounded
    floor = oracle.error(oracle.wide((0.7 * oracle.polar(path)).astype(half)) / 0.7)
    assert oracle.error(oracle.wide(path) / 0.7) <= 2 * floor


@pytest.mark.parametrize(
    ("scale", "entry", "rate"), [(8, 1e4, 1e-7), (0.02, 1e-6, 1e5)]
)
def test_a_scale_does_not_push_float16_gradients_out_of_range(scale, entry, rate):
    layout, point = Layout(scale=scale), oracle.point((16, 4))
    tx = stiefax.constrain(stiefax.cayley_sgd(rate, 0.5), optax.sgd(0.1), layout)
    gradient = np.float16(entry * np.sign(oracle.normal((16, 4))))
    expected, _ = run(tx, scale * point, lambda *_: np.float32(gradient), 20)
    found, _ = run(tx, np.float16(scale * point), lambda *_: gradient, 20)
    assert found.dtype == np.float16
    assert np.abs(expected / scale - point).max() > 0.05
    assert_close(found / scale, expected / scale, 2e-3)


def test_a_frozen_half_leaf_stays_as_it_is():
    start = (0.7 * oracle.point((64, 16))).astype(jnp.bfloat16)
    tx = stiefax.constrain(optax.set_to_zero(), optax.sgd(0.1), Layout(scale=0.7))
    assert not tx.update(start, tx.init(start), start)[0].any()


@pytest.mark.parametrize(
    "create", [initializers.orthogonal, initializers.identity, initializers.hadamard]
)
def test_initialisers_and_rms(create):
    for shape in ((64, 4), (4, 64)):
        kernel = create(Layout(scale="rms"))(jax.random.key(0), shape)
        # The largest gain from an input's RMS to the output's is 1.
        gains = np.linalg.svdvals(kernel) * (shape[0] / shape[1]) ** 0.5
        assert_close(gains, np.ones(4), 2e-6)


def test_orthonormalize_and_the_diagnostics():
    raw, layout = oracle.normal((6, 3)), Layout(scale=2.5)
    leaf = stiefax.orthonormalize(raw, layout)
    assert_close(leaf, 2.5 * oracle.polar(raw), 2e-6)
    assert stiefax.orthogonality_error(leaf, layout) < 1e-6
    assert_close(stiefax.orthogonality_error(2 * leaf, layout), 3 * 3**0.5, 1e-5)
    assert "6x3 times 2.5" in str(stiefax.summary(leaf, layout))
    assert_close(
        stiefax.plot.singular_values(leaf, layout).lines[0].get_ydata(), np.ones(3)
    )
    with pytest.warns(UserWarning, match="off the manifold"):
        stiefax.constrain(stiefax.cayley_sgd(0.1), optax.sgd(0.1), layout).init(
            leaf / 2.5
        )


def test_a_checkpoint_knows_its_scale(tmp_path):
    params = {"w": 2.5 * jnp.eye(4, 2)}
    saved, other = (
        stiefax.on_manifold(optax.adam(0.1), mask={"w": Layout(scale=scale)})
        for scale in (2.5, 3)
    )
    _, state = saved.update(optax.tree.ones_like(params), saved.init(params), params)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        assert_close(
            checkpointer.restore(tmp_path / "state", saved.init(params)), state, 0
        )
    stored = flax.serialization.to_bytes(state)
    assert_close(flax.serialization.from_bytes(saved.init(params), stored), state, 0)
    with pytest.raises(ValueError, match=r"'w' had .*scale=2.5\).*needs .*scale=3\)"):
        other.update(params, state, params)


@pytest.mark.parametrize("scale", [0, -1.0, np.inf, np.nan, "fan_in", True, 1j, None])
def test_a_bad_scale_is_refused(scale):
    with pytest.raises(ValueError, match='scale=.*above 0, or "rms"'):
        Layout(scale=scale)
