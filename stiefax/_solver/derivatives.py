"""Derivatives of a solution, by the implicit function theorem.

At a minimum the tangent gradient g(X, θ) is zero for all θ. So dX = −H⁻¹·∂g/∂θ·dθ,
where H is the Riemannian Hessian. The iterations that led there play no part.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._solver import convergence, vectors
from stiefax._solver.problem import Position, Problem, epsilon
from stiefax._solver.vectors import Vector

# Along a symmetry of the loss, H has eigenvalues of either sign that are as large as
# the gradient, or as a rounding error. Adding this multiple of that makes H definite.
_SHIFT_FACTOR = 4
# The solve is repeated on its residual, which squares the bias that the shift gives.
_REFINEMENTS = 2
# A solve that leaves this share of its right-hand side has failed: H is singular in a
# direction that the derivative needs. Successful solves leave orders of magnitude less.
_MOST_RESIDUAL = 1e-2


@jax.custom_jvp
def attach(problem: Problem, found: Position, converged: Array) -> tuple[Vector, Array]:
    """The point and the value, now as differentiable functions of the problem's arrays.

    The derivatives are NaN if the solve has not converged.
    """
    return found.point, found.value


@attach.defjvp
def _attach_jvp(primals: Any, tangents: Any) -> Any:
    (problem, found, converged), change = primals, tangents[0]
    # Calling the function itself gives the higher derivatives.
    point, value = attach(problem, found, converged)

    def at_fixed_point(problem: Problem) -> tuple[Array, Vector]:
        here = problem.evaluate(point)
        return here.value, problem.project(point, here.gradient)

    _, (value_change, gradient_change) = jax.jvp(at_fixed_point, (problem,), (change,))
    point_change = _solve_hessian(problem, point, found, converged, gradient_change)
    # The gradient is zero, so the point's move does not change the value.
    value_change *= jnp.where(converged, 1, jnp.nan)
    return (point, value), (vectors.times(-1, point_change), value_change)


def _solve_hessian(
    problem: Problem, point: Vector, found: Position, converged: Array, right: Vector
) -> Vector:
    """H⁻¹·right, for the tangent part of `right`."""
    constant = jax.lax.stop_gradient(problem)
    energy = convergence.measured_noise(constant, found) / epsilon(point)
    moves = convergence.equilibrate(
        constant, found.point, constant.hessian(found.point), energy
    ).moves
    hessian = problem.hessian(point)

    # In the variables dX/moves, the Hessian over the energy has a norm of about 1. The
    # identity on the normal space makes it invertible.
    def scaled_hessian(vector: Vector) -> Vector:
        tangent = problem.project(point, vector)
        image = vectors.divided(hessian(vectors.times(moves, tangent)), energy)
        return vectors.add(
            vectors.times(moves, image), 1, vectors.add(vector, -1, tangent)
        )

    gradient = vectors.divided(constant.project(found.point, found.gradient), energy)
    slopes = vectors.leaf_norms(gradient) * vectors.leaf_norms(moves) ** 2
    slope = jnp.max(slopes / constant.sizes(found.point))
    shift = _SHIFT_FACTOR * (slope + epsilon(point))

    def precondition(vector: Vector) -> Vector:
        if constant.preconditioner is None:
            return vector
        tangent = constant.project(found.point, vector)
        direction = constant.precondition(found.point, vectors.divided(tangent, moves))
        direction = vectors.times(energy, vectors.divided(direction, moves))
        return vectors.add(direction, 1, vectors.add(vector, -1, tangent))

    def solve(multiply: Callable[[Vector], Vector], right: Vector) -> Vector:
        return _regularized_solve(multiply, precondition, shift, right, converged)

    right = vectors.times(moves, vectors.divided(right, energy))

    # JAX transposes complex vectors without conjugating, which would break the
    # symmetry.
    def transposed_solve(multiply: Any, right: Vector) -> Any:
        conj: Any = optax.tree.conj
        return conj(solve(lambda vector: conj(multiply(conj(vector))), conj(right)))

    solved = jax.lax.custom_linear_solve(scaled_hessian, right, solve, transposed_solve)
    return vectors.times(moves, problem.project(point, solved))


def _regularized_solve(
    multiply: Callable[[Vector], Vector],
    precondition: Callable[[Vector], Vector],
    shift: Array,
    right: Vector,
    converged: Array,
) -> Vector:
    """Conjugate gradients on the shifted matrix. It gives NaN if it fails."""
    length = vectors.norm(right)
    unit = vectors.divided(right, jnp.where(length == 0, 1, length))

    def refine(_: int, carry: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        solved, residual = carry
        correction, _ = jax.scipy.sparse.linalg.cg(
            lambda vector: vectors.add(multiply(vector), shift, vector),
            residual,
            tol=0,
            atol=_SHIFT_FACTOR * epsilon(right),
            M=precondition,
        )
        solved = vectors.add(solved, 1, correction)
        return solved, vectors.add(unit, -1, multiply(solved))

    start = vectors.times(0, unit), vectors.times(converged, unit)
    solved, residual = jax.lax.fori_loop(0, _REFINEMENTS, refine, start)
    is_right = converged & (vectors.norm(residual) <= _MOST_RESIDUAL)
    # A zero cotangent stays zero, so that a caller can mask out the solves that failed.
    solved = vectors.times(jnp.where(is_right, length, jnp.nan), solved)
    return optax.tree.where(length == 0, right, solved)  # type: ignore[return-value]
