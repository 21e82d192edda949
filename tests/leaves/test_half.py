"""bfloat16 and float16 leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, noise, one_step, run, stepper

HALVES = [jnp.bfloat16, jnp.float16]


def floor(point, dtype):
    """The error of orthonormal matrices that are merely rounded."""
    return oracle.error(oracle.polar(point).astype(dtype))


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("wide_gradients", [False, True])
@pytest.mark.slow
def test_steps_below_rounding_add_up(half, wide_gradients):
    start = oracle.point((128, 128)).astype(half)
    wide_start = oracle.polar(start).astype("float32")
    gradient = oracle.step(wide_start, 1.0).astype(half)
    tx = stiefax.cayley_sgd(1e-4)
    expected, _ = run(tx, wide_start, lambda *_: gradient.astype("float32"), 1000)
    gradient = gradient.astype("float32" if wide_gradients else half)
    found, _ = run(tx, start, lambda *_: gradient, 1000)
    assert found.dtype == half
    rounded = np.linalg.norm(oracle.wide(expected.astype(half)) - expected)
    assert np.linalg.norm(oracle.wide(found) - expected) <= 1.2 * rounded
    assert np.linalg.norm(expected - wide_start) > 10 * rounded


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize(
    "create",
    [
        lambda rate: stiefax.cayley_sgd(rate, 0.9),
        stiefax.cayley_adam,
        lambda rate: stiefax.on_manifold(optax.adamw(rate)),
    ],
    ids=["sgd", "adam", "adamw"],
)
@pytest.mark.slow(keep=["sgd-bfloat16"])
def test_leaves_stay_near_their_rounding_floor(half, create):
    tx = create(lambda count: 10 ** (-4 + count / 60))
    path, _ = run(tx, oracle.point((64, 8)).astype(half), noise, 300, keep=True)
    assert oracle.error(path) <= 2 * floor(path, half)


def test_float16_momentum_does_not_overflow():
    start, gradient = oracle.point((16, 4)), 1e4 * np.sign(oracle.normal((16, 4)))
    tx = stiefax.cayley_sgd(1e-9, momentum=0.99)
    expected, _ = run(tx, start, lambda *_: gradient, 50)
    found, _ = run(
        tx, start.astype("float16"), lambda *_: gradient.astype("float16"), 50
    )
    assert_close(found, expected, 1e-3)


@pytest.mark.parametrize("half", HALVES)
def test_an_overwritten_matrix_keeps_its_new_value(half):
    tx, shape = stiefax.cayley_sgd(1e-3), (2, 16, 4)
    params, state = one_step(
        tx, oracle.point(shape).astype(half), oracle.normal(shape, half)
    )
    params = params.at[0].set(jnp.eye(16, 4, dtype=half))
    moved, after = stepper(tx)(params, state, 0 * params)
    assert_close(moved[0], np.eye(16, 4), 1e-7)
    assert_close(after[-1].float32_copy[1], state[-1].float32_copy[1], 2e-7)


def test_only_half_leaves_pay_for_a_copy():
    point = oracle.point((64, 8))
    state = stiefax.cayley_sgd(0.1).init(
        {"half": point.astype("float16"), "single": point}
    )
    assert sorted(leaf.size for leaf in jax.tree.leaves(state)) == [1] * 6 + [64 * 8]


@pytest.mark.parametrize(
    ("leaf", "gradient", "expected"),
    [
        ("bfloat16",) * 3,
        ("bfloat16", "float32", "float32"),
        ("float32", "bfloat16", "float32"),
    ],
)
def test_updates_have_the_gradients_dtype_unless_it_is_too_coarse(
    leaf, gradient, expected
):
    tx, point = stiefax.cayley_sgd(0.1), jnp.eye(16, 4, dtype=leaf)
    updates, _ = tx.update(jnp.ones((16, 4), gradient), tx.init(point), point)
    assert updates.dtype == expected


def test_a_leaf_cast_after_init_is_refused():
    tx, point = stiefax.cayley_sgd(0.1), jnp.eye(16, 4)
    half = {"w": point.astype("bfloat16")}
    with pytest.raises(ValueError, match="'w'.*before tx.init"):
        tx.update(half, tx.init({"w": point}), half)


@pytest.mark.parametrize(
    ("shape", "half"),
    [((100_000, 16), jnp.bfloat16), ((16, 20_000), jnp.float16)],
    ids=str,
)
@pytest.mark.slow(keep=["(100000, 16)-<class 'jax.numpy.bfloat16'>"])
def test_a_nearby_overwrite_after_a_long_step_stays(shape, half):
    tx, start = stiefax.cayley_sgd(1.0), oracle.point(shape).astype(half)
    step = jax.jit(stepper(tx))
    moved, state = step(start, tx.init(start), oracle.normal(shape, half))
    nearby = oracle.polar(
        oracle.wide(moved) + 0.1 * oracle.normal(shape, seed=7) / moved.size**0.5
    )
    found, _ = step(nearby.astype(half), state, 0 * moved)
    assert np.linalg.norm(oracle.wide(found) - nearby) < 0.2 * np.linalg.norm(
        oracle.wide(moved) - nearby
    )


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("shape", [(16, 1024), (2, 24, 24)], ids=str)
@pytest.mark.slow
def test_a_half_leaf_that_starts_off_the_manifold(half, shape):
    tx, start = stiefax.cayley_sgd(0.1), (oracle.normal(shape) / 4).astype(half)
    with pytest.warns(UserWarning, match="first two updates"):
        state = tx.init(start)
    step, polar = jax.jit(stepper(tx)), oracle.polar(start)
    once, _ = step(start, state, np.zeros(shape, "float32"))
    assert oracle.error(once) <= 2 * floor(polar, half)
    # No half-precision update reaches it at once, but the copy keeps the way.
    twice, state = step(*step(start, state, 0 * start), 0 * start)
    assert oracle.error(twice) <= 2 * floor(polar, half)
    assert_close(state[-1].float32_copy, polar, 1e-5)
