"""`on_manifold` around a whole pipeline, under a mask."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close

MASK = {"kernel": stiefax.Layout(scale=2.0)}
PARAMS = {
    "kernel": 2 * oracle.point((12, 3)).reshape(2, 6, 3),
    "free": oracle.normal((4, 2)),
}
TARGET = {
    "kernel": oracle.normal((2, 6, 3), seed=1),
    "free": oracle.normal((4, 2), seed=2),
}

PIPELINES = {
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.03)),
    "adamw": optax.adamw(0.03, weight_decay=0.1),
    "adafactor": optax.adafactor(0.03, min_dim_size_to_factor=2),
    "plateau": optax.chain(
        optax.adam(0.5), optax.contrib.reduce_on_plateau(0.5, patience=2)
    ),
    "schedule_free": optax.contrib.schedule_free_adamw(0.1),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 3),
    "injected": optax.inject_hyperparams(optax.adamw, hyperparam_dtype=jnp.float32)(
        0.03
    ),
}


def loss(params):
    return optax.tree.norm(optax.tree.sub(params, TARGET), squared=True)


def train(tx, params, steps, state=None):
    def step(carry, _):
        params, state = carry
        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = tx.update(gradients, state, params, value=value)
        params = optax.apply_updates(params, updates)
        return (params, state), params["kernel"].reshape(12, 3)

    tx = optax.with_extra_args_support(tx)
    return jax.lax.scan(step, (params, state or tx.init(params)), length=steps)


def in_the_leafs_units(pipeline, steps):
    """The same run with the dense formulas, and no mask or layout."""
    pipeline = optax.with_extra_args_support(pipeline)
    params, state, update = PARAMS, pipeline.init(PARAMS), jax.jit(pipeline.update)
    for _ in range(steps):
        point = params["kernel"].reshape(12, 3) / 2
        gradients = jax.tree.map(lambda x, target: 2 * (x - target), params, TARGET)
        tangent = oracle.project(point, gradients["kernel"].reshape(12, 3))
        gradients["kernel"] = np.float32(tangent).reshape(2, 6, 3)
        updates, state = update(gradients, state, params, value=loss(params))
        step = np.asarray(updates["kernel"]).reshape(12, 3) / 2
        moved = oracle.retract(point, step / max(1, oracle.size(point, step)))
        params = {
            "kernel": np.float32(2 * moved).reshape(2, 6, 3),
            "free": params["free"] + updates["free"],
        }
    return params


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.slow(keep=["clipped"])
def test_a_pipeline_learns_on_the_manifold(name):
    pipeline = PIPELINES[name]
    (params, state), path = train(stiefax.on_manifold(pipeline, mask=MASK), PARAMS, 200)
    assert oracle.error(path / 2) <= 5e-6
    assert_close(
        path[5], in_the_leafs_units(pipeline, 6)["kernel"].reshape(12, 3), 2e-5
    )
    best = 2 * oracle.polar(TARGET["kernel"].reshape(12, 3))
    assert np.linalg.norm(path[-1] - best) < 0.2 * np.linalg.norm(path[0] - best)
    chex.assert_trees_all_equal_shapes_and_dtypes(state[1], pipeline.init(PARAMS))
    if name not in ("clipped", "plateau"):
        (alone, _), _ = train(pipeline, PARAMS, 200)
        assert_close(params["free"], alone["free"])


@pytest.mark.parametrize("name", ["clipped", "schedule_free", "multi_steps"])
@pytest.mark.slow(keep=["clipped"])
def test_a_half_leaf_follows_the_float32_run(name):
    tx = stiefax.on_manifold(PIPELINES[name], mask=MASK)
    half = PARAMS | {"kernel": PARAMS["kernel"].astype(jnp.bfloat16)}
    _, expected = train(
        tx, stiefax.orthonormalize(optax.tree.cast(half, "float32"), MASK), 200
    )
    _, path = train(tx, half, 200)
    assert path.dtype == jnp.bfloat16
    assert_close(path[-1], expected[-1], 2**-6)
    floor = oracle.error(oracle.polar(path).astype(jnp.bfloat16))
    assert oracle.error(oracle.wide(path) / 2) <= 2 * floor


def test_free_leaves_keep_their_dtype():
    params = optax.tree.cast(PARAMS, "bfloat16")
    tx, pipeline = stiefax.on_manifold(optax.adam(0.1), mask=MASK), optax.adam(0.1)
    found, state = tx.update(params, tx.init(params), params)
    expected, alone = pipeline.update(params, pipeline.init(params), params)
    chex.assert_trees_all_equal(
        (found["free"], state[1][0].nu["free"]),
        (expected["free"], alone[0].nu["free"]),
        strict=True,
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_goes_on_after_the_release(dtype):
    pipeline, params = PIPELINES["clipped"], optax.tree.cast(PARAMS, dtype)
    (held, state), _ = train(stiefax.on_manifold(pipeline, mask=MASK), params, 100)
    (freed, after), _ = train(pipeline, held, 300, state[1])
    assert optax.tree.get(after, "count") == 400
    assert loss(freed) < 0.1 * loss(held)


def test_a_start_off_the_manifold_trains_as_its_polar_factor():
    tx = stiefax.on_manifold(PIPELINES["schedule_free"], mask=MASK)
    with pytest.warns(UserWarning, match="'kernel'.*off the manifold"):
        _, found = train(tx, PARAMS | {"kernel": 3 * PARAMS["kernel"]}, 10)
    assert_close(found, train(tx, PARAMS, 10)[1], 2e-5)


def test_state_of_another_mask_is_refused():
    made, used = (
        stiefax.on_manifold(optax.adam(0.1), mask=mask) for mask in (MASK, "free")
    )
    with pytest.raises(ValueError, match="'free' had no constraint.*tx.init"):
        used.update(PARAMS, made.init(PARAMS), PARAMS)
