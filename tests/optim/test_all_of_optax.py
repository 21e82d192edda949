"""Everything that Optax exports trains on the manifold, or is refused with a remedy.

The table in docs/composing.md is what these tests find.
"""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import stiefax
from tests.optim import pca

pytestmark = pytest.mark.slow

# A part of a chain may or may not reverse the gradient itself, so both signs are tried.
RATES = jnp.array([0.003, 0.03, 0.3, 1.0, -0.03, -1.0])
MASK, PRIVATE = "*basis", {"l2_norm_clip": 100.0, "noise_multiplier": 0.1, "key": 0}
EXPORTS = {
    name: value
    for module in (optax, optax.contrib)
    for name, value in vars(module).items()
    if inspect.isfunction(value) and not name.startswith("_")
    if "Transformation" in str(inspect.signature(value).return_annotation)
} | {
    # These have no annotation of their result, or are no plain functions.
    name: getattr(optax, name, None) or getattr(optax.contrib, name)
    for name in "MultiSteps dog dowg hutchinson_estimator_diag_hessian monitor nadam "
    "nadamw scale_by_factored_rms".split()
}
# What the required arguments get, by their names.
ARGUMENTS = {
    "clipping": 1.0,
    "decay": 0.5,
    "eta": 1e-4,
    "gamma": 0.5,
    "key": 0,
    "mask": {"basis": False, "mean": True},
    "max_backtracking_steps": 5,
    "max_delta": 1.0,
    "max_linesearch_steps": 5,
    "max_norm": 1.0,
    "measure": lambda updates: optax.tree.norm(updates),
    "measure_name": "norm",
    "measures": {"norm": lambda updates: optax.tree.norm(updates)},
    "step_size": 0.5,
    "step_size_fn": lambda count: 1 / (1 + 0.01 * count),
    "threshold": 1.0,
    **PRIVATE,
}


def _injected(inject):
    return lambda tx: inject(lambda unused: tx)(1.0)


def _all(label):
    return lambda params: jax.tree.map(lambda _: label, params)


WRAPPERS = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "chain": lambda tx: optax.chain(optax.clip(10.0), tx, optax.scale(0.5)),
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda x: x % 2 == 0),
    "conditionally_transform": lambda tx: optax.chain(
        optax.scale(0.01), optax.conditionally_transform(tx, lambda x: x % 20 > 0)
    ),
    "flatten": optax.flatten,
    "inject_hyperparams": _injected(optax.inject_hyperparams),
    "inject_stateful_hyperparams": _injected(optax.inject_stateful_hyperparams),
    "lookahead": lambda tx: optax.lookahead(tx, 5, 0.5),
    "masked": lambda tx: optax.masked(tx, _all(True)),
    "mechanize": lambda tx: optax.contrib.mechanize(tx, s_init=0.1),
    "multi_transform": lambda tx: optax.multi_transform({0: tx}, _all(0)),
    "named_chain": lambda tx: optax.named_chain(("z", tx), ("a", optax.scale(0.5))),
    "partition": lambda tx: optax.partition({0: tx}, _all(0)),
    "sam": lambda tx: optax.contrib.sam(tx, optax.sgd(0.01)),
    "sam, opaque": lambda tx: optax.contrib.sam(tx, optax.sgd(0.01), opaque_mode=True),
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, 0.1),
    "selective_transform": lambda tx: optax.selective_transform(tx, freeze_mask=False),
    "split_real_and_imaginary": optax.contrib.split_real_and_imaginary,
    "with_extra_args_support": optax.with_extra_args_support,
}
SPECIAL = {
    "measure_with_ema": lambda: optax.monitor(
        {"norm": optax.measure_with_ema(ARGUMENTS["measure"], 0.5)}
    ),
    "scale_by_muon": lambda: optax.masked(
        optax.contrib.scale_by_muon(
            weight_dimension_numbers=_all(optax.contrib.MuonDimensionNumbers())
        ),
        {"basis": True, "mean": False},
    ),
    "stateless": lambda: optax.stateless(lambda updates, _: updates),
    "stateless_with_tree_map": lambda: optax.stateless_with_tree_map(lambda x, _: x),
}
# These cannot reach the minimum. The first holds all leaves still, the second replaces
# the gradient by a measurement, and the third removes half of a two-column gradient.
NO_DESCENT = "set_to_zero", "hutchinson_estimator_diag_hessian", "centralize"
SEARCHES = "lbfgs", "scale_by_backtracking_linesearch", "scale_by_zoom_linesearch"
AGGREGATORS = "dpsgd", "differentially_private_aggregate"
EXTRA_ARGS = dict.fromkeys(SEARCHES, ("value", "grad", "value_fn")) | {
    "hutchinson_estimator_diag_hessian": ["obj_fn"],
    "sam": [],
    "sam, opaque": ["grad_fn"],
    "sophia": ["obj_fn"],
}
ALL = sorted(EXPORTS.keys() | WRAPPERS.keys())


def pipeline(name, rate):
    if name in WRAPPERS:
        return WRAPPERS[name](optax.adam(rate))
    factory = SPECIAL.get(name) or EXPORTS[name]
    parameters = inspect.signature(factory).parameters
    given = {
        x: ARGUMENTS[x]
        for x, each in parameters.items()
        if x == "key" or (each.default is each.empty and x != "learning_rate")
    }
    if name in SEARCHES[1:]:
        return optax.chain(optax.sgd(jnp.abs(rate)), factory(**given))
    if "learning_rate" in parameters and not name.startswith("scale_by"):
        return factory(learning_rate=jnp.abs(rate), **given)
    if "learning_rate" in parameters:
        given["learning_rate"] = 0.1
    return optax.chain(factory(**given), optax.scale(-rate))


def check(name, make):
    """`make(rate)` holds the bound at each rate, and trains at one of them."""
    gradient = pca.each_examples_gradient if name in AGGREGATORS else None
    start = pca.START
    if name == "lookahead":
        start = optax.LookaheadParams.init_synced(start)
    options = 100, start, gradient, EXTRA_ARGS.get(name, ["value"])
    paths = jax.jit(jax.vmap(lambda rate: pca.path(make(rate), *options)))(RATES)
    # At a bad rate, an optimiser can diverge on the free leaf, and so make NaN itself.
    fast = getattr(paths, "fast", paths)
    is_sane = jnp.all(jnp.abs(fast["mean"]) < 1e3, axis=(1, 2))
    paths = jax.tree.map(lambda x: x[is_sane], paths)
    assert is_sane[0] and pca.error(paths) <= 5e-6
    assert name in NO_DESCENT or pca.progress(pca.last(paths)) > 0.8


def landed(tx):
    return optax.chain(tx, stiefax.keep_orthonormal(MASK))


def follow_the_remedy(name, tx):
    with pytest.raises(
        ValueError, match="'(fast/)?basis' is on the manifold"
    ) as refusal:
        jax.eval_shape(tx.init, pca.START)
    message = str(refusal.value)

    def held(rate):
        return stiefax.constrain(stiefax.cayley_adam(abs(rate)), optax.sgd(0.1), MASK)

    if name in SEARCHES:
        assert "stiefax.minimize" in message
        assert pca.progress(stiefax.minimize(pca.loss, pca.START, MASK).params) > 0.999
    elif name in AGGREGATORS:
        assert (
            "chain(optax.contrib.differentially_private_aggregate(...), tx)" in message
        )
        private = optax.contrib.differentially_private_aggregate(**PRIVATE)
        check(name, lambda rate: optax.chain(private, held(rate)))
    else:
        assert (
            "chain(optax.lookahead(tx, ...), stiefax.keep_orthonormal(mask))" in message
        )
        check(name, lambda rate: landed(WRAPPERS[name](held(rate))))


@pytest.mark.parametrize("name", ALL)
def test_inside_on_manifold(name):
    def make(rate):
        return stiefax.on_manifold(pipeline(name, rate), mask=MASK)

    if name in (*SEARCHES, *AGGREGATORS, "lookahead"):
        follow_the_remedy(name, make(0.1))
    else:
        check(name, make)


@pytest.mark.parametrize("name", ALL)
def test_before_keep_orthonormal(name):
    check(name, lambda rate: landed(pipeline(name, rate)))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_inside_constrain(name):
    def make(rate):
        wrapped = WRAPPERS[name](stiefax.cayley_adam(abs(rate)))
        return stiefax.constrain(wrapped, optax.sgd(0.1), MASK)

    if name == "lookahead":
        follow_the_remedy(name, make(0.1))
    elif name == "flatten":
        # `test_inside_on_manifold` runs this remedy.
        with pytest.raises(ValueError, match="flatten.*inside stiefax.on_manifold"):
            make(0.1).init(pca.START)
    else:
        check(name, make)


def test_the_sweep_finds_optaxs_exports():
    assert {"adam", "ema", "prodigy", "sam", "scale_by_muon"} <= EXPORTS.keys()
