"""One iteration of the solver, which `minimize` and `cayley_lbfgs` share.

It takes a step from L-BFGS (`curvature.py`) or from a second-order model (`newton.py`),
and searches along it (`line_search.py`). `convergence.py` says which, and when to stop.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._solver import convergence, curvature, line_search, newton, noise, vectors
from stiefax._solver.memory import Stage, State
from stiefax._solver.newton import Outcome, Proposal
from stiefax._solver.problem import Position, Problem, epsilon
from stiefax._solver.vectors import Vector


def advance(
    problem: Problem,
    here: Position,
    tangent: Vector,
    state: State,
    tolerance: Array | None = None,
    may_move: Array | bool = True,
) -> tuple[Position, Vector, State]:
    """The next position, its tangent gradient and the state.

    The position is still `here` if that has converged, or if the search fails.

    Args:
      problem: what is minimised.
      here: the current position.
      tangent: the tangent part of its gradient.
      state: from the last iteration.
      tolerance: a bound on the norm of `tangent`, which replaces the default test.
      may_move: whether to take a step, or only to test for convergence.
    """
    state = curvature.remember(state, here.point, tangent)
    first_order = _lbfgs_proposal(problem, here, tangent, state)
    is_tolerated = None if tolerance is None else vectors.norm(tangent) <= tolerance
    is_level = first_order.gain <= noise.NEGLIGIBLE * noise.expected(problem, here)
    # At an exact fit the noise vanishes with the loss, so the step's length has to
    # tell.
    rounding = noise.MARGIN**2 * epsilon(tangent) * vectors.norm(here.point)
    is_level |= first_order.length <= rounding
    stage = convergence.before_step(state, is_level, is_tolerated)
    entered = state.entering(stage)

    is_newton, seeks_saddle = stage == Stage.NEWTON, stage == Stage.SADDLE_SEARCH
    proposal = _if(
        (is_newton & may_move) | seeks_saddle,
        lambda: newton.propose(problem, here, tangent, entered.reach, seeks_saddle),
        first_order,
    )
    evaluations = state.evaluations + proposal.evaluations
    # Where the Hessian overflows or does not exist, L-BFGS's step has to do.
    is_usable = jnp.isfinite(proposal.gain) | seeks_saddle
    proposal = optax.tree.where(is_usable, proposal, first_order)

    moves = is_newton | (stage == Stage.LBFGS) | (seeks_saddle & ~proposal.is_final)
    there, new_tangent, outcome = _follow(
        problem, here, tangent, proposal, may_move & moves
    )
    stepped = _after(entered, proposal, outcome, epsilon(tangent))
    # A test that may not move leaves the state as it was, unless it passes.
    is_decided = may_move | (stepped.stage == Stage.CONVERGED)
    changed = {
        name: jnp.where(is_decided, getattr(stepped, name), getattr(state, name))
        for name in ("stage", "slow_steps", "reach")
    }
    return (
        there,
        new_tangent,
        state._replace(evaluations=evaluations + outcome.trials, **changed),
    )


def _follow(
    problem: Problem, here: Position, tangent: Vector, proposal: Proposal, wanted: Array
) -> tuple[Position, Vector, Outcome]:
    """Searches along a proposal. Gives the position found, and its tangent gradient."""
    trials = wanted * jnp.where(proposal.only_polishes, 1, line_search.MOST_TRIALS)
    # At a saddle the slope is zero, so the curvature's gain stands in for it.
    slope = jnp.minimum(vectors.dot(tangent, proposal.step), -proposal.gain)
    # The loss cannot judge a step that gains less than the noise. Its value here is the
    # lowest of many roundings, so the next one must be allowed to round up.
    share = jnp.where(proposal.is_final, noise.MARGIN, 1 / noise.MARGIN)
    allowance = share * proposal.noise
    there, distance, trials = line_search.search(
        problem, here, proposal.step, slope, allowance, trials
    )
    new_tangent = problem.project(there.point, there.gradient)
    before, after = (
        vectors.norm(vectors.times(proposal.lengths, x)) for x in (tangent, new_tangent)
    )
    # The allowance in both terms keeps rounding errors from shrinking the radius. Near
    # a minimum the gradient can still fall, when the loss no longer shows it.
    ratio = (here.value - there.value + allowance) / (proposal.gain + allowance)
    ratio = jnp.where(proposal.only_polishes, after < before, ratio)
    return there, new_tangent, Outcome(distance, ratio, after, after < before, trials)


def _after(
    state: State, proposal: Proposal, outcome: Outcome, rounding: float
) -> State:
    is_slow = (state.stage == Stage.LBFGS) | proposal.is_final
    state = state._replace(slow_steps=state.slow_steps + is_slow)
    taken = jnp.minimum(outcome.distance * proposal.length, 1)
    radius = newton.next_radius(state.reach, proposal, outcome)
    reach = jnp.where(
        state.stage == Stage.NEWTON, radius, jnp.where(taken > 0, taken, 1)
    )
    state = state._replace(reach=reach.astype(state.reach.dtype))
    return state.entering(convergence.after_step(state, proposal, outcome, rounding))


def _lbfgs_proposal(
    problem: Problem, here: Position, tangent: Vector, state: State
) -> Proposal:
    gradient_norms = vectors.leaf_norms(here.gradient) / state.unit
    ascent = curvature.inverse_hessian_product(
        problem, state.pairs, gradient_norms, state.reach
    )
    ones = [jnp.ones_like(x.real) for x in ascent]
    return Proposal(
        step=vectors.times(-1, ascent),
        gain=vectors.dot(tangent, ascent),
        length=vectors.norm(ascent),
        is_final=jnp.array(False),
        only_polishes=jnp.array(False),
        # This allows for the rounding errors of a long sum, without measuring them.
        noise=noise.MARGIN**3 * noise.expected(problem, here),
        least_slope=jnp.zeros_like(here.value),
        lengths=ones,
        evaluations=jnp.int32(0),
    )


def _if(wanted: Array, compute: Any, otherwise: Proposal) -> Proposal:
    """A loop of one iteration or none. Under `vmap`, a `cond` would always run it."""

    def once(_: object) -> tuple[Array, Proposal]:
        found = jax.tree.map(
            lambda new, old: jnp.zeros_like(old) + new.astype(old.dtype),
            compute(),
            otherwise,
        )
        return jnp.array(False), found

    return jax.lax.while_loop(lambda carry: carry[0], once, (wanted, otherwise))[1]
