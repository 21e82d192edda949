"""From a start to the nearest local minimum, in one loop.

    L-BFGS  →  Newton's method  →  the search for a saddle  →  at a minimum
       ↑                                     │
       └─────────────────────────────────────┘  if it finds a lower point

In each round a part proposes a direction, one line search follows it, and the part
takes note of the result. So a descent that was cut short can go on from its state.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._solver import line_search, newton, quasi_newton, vectors
from stiefax._solver.problem import Problem
from stiefax._solver.state import Limits, Stage, State


def descend(problem: Problem, start: State, limits: Limits) -> State:
    can_start = start.here.is_finite

    def is_active(state: State) -> Array:
        return can_start & ~state.has_terminated & (state.steps < limits.max_steps)

    def is_lbfgs_round(state: State) -> Array:
        return _any_in_batch(is_active(state) & (state.stage == Stage.LBFGS))

    def goes_on(state: State) -> Array:
        # Under `vmap`, Newton's dear steps wait until the whole batch can share them.
        return is_active(state) & (
            is_lbfgs_round(state) == (state.stage == Stage.LBFGS)
        )

    def by_lbfgs(state: State) -> Any:
        return *quasi_newton.propose(problem, state, limits), newton.no_forecast(state)

    def step(state: State) -> State:
        by_newton = functools.partial(newton.propose, problem, limits=limits)
        state, proposal, forecast = jax.lax.cond(
            is_lbfgs_round(state), by_lbfgs, by_newton, state
        )
        there, distance, trials = line_search.search(problem, state.here, proposal)
        # A search without a trial is no step, and nor is a scan that found nothing.
        is_step = jnp.where(proposal.is_scan, distance != 0, trials > 0)
        moved = state._replace(
            here=there,
            steps=state.steps + is_step,
            evaluations=state.evaluations + trials,
        ).recorded_since(state.steps)
        return vectors.where(
            state.stage == Stage.LBFGS,
            quasi_newton.note(moved, proposal, distance),
            newton.note(moved, state.here, forecast, distance, limits),
        )

    return jax.lax.while_loop(goes_on, step, start)


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Array) -> Array:
    """The flag. Under `vmap` it is one for the batch, so a `cond` runs one branch."""
    return flag


@_any_in_batch.def_vmap
def _reduce_batch(size: int, is_batched: Any, flags: Array) -> tuple[Array, bool]:
    return _any_in_batch(jnp.any(flags)), False
