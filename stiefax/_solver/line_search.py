"""A search along the Cayley curve for a point that meets the strong Wolfe conditions.

Optax's zoom search follows straight lines, returns a step length and not the point that
it evaluated, and takes twice as long to compile as the rest of the solver.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._solver import vectors
from stiefax._solver.problem import Position, Problem
from stiefax._solver.vectors import Vector

# The usual constants for quasi-Newton methods (Nocedal and Wright, section 3.1).
_SUFFICIENT_DECREASE, _CURVATURE = 1e-4, 0.9
# As in `optax.lbfgs`.
MOST_TRIALS = 20
# The longest step tried. Beyond it the Cayley curve barely moves, and its solve, whose
# condition number is 1 + 16²/4 here, becomes inaccurate.
_LONGEST_STEP = 16.0
# Until the minimum is bracketed, each trial is this many times as long as the last.
_GROWTH = 4.0
# An interpolated trial keeps this share of the bracket between itself and either end.
_SAFEGUARD = 0.1
# A scan tries three lengths, each 1/_GROWTH of the last, and each of them both ways.
SCAN_TRIALS = 6


class Proposal(NamedTuple):
    """A direction to search, in which a distance of 1 is tried first.

    Attributes:
      direction: leads downhill.
      slope: of the loss along it.
      noise: the rounding error of the loss. Within it, slopes decide alone, as in the
        approximate Wolfe conditions of Hager and Zhang (2005).
      most_trials: up to `MOST_TRIALS`.
      is_scan: whether to look both ways instead, for a fall beyond slope and noise.
    """

    direction: Vector
    slope: Array
    noise: Array
    most_trials: Array
    is_scan: Array


class _Sample(NamedTuple):
    """The loss's rise from the start, and its slope, at a distance along the curve."""

    distance: Array
    rise: Array
    slope: Array


class _Search(NamedTuple):
    near: _Sample  # The best acceptable sample that still leads downhill.
    far: _Sample  # The nearest sample beyond the minimum, or infinitely far.
    best: Position
    best_distance: Array
    distance: Array  # Of the next trial.
    trials: Array
    done: Array


def search(
    problem: Problem, here: Position, proposal: Proposal
) -> tuple[Position, Array, Array]:
    """The position found, its distance, and the trials made. A failure gives `here`."""
    direction, slope, noise, most_trials, is_scan = proposal
    lengths = vectors.leaf_norms(direction)
    longest_leaf = jnp.max(lengths, where=problem.is_constrained(direction), initial=0)
    longest = (_LONGEST_STEP / longest_leaf).astype(slope.dtype)

    def try_next(state: _Search) -> _Search:
        point, velocity = problem.move(here.point, direction, state.distance)
        there = problem.evaluate(point)
        new = _Sample(
            state.distance,
            there.value - here.value,
            vectors.dot(there.gradient, velocity).astype(slope.dtype),
        )
        decreased = new.rise <= _SUFFICIENT_DECREASE * new.distance * slope
        decreased |= (new.rise <= noise) & (new.slope <= -_CURVATURE * slope)
        decreased &= new.rise <= state.near.rise + noise
        is_lower = new.rise < -noise - jnp.abs(new.distance * slope)
        decreased = jnp.where(is_scan, is_lower, decreased)
        decreased &= jnp.isfinite(new.rise) & jnp.isfinite(new.slope)
        is_flat = is_scan | (jnp.abs(new.slope) <= -_CURVATURE * slope)
        is_near = decreased & (new.slope < 0)
        near, far = vectors.where(is_near, (new, state.far), (state.near, new))
        scanned = -new.distance / jnp.where(new.distance > 0, 1, _GROWTH)
        bracketed = jnp.minimum(_next_distance(near, far, noise), longest)
        return _Search(
            near,
            far,
            vectors.where(decreased, there, state.best),
            jnp.where(decreased, new.distance, state.best_distance),
            jnp.where(is_scan, scanned, bracketed),
            state.trials + 1,
            (decreased & is_flat) | (is_near & (new.distance >= longest)),
        )

    def unfinished(state: _Search) -> Array:
        return ~state.done & (state.trials < most_trials)

    zero = jnp.zeros_like(slope)
    near, far = _Sample(zero, zero, slope), _Sample(zero + jnp.inf, zero, zero)
    done = ~(slope < 0) & ~is_scan
    start = _Search(near, far, here, zero, jnp.minimum(1, longest), jnp.int32(0), done)
    state = jax.lax.while_loop(unfinished, try_next, start)
    return state.best, state.best_distance, state.trials


def _next_distance(near: _Sample, far: _Sample, noise: Array) -> Array:
    """The minimum of a parabola within the bracket, or else a longer step."""
    width, rise = far.distance - near.distance, far.rise - near.rise
    from_values = near.slope * width / (2 * (near.slope * width - rise))
    from_slopes = near.slope / (near.slope - far.slope)
    share = jnp.where(rise <= noise, from_slopes, from_values)
    # Bisect towards a far end where the loss is not finite, once a step has succeeded.
    fallback = jnp.where(near.distance > 0, 0.5, _SAFEGUARD)
    share = jnp.where(share > 0, jnp.clip(share, _SAFEGUARD, 1 - _SAFEGUARD), fallback)
    inside = near.distance + share * width
    return jnp.where(jnp.isinf(far.distance), _GROWTH * near.distance, inside)
