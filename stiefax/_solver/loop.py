"""Runs the solver's iteration until it stops, for each sign of a determinant."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._solver import (
    convergence,
    derivatives,
    iteration,
    memory,
    noise,
    signs,
    vectors,
)
from stiefax._solver.memory import Memory, Stage, State
from stiefax._solver.problem import Position, Problem
from stiefax._solver.solution import History, Solution, Status
from stiefax._solver.vectors import Vector


class _Progress(NamedTuple):
    here: Position
    tangent: Vector
    state: State
    steps: Array
    history: History | None
    may_move: Array

    @property
    def status(self) -> Array:
        return convergence.status(
            self.state, self.here.value, vectors.norm(self.tangent)
        )


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def solve(
    posed: Problem,
    start: Vector,
    resumed: Memory | None,
    tolerance: Array | None,
    max_steps: Array,
    memory_size: int,
    recorded_steps: int | None,
    rotations: tuple[bool, ...],
) -> Solution:
    """The solution, with a vector for its `params`."""
    fixed, start, resumed, tolerance, max_steps = jax.lax.stop_gradient(
        (posed, start, resumed, tolerance, max_steps)
    )
    point = signs.nearest(fixed, start, rotations)
    state = memory.empty(point, memory_size)
    if resumed is not None:
        state = resumed.opened()._replace(evaluations=state.evaluations)
        # The loss may have changed, so an earlier verdict does not count.
        goes_on = (state.stage == Stage.LBFGS) | (state.stage == Stage.NEWTON)
        state = state._replace(
            pairs=state.pairs._replace(params=point),
            stage=jnp.where(goes_on, state.stage, Stage.LBFGS),
        )
    history = None
    if recorded_steps is not None:
        history = History(*jnp.full((2, recorded_steps), jnp.nan, state.unit.dtype))
    unevaluated = Position(point, jnp.full_like(state.unit, jnp.inf), point)
    progress = _Progress(
        unevaluated, point, state, jnp.int32(0), history, jnp.array(True)
    )
    end = _for_each_sign(fixed, progress, tolerance, max_steps, rotations)

    converged = end.status == Status.CONVERGED
    point, value = derivatives.attach(posed, end.here, converged)
    return Solution(
        point,
        value,
        vectors.norm(end.tangent),
        end.steps,
        end.state.evaluations,
        converged,
        end.status,
        posed.objective(point)[1] if posed.has_aux else None,
        end.history,
        end.state.stored(),
    )


def _for_each_sign(
    posed: Problem,
    start: _Progress,
    tolerance: Array | None,
    max_steps: Array,
    rotations: tuple[bool, ...],
) -> _Progress:
    """Solves, and then solves again with each square matrix's determinant negated."""
    count = signs.count(posed, start.here.point, rotations)
    if count == 0:
        return _iterate(posed, start, tolerance, max_steps)

    def goes_on(carry: tuple[Array, _Progress]) -> Array:
        turn, best = carry
        return (turn < 0) | ((turn < count) & (best.status == Status.CONVERGED))

    def attempt(carry: tuple[Array, _Progress]) -> tuple[Array, _Progress]:
        turn, best = carry
        point = signs.negated(posed, best.here.point, rotations, turn)
        fresh = memory.empty(point, len(best.state.pairs.weights_memory))
        fresh = fresh._replace(evaluations=best.state.evaluations)
        state: Any = optax.tree.where(turn < 0, best.state, fresh)
        begun = best._replace(here=best.here._replace(point=point), state=state)
        end = _iterate(posed, begun, tolerance, max_steps)

        # A difference below rounding, or below the tolerance, is no reason to switch.
        margin = noise.MARGIN**2 * noise.expected(posed, best.here) + vectors.norm(
            best.tangent
        )
        is_lower = (turn < 0) | (end.here.value < best.here.value - margin)
        # If the steps ran out, the other sign might still have won.
        stage = jnp.where(
            end.status == Status.MAX_STEPS, Stage.NEWTON, best.state.stage
        )
        state = best.state._replace(stage=stage, evaluations=end.state.evaluations)
        kept = best._replace(state=state, steps=end.steps, may_move=end.may_move)
        if best.history is not None:
            index = jnp.arange(len(best.history.value))
            is_new = (best.steps <= index) & (index < end.steps)
            kept = kept._replace(history=_recorded(best, is_new))
        return turn + 1, optax.tree.where(is_lower, end, kept)  # type: ignore[return-value]

    return jax.lax.while_loop(goes_on, attempt, (jnp.int32(-1), start))[1]


def _iterate(
    posed: Problem, start: _Progress, tolerance: Array | None, max_steps: Array
) -> _Progress:
    """Evaluates the loss at the start's point, and iterates until the solver stops."""

    def unfinished(progress: _Progress) -> Array:
        return progress.may_move & (progress.status == Status.MAX_STEPS)

    def advance(progress: _Progress) -> _Progress:
        here, tangent, state, steps, history, _ = progress
        # When the steps have run out, one more iteration tests the last point.
        may_move = steps < max_steps
        moved = iteration.advance(posed, here, tangent, state, tolerance, may_move)
        stepped = may_move & (moved[2].stage != Stage.CONVERGED)
        progress = _Progress(*moved, steps + stepped, history, may_move)
        if history is not None:
            is_now = stepped & (jnp.arange(len(history.value)) == steps)
            progress = progress._replace(history=_recorded(progress, is_now))
        return progress

    here = posed.evaluate(start.here.point)
    start = start._replace(
        here=here,
        tangent=posed.project(here.point, here.gradient),
        state=start.state._replace(evaluations=start.state.evaluations + 1),
        may_move=jnp.array(True),
    )
    return jax.lax.while_loop(unfinished, advance, start)


def _recorded(progress: _Progress, chosen: Array) -> History:
    """The history, with the current loss and gradient norm at the chosen steps."""
    entries = History(progress.here.value, vectors.norm(progress.tangent))
    return jax.tree.map(functools.partial(jnp.where, chosen), entries, progress.history)
