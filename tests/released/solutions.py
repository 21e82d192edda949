"""Solves that were cut short, and whose `Solution` a release saved."""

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


TURN = oracle.point((3, 3)) * jnp.sign(jnp.linalg.det(oracle.point((3, 3))))
MASK = {"turn": stiefax.Layout(determinant=1), "points": "unit_rows"}
# The steps after which a solve was saved. 9b21009 took 14 to converge.
MID_SOLVE = {"early": 3, "late": 13}
# The rotation and the shift reach their targets, and four charges form a tetrahedron.
MIXED_OPTIMUM = 6 / (8 / 3) ** 0.5


def mixed_loss(params):
    first, second = jnp.triu_indices(4, 1)
    gaps = params["points"][first] - params["points"][second]
    energy = jnp.sum(1 / jnp.linalg.norm(gaps, axis=-1))
    misfit = jnp.sum((params["turn"] - TURN) ** 2) + jnp.sum((params["shift"] - 1) ** 2)
    return energy + misfit, {"energy": energy}


def solve_mixed(params=None, **options):
    start = {"turn": jnp.eye(3), "points": oracle.normal((4, 3)), "shift": jnp.zeros(2)}
    return stiefax.minimize(mixed_loss, params or start, MASK, has_aux=True, **options)


def in_mid_solve():
    return {
        name: solve_mixed(max_steps=steps, history=True)
        for name, steps in MID_SOLVE.items()
    }


def stiff_loss(basis):
    """Its curvatures span six decades, so Newton's method takes several steps."""
    return jnp.sum(jnp.geomspace(1, 1e6, 40) @ basis**2)


STIFF_OPTIMUM = 1 + 1e6 ** (1 / 39)


def solve_stiff(params=None, **options):
    start = oracle.point((40, 2)) if params is None else params
    return stiefax.minimize(stiff_loss, start, **options)


def in_each_stage():
    """The first solution that is stored in each of the solver's stages."""
    found = {}
    for steps in range(1, 700):
        for tolerance in (None, 0.0):
            solution = solve_stiff(max_steps=steps, tolerance=tolerance)
            stage = max(-int(solution._memory[1].failures), 0) % 8
            found.setdefault(f"stage_{stage}", solution)
    return found


def save(folder):
    solution = {
        "format_1_layers": cut_short,
        "format_1_rotations": in_mid_solve,
        "format_1_stages": in_each_stage,
    }[folder.name]()
    (folder / "solution.pickle").write_bytes(pickle.dumps(jax.device_get(solution)))
    (folder / "solution.msgpack").write_bytes(flax.serialization.to_bytes(solution))
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "solution_orbax", solution)
    (folder / "solution_orbax" / "commit_success.txt").write_bytes(b"")
