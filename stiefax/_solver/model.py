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
      problem: what is modelled.
      point: around which.
      hessian: the product with the Hessian, in the units of the problem.
      accuracy: of that product, relative to its size.
      gradient: g.
      shift: σ, for each entry.
      stiffness: about the size of H, for each entry.
      lengths: for each entry, the step of the parameters that u = 1 stands for.
      loss_scale: the change of the loss that 1 stands for.
      evaluations: how many losses and Hessian products it took to find these.
    """

    problem: Problem
    point: Vector
    hessian: Callable[[Vector], Vector]
    accuracy: float
    gradient: Vector
    shift: Vector
    stiffness: Vector
    lengths: Vector
    loss_scale: Array
    evaluations: int

    def multiply(self, vector: Vector) -> Vector:
        """(H + σ)·vector."""
        image = self.hessian(vectors.times(self.lengths, vector))
        image = vectors.times(self.lengths, vectors.divided(image, self.loss_scale))
        # No iteration could remove what rounding leaves outside the tangent space.
        return self.problem.project(self.point, vectors.add(image, self.shift, vector))

    def precondition(self, residual: Vector) -> Vector:
        """Applies an approximate inverse of H + σ, of any overall scale."""
        if self.problem.preconditioner is None:
            diagonal = vectors.add(self.stiffness, 1, self.shift)
            return self.problem.project(self.point, vectors.divided(residual, diagonal))
        gradient = vectors.divided(residual, self.lengths)
        direction = self.problem.precondition(self.point, gradient)
        return vectors.divided(direction, self.lengths)


def around(problem: Problem, here: Position) -> Model:
    point, rounding = here.point, epsilon(here.point)
    loss_scale = noise.measured(problem, here) / rounding
    hessian, accuracy = problem.hessian(point)
    moves, products = scales.equilibrate(problem, point, hessian, loss_scale)
    # A free entry may be far smaller than it should be, so its size alone is no guide.
    lengths = [
        jnp.ones_like(move) if constrained else jnp.maximum(jnp.abs(stack), move)
        for stack, move, constrained in zip(
            point, moves, problem.constrained, strict=True
        )
    ]
    stiffness = [ratio**2 for ratio in vectors.divided(lengths, moves)]
    # The second projection removes the rounding error of a large normal component.
    gradient = vectors.divided(problem.project(point, here.tangent), loss_scale)
    gradient = vectors.times(lengths, gradient)
    slopes = vectors.leaf_norms(gradient) + noise.NEGLIGIBLE_GAIN * rounding
    shift = vectors.spread(2 * slopes, point)
    return Model(
        problem,
        point,
        hessian,
        accuracy,
        gradient,
        shift,
        stiffness,
        lengths,
        loss_scale,
        noise.SAMPLES + 1 + products,
    )
