"""Finds each leaf's own scale, by Ruiz's equilibration of the Hessian's blocks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._solver import vectors
from stiefax._solver.problem import Problem, epsilon
from stiefax._solver.vectors import Vector

# Each round halves the logarithm of the mismatch between the leaves' scales. Four
# rounds take a mismatch of 1e12 to about 5.
_ROUNDS = 4
# One Hessian product can make an entry look this many times softer than it is, once in
# a hundred. Only an entry that looks softer still gets a scale of its own.
_ENTRY_SCATTER = 100.0


def equilibrate(
    problem: Problem,
    point: Vector,
    hessian: Callable[[Vector], Vector],
    loss_scale: Array,
) -> tuple[Vector, int]:
    """For each entry, a move whose curvature changes the loss by about `loss_scale`.

    The second result is the number of Hessian products that this took.
    """
    sizes, rounding = problem.sizes(point), epsilon(point)
    counts = jnp.concatenate([jnp.full(len(x), max(x[0].size, 1)) for x in point])
    root_counts = jnp.sqrt(counts).astype(sizes.dtype)

    def refine(seed: Array, carry: tuple[Array, Vector]) -> tuple[Array, Vector]:
        moves, _ = carry
        probe = problem.project(point, vectors.pattern(point, seed))
        entry_moves = vectors.spread(moves / root_counts, point)
        image = vectors.divided(hessian(vectors.times(entry_moves, probe)), loss_scale)
        stiffness = moves * vectors.leaf_norms(image)
        # A leaf without curvature gets a larger move in every round.
        stiffness = jnp.where(stiffness > 0, stiffness, rounding)
        return moves * jax.lax.rsqrt(stiffness), image

    rounds = _ROUNDS if len(sizes) > 1 else 1
    moves, image = jax.lax.fori_loop(0, rounds, refine, (sizes, point))

    # The entries of a free leaf can differ in scale too, as features in other units do.
    def of_entries(
        move: Array, typical: Array, image: Array, constrained: bool
    ) -> Array:
        if constrained:
            return move
        softness = typical / (_ENTRY_SCATTER * jnp.abs(image))
        return move * jnp.where(softness > 1, jnp.minimum(softness, 1 / rounding), 1)

    typical = vectors.spread(vectors.leaf_norms(image) / root_counts, point)
    each = vectors.spread(moves, point), typical, image, problem.constrained
    return list(map(of_entries, *each)), rounds
