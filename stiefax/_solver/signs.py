"""The two components of the orthogonal group, which no continuous step connects."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base import linalg
from stiefax._solver.problem import Problem
from stiefax._solver.vectors import Vector

# Up to this many matrices are flipped one by one, at the cost of a solve for each.
_FEW = 8


def turns(problem: Problem, point: Vector) -> int:
    """How many further solves it takes to try the other signs."""
    count = sum(_counts(problem, point))
    return count if count <= _FEW else 2


def start(
    problem: Problem, best: Vector, other: Vector, turn: Array
) -> tuple[Vector, Array]:
    """The start of one of those solves, and the evaluations that it took to find.

    Many matrices are first flipped all together. Then each is taken from whichever of
    the two solutions suits it, which is exact where their problems are independent.
    """
    numbers = jnp.arange(sum(_counts(problem, best)))
    flipped = [
        jnp.concatenate([x[..., :-1], -x[..., -1:]], -1) if count else x
        for x, count in zip(best, _counts(problem, best), strict=True)
    ]
    if len(numbers) <= _FEW:
        return _chosen(problem, numbers == turn, flipped, best), jnp.int32(0)

    def rise(number: Array) -> Array:
        """Trading a matrix both ways cancels what its free leaves would make up for."""
        given = problem.loss(_chosen(problem, numbers == number, other, best))
        taken = problem.loss(_chosen(problem, numbers == number, best, other))
        return (given - values[0]) - (taken - values[1])

    def mixed() -> Vector:
        return _chosen(problem, jax.lax.map(rise, numbers) < 0, other, best)

    values = problem.loss(best), problem.loss(other)
    point = jax.lax.cond(turn == 0, lambda: flipped, mixed)
    return point, jnp.where(turn == 0, 0, 2 * len(numbers) + 2).astype(jnp.int32)


def _chosen(problem: Problem, choices: Array, yes: Vector, no: Vector) -> Vector:
    """Takes the matrices that are chosen from one point, and the rest from another."""
    parts = jnp.split(choices, np.cumsum(_counts(problem, no))[:-1])
    return [
        jnp.where(part.reshape(*old.shape[:-2], 1, 1), new, old) if len(part) else old
        for part, new, old in zip(parts, yes, no, strict=True)
    ]


def _counts(problem: Problem, point: Vector) -> list[int]:
    """For each stack, the number of real square matrices that may have either sign."""
    kinds = zip(point, problem.constrained, problem.rotations, strict=True)
    return [
        math.prod(stack.shape[:-2])
        * (constrained and not rotation and linalg.is_square(stack))
        * (not jnp.iscomplexobj(stack))
        for stack, constrained, rotation in kinds
    ]
