"""Derivatives of a solution, by the implicit function theorem.

At a minimum the tangent gradient g(X, θ) is zero for all θ. So dX = −H⁻¹·∂g/∂θ·dθ,
where H is the Riemannian Hessian. The iterations that led there play no part.

If the loss has a symmetry, H is singular, and its pseudoinverse takes the place of H⁻¹.
That is the derivative of the nearest solution.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._base.trees import PyTree
from stiefax._solver import noise, scales, vectors
from stiefax._solver.problem import Position, Problem, epsilon
from stiefax._solver.vectors import Vector

# Along a symmetry of the loss, H has eigenvalues of either sign that are as large as
# the gradient, or as a rounding error. Up to this multiple of that, they count as zero.
_NULL_FACTOR = 16


@jax.custom_jvp
def attach(problem: Problem, found: Position, converged: Array) -> tuple[Vector, Array]:
    """The point and the value, now as differentiable functions of the problem's arrays.

    The derivatives are NaN if the solve has not converged.
    """
    return found.point, found.value


@attach.defjvp
def _attach_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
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
    """H⁺·right, for the tangent part of `right`."""
    constant = jax.lax.stop_gradient(problem)
    energy = noise.measured(constant, found) / epsilon(point)
    fixed_hessian, accuracy = constant.hessian(found.point)
    moves, _ = scales.equilibrate(constant, found.point, fixed_hessian, energy)
    # Leaves share the stiffest one's scale, so that "nearest" is meant in the plain
    # norm. Only one whose derivative would lose a third of its digits gets a scale of
    # its own.
    least = jnp.min(jnp.stack([jnp.min(move) for move in moves]))
    moves = [jnp.maximum(move * epsilon(point) ** (1 / 6), least) for move in moves]
    hessian, _ = problem.hessian(point)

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
    shift = _NULL_FACTOR * (slope + accuracy)

    def precondition(vector: Vector) -> Vector:
        if constant.preconditioner is None:
            return vector
        tangent = constant.project(found.point, vector)
        direction = constant.precondition(found.point, vectors.divided(tangent, moves))
        direction = vectors.times(energy, vectors.divided(direction, moves))
        return vectors.add(direction, 1, vectors.add(vector, -1, tangent))

    def solve(multiply: Callable[[Vector], Vector], right: Vector) -> Vector:
        return _pseudoinverse(multiply, precondition, shift, right, converged)

    right = vectors.times(moves, vectors.divided(right, energy))

    # JAX transposes complex vectors without conjugating, which would break the
    # symmetry.
    def transposed_solve(multiply: Any, right: Vector) -> Vector:
        conj: Any = optax.tree.conj
        return conj(solve(lambda vector: conj(multiply(conj(vector))), conj(right)))

    solved = jax.lax.custom_linear_solve(scaled_hessian, right, solve, transposed_solve)
    return vectors.times(moves, problem.project(point, solved))


def _pseudoinverse(
    multiply: Callable[[Vector], Vector],
    precondition: Callable[[Vector], Vector],
    shift: Array,
    right: Vector,
    converged: Array,
) -> Vector:
    """Projects onto the range of H, solves, and projects again.

    Conjugate gradients on Hy = Hv stay in the range, so they give the projection y of
    v. They run on H plus the shift, and once more on what is left, which squares that
    bias.
    """

    def stage(vector: Vector, projects: Array) -> tuple[Vector, None]:
        length = vectors.norm(vector)
        unit = vectors.divided(vector, jnp.where(length == 0, 1, length))

        def refine(_: int, solved: Vector) -> Vector:
            left = vectors.add(unit, -1, solved)
            image = multiply(vectors.where(projects, left, solved))
            # A projection stops before it resolves the eigenvalues that count as zero.
            null_image = shift * (vectors.norm(left) + epsilon(unit))
            correction, _ = jax.scipy.sparse.linalg.cg(
                lambda vector: vectors.add(multiply(vector), shift, vector),
                vectors.where(projects, image, vectors.add(unit, -1, image)),
                tol=0,
                atol=jnp.where(projects, null_image, noise.MARGIN * epsilon(unit)),
                # A preconditioner would make the projection oblique.
                M=lambda vector: vectors.where(projects, vector, precondition(vector)),
            )
            return vectors.add(solved, 1, correction)

        solved = jax.lax.fori_loop(0, 2, refine, vectors.times(0, unit))
        return vectors.times(length, solved), None

    start = vectors.where(converged, right, vectors.times(0, right))
    solved, _ = jax.lax.scan(stage, start, jnp.array([True, False, True]))
    # A zero cotangent stays zero, so that a caller can mask out the solves that failed.
    is_known = converged | (vectors.norm(right) == 0)
    return vectors.times(jnp.where(is_known, 1, jnp.nan), solved)
