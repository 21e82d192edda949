"""From a start to the nearest local minimum.

    L-BFGS  →  Newton's method  →  the search for a saddle  →  converged
       ↑                                     │
       └─────────────────────────────────────┘  if there is one

The state notes which part is at work, so a descent that was cut short can go on.
"""

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._solver import quasi_newton, saddles, trust_region, vectors
from stiefax._solver.memory import Stage
from stiefax._solver.problem import Position, Problem
from stiefax._solver.progress import Limits, Progress
from stiefax._solver.saddles import Finding

Descent = tuple[Progress, Finding]


def descend(problem: Problem, start: Progress, limits: Limits) -> Descent:
    """Where the descent ends, and what the last search for a saddle saw."""

    def has_steps_left(descent: Descent) -> Array:
        return limits.allow_a_step(descent[0])

    def to_stationary_point(progress: Progress) -> Progress:
        is_wanted = progress.state.stage == Stage.LBFGS
        progress, is_spent = quasi_newton.run(problem, progress, limits, is_wanted)
        progress = progress.entering(Stage.NEWTON, is_spent)
        is_wanted = progress.state.stage == Stage.NEWTON
        end = trust_region.run(problem, progress, limits, is_wanted)
        stage = jnp.where(end.is_stationary, Stage.SADDLE_SEARCH, Stage.STALLED)
        return end.progress.entering(stage, end.has_ended)

    def leave_saddle(descent: Descent) -> Descent:
        progress, has_left, finding = saddles.leave(problem, descent[0])
        stage = jnp.where(finding.is_minimum, Stage.CONVERGED, Stage.STALLED)
        return progress.entering(jnp.where(has_left, Stage.LBFGS, stage)), finding

    def one_round(descent: Descent) -> Descent:
        # This loop runs once at most. Under `vmap`, a `cond` would always run.
        return jax.lax.while_loop(
            lambda x: (x[0].state.stage == Stage.SADDLE_SEARCH) & has_steps_left(x),
            leave_saddle,
            (to_stationary_point(descent[0]), descent[1]),
        )

    can_start = is_finite(start.here)
    return jax.lax.while_loop(
        lambda x: can_start & ~x[0].state.has_ended & has_steps_left(x),
        one_round,
        (start, nothing_found(start.here)),
    )


def nothing_found(here: Position) -> Finding:
    return Finding(
        jnp.array(False), jnp.zeros_like(here.value), vectors.times(0, here.point)
    )


def is_finite(here: Position) -> Array:
    return jnp.isfinite(here.value) & jnp.isfinite(vectors.norm(here.tangent))
