"""Newton's method in a trust region (Absil, Baker and Gallivan 2007).

A small gradient proves little, because a stiff direction makes gradients look small
that are large for a soft one. So this ends only when its model is level: when that
cannot fall by more than the loss's rounding error. A tolerance replaces that test.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._solver import conjugate_gradients, line_search, model, noise, vectors
from stiefax._solver.conjugate_gradients import Iterate
from stiefax._solver.model import Model
from stiefax._solver.problem import Problem, epsilon
from stiefax._solver.progress import Limits, Progress
from stiefax._solver.quasi_newton import CRAWLING_STEPS

# κ of Absil, Baker and Gallivan: the residual falls by this factor, or quadratically.
_FORCING = 0.1


class Outcome(NamedTuple):
    """`has_ended` is false if the steps ran out, and `is_stationary` if it is stuck."""

    progress: Progress
    has_ended: Array
    is_stationary: Array


def run(problem: Problem, start: Progress, limits: Limits, is_wanted: Array) -> Outcome:
    def step(last: Outcome) -> Outcome:
        progress, has_ended, is_level = _step(problem, last.progress)
        is_tolerated = limits.tolerates(progress.here)
        is_stationary = jnp.where(limits.has_tolerance, is_tolerated, is_level)
        return Outcome(progress, has_ended | is_tolerated, is_stationary)

    def goes_on(last: Outcome) -> Array:
        return is_wanted & ~last.has_ended & limits.allow_a_step(last.progress)

    is_tolerated = is_wanted & limits.tolerates(start.here)
    return jax.lax.while_loop(goes_on, step, Outcome(start, is_tolerated, is_tolerated))


def _step(problem: Problem, progress: Progress) -> Outcome:
    here, radius = progress.here, progress.state.reach
    quadratic, rounding = model.around(problem, here), epsilon(here.point)
    newton, is_level = _newton_step(quadratic, radius)
    length, negligible = vectors.norm(newton.step), noise.NEGLIGIBLE * rounding
    # Such a step cannot lower the loss, but it may still lower the gradient.
    only_polishes = is_level & (newton.whole_gain <= negligible)

    # The loss cannot judge a step that gains less than the noise. Its value here is the
    # lowest of many roundings, so the next one must be allowed to round up.
    allowance = rounding * jnp.where(is_level, noise.MARGIN, 1 / noise.MARGIN)
    there, distance, trials = line_search.search(
        problem,
        here,
        vectors.times(quadratic.lengths, newton.step),
        jnp.minimum(vectors.dot(quadratic.gradient, newton.step), -newton.gain)
        * quadratic.loss_scale,
        allowance * quadratic.loss_scale,
        jnp.where(only_polishes, 1, line_search.MOST_TRIALS),
    )
    fall = (here.value - there.value) / quadratic.loss_scale
    old_slope, slope = (
        vectors.norm(vectors.times(quadratic.lengths, x.tangent)) / quadratic.loss_scale
        for x in (here, there)
    )
    # The allowance in both terms keeps rounding errors from shrinking the radius.
    ratio = (fall + allowance) / (newton.gain + allowance)
    ratio = jnp.where(only_polishes, slope < old_slope, ratio)

    # A gradient above its rounding enlarges the model's shift, which hides soft
    # directions. So it is reduced as far as it goes. A step longer than √ε may have
    # failed at that only because the valley bends, and a shorter one is tried.
    goes_on = (slope < old_slope) | (length > rounding**0.5)
    goes_on &= slope > _least_slope(quadratic)
    goes_on |= jnp.where(is_level, ~only_polishes, newton.gain > negligible)
    # Steps below the noise may follow the gradient's own rounding errors for ever.
    slow_steps = progress.state.slow_steps + is_level
    goes_on &= slow_steps < CRAWLING_STEPS // 2

    radius = _next_radius(radius, length, distance, ratio).astype(radius.dtype)
    progress = progress.with_state(slow_steps=slow_steps, reach=radius)
    progress = progress.having_spent(quadratic.evaluations + newton.products)
    return Outcome(progress.moved_to(there, trials), ~goes_on, is_level)


def _newton_step(quadratic: Model, radius: Array) -> tuple[Iterate, Array]:
    """The step within the radius, and whether the model is level, even beyond that."""
    rounding, slope = epsilon(quadratic.point), vectors.norm(quadratic.gradient)
    negligible = noise.NEGLIGIBLE * rounding
    # The model's curvature is at least twice the slope, so a residual of this length
    # hides only a negligible gain.
    explored = jnp.sqrt(negligible) * jnp.sqrt(slope)

    def forced(state: Iterate) -> Array:
        """The model errs more on a longer step, which is thus solved more roughly."""
        share = jnp.minimum(jnp.sqrt(vectors.dot(state.step, state.step)), _FORCING)
        return jnp.maximum(share * slope, negligible)

    def is_level(state: Iterate) -> Array:
        wanted = jnp.maximum(jnp.minimum(forced(state), explored), negligible)
        return (state.whole_gain <= rounding) & (state.residual_norm <= wanted)

    def is_enough(state: Iterate) -> Array:
        has_step = state.is_at_boundary | (state.residual_norm <= forced(state))
        return is_level(state) | (has_step & (state.whole_gain > rounding))

    downhill = vectors.times(-1, quadratic.gradient)
    end = conjugate_gradients.solve(quadratic, downhill, radius, is_enough)
    return end, is_level(end)


def _least_slope(quadratic: Model) -> Array:
    """Rounding moves the point by up to ε times its size, and H makes that a slope."""
    sizes = vectors.divided(quadratic.point, quadratic.lengths)
    slope = 2 * vectors.norm(vectors.times(quadratic.stiffness, sizes))
    return epsilon(sizes) * jnp.maximum(slope, 1 / noise.MARGIN)


def _next_radius(radius: Array, length: Array, distance: Array, ratio: Array) -> Array:
    """The usual rule, with a line search for a rejection (Nocedal and Yuan 1998)."""
    longer = jnp.where(
        ratio > 3 / 4, 2 * jnp.maximum(radius, distance * length), radius
    )
    shorter = jnp.where(distance > 0, jnp.minimum(distance, 1 / 2), 1 / 4) * length
    return jnp.minimum(
        jnp.where((ratio >= 1 / 4) & (distance >= 1), longer, shorter), 1
    )
