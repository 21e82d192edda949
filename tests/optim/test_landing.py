"""`keep_orthonormal`, and the landing with which `constrain` may finish."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stiefax
from benchmarks.common import imitation
from tests import oracle
from tests.helpers import assert_close, one_step, promised_error, stepper
from tests.optim import pca

KEEP = stiefax.keep_orthonormal()
FREE = optax.adam(0.01)
SGD = stiefax.cayley_sgd(0.1)


@pytest.mark.parametrize("shape", [(3, 40, 5), (6, 50), (9, 9), (4, 70, 1)], ids=str)
@pytest.mark.slow(keep=["float32-(3, 40, 5)"])
def test_it_lands_on_the_polar_factor(shape, dtype):
    point, land = oracle.point(shape, dtype), jax.jit(stepper(KEEP))
    for size in (1e-7, 1e-3, 0.3, 1e3, 1e15):
        update = size * oracle.normal(shape, dtype)
        moved, _ = land(point, KEEP.init(point), update)
        assert oracle.error(moved) <= promised_error(dtype)
        assert_close(moved, oracle.polar(point + update), 10 * promised_error(dtype))


@pytest.mark.parametrize("unit", ["bfloat16", "float32"])
@pytest.mark.optimized
@pytest.mark.slow
def test_updates_of_low_rank_or_that_cancel_the_point(unit):
    for point in (oracle.hadamard((256, 16)), np.eye(256, 16, dtype="float32")):
        one_column = point * (np.arange(16) == 3)
        updates = [-point, -one_column, 1e-4 * one_column, 1 - point, 1e-3 + 0 * point]
        updates += [size + 0 * point for size in np.geomspace(1e-6, 1e9, 16)]
        with imitation.accelerator(unit, ordered_sums=True):
            points = np.broadcast_to(point, (len(updates), *point.shape))
            moved, _ = one_step(KEEP, points, np.float32(updates))
        assert oracle.error(moved) <= 5e-6


def test_a_zero_update_is_left_alone_and_nan_stays_in_its_matrix():
    points, updates = 3 * oracle.point((3, 6, 2)), oracle.normal((3, 6, 2))
    updates[0], updates[1, 0, 0] = 0, np.nan
    with pytest.warns(UserWarning, match="starts off the manifold"):
        state = KEEP.init(points)
    found, _ = KEEP.update(updates, state, points)
    assert not found[0].any() and np.isnan(found[1]).all()
    assert_close(points[2] + found[2], oracle.polar(points[2] + updates[2]))


@pytest.mark.slow
def test_layouts_scales_and_rotations():
    mask = {
        "fused": stiefax.Layout(scale=3.0, blocks=2),
        "turn": stiefax.Layout(determinant=1),
    }
    params = {"fused": oracle.normal((5, 4)), "turn": np.eye(3, dtype="f"), "free": 1.0}
    params = stiefax.orthonormalize(params, mask)
    updates = {"fused": oracle.normal((5, 4), seed=1), "free": 2.0}
    updates["turn"] = np.diag(np.float32([1, 0, -1.5]))
    moved, _ = one_step(stiefax.keep_orthonormal(mask), params, updates)
    parts = np.split(params["fused"] + updates["fused"], 2, axis=1)
    assert_close(moved["fused"], 3 * np.hstack(oracle.polar(parts)), 3e-6)
    assert_close((moved["turn"], moved["free"]), (np.eye(3), 3.0))


@pytest.mark.parametrize("rate", [0.0, 0.7])
@pytest.mark.slow
def test_derivatives_under_vmap(rate, x64):
    point, update, weights = oracle.point((6, 3), "float64"), *oracle.normal((2, 6, 3))

    def outcome(rate):
        return jnp.sum(weights * one_step(KEEP, point, rate * update)[0])

    def exact(rate):
        return np.sum(weights * oracle.polar(point + rate * oracle.wide(update)))

    low, middle, high = map(exact, rate + np.array([-1e-4, 0, 1e-4]))
    slope, bend = jax.grad(outcome), jax.grad(jax.grad(outcome))
    found = jax.jit(jax.vmap(lambda x: (slope(x), bend(x))))(jnp.array([rate]))
    expected = (high - low) / 2e-4, (high - 2 * middle + low) / 1e-8
    assert_close(np.ravel(found), np.array(expected), 1e-5)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("shape", [(64, 4), (4, 16, 16)], ids=str)
@pytest.mark.slow
def test_on_a_mesh(shape, axis_type):
    spec = P(*[None] * (len(shape) - 2), "x", None)
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), (axis_type,)), spec)
    point, update = oracle.point(shape), 0.1 * oracle.normal(shape)
    placed = jax.device_put((point, update), sharding)
    moved, _ = jax.jit(lambda *arrays: one_step(KEEP, *arrays))(*placed)
    assert moved.sharding.is_equivalent_to(sharding, len(shape))
    assert_close(moved, oracle.polar(point + update), 3e-6)


def test_a_half_precision_leaf_is_refused():
    with pytest.raises(ValueError, match=r"'w'.*bfloat16.*stiefax\.on_manifold"):
        KEEP.init({"w": jnp.eye(3, dtype="bfloat16")})


@pytest.mark.parametrize(
    ("stage", "rate"),
    [
        (optax.contrib.reduce_on_plateau(0.5, 3), 0.3),
        (optax.apply_every(4), 0.3),
        # This is a second momentum, with which a rate of 0.3 overshoots for ever.
        (optax.ema(0.9), 0.03),
    ],
    ids=["plateau", "apply_every", "ema"],
)
@pytest.mark.slow(keep=["apply_every"])
def test_a_stage_after_constrain(stage, rate):
    held = stiefax.constrain(stiefax.cayley_adam(rate), FREE, "basis")
    path = pca.path(optax.chain(held, stage, stiefax.keep_orthonormal("basis")), 200)
    # At a constant rate, the basis keeps moving around the minimum.
    assert pca.error(path) <= 5e-6 and pca.progress(path) > 0.9


class HalvingState(NamedTuple):
    inner: Any


def halving(tx, wrap, unwrap):
    def update(updates, state, params):
        updates, inner = tx.update(updates, unwrap(state), params)
        return optax.tree.scale(0.5, updates), wrap(inner)

    return optax.GradientTransformation(lambda params: wrap(tx.init(params)), update)


INSIDE = {
    "named state": halving(SGD, HalvingState, lambda state: state.inner),
    "plain tuple": halving(SGD, lambda x: (jnp.zeros(()), x), lambda state: state[1]),
    "dict": halving(SGD, lambda x: {"inner": x}, lambda state: state["inner"]),
    "sam": optax.contrib.sam(SGD, optax.sgd(0.01)),
    "conditional": optax.conditionally_transform(SGD, lambda step: step > 2),
    "no state": optax.scale(-0.1),
    "deep": optax.MultiSteps(optax.chain(SGD, optax.ema(0.9)), 2),
}


@pytest.mark.parametrize("name", INSIDE)
@pytest.mark.slow(keep=["named state"])
def test_constrain_lands_what_it_cannot_see_through(name):
    path = pca.path(stiefax.constrain(INSIDE[name], FREE, "basis"), extra_args=())
    assert pca.error(path) <= 5e-6 and pca.progress(pca.last(path)) > 0.9


@pytest.mark.slow
def test_a_leaf_that_an_inner_mask_leaves_out_is_landed():
    params = {"a": oracle.point((6, 2)), "b": oracle.point((5, 2))}
    for inner in (
        optax.masked(SGD, {"a": True, "b": False}),
        stiefax.on_manifold(optax.sgd(0.1), mask="a"),
    ):
        tx = stiefax.constrain(inner, FREE, "*")
        moved, _ = one_step(tx, params, optax.tree.ones_like(params))
        assert max(map(oracle.error, moved.values())) <= 5e-6


@pytest.mark.slow
def test_a_half_precision_leaf_is_repaired_under_an_unknown_wrapper():
    start = pca.START | {"basis": jnp.asarray(pca.START["basis"], "bfloat16")}
    path = pca.path(stiefax.constrain(optax.scale(-0.1), FREE, "basis"), start=start)
    assert pca.error(path) <= 2 * 2**-7


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.MultiSteps(optax.chain(optax.clip(1.0), tx), 2),
        lambda tx: optax.apply_if_finite(tx, 3),
        lambda tx: optax.inject_hyperparams(lambda rate: tx)(1.0),
        lambda tx: optax.named_chain(("z", optax.clip(1.0)), ("a", tx)),
        lambda tx: optax.partition({0: tx}, lambda x: jax.tree.map(lambda _: 0, x)),
        lambda tx: optax.conditionally_mask(tx, lambda step: step > 1),
    ],
)
@pytest.mark.slow
def test_a_wrapper_that_passes_updates_on_whole_costs_no_landing(wrap):
    def loops(tx):
        state = jax.eval_shape(tx.init, pca.START)
        lowered = jax.jit(tx.update).lower(pca.START, state, pca.START)
        return lowered.as_text().count("stablehlo.while")

    plain = loops(stiefax.constrain(SGD, FREE, "basis"))
    assert loops(stiefax.constrain(wrap(SGD), FREE, "basis")) == plain
    assert loops(stiefax.constrain(INSIDE["dict"], FREE, "basis")) == plain + 1


@pytest.mark.parametrize(
    "pipeline",
    [
        # In bfloat16, the default b2 rounds to 1, and the bare pipeline gives NaN.
        optax.inject_hyperparams(optax.adamw)(0.01, b2=0.99),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.01)),
    ],
    ids=["injected", "clipped"],
)
@pytest.mark.slow(keep=["injected"])
def test_on_manifold_keeps_the_dtypes_of_a_half_precision_model(pipeline):
    params = optax.tree.cast(jax.device_put(pca.START), "bfloat16")
    tx = stiefax.on_manifold(pipeline, mask="basis")
    state, gradients = tx.init(params), jax.grad(pca.loss)(params)
    skipped = optax.tree.zeros_like(gradients), state
    found = jax.lax.cond(
        True, lambda: tx.update(gradients, state, params), lambda: skipped
    )
    chex.assert_trees_all_equal_dtypes(found, skipped)
    bare, _ = pipeline.update(gradients, pipeline.init(params), params)
    assert_close(found[0]["mean"], bare["mean"], 1e-3)


@pytest.mark.slow
def test_projecting_first_gives_adam_whole_steps_beside_a_large_normal_part():
    point, spectrum = oracle.point((16, 3)), np.linspace(0, 4, 16, dtype="f")[:, None]
    gradient, adam = -2 * spectrum * point + 200 * point, stiefax.cayley_adam(0.3)
    lengths = [
        np.linalg.norm(one_step(tx, point, gradient)[0] - point)
        for tx in (adam, optax.chain(stiefax.project_to_skew(), adam))
    ]
    assert lengths[0] < 0.005 and lengths[1] == pytest.approx(0.3, rel=0.02)
