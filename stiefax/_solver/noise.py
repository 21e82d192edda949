"""The rounding error of a loss, below which no decrease can be seen."""

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._solver import vectors
from stiefax._solver.problem import Position, Problem, epsilon

# The loss is evaluated at this many points nearby, to see its rounding error.
SAMPLES = 3
# A move of this many machine epsilons makes every entry round afresh.
_NEARBY_EPSILONS = 4
# A bound on rounding errors is this many times those that were seen or expected. Three
# samples seldom miss the largest by more.
SAFETY = 4
# So a fall of one part in SAFETY of the noise is real. As much less again is ignored.
NEGLIGIBLE_GAIN = 1 / SAFETY**2


def expected(problem: Problem, here: Position) -> Array:
    """One rounding of the loss, plus what one rounding of the point does to it."""
    # A retraction's error spreads over its matrix, but a free entry is rounded alone.
    whole = vectors.leaf_norms(here.gradient) * vectors.leaf_norms(here.point)
    each = vectors.leaf_norms(vectors.times(here.gradient, here.point))
    sensitivity = jnp.where(problem.is_constrained(here.point), whole, each)
    return epsilon(here.point) * (jnp.abs(here.value) + jnp.sum(sensitivity))


def measured(problem: Problem, here: Position) -> Array:
    """The expected noise misses cancellation inside the loss, so this samples it."""
    relative = _NEARBY_EPSILONS * epsilon(here.point)

    def deviation(seed: Array) -> Array:
        change = vectors.times(vectors.pattern(here.point, seed), here.point)
        nearby = vectors.add(here.point, relative, change)
        linear = vectors.dot(here.gradient, vectors.add(nearby, -1, here.point))
        return jnp.abs(problem.loss(nearby) - here.value - linear)

    deviations = jax.lax.map(deviation, jnp.arange(SAMPLES))
    largest = jnp.max(deviations, where=jnp.isfinite(deviations), initial=0)
    # Below this, the loss and its gradient underflow.
    least = float(jnp.finfo(largest.dtype).tiny) / epsilon(here.point)
    return jnp.maximum(SAFETY * (expected(problem, here) + largest), least)
