"""The two components of the orthogonal group, which no continuous step connects."""

import math

import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg
from stiefax._leaves import leafwise
from stiefax._solver.problem import Problem, replaced
from stiefax._solver.vectors import Vector
from stiefax._step import orthogonalize

# Each matrix costs one more solve. With more than this many, the signs stay.
MOST_MATRICES = 8


def nearest(problem: Problem, start: Vector, rotations: tuple[bool, ...]) -> Vector:
    """The nearest point of the manifold, with rotations where they are asked for."""
    for rotation in (False, True):
        stacks = {
            index: stack
            for index, stack in enumerate(start)
            if problem.constrained[index] and rotations[index] == rotation
        }
        found = leafwise.map_matrices(orthogonalize.nearest, stacks, rotation=rotation)  # type: ignore[arg-type]
        start = replaced(start, found)
    return start


def count(problem: Problem, point: Vector, rotations: tuple[bool, ...]) -> int:
    """How many matrices are tried with the other sign."""
    total = sum(_counts(problem, point, rotations))
    return total if total <= MOST_MATRICES else 0


def negated(
    problem: Problem, point: Vector, rotations: tuple[bool, ...], turn: Array
) -> Vector:
    """The point with a column negated in the matrix of this number, if any."""
    stacks, before = {}, 0
    for index, size in enumerate(_counts(problem, point, rotations)):
        if size:
            stack = point[index]
            numbers = before + jnp.arange(size).reshape(*stack.shape[:-2], 1, 1)
            is_last = jnp.arange(stack.shape[-1]) == stack.shape[-1] - 1
            is_last = is_last.reshape((1,) * (stack.ndim - 1) + (-1,))
            stacks[index] = (
                jnp.where((numbers == turn) & is_last, -1, 1).astype(stack.dtype)
                * stack
            )
            before += size
    return replaced(point, stacks)


def _counts(problem: Problem, point: Vector, rotations: tuple[bool, ...]) -> list[int]:
    """For each stack, the number of real square matrices that may have either sign."""
    return [
        math.prod(stack.shape[:-2])
        if constrained
        and not rotation
        and linalg.is_square(stack)
        and not jnp.iscomplexobj(stack)
        else 0
        for stack, constrained, rotation in zip(
            point, problem.constrained, rotations, strict=True
        )
    ]
