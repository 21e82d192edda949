"""Runs that released versions saved. Every later version must continue them.

`python -m tests.released FOLDER` saves the runs that `FOLDERS` lists under that name,
with the stiefax that is installed. `format_1` is from commit c6236a7,
`format_1_additions` from 627c489, `format_1_layers` from aa4b37f,
`format_1_rotations` from 9b21009, and `format_1_stages` and `format_1_boxes` from
9a50b6d.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import stiefax
from tests import oracle
from tests.helpers import stepper

MASK = {"conv": "conv", "square": True, "wide": "stack"}
SCALED = MASK | {"conv": stiefax.Layout(scale=0.5)}
# These were stored as "unit_columns" and "unit_rows", which then took three axes.
VECTORS = MASK | {"conv": stiefax.Layout((), -1), "square": "sphere"}
ROTATIONS = MASK | {
    "conv": stiefax.Layout((), 0),
    "square": stiefax.Layout(determinant=1),
}
HEADS = MASK | {"square": stiefax.Layout(columns=0)}
STEPS = 3


def _constrained(stiefel):
    return stiefax.constrain(stiefel, optax.adam(0.01), MASK)


_FIRST = {
    "sgd": _constrained(stiefax.cayley_sgd(optax.cosine_decay_schedule(0.1, 20), 0.9)),
    "nesterov": _constrained(stiefax.cayley_sgd(0.3, 0.8, True, metric="canonical")),
    "adam": _constrained(stiefax.cayley_adam(0.2)),
    "on_manifold": _constrained(stiefax.on_manifold(optax.adamw(0.02, eps=1e-3))),
    "injected": _constrained(
        optax.inject_hyperparams(stiefax.cayley_adam, hyperparam_dtype=jnp.float32)(
            optax.linear_schedule(0.3, 0.1, 6), max_step=0.125
        )
    ),
    "half": _constrained(stiefax.cayley_sgd(0.01, 0.9)),
    "reference": _constrained(stiefax.reference.cayley_adam(0.1)),
}
_ADDED = {
    "muon": _constrained(stiefax.cayley_muon(optax.linear_schedule(0.1, 0.05, 6))),
    "injected_muon": _constrained(
        optax.inject_hyperparams(
            stiefax.cayley_muon, "steps", hyperparam_dtype=jnp.float32
        )(0.05)
    ),
    "injected_muon_block": _constrained(
        optax.chain(
            optax.inject_hyperparams(
                stiefax.scale_by_tangent_muon, "steps", hyperparam_dtype=jnp.float32
            )(0.8),
            optax.sgd(0.05),
            stiefax.cayley_retraction(),
        )
    ),
    "injected_pipeline": optax.inject_hyperparams(
        stiefax.on_manifold, ("optimizer", "mask"), hyperparam_dtype=jnp.float32
    )(optax.sgd(0.02, 0.9), mask=MASK),
    "scaled": stiefax.constrain(stiefax.cayley_adam(0.2), optax.sgd(0.1), SCALED),
    "scaled_half_pipeline": stiefax.on_manifold(
        optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9)), mask=SCALED
    ),
    "lbfgs": stiefax.cayley_lbfgs(MASK, memory_size=4),
}
_WITH_LAYERS = {
    "polar": _constrained(optax.chain(optax.sgd(0.1), stiefax.retraction("polar"))),
    "qr": stiefax.on_manifold(optax.sgd(0.05, 0.9), mask=MASK, retraction="qr"),
    "half_exponential": stiefax.on_manifold(
        optax.sgd(0.02), mask=MASK, retraction="exponential"
    ),
    "vectors": stiefax.constrain(stiefax.cayley_adam(0.2), optax.sgd(0.1), VECTORS),
    "vectors_pipeline": stiefax.on_manifold(optax.sgd(0.05, 0.9), mask=VECTORS),
}
_WITH_ROTATIONS = {
    "rotations": stiefax.constrain(stiefax.cayley_adam(0.2), optax.sgd(0.1), ROTATIONS),
    "rotations_pipeline": stiefax.on_manifold(optax.sgd(0.05, 0.9), mask=ROTATIONS),
    "rotations_lbfgs": stiefax.cayley_lbfgs(ROTATIONS, memory_size=4),
}
_WITH_STAGES = {
    "muon_of_eight": _constrained(stiefax.cayley_muon(0.05, steps=8)),
    "half_vectors": stiefax.constrain(
        stiefax.cayley_adam(0.2), optax.sgd(0.1), VECTORS
    ),
    "vectors_momentum": stiefax.constrain(
        stiefax.cayley_sgd(0.1, 0.9), optax.sgd(0.1), VECTORS
    ),
}
# These have their parameters in linen's boxes.
_BOXED = {
    "boxed": stiefax.constrain(stiefax.cayley_adam(0.2), optax.adam(0.01), HEADS),
    "boxed_logical_vectors": stiefax.constrain(
        stiefax.cayley_sgd(0.1, 0.9), optax.adam(0.01), VECTORS
    ),
    "boxed_half_pipeline": stiefax.on_manifold(optax.sgd(0.05, 0.9), mask=MASK),
    "boxed_lbfgs": stiefax.cayley_lbfgs(MASK, memory_size=4),
}
OPTIMIZERS = _FIRST | _ADDED | _WITH_LAYERS | _WITH_ROTATIONS | _WITH_STAGES | _BOXED
FOLDERS = {
    "format_1": list(_FIRST),
    "format_1_additions": list(_ADDED),
    "format_1_layers": list(_WITH_LAYERS),
    "format_1_rotations": list(_WITH_ROTATIONS),
    "format_1_stages": list(_WITH_STAGES),
    "format_1_boxes": list(_BOXED),
}


def _tree(name, make, seed):
    real = jnp.bfloat16 if "half" in name else jnp.float32
    return {
        "bias": jnp.full(2, seed, real),
        "conv": jnp.asarray(make((6, 2), seed=seed).reshape(2, 3, 2), real),
        "square": jnp.asarray(make((3, 3), seed=seed), real),
        "wide": jnp.asarray(make((2, 2, 4), "complex64", seed=seed)),
    }


def _boxed(name, tree):
    if "boxed" not in name:
        return tree
    box = nn.LogicallyPartitioned if "logical" in name else nn.Partitioned
    return jax.tree.map(lambda x: box(x, ("a", None, "b")[: x.ndim]), tree)


def start(name):
    params = _tree(name, oracle.point, 100)
    if "scaled" in name:
        params["conv"] *= 0.5
    if "vectors" in name:
        params["square"] /= 3**0.5
    if "rotations" in name:
        params["conv"] /= jnp.linalg.norm(params["conv"], axis=(1, 2), keepdims=True)
        params["square"] *= jnp.sign(jnp.linalg.det(params["square"]))
    params = _boxed(name, params)
    return {"params": params, "state": OPTIMIZERS[name].init(params)}


def distance_to_target(params):
    """The loss of the solver's run."""
    target = _tree("lbfgs", oracle.normal, 0)
    return optax.tree.norm(optax.tree.sub(nn.unbox(params), target), squared=True)


def _solver_step(tx, params, state, unused_gradients):
    loss = distance_to_target
    value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
    grad = optax.tree.conj(grad)
    updates, state = tx.update(
        grad, state, params, value=value, grad=grad, value_fn=loss
    )
    return optax.apply_updates(params, updates), state


_STEPPERS = {
    name: jax.jit(
        functools.partial(_solver_step, tx) if "lbfgs" in name else stepper(tx)
    )
    for name, tx in OPTIMIZERS.items()
}


def advance(name, run, first):
    """Takes `STEPS` steps, with the gradients from number `first` on."""
    params, state = run["params"], run["state"]
    for seed in range(first, first + STEPS):
        gradients = _boxed(name, _tree(name, oracle.normal, seed))
        params, state = _STEPPERS[name](params, state, gradients)
    return {"params": params, "state": state}


def muon_by_oracle(name, run):
    """The parameters after `advance` from step `STEPS`, with Muon's dense formulas."""
    decay, iterations = 0.8 if "block" in name else 0.95, 8 if "eight" in name else 3
    params = dict(advance(name, run, STEPS)["params"])
    stored = optax.tree.get(
        run["state"], "momentum", filtering=lambda _, x: isinstance(x, dict)
    )
    for path in MASK:
        momentum = stored[path]
        point = run["params"][path].reshape(momentum.shape)
        for index in range(STEPS, 2 * STEPS):
            gradient = _tree(name, oracle.normal, index)[path].reshape(point.shape)
            momentum = oracle.project(point, gradient + decay * momentum)
            direction = oracle.muon(point, gradient + decay * momentum, iterations)
            rate = 0.1 - 0.05 * index / 6 if name == "muon" else 0.05
            point = oracle.retract(point, -rate * direction)
        params[path] = point.reshape(params[path].shape)
    return params
