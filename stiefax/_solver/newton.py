"""Newton's method in a trust region, and its use as a search for a saddle.

A small gradient proves little, because a stiff direction makes gradients look small
that are large for a soft one. So Newton's method (Absil, Baker and Gallivan 2007) ends
only at a point that is stationary for its model: where that cannot fall by more than
the loss's rounding error. A tolerance replaces that test.

Conjugate gradients from the gradient never leave a symmetric subspace. So the search
for a saddle solves the same equations for a random vector, which is Lanczos's method
(Royer, O'Neill and Wright, arXiv 1803.02924).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from stiefax._solver import conjugate_gradients, line_search, model, noise, vectors
from stiefax._solver.conjugate_gradients import Iterate
from stiefax._solver.line_search import Proposal
from stiefax._solver.model import Model
from stiefax._solver.problem import Position, Problem, epsilon
from stiefax._solver.state import MAX_STEPS, Limits, Stage, State
from stiefax._solver.vectors import Vector

# κ of Absil, Baker and Gallivan: the residual falls by this factor, or quadratically.
_FORCING = 0.1
# Steps below the noise may follow the gradient's own rounding errors for ever. They get
# a tenth of the default steps.
_MOST_STEPS_BELOW_NOISE = MAX_STEPS // 10
# Along a negative eigenvector the residual cannot shrink. So once it is this short, any
# such vector had as little of the random start, which has about this probability.
_MISS_PROBABILITY = 0.01
# These three are judgements. A direction is flat if the shift makes up this share of
# its curvature. It is challenged if the shift could hide a fall of this many noises.
# The challenge then holds this much of the random vector, to reach other flat ones.
_FLAT_SHARE, HIDDEN_FALL, _RANDOM_SHARE = 1 / 16, 1000, 1 / 4


class Forecast(NamedTuple):
    """What the model said of a step, in its own units.

    Attributes:
      lengths: the model's unit for each entry.
      gain: of the step.
      length: of the step.
      slope: the gradient's norm before it.
      least_slope: the norm that rounding the point gives the gradient.
      is_solved: whether the point is stationary or, in the search, is no saddle.
      only_polishes: whether the step can lower the gradient alone, and not the loss.
    """

    lengths: Vector
    gain: Array
    length: Array
    slope: Array
    least_slope: Array
    is_solved: Array
    only_polishes: Array


def no_forecast(state: State) -> Forecast:
    zero, no = jnp.zeros_like(state.noise), jnp.array(False)
    lengths = [jnp.zeros_like(stack.real) for stack in state.flat]
    return Forecast(lengths, zero, zero, zero, zero, no, no)


def propose(
    problem: Problem, state: State, limits: Limits
) -> tuple[State, Proposal, Forecast]:
    here, rounding = state.here, epsilon(state.here.point)
    state = state.entering(Stage.SADDLE_SEARCH, limits.tolerates(here))
    is_search, quadratic = (
        state.stage == Stage.SADDLE_SEARCH,
        model.around(problem, here),
    )
    slope = vectors.norm(quadratic.gradient)
    # The search's shift covers the Hessian's rounding, which could look negative.
    errors = vectors.times(
        is_search * noise.SAFETY * quadratic.accuracy, quadratic.stiffness
    )
    quadratic = quadratic._replace(shift=vectors.add(errors, 1, quadratic.shift))
    random = problem.project(here.point, vectors.pattern(here.point, 0))

    def tests(iterate: Iterate) -> tuple[Array, Array]:
        """Whether the point has passed its test, and whether to stop iterating."""
        is_clear = (iterate.curvature > 0) & (
            iterate.residual_norm <= _MISS_PROBABILITY
        )
        newtons = _newton_tests(iterate, slope, rounding)
        return vectors.where(is_search, (is_clear, is_clear), newtons)

    right = vectors.where(is_search, random, vectors.times(-1, quadratic.gradient))
    radius = jnp.where(is_search, jnp.inf, state.radius)
    end = conjugate_gradients.solve(quadratic, right, radius, lambda x: tests(x)[1])
    is_solved, length = tests(end)[0], vectors.norm(end.step)
    only_polishes = is_solved & (end.whole_gain <= noise.NEGLIGIBLE_GAIN * rounding)

    # The loss cannot judge a step that gains less than the noise. Its value here is the
    # lowest of many roundings, so the next one must be allowed to round up.
    newtons = Proposal(
        end.step,
        jnp.minimum(vectors.dot(quadratic.gradient, end.step), -end.gain),
        _allowance(is_solved, rounding),
        jnp.where(only_polishes, 1, jnp.int32(line_search.MOST_TRIALS)),
        is_scan=jnp.array(False),
    )
    found = vectors.where(is_search, _away_from_saddle(quadratic, end, random), newtons)
    found = found._replace(
        direction=vectors.times(quadratic.lengths, found.direction),
        slope=found.slope * quadratic.loss_scale,
        noise=found.noise * quadratic.loss_scale,
    )
    state = state._replace(
        evaluations=state.evaluations + quadratic.evaluations + end.products,
        noise=rounding * quadratic.loss_scale,
        flat=_flat_step(quadratic, end, random, is_search & is_solved),
    )
    lengths = vectors.times(
        quadratic.lengths, [jnp.ones_like(x.real) for x in end.step]
    )
    numbers = end.gain, length, slope, _least_slope(quadratic)
    return state, found, Forecast(lengths, *numbers, is_solved, only_polishes)


def note(
    state: State, before: Position, forecast: Forecast, distance: Array, limits: Limits
) -> State:
    """After the line search: the next radius, and the next stage."""
    rounding, is_stationary = epsilon(before.point), forecast.is_solved
    loss_scale, allowance = state.noise / rounding, _allowance(is_stationary, rounding)
    slope = (
        vectors.norm(vectors.times(forecast.lengths, state.here.tangent)) / loss_scale
    )
    # The allowance in both terms keeps rounding errors from shrinking the radius.
    fall = (before.value - state.here.value) / loss_scale
    ratio = (fall + allowance) / (forecast.gain + allowance)
    ratio = jnp.where(forecast.only_polishes, slope < forecast.slope, ratio)

    # A gradient above its rounding enlarges the model's shift, which hides soft
    # directions. So it is reduced as far as it goes. A step longer than √ε may have
    # failed at that only because the valley bends, and a shorter one is tried.
    goes_on = (slope < forecast.slope) | (forecast.length > rounding**0.5)
    goes_on &= slope > forecast.least_slope
    has_gain = forecast.gain > noise.NEGLIGIBLE_GAIN * rounding
    goes_on |= jnp.where(is_stationary, ~forecast.only_polishes, has_gain)
    count = state.steps_below_noise + is_stationary
    is_tolerated = limits.tolerates(state.here)
    goes_on &= (count < _MOST_STEPS_BELOW_NOISE) & ~is_tolerated

    has_passed = jnp.where(limits.has_tolerance, is_tolerated, is_stationary)
    stage = jnp.where(has_passed, Stage.SADDLE_SEARCH, Stage.STUCK)
    verdict = jnp.where(forecast.is_solved, Stage.AT_MINIMUM, Stage.STUCK)
    is_search = state.stage == Stage.SADDLE_SEARCH
    stage = jnp.where(is_search, jnp.where(distance != 0, Stage.LBFGS, verdict), stage)
    radius = _next_radius(state.radius, forecast.length, distance, ratio)
    state = state._replace(steps_below_noise=count, radius=radius)
    return state.entering(stage, is_search | ~goes_on)


def _newton_tests(
    iterate: Iterate, slope: Array, rounding: float
) -> tuple[Array, Array]:
    """Whether the model is stationary, even beyond the radius, and whether to stop."""
    negligible = noise.NEGLIGIBLE_GAIN * rounding
    # The model errs more on a longer step, which is thus solved more roughly.
    share = jnp.minimum(jnp.sqrt(vectors.dot(iterate.step, iterate.step)), _FORCING)
    forced = jnp.maximum(share * slope, negligible)
    # The model's curvature is at least twice the slope, so a residual of this length
    # hides only a negligible gain.
    explored = jnp.sqrt(negligible) * jnp.sqrt(slope)
    wanted = jnp.maximum(jnp.minimum(forced, explored), negligible)
    is_stationary = (iterate.whole_gain <= rounding) & (iterate.residual_norm <= wanted)
    has_step = iterate.is_at_boundary | (iterate.residual_norm <= forced)
    return is_stationary, is_stationary | (has_step & (iterate.whole_gain > rounding))


def _allowance(is_stationary: Array, rounding: float) -> Array:
    return rounding * jnp.where(is_stationary, noise.SAFETY, 1 / noise.SAFETY)


def _away_from_saddle(quadratic: Model, end: Iterate, random: Vector) -> Proposal:
    """A step along negative curvature, or else a scan of the loss itself.

    Derivatives miss a fall where the Hessian is zero or NaN. The solution is dominated
    by the flattest directions, so the scan follows that if it is finite.
    """
    is_saddle, rounding = end.curvature <= 0, epsilon(random)
    flattest = vectors.where(jnp.isfinite(end.gain) & (end.gain > 0), end.step, random)
    direction = vectors.where(is_saddle, end.direction, flattest)
    length, along = vectors.norm(direction), vectors.dot(quadratic.gradient, direction)
    trials = jnp.where(is_saddle, line_search.MOST_TRIALS, line_search.SCAN_TRIALS)
    return Proposal(
        vectors.divided(direction, jnp.where(along > 0, -length, length)),
        # At a saddle the slope is zero, so the curvature's gain stands in for it.
        jnp.where(is_saddle, end.curvature / 2, 0) - jnp.abs(along) / length,
        jnp.where(is_saddle, rounding / noise.SAFETY, rounding),
        jnp.where(length > 0, trials, 0).astype(jnp.int32),
        is_scan=~is_saddle,
    )


def _flat_step(
    quadratic: Model, end: Iterate, random: Vector, is_wanted: Array
) -> Vector:
    """A step along which the shift σ could hide a fall, or else zero."""
    # Where H is flat, σ makes up much of the curvature of the solution u, and σu tells
    # σ's size there.
    part, rounding = vectors.times(quadratic.shift, end.step), epsilon(end.step)
    of_shift, squared = vectors.dot(part, end.step), vectors.dot(part, part)
    fall = vectors.dot(part, vectors.times(quadratic.shift, part)) / squared / 2
    is_wanted &= of_shift > _FLAT_SHARE * 2 * end.whole_gain
    is_wanted &= fall > HIDDEN_FALL * rounding
    # At this length of u, the shift hides that whole fall.
    step = vectors.times(jnp.sqrt(2 * fall / of_shift), end.step)
    step = vectors.add(step, _RANDOM_SHARE / vectors.norm(random), random)
    return [jnp.where(is_wanted, x, 0) for x in vectors.times(quadratic.lengths, step)]


def _least_slope(quadratic: Model) -> Array:
    """Rounding moves the point by up to ε times its size, and H makes that a slope."""
    sizes = vectors.divided(quadratic.point, quadratic.lengths)
    slope = 2 * vectors.norm(vectors.times(quadratic.stiffness, sizes))
    return epsilon(sizes) * jnp.maximum(slope, 1 / noise.SAFETY)


def _next_radius(radius: Array, length: Array, distance: Array, ratio: Array) -> Array:
    """The usual rule, with a line search for a rejection (Nocedal and Yuan 1998)."""
    longer = jnp.where(
        ratio > 3 / 4, 2 * jnp.maximum(radius, distance * length), radius
    )
    shorter = jnp.where(distance > 0, jnp.minimum(distance, 1 / 2), 1 / 4) * length
    is_accepted = (ratio >= 1 / 4) & (distance >= 1)
    return jnp.minimum(jnp.where(is_accepted, longer, shorter), 1)
