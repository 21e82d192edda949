"""Compositions with Optax either stay on the manifold, or are refused by `init`."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import optax
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, one_step

PARAMS = {"basis": oracle.point((6, 2)), "mean": oracle.normal((6,))}
ADAM, SGD = stiefax.cayley_adam(0.1), optax.sgd(0.1)
ONES = optax.tree.ones_like(PARAMS)


@pytest.mark.parametrize(
    ("stiefel", "message"),
    [
        (optax.chain(ADAM, optax.ema(0.9)), "EmaState acts after"),
        (
            optax.chain(optax.clip(1.0), optax.chain(ADAM, optax.scale(0.5))),
            "acts after",
        ),
        (optax.MultiSteps(optax.chain(ADAM, optax.scale(0.5)), 2), "acts after"),
        (optax.contrib.schedule_free(ADAM, 0.1), "ScheduleFreeState acts after"),
        (optax.chain(optax.lbfgs(), stiefax.cayley_retraction()), "cayley_lbfgs"),
        (SGD, "no retraction.*swap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_first_optimiser_that_a_half_precision_leaf_cannot_follow(stiefel, message):
    params = optax.tree.cast(jax.device_put(PARAMS), "bfloat16")
    with pytest.raises(ValueError, match=f"'basis'.*{message}"):
        jax.eval_shape(stiefax.constrain(stiefel, SGD, "basis").init, params)


def test_a_line_search_in_a_pipeline():
    with pytest.raises(ValueError, match="'basis'.*cayley_lbfgs"):
        jax.eval_shape(stiefax.on_manifold(optax.lbfgs(), mask="basis").init, PARAMS)


@pytest.mark.parametrize(
    "mask", ["basis", lambda params: jax.tree.map(lambda x: x.ndim == 2, params)]
)
def test_the_only_constrained_leaf_can_be_frozen(mask):
    for tx in (stiefax.constrain(ADAM, SGD, mask), stiefax.on_manifold(SGD, mask=mask)):
        frozen = optax.selective_transform(
            tx, freeze_mask={"basis": True, "mean": False}
        )
        moved, _ = one_step(frozen, PARAMS, ONES)
        assert_close(moved, {"basis": PARAMS["basis"], "mean": PARAMS["mean"] - 0.1})


def test_each_optimiser_gets_the_gradient_function_of_its_own_leaves():
    def sam(optimizer):
        return optax.contrib.sam(optimizer, optax.sgd(0.5), opaque_mode=True)

    def loss(params):
        return (
            jnp.sum((params["basis"] - 1) ** 2) / 2 + jnp.sum(params["mean"] ** 2) / 2
        )

    tx = stiefax.constrain(sam(stiefax.cayley_sgd(0.01)), sam(SGD), "basis")
    gradient = jax.grad(loss)
    updates, _ = tx.update(
        gradient(PARAMS), tx.init(PARAMS), PARAMS, grad_fn=lambda x, _: gradient(x)
    )
    # Half a step uphill makes each gradient 1.5 times as large.
    basis, mean = PARAMS.values()
    expected = oracle.retract(basis, -0.015 * (basis - 1)) - basis
    assert_close(updates, {"basis": expected, "mean": -0.15 * mean})


def test_a_state_of_another_mask_or_optimiser_gets_a_clear_error():
    params = {"a": jnp.eye(3), "b": jnp.eye(3)}
    optimizers = [
        *(stiefax.constrain(ADAM, optax.adam(0.1), mask) for mask in ("a", "b", "*")),
        *(stiefax.on_manifold(optax.adam(0.1), mask=mask) for mask in ("a", None)),
        *(ADAM, stiefax.cayley_muon(0.1), stiefax.cayley_retraction()),
    ]
    states = [jax.jit(tx.init)(params) for tx in optimizers]
    for mine, other in itertools.permutations(range(len(optimizers)), 2):
        restored = pickle.loads(pickle.dumps(states[other]))
        with pytest.raises(ValueError, match=r"tx\.init\(params\)"):
            jax.eval_shape(optimizers[mine].update, params, restored, params)


@pytest.mark.parametrize("name", ["conv", "stack", "sphere", "unit_rows"])
def test_a_mask_that_names_a_leaf_and_a_layout_is_refused(name):
    params = {name: jnp.eye(2), "other": jnp.eye(2)}
    with pytest.raises(ValueError, match=f"both a layout.*'{name}': True"):
        stiefax.orthogonality_error(params, name)
    assert stiefax.orthogonality_error(params, {name: True}) == 0
    assert stiefax.orthogonality_error(params) == 0
