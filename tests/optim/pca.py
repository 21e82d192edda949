"""The README's problem, on which compositions with Optax are trained."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests import oracle

DATA = oracle.normal((256, 8)) * np.arange(1, 9, dtype="float32")
START = {"basis": oracle.point((8, 2)), "mean": np.zeros(8, "float32")}
OPTIMUM = np.linalg.eigvalsh(np.cov(DATA.T, bias=True))[:-2].sum() / 8


def loss(params, data=DATA):
    centred, basis = data - params["mean"], params["basis"]
    return jnp.mean((centred - centred @ basis @ basis.T) ** 2)


def each_examples_gradient(params):
    return jax.vmap(jax.grad(loss), (None, 0))(params, DATA[:, None])


def path(tx, steps=100, start=START, gradient=None, extra_args=("value",)):
    """The parameters after each step. `update` gets the extra arguments named."""
    tx, gradient = optax.with_extra_args_support(tx), gradient or jax.grad(loss)

    def step(carry, _=None):
        params, state = carry
        fast = getattr(params, "fast", params)
        grad = gradient(fast)
        known = {"value": loss(fast), "grad": grad, "value_fn": loss, "obj_fn": loss}
        known["grad_fn"] = lambda params, _: gradient(params)
        updates, state = tx.update(
            grad, state, params, **{name: known[name] for name in extra_args}
        )
        params = optax.apply_updates(params, updates)
        return (params, state), params

    start = jax.tree.map(jnp.asarray, start)
    carry = start, tx.init(start)
    if optax.tree.get_all_with_path([carry[1]], "MonitorState"):
        # Optax's monitor changes its state's structure in the first update.
        carry, _ = step(carry)
    return jax.lax.scan(step, carry, length=steps)[1]


def progress(params):
    """The share of the way to the optimum that the best of some bases has gone."""
    bases = oracle.wide(params["basis"]).reshape(-1, 8, 2)
    least = min(float(loss({"basis": x, "mean": DATA.mean(0)})) for x in bases)
    return (loss(START) - least) / (loss(START) - OPTIMUM)


def last(path):
    return {"basis": getattr(path, "slow", path)["basis"][..., -1, :, :]}


def error(path):
    copies = [path] if isinstance(path, dict) else path
    return max(oracle.error(params["basis"]) for params in copies)
