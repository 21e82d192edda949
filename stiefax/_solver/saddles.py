"""Looks for negative curvature at a stationary point, and steps along it.

Conjugate gradients from the gradient never leave a symmetric subspace. From a random
vector they are Lanczos's method (Royer, O'Neill and Wright, arXiv 1803.02924).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from stiefax._solver import conjugate_gradients, line_search, model, noise, vectors
from stiefax._solver.problem import Problem, epsilon
from stiefax._solver.progress import Progress

# Along a negative eigenvector the residual cannot shrink. So once it is this short, any
# such vector had as little of the random start, which has about this probability.
_MISS_PROBABILITY = 0.01


class Finding(NamedTuple):
    """What the search saw.

    Attributes:
      is_minimum: whether it ruled out a saddle. One that ends at its cap has not.
      noise: the rounding error of the loss.
      hidden_fall: how far the loss could fall along a direction that looks flat.
    """

    is_minimum: Array
    noise: Array
    hidden_fall: Array


def leave(problem: Problem, progress: Progress) -> tuple[Progress, Array, Finding]:
    """The progress after the search, whether it has left a saddle, and what it saw."""
    here, quadratic = progress.here, model.around(problem, progress.here)
    # The shift has to cover the Hessian's rounding errors, which could look negative.
    errors = noise.MARGIN * quadratic.accuracy
    shift = vectors.add(vectors.times(errors, quadratic.stiffness), 1, quadratic.shift)
    end = conjugate_gradients.solve(
        quadratic._replace(shift=shift),
        problem.project(here.point, vectors.pattern(here.point, 0)),
        jnp.inf,
        lambda state: state.residual_norm <= _MISS_PROBABILITY,
    )
    is_minimum = (end.curvature > 0) & (end.residual_norm <= _MISS_PROBABILITY)

    # σ(H + σ)⁻¹ keeps those parts of the random vector along which H is flat.
    flat = vectors.times(shift, end.step)
    weight = vectors.norm(flat)
    hidden_fall = vectors.dot(flat, vectors.times(shift, flat)) / (2 * weight**2)
    hidden_fall = jnp.where(weight > _MISS_PROBABILITY, hidden_fall, 0)
    rounding = epsilon(here.point) * quadratic.loss_scale
    finding = Finding(is_minimum, rounding, hidden_fall * quadratic.loss_scale)

    along = vectors.dot(quadratic.gradient, end.direction)
    downhill = vectors.times(jnp.where(along > 0, -1, 1), end.direction)
    # At a saddle the slope is zero, so the curvature's gain stands in for it.
    slope = (end.curvature / 2 - jnp.abs(along)) * quadratic.loss_scale
    there, distance, trials = line_search.search(
        problem,
        here,
        vectors.times(quadratic.lengths, downhill),
        slope,
        rounding / noise.MARGIN,
        jnp.where(end.curvature <= 0, line_search.MOST_TRIALS, 0),
    )
    progress = progress.having_spent(quadratic.evaluations + end.products)
    return progress.moved_to(there, trials), distance > 0, finding
