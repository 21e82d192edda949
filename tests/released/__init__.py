"""Runs that released versions saved. Every later version must continue them.

`python -m tests.released FOLDER` saves them with the stiefax that is installed. The
folder `format_1` is from commit c6236a7.
"""

import jax
import jax.numpy as jnp
import optax

import stiefax
from tests import oracle
from tests.helpers import stepper

MASK = {"conv": "conv", "square": True, "wide": "stack"}
STEPS = 3


def _constrained(stiefel):
    return stiefax.constrain(stiefel, optax.adam(0.01), MASK)


OPTIMIZERS = {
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


def _tree(name, make, seed):
    real = jnp.bfloat16 if name == "half" else jnp.float32
    return {
        "bias": jnp.full(2, seed, real),
        "conv": jnp.asarray(make((6, 2), seed=seed).reshape(2, 3, 2), real),
        "square": jnp.asarray(make((3, 3), seed=seed), real),
        "wide": jnp.asarray(make((2, 2, 4), "complex64", seed=seed)),
    }


def start(name):
    params = _tree(name, oracle.point, 100)
    return {"params": params, "state": OPTIMIZERS[name].init(params)}


_STEPPERS = {name: jax.jit(stepper(tx)) for name, tx in OPTIMIZERS.items()}


def advance(name, run, first):
    """Takes `STEPS` steps, with the gradients from number `first` on."""
    params, state = run["params"], run["state"]
    for seed in range(first, first + STEPS):
        params, state = _STEPPERS[name](params, state, _tree(name, oracle.normal, seed))
    return {"params": params, "state": state}
