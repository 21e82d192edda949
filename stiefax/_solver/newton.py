"""The two second-order steps: Newton's in a trust region, and one down from a saddle.

Both come from conjugate gradients on the same model. Newton's step starts them from the
gradient. That never leaves a symmetric subspace, so the search for a saddle starts them
from a random vector instead, which makes them Lanczos's method (Royer, O'Neill and
Wright, arXiv 1803.02924).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from stiefax._solver import conjugate_gradients, model, noise, vectors
from stiefax._solver.conjugate_gradients import Iterate
from stiefax._solver.problem import Position, Problem, epsilon
from stiefax._solver.vectors import Vector

# κ of Absil, Baker and Gallivan: the residual falls by this factor, or quadratically.
_FORCING = 0.1
# Along a negative eigenvector the residual cannot shrink. So once it is this short, any
# such vector had as little of the random start, which has about this probability.
_MISS_PROBABILITY = 0.01


class Proposal(NamedTuple):
    """A second-order step.

    Attributes:
      step: in the units of the parameters.
      gain: the fall of the loss that the model predicts for it.
      length: its length in the model's units.
      is_final: whether the model has no fall beyond the noise, or no saddle.
      only_polishes: whether its fall is even negligible. The step may still lower the
        gradient.
      noise: the rounding error of the loss.
      least_slope: the `Outcome.slope` that no step can be expected to get below.
      lengths: the model's units.
      evaluations: how many losses and Hessian products were computed.
    """

    step: Vector
    gain: Array
    length: Array
    is_final: Array
    only_polishes: Array
    noise: Array
    least_slope: Array
    lengths: Vector
    evaluations: Array


class Outcome(NamedTuple):
    """What a line search made of a proposal.

    Attributes:
      distance: in units of the proposed step, or 0 if the search failed.
      ratio: of the actual fall to the predicted one.
      slope: the most that the new gradient gains within the model's lengths.
      is_flatter: whether that is less than before.
      trials: how many points were evaluated.
    """

    distance: Array
    ratio: Array
    slope: Array
    is_flatter: Array
    trials: Array


def propose(
    problem: Problem,
    here: Position,
    tangent: Vector,
    radius: Array,
    seeks_saddle: Array,
) -> Proposal:
    quadratic = model.around(problem, here, tangent, doubt=seeks_saddle)
    rounding, slope = epsilon(tangent), vectors.norm(quadratic.gradient)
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
        is_done = is_level(state) | (has_step & (state.whole_gain > rounding))
        return jnp.where(
            seeks_saddle, state.residual_norm <= _MISS_PROBABILITY, is_done
        )

    random = problem.project(here.point, vectors.pattern(here.point, 0))
    right = vectors.where(seeks_saddle, random, vectors.times(-1, quadratic.gradient))
    end = conjugate_gradients.solve(quadratic, right, radius, is_enough)

    along = vectors.dot(quadratic.gradient, end.direction)
    downhill = vectors.times(jnp.where(along > 0, -1, 1), end.direction)
    step = vectors.where(seeks_saddle, downhill, end.step)
    gain = jnp.where(seeks_saddle, jnp.abs(along) - end.curvature / 2, end.gain)
    return Proposal(
        vectors.times(quadratic.lengths, step),
        gain * quadratic.energy,
        vectors.norm(step),
        jnp.where(seeks_saddle, end.curvature > 0, is_level(end)),
        ~seeks_saddle & is_level(end) & (end.whole_gain <= negligible),
        rounding * quadratic.energy,
        jnp.maximum(quadratic.least_slope, rounding / noise.MARGIN) * quadratic.energy,
        quadratic.lengths,
        quadratic.evaluations + end.products,
    )


def next_radius(radius: Array, proposal: Proposal, outcome: Outcome) -> Array:
    """The usual rule, with a line search for a rejection (Nocedal and Yuan 1998)."""
    distance, ratio = outcome.distance, outcome.ratio
    taken = distance * proposal.length
    longer = jnp.where(ratio > 3 / 4, 2 * jnp.maximum(radius, taken), radius)
    shorter = (
        jnp.where(distance > 0, jnp.minimum(distance, 1 / 2), 1 / 4) * proposal.length
    )
    chosen = jnp.where((ratio >= 1 / 4) & (distance >= 1), longer, shorter)
    return jnp.minimum(chosen, 1)
