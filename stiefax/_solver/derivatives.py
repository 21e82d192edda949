"""Derivatives of a solution, by the implicit function theorem.

At a minimum the tangent gradient g(X, θ) is zero for all θ. So dX = −H⁻¹·∂g/∂θ·dθ,
where H is the Riemannian Hessian. The iterations that led there play no part.

If the loss has a symmetry, H is singular, and its pseudoinverse takes the place of H⁻¹.
That is the derivative of the nearest solution. A curvature that is only too small for
the dtype looks the same, but then the equations are not met, and the result is NaN.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from stiefax._base.trees import PyTree
from stiefax._solver import noise, scales, vectors
from stiefax._solver.problem import Position, Problem, epsilon
from stiefax._solver.vectors import Vector

# The relative error that a derivative may have.
_ACCURACY = 0.01
# The shift, in units of a symmetry's eigenvalues. Refining squares their share to 0.4%.
_SHIFT = 16
Map = Callable[[Vector], Vector]


@jax.custom_jvp
def attach(problem: Problem, found: Position, converged: Array) -> tuple[Vector, Array]:
    """The point and the value, now as differentiable functions of the problem's arrays.

    The derivatives are NaN if the solve has not converged.
    """
    return found.point, found.value


@functools.partial(attach.defjvp, symbolic_zeros=True)
def _attach_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    problem, found, converged = primals
    # Calling the function itself gives the higher derivatives.
    point, value = attach(problem, found, converged)
    arrays, structure = jax.tree.flatten(problem)
    changes = jax.tree.leaves(tangents[0])
    varied = [i for i, each in enumerate(changes) if not isinstance(each, SymbolicZero)]

    def at_fixed_point(*values: Array) -> tuple[Array, Vector]:
        given = dict(zip(varied, values, strict=True))
        leaves = [given.get(index, array) for index, array in enumerate(arrays)]
        here = jax.tree.unflatten(structure, leaves).evaluate(point)
        return here.value, here.tangent

    inputs = [jnp.asarray(arrays[index]) for index in varied]
    _, derivative = jax.linearize(at_fixed_point, *inputs)
    value_change, gradient_change = derivative(*(changes[index] for index in varied))
    probe = jax.lax.stop_gradient(derivative(*vectors.pattern(inputs, 0))[1])
    point_change = _solve_hessian(
        problem, point, found, converged, gradient_change, probe
    )
    # The gradient is zero, so the point's move does not change the value.
    value_change *= jnp.where(converged, 1, jnp.nan)
    return (point, value), (vectors.times(-1, point_change), value_change)


def _solve_hessian(
    problem: Problem,
    point: Vector,
    found: Position,
    converged: Array,
    right: Vector,
    probe: Vector,
) -> Vector:
    """H⁺·right, for its tangent part. `probe` is ∂g/∂θ·dθ for a random dθ."""
    constant = jax.lax.stop_gradient(problem)
    loss_scale = noise.measured(constant, found) / epsilon(point)
    fixed_hessian, accuracy = constant.hessian(found.point)
    moves, _ = scales.equilibrate(constant, found.point, fixed_hessian, loss_scale)
    # Leaves share the stiffest one's scale, so that "nearest" is meant in the plain
    # norm. Only one whose derivative would lose a third of its digits gets a scale of
    # its own.
    least = jnp.min(jnp.stack([jnp.min(move) for move in moves]))
    moves = [jnp.maximum(move * epsilon(point) ** (1 / 6), least) for move in moves]
    hessian, _ = problem.hessian(point)

    def scaled(gradient: Vector) -> Vector:
        return vectors.times(moves, vectors.divided(gradient, loss_scale))

    # In the variables dX/moves, the scaled Hessian has a norm of about 1. The identity
    # on the normal space makes it invertible.
    def scaled_hessian(vector: Vector) -> Vector:
        tangent = problem.project(point, vector)
        image = scaled(hessian(vectors.times(moves, tangent)))
        return vectors.add(image, 1, vectors.add(vector, -1, tangent))

    def precondition(vector: Vector) -> Vector:
        if constant.preconditioner is None:
            return vector
        tangent = constant.project(found.point, vector)
        direction = constant.precondition(found.point, vectors.divided(tangent, moves))
        direction = vectors.times(loss_scale, vectors.divided(direction, moves))
        return vectors.add(direction, 1, vectors.add(vector, -1, tangent))

    # Along a symmetry, H has eigenvalues of either sign that are as large as the
    # gradient, or as a rounding error. Beside the shift they have to be negligible.
    slopes = vectors.leaf_norms(scaled(found.tangent)) * vectors.leaf_norms(moves)
    slope = jnp.max(slopes / constant.sizes(found.point))
    solver = _Solver(precondition, _SHIFT * (slope + accuracy), converged)

    def solve(multiply: Map, right: Vector) -> Vector:
        return solver.checked(multiply, [right])

    # JAX transposes complex vectors without conjugating, which would break the
    # symmetry. A cotangent may point along a symmetry, and then no solution meets its
    # equations. So it is enough if the probe's are met.
    def transposed_solve(multiply: Map, right: Vector) -> Vector:
        conjugate = vectors.conjugate
        sides = [conjugate(right), scaled(probe)]
        return conjugate(
            solver.checked(lambda x: conjugate(multiply(conjugate(x))), sides)
        )

    solved = jax.lax.custom_linear_solve(
        scaled_hessian, scaled(right), solve, transposed_solve
    )
    return vectors.times(moves, problem.project(point, solved))


class _Solver(NamedTuple):
    precondition: Map
    shift: Array
    converged: Array

    def checked(self, multiply: Map, sides: list[Vector]) -> Vector:
        """H⁺ times the first right side, or NaN unless one of them is solved well."""

        def refined(right: Vector) -> tuple[Vector, Array]:
            def advance(solved: Vector, _: None) -> tuple[Vector, tuple[Array, ...]]:
                left = vectors.add(right, -1, multiply(solved))
                correction = self.pseudoinverse(multiply, left)
                norms = vectors.norm(left), vectors.norm(correction)
                return vectors.add(solved, 1, correction), norms

            zeros = vectors.times(0, right)
            solved, (left, (length, error)) = jax.lax.scan(advance, zeros, length=2)
            # A curvature near the shift shows in the error, and one far below it in
            # what is left of the right side.
            is_met = (error <= _ACCURACY * length) & (left[1] <= self.shift * length)
            return solved, is_met & (length > 0)

        stacked = jax.tree.map(
            lambda *x: jnp.where(self.converged, jnp.stack(x), 0), *sides
        )
        solved, is_met = jax.lax.map(refined, stacked)
        # A zero cotangent stays zero, so a caller can mask out the solves that failed.
        is_known = jnp.any(is_met) | (vectors.norm(sides[0]) == 0)
        return vectors.times(jnp.where(is_known, 1, jnp.nan), [x[0] for x in solved])

    def pseudoinverse(self, multiply: Map, right: Vector) -> Vector:
        """Projects onto the range of H, solves, and projects again.

        Conjugate gradients on Hy = Hv stay in the range, so they give the projection y
        of v. They run on H plus the shift, and once more on what is left, which squares
        that bias.
        """

        def stage(vector: Vector, projects: Array) -> tuple[Vector, None]:
            length = vectors.norm(vector)
            unit = vectors.divided(vector, jnp.where(length == 0, 1, length))

            def refine(_: int, solved: Vector) -> Vector:
                left = vectors.add(unit, -1, solved)
                image = multiply(vectors.where(projects, left, solved))
                # A projection stops before it resolves eigenvalues that count as zero.
                null_image = self.shift * (vectors.norm(left) + epsilon(unit))
                correction, _ = jax.scipy.sparse.linalg.cg(
                    lambda vector: vectors.add(multiply(vector), self.shift, vector),
                    vectors.where(projects, image, vectors.add(unit, -1, image)),
                    tol=0,
                    atol=jnp.where(projects, null_image, noise.SAFETY * epsilon(unit)),
                    # A preconditioner would make the projection oblique.
                    M=lambda x: vectors.where(projects, x, self.precondition(x)),
                )
                return vectors.add(solved, 1, correction)

            solved = jax.lax.fori_loop(0, 2, refine, vectors.times(0, unit))
            return vectors.times(length, solved), None

        return jax.lax.scan(stage, right, jnp.array([True, False, True]))[0]
