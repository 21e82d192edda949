"""The test of convergence: can the loss still fall by more than its rounding error?

A small gradient does not answer that, because a stiff direction makes gradients look
small that are large for a soft one. So the test uses only what it measures at the final
point. It measures the rounding error ν of the loss, and then minimises the quadratic
model gᵀd + ½dᵀHd by conjugate gradients. If the model falls by more than ν, the point
has not converged, and the model's minimiser is a good step to take.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._solver import vectors
from stiefax._solver.problem import Position, Problem, epsilon
from stiefax._solver.vectors import Vector

# The loss is evaluated at this many points nearby, to see its rounding error.
_NOISE_SAMPLES = 3
# Each entry is moved by about this many machine epsilons, so that it rounds afresh.
# The noise is then this many times the largest error seen, to cover the unseen ones.
_NOISE_EPSILONS = 4
# Each round of equilibration halves the logarithm of the mismatch between the leaves'
# scales. Four rounds take a mismatch of 1e12 to about 5.
_EQUILIBRATION_ROUNDS = 4
# One Hessian product can make an entry look this many times softer than it is, once in
# a hundred. Only an entry that looks softer still gets a scale of its own.
_ENTRY_SCATTER = 100.0
# A gain of this share of the expected noise is negligible. The expected noise counts a
# loss twice or more, so this is under half a rounding of it.
_NEGLIGIBLE_SHARE = 1 / 8
# Once the test has failed, the Newton step is refined to this relative residual.
_NEWTON_RESIDUAL = 1e-3
# A Newton step of more than this share of a leaf's size is worth trying, even if the
# loss is too coarse to show the gain.
_LONG_STEP = 1e-2
# In exact arithmetic conjugate gradients end after as many products as there are
# unknowns. SciPy allows ten times that for rounding. The cap bounds one test's cost.
_PRODUCTS_PER_UNKNOWN, _MOST_PRODUCTS = 10, 2000


class Verdict(NamedTuple):
    """What the test found.

    Attributes:
      passed: the loss can fall only by a negligible share of `noise`, though perhaps
        by a long step, as along a symmetry.
      clear: the loss cannot fall by more than `noise`, and the Newton step is short.
      direction: the Newton step, or a direction of negative curvature.
      noise: the rounding error ν of the loss.
      evaluations: how many losses and Hessian products the test computed.
    """

    passed: Array
    clear: Array
    direction: Vector
    noise: Array
    evaluations: Array


class Scales(NamedTuple):
    """For each entry, a move whose curvature changes the loss by about `energy`."""

    moves: Vector
    energy: Array
    products: int

    def inverse_hessian(self, vector: Vector) -> Vector:
        """The diagonal approximation of (H/energy)⁻¹."""
        return vectors.times(self.moves, vectors.times(self.moves, vector))


def expected_noise(here: Position) -> Array:
    """One rounding of the loss, plus what one rounding of the point does to it."""
    sensitivity = vectors.leaf_norms(here.gradient) * vectors.leaf_norms(here.point)
    return epsilon(here.point) * (jnp.abs(here.value) + jnp.sum(sensitivity))


def measured_noise(problem: Problem, here: Position) -> Array:
    """The expected noise misses cancellation inside the loss, so this samples it."""
    relative = _NOISE_EPSILONS * epsilon(here.point)

    def deviation(seed: Array) -> Array:
        change = vectors.times(vectors.pattern(here.point, seed), here.point)
        nearby = vectors.add(here.point, relative, change)
        linear = vectors.dot(here.gradient, vectors.add(nearby, -1, here.point))
        return jnp.abs(problem.loss(nearby) - here.value - linear)

    deviations = jax.lax.map(deviation, jnp.arange(_NOISE_SAMPLES))
    largest = jnp.max(deviations, where=jnp.isfinite(deviations), initial=0)
    # Below this, the loss and its gradient underflow.
    least = float(jnp.finfo(largest.dtype).tiny) / epsilon(here.point)
    return jnp.maximum(_NOISE_EPSILONS * (expected_noise(here) + largest), least)


def equilibrate(
    problem: Problem, point: Vector, hessian: Callable[[Vector], Vector], energy: Array
) -> Scales:
    """Finds each leaf's own scale, by Ruiz's equilibration of the Hessian's blocks."""
    sizes, rounding = problem.sizes(point), epsilon(point)
    counts = jnp.concatenate([jnp.full(len(x), max(x[0].size, 1)) for x in point])
    root_counts = jnp.sqrt(counts).astype(sizes.dtype)

    def refine(seed: Array, carry: tuple[Array, Vector]) -> tuple[Array, Vector]:
        moves, _ = carry
        probe = problem.project(point, vectors.pattern(point, seed))
        entry_moves = vectors.spread(moves / root_counts, point)
        image = vectors.divided(hessian(vectors.times(entry_moves, probe)), energy)
        stiffness = moves * vectors.leaf_norms(image)
        # A leaf without curvature gets a larger move in every round.
        return moves * jax.lax.rsqrt(
            jnp.where(stiffness > 0, stiffness, rounding)
        ), image

    rounds = _EQUILIBRATION_ROUNDS if len(sizes) > 1 else 1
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
    return Scales(list(map(of_entries, *each)), energy, rounds)


def _denoised(
    problem: Problem, point: Vector, gradient: Vector, scales: Scales
) -> Vector:
    """The gradient without the rounding errors that no step could reduce.

    Those are its normal part and, for a loss of a tall matrix's span, its skew part XA.
    Rounding X changes the gradient by ε times the leaf's curvature, and the skew part
    gets its share of that. One within twice its share is dropped.
    """
    skew_part, rest = problem.split(point, gradient)
    norms = vectors.spread(vectors.leaf_norms(skew_part), point)
    for index, stack in enumerate(point):
        if problem.constrained[index]:
            short, long = sorted(stack.shape[-2:])
            share = (short < long) * 2 * epsilon(point) * (short / long) ** 0.5
            is_noise = norms[index] * scales.moves[index] ** 2 <= share
            skew_part[index] = jnp.where(is_noise, 0, skew_part[index])
    return vectors.add(skew_part, 1, rest)


class _Newton(NamedTuple):
    """The state of conjugate gradients. The loss is in units of `Scales.energy`."""

    step: Vector
    residual: Vector
    search: Vector
    residual_product: Array
    gain: Array
    products: Array
    is_flat: Array


def test(problem: Problem, here: Position, tangent: Vector) -> Verdict:
    """Judges a point whose tangent gradient is near the level of rounding."""
    point, rounding = here.point, epsilon(here.point)
    noise = measured_noise(problem, here)
    hessian = problem.hessian(point)
    # With this unit of energy, the noise ν is one machine epsilon.
    scales = equilibrate(problem, point, hessian, noise / rounding)
    gradient = _denoised(
        problem, point, vectors.divided(tangent, scales.energy), scales
    )

    # The model is trusted within a radius: a leaf's size or, for a free leaf that may
    # be far smaller than it should be, its move. The Hessian is shifted by ν/radius²,
    # so a direction without curvature, such as a symmetry, gains only what its slope
    # gives.
    radii = [
        size if constrained else jnp.maximum(size, move)
        for size, move, constrained in zip(
            vectors.spread(problem.sizes(point), point),
            scales.moves,
            problem.constrained,
            strict=True,
        )
    ]

    def slope_of(vector: Vector) -> Array:
        """The most that a gradient gains within the radius, without curvature."""
        return vectors.norm(vectors.times(radii, vector))

    def length_of(vector: Vector) -> Array:
        return vectors.norm(vectors.divided(vector, radii))

    def precondition(residual: Vector) -> Vector:
        if problem.preconditioner is None:
            return problem.project(point, scales.inverse_hessian(residual))
        return problem.precondition(point, residual)

    first_slope = slope_of(gradient)
    # Noise beyond the expected one shows in the gradient too, so it is not explored.
    expected = expected_noise(here)
    excess = jnp.maximum(noise - 2 * _NOISE_EPSILONS * expected, 0)
    negligible = (_NEGLIGIBLE_SHARE * expected + excess) / scales.energy

    def advance(state: _Newton) -> _Newton:
        preconditioned = precondition(state.residual)
        product = vectors.dot(state.residual, preconditioned)
        search = vectors.add(
            preconditioned, product / state.residual_product, state.search
        )
        # A direction of length 1 keeps the Hessian's product in range.
        unit = vectors.divided(search, length_of(search))
        shift = vectors.divided(vectors.divided(unit, radii), radii)
        image = vectors.divided(hessian(unit), scales.energy)
        image = vectors.add(image, 2 * rounding, shift)
        curvature, slope = vectors.dot(unit, image), vectors.dot(unit, state.residual)

        # Without positive curvature, go to the edge of the radius. Along a symmetry, a
        # point that is not quite stationary has a curvature as large as its gradient,
        # so only negative curvature beyond that shows a saddle.
        is_flat = ~(curvature > 0)
        distance = jnp.where(is_flat, jnp.sign(slope), slope / curvature)
        saddle_gain = jnp.maximum(-curvature - 4 * first_slope, 0) / 2
        gain = jnp.where(is_flat, jnp.abs(slope) + saddle_gain, distance * slope / 2)
        is_taken = ~is_flat | (gain > negligible)
        return _Newton(
            vectors.add(state.step, jnp.where(is_taken, distance, 0), unit),
            vectors.add(state.residual, -distance, image),
            search,
            product,
            state.gain + gain,
            state.products + 1,
            is_flat,
        )

    def is_explored(state: _Newton) -> Array:
        refined = jnp.where(state.gain > rounding, _NEWTON_RESIDUAL * first_slope, 0)
        return state.is_flat | (
            slope_of(state.residual) <= jnp.maximum(negligible, refined)
        )

    unknowns = sum(stack.size * (1 + jnp.iscomplexobj(stack)) for stack in point)
    most = min(_PRODUCTS_PER_UNKNOWN * unknowns, _MOST_PRODUCTS)
    zeros, zero = vectors.times(0, gradient), jnp.zeros_like(first_slope)
    descent = vectors.times(-1, gradient)
    state = jax.lax.while_loop(
        lambda state: ~is_explored(state) & (state.products < most),
        advance,
        _Newton(zeros, descent, zeros, zero + 1, zero, jnp.int32(0), jnp.array(False)),
    )
    is_short = length_of(state.step) <= _LONG_STEP
    return Verdict(
        is_explored(state) & (state.gain <= negligible),
        is_explored(state) & (state.gain <= rounding) & is_short,
        state.step,
        noise,
        _NOISE_SAMPLES + 1 + scales.products + state.products,
    )
