"""A solve that was cut short, and whose `Solution` a release saved."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import orbax.checkpoint

import stiefax
from tests import oracle

STEPS = 4
# The loss at the three leading eigenvectors, with the shift at its target.
OPTIMUM = -(8 + 7 + 6)


def loss(params):
    variance = jnp.sum(jnp.arange(1.0, 9.0) @ params["basis"] ** 2)
    return jnp.sum((params["shift"] - 1) ** 2) - variance, {"variance": variance}


def solve(params=None, **options):
    start = {"basis": oracle.point((8, 3)), "shift": jnp.zeros(2)}
    return stiefax.minimize(loss, params or start, "basis", has_aux=True, **options)


def cut_short():
    return solve(max_steps=STEPS, history=True)


def save(folder):
    solution = cut_short()
    (folder / "solution.pickle").write_bytes(pickle.dumps(jax.device_get(solution)))
    (folder / "solution.msgpack").write_bytes(flax.serialization.to_bytes(solution))
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "solution_orbax", solution)
    (folder / "solution_orbax" / "commit_success.txt").write_bytes(b"")
