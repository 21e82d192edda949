"""Which stage follows which, and so when the solver has converged.

    L-BFGS  →  Newton  →  search for a saddle  →  converged
       ↑                          │
       └──────────────────────────┘  if there is one

A small gradient proves little, because a stiff direction makes gradients look small
that are large for a soft one. So by default, Newton's stage ends only when its model
cannot fall by more than the loss's rounding error. A `tolerance` replaces that test.
The search for a saddle always comes last.
"""

import jax.numpy as jnp
from jax import Array

from stiefax._solver import noise
from stiefax._solver.memory import Stage, State
from stiefax._solver.newton import Outcome, Proposal
from stiefax._solver.solution import Status

# L-BFGS crawls if its gradient has not fallen tenfold in this many steps, or if it has
# taken three times as many. Newton's method then has 400 of the default 1,000 steps.
_CRAWLING_STEPS = 200


def before_step(state: State, is_level: Array, is_tolerated: Array | None) -> Array:
    """The stage of this iteration.

    Args:
      state: from the last iteration.
      is_level: whether L-BFGS expects no fall beyond the noise.
      is_tolerated: whether the gradient meets the tolerance, if one was given.
    """
    is_spent = is_level | (state.slow_steps >= _CRAWLING_STEPS)
    is_spent |= state.pairs.count >= 3 * _CRAWLING_STEPS
    stage = jnp.where(
        (state.stage == Stage.LBFGS) & is_spent, Stage.NEWTON, state.stage
    )
    if is_tolerated is None:
        return stage
    # Newton's stage has ended, so no step can bring the gradient to the tolerance.
    stage = jnp.where(stage == Stage.SADDLE_SEARCH, Stage.STALLED, stage)
    return jnp.where(is_tolerated, Stage.SADDLE_SEARCH, stage)


def after_step(
    state: State, proposal: Proposal, outcome: Outcome, epsilon: float
) -> Array:
    """The stage of the next iteration."""
    stage, has_moved = state.stage, outcome.distance > 0
    # A gradient above the noise enlarges the model's shift, which hides soft
    # directions. So it is reduced as far as it goes. A step longer than √ε may have
    # failed at that only because the valley bends, and a shorter one is tried.
    is_polishing = (outcome.slope > proposal.least_slope) & (
        outcome.is_flatter | (proposal.length > epsilon**0.5)
    )
    goes_on = is_polishing | jnp.where(
        proposal.is_final,
        ~proposal.only_polishes,
        proposal.gain > noise.NEGLIGIBLE * proposal.noise,
    )
    # Steps below the noise may follow the gradient's own rounding errors for ever.
    goes_on &= state.slow_steps < _CRAWLING_STEPS // 2
    ending = jnp.where(proposal.is_final, Stage.SADDLE_SEARCH, Stage.STALLED)
    search = jnp.where(has_moved, Stage.LBFGS, Stage.STALLED)
    return jnp.select(
        [stage == Stage.LBFGS, stage == Stage.NEWTON, stage == Stage.SADDLE_SEARCH],
        [
            jnp.where(has_moved, Stage.LBFGS, Stage.NEWTON),
            jnp.where(goes_on, Stage.NEWTON, ending),
            jnp.where(proposal.is_final, Stage.CONVERGED, search),
        ],
        stage,
    ).astype(jnp.int32)


def status(state: State, value: Array, gradient_norm: Array) -> Array:
    """Why the solver stops, or `MAX_STEPS` if it could go on."""
    found = jnp.where(state.stage == Stage.STALLED, Status.STALLED, Status.MAX_STEPS)
    found = jnp.where(state.stage == Stage.CONVERGED, Status.CONVERGED, found)
    is_finite = jnp.isfinite(value) & jnp.isfinite(gradient_norm)
    return jnp.where(is_finite, found, Status.NOT_FINITE).astype(jnp.int32)
