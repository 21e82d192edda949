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
from stiefax._solver.newton import Proposal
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
    is_level = first_order.gain <= first_order.noise
    stage = convergence.before_step(state, is_level, is_tolerated)
    is_newton, seeks_saddle = stage == Stage.NEWTON, stage == Stage.SADDLE_SEARCH
    radius = jnp.where(state.stage == Stage.NEWTON, state.reach, 1)
    proposal = _if(
        (is_newton & may_move) | seeks_saddle,
        lambda: newton.propose(problem, here, tangent, radius, seeks_saddle),
        first_order,
    )
    # Where the Hessian overflows or does not exist, L-BFGS's step has to do.
    evaluations = state.evaluations + proposal.evaluations
    is_usable = jnp.isfinite(proposal.gain) | seeks_saddle
    proposal = optax.tree.where(is_usable, proposal, first_order)

    moves = is_newton | (stage == Stage.LBFGS) | (seeks_saddle & ~proposal.is_final)
    trials = (may_move & moves) * jnp.where(
        proposal.only_polishes, 1, line_search.MOST_TRIALS
    )
    # At a saddle the slope is zero, so the curvature's gain stands in for it.
    slope = jnp.minimum(vectors.dot(tangent, proposal.step), -proposal.gain)
    allowance = proposal.noise / jnp.where(stage == Stage.LBFGS, 1, noise.MARGIN)
    there, distance, trials = line_search.search(
        problem, here, proposal.step, slope, allowance, trials
    )
    new_tangent = problem.project(there.point, there.gradient)
    slopes = jnp.stack(
        [
            vectors.norm(vectors.times(proposal.lengths, x))
            for x in (tangent, new_tangent)
        ]
    )
    is_worse = proposal.only_polishes & ~(slopes[1] < slopes[0])
    there, new_tangent = optax.tree.where(
        is_worse, (here, tangent), (there, new_tangent)
    )  # type: ignore[misc, str-unpack, assignment]

    # Near a minimum the gradient can still fall, when the loss no longer shows it.
    is_halved = slopes[1] < slopes[0] / 2
    ratio = (here.value - there.value) / proposal.gain
    ratio = jnp.where(proposal.gain > allowance, ratio, jnp.maximum(ratio, is_halved))
    radius = newton.next_radius(radius, proposal, distance, ratio)
    slope_left = jnp.where(is_worse, slopes[0], slopes[1])
    next_stage = convergence.after_step(
        stage, proposal, distance > 0, is_halved, slope_left, epsilon(tangent)
    )
    length = jnp.where(distance > 0, jnp.minimum(distance * proposal.length, 1), 1)
    reach = jnp.where(is_newton, radius, length).astype(state.reach.dtype)
    is_decided = may_move | (next_stage == Stage.CONVERGED)
    state = state._replace(
        slow_steps=jnp.where(stage == Stage.LBFGS, state.slow_steps + may_move, 0),
        reach=jnp.where(may_move, reach, state.reach),
        stage=jnp.where(is_decided, next_stage, state.stage),
        evaluations=evaluations + trials,
    )
    return there, new_tangent, state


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
        # This allows for the rounding errors of a long sum, without measuring them.
        noise=noise.MARGIN**2 * noise.expected(here),
        lengths=ones,
        evaluations=jnp.int32(0),
    )


def _if(wanted: Array, compute: Any, otherwise: Proposal) -> Proposal:
    """A loop of one iteration or none. Under `vmap`, a `cond` would always run it."""

    def once(_: Any) -> tuple[Array, Proposal]:
        found = jax.tree.map(
            lambda new, old: jnp.zeros_like(old) + new.astype(old.dtype),
            compute(),
            otherwise,
        )
        return jnp.array(False), found

    return jax.lax.while_loop(lambda carry: carry[0], once, (wanted, otherwise))[1]
