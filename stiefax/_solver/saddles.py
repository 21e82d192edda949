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
from stiefax._solver.vectors import Vector

# Along a negative eigenvector the residual cannot shrink. So once it is this short, any
# such vector had as little of the random start, which has about this probability.
_MISS_PROBABILITY = 0.01
# A flat direction is doubted if the shift could hide a fall of this many noises.
DOUBTED_FALL = 1000


class Finding(NamedTuple):
    """What the search saw.

    Attributes:
      is_minimum: whether it ruled out a saddle. One that ends at its cap has not.
      noise: the rounding error of the loss.
      flat: a step along which the loss looks flat, if it is doubted, or else zero.
    """

    is_minimum: Array
    noise: Array
    flat: Vector


def leave(problem: Problem, progress: Progress) -> tuple[Progress, Array, Finding]:
    """The progress after the search, whether it has left a saddle, and what it saw."""
    here, quadratic = progress.here, model.around(problem, progress.here)
    # The shift has to cover the Hessian's rounding errors, which could look negative.
    errors = noise.MARGIN * quadratic.accuracy
    shift = vectors.add(vectors.times(errors, quadratic.stiffness), 1, quadratic.shift)
    random = problem.project(here.point, vectors.pattern(here.point, 0))
    end = conjugate_gradients.solve(
        quadratic._replace(shift=shift),
        random,
        None,
        lambda x: x.residual_norm <= _MISS_PROBABILITY,
    )
    is_minimum = (end.curvature > 0) & (end.residual_norm <= _MISS_PROBABILITY)

    # The solution u is dominated by the directions in which H is flat, if there are
    # any. Then σ makes up much of u's curvature, and σu tells σ's size there.
    part, rounding = vectors.times(shift, end.step), epsilon(end.step)
    is_flat = vectors.dot(part, end.step) > noise.NEGLIGIBLE * 2 * end.whole_gain
    hidden_fall = (
        vectors.dot(part, vectors.times(shift, part)) / vectors.dot(part, part) / 2
    )
    is_doubted = is_flat & (hidden_fall > DOUBTED_FALL * rounding)
    # At this length of u, the shift hides that whole fall. A little of the random
    # vector reaches the flat directions that the softest one outweighs in u.
    length = jnp.sqrt(2 * hidden_fall / vectors.dot(part, end.step))
    flat = vectors.divided(random, noise.MARGIN * vectors.norm(random))
    flat = vectors.times(quadratic.lengths, vectors.add(flat, length, end.step))
    flat = [jnp.where(is_minimum & is_doubted, stack, 0) for stack in flat]
    finding = Finding(is_minimum, rounding * quadratic.loss_scale, flat)

    along = vectors.dot(quadratic.gradient, end.direction)
    downhill = vectors.times(jnp.where(along > 0, -1, 1), end.direction)
    # At a saddle the slope is zero, so the curvature's gain stands in for it.
    slope = (end.curvature / 2 - jnp.abs(along)) * quadratic.loss_scale
    there, distance, trials = line_search.search(
        problem,
        here,
        vectors.times(quadratic.lengths, downhill),
        slope,
        finding.noise / noise.MARGIN,
        jnp.where(end.curvature <= 0, line_search.MOST_TRIALS, 0),
    )
    progress = progress.having_spent(quadratic.evaluations + end.products)
    return progress.moved_to(there, trials), distance > 0, finding
