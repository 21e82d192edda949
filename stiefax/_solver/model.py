"""The quadratic model gᵀu + ½uᵀ(H + σ)u of the loss around a point.

Its units make it free of any scale. A step of length 1 changes a leaf thoroughly, and
the rounding error of the loss is one machine epsilon.

The shift σ is the regularisation of Li, Fukushima, Qi and Yamashita (2004), for minima
that are not isolated. Along a symmetry of the loss, H has eigenvalues of either sign
that are as large as the gradient. With σ at twice that, they show no saddle.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from stiefax._solver import noise, scales, vectors
from stiefax._solver.problem import Position, Problem, epsilon
from stiefax._solver.vectors import Vector


class Model(NamedTuple):
    """The model's parts, and its units.

    Attributes:
      gradient: g.
      multiply: the product with H + σ.
      precondition: applies an approximate inverse of H, of any overall scale.
      lengths: for each entry, the step of the parameters that u = 1 stands for.
      energy: the change of the loss that 1 stands for.
      least_slope: about the length that rounding the point gives g.
      evaluations: how many losses and Hessian products it took to find these.
    """

    gradient: Vector
    multiply: Callable[[Vector], Vector]
    precondition: Callable[[Vector], Vector]
    lengths: Vector
    energy: Array
    least_slope: Array
    evaluations: int


def around(problem: Problem, here: Position, tangent: Vector, doubt: Array) -> Model:
    """The model at a position. With `doubt`, σ also covers the rounding errors of H."""
    point, rounding = here.point, epsilon(here.point)
    energy = noise.measured(problem, here) / rounding
    hessian, accuracy = problem.hessian(point)
    moves, products = scales.equilibrate(problem, point, hessian, energy)
    # A free entry may be far smaller than it should be, so its size alone is no guide.
    lengths = [
        jnp.ones_like(move) if constrained else jnp.maximum(jnp.abs(stack), move)
        for stack, move, constrained in zip(
            point, moves, problem.constrained, strict=True
        )
    ]
    softness = [
        (move / length) ** 2 for move, length in zip(moves, lengths, strict=True)
    ]

    # The second projection removes the rounding error of a large normal component.
    gradient = vectors.divided(problem.project(point, tangent), energy)
    gradient = vectors.times(lengths, gradient)
    slopes = vectors.spread(vectors.leaf_norms(gradient), point)
    shift = [
        2 * (slope + noise.NEGLIGIBLE * rounding)
        + jnp.where(doubt, noise.MARGIN * accuracy / soft, 0)
        for slope, soft in zip(slopes, softness, strict=True)
    ]

    def multiply(vector: Vector) -> Vector:
        image = vectors.divided(hessian(vectors.times(lengths, vector)), energy)
        return vectors.add(vectors.times(lengths, image), shift, vector)

    def precondition(residual: Vector) -> Vector:
        if problem.preconditioner is None:
            inverse = [1 / (1 / x + y) for x, y in zip(softness, shift, strict=True)]
            return problem.project(point, vectors.times(inverse, residual))
        direction = problem.precondition(point, vectors.divided(residual, lengths))
        return vectors.divided(direction, lengths)

    # Rounding moves the point by up to ε times its size, and H turns that into a slope.
    stiffness = [
        x / length / soft
        for x, length, soft in zip(point, lengths, softness, strict=True)
    ]
    least_slope = 2 * rounding * vectors.norm(stiffness)
    evaluations = noise.SAMPLES + 1 + products
    return Model(
        gradient, multiply, precondition, lengths, energy, least_slope, evaluations
    )
