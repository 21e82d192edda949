"""Descends, challenges the minimum by descending from elsewhere, and gives a verdict.

No local test sees the other sign of a determinant. Nor does one tell a symmetry of the
loss from a valley that is too narrow for the dtype, as uncentred data make. But after a
long move along it, a symmetry gives the same loss again, and such a valley does not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._solver import descent, noise, signs, state, vectors
from stiefax._solver.newton import HIDDEN_FALL
from stiefax._solver.problem import Position, Problem
from stiefax._solver.solution import Status
from stiefax._solver.state import Limits, Stage, State
from stiefax._solver.vectors import Vector

# The moves along a flat step that must both repeat the loss. Where a valley's floor is
# horizontal, only its curvature shows, so the second is long enough for ten times that.
_MOVES = 1, -3
# A point has come back if this share of the move is left at most. It is a judgement.
_RETURN_SHARE = 1 / 16


class _Record(NamedTuple):
    """The descents so far.

    Attributes:
      best: the end of the lowest one, with the steps and the evaluations of all.
      other: the end of the last descent, or the best one before it if that won.
      turn: how many descents were made.
      repeats: how many moves along the flat direction led back to the best loss.
      has_failed: whether one neither did that nor led lower.
      was_cut_short: whether the last descent ran out of steps.
    """

    best: State
    other: Vector
    turn: Array
    repeats: Array
    has_failed: Array
    was_cut_short: Array


def solve(
    problem: Problem,
    start: State,
    limits: Limits,
    first_steps: ArrayLike,
    tries_signs: bool,
) -> tuple[State, Array]:
    """The lowest end of all descents, and its `Status`.

    Args:
      problem: what is minimised.
      start: if its loss is infinite, it is first moved to the manifold and evaluated.
      limits: on all the descents together.
      first_steps: the most steps of the first one.
      tries_signs: whether a determinant may change its sign.
    """
    sign_turns = signs.turns(problem, start.here.point) if tries_signs else 0

    def is_unconfirmed(record: _Record) -> Array:
        is_flat = vectors.norm(record.best.flat) > 0
        return is_flat & (record.repeats < len(_MOVES)) & ~limits.has_tolerance

    def goes_on(record: _Record) -> Array:
        stands = record.best.stage == Stage.AT_MINIMUM
        stands &= ~record.was_cut_short & ~record.has_failed
        # If a move finds a lower minimum, there are enough left to confirm that one.
        has_move = is_unconfirmed(record) & (
            record.turn <= sign_turns + 2 * len(_MOVES)
        )
        return (record.turn == 0) | (stands & ((record.turn <= sign_turns) | has_move))

    def attempt(record: _Record) -> _Record:
        best, turn = record.best, record.turn
        way = jnp.where(record.repeats == 0, *_MOVES)
        point = vectors.add(best.here.point, way, best.flat)
        if sign_turns:
            flipped, used = signs.start(
                problem, best.here.point, record.other, turn - 1
            )
            is_flip = (turn > 0) & (turn <= sign_turns)
            point = vectors.where(is_flip, flipped, point)
            best = best._replace(evaluations=best.evaluations + is_flip * used)
        begun = jax.lax.cond(
            (turn > 0) | jnp.isinf(best.here.value),
            lambda: _started(problem, best, point, turn > 0),
            lambda: best,
        )
        most = jnp.where(turn == 0, first_steps, limits.max_steps)
        end = descent.descend(problem, begun, limits._replace(max_steps=most))

        # A difference below rounding, or below the tolerance, is no reason to switch.
        margin = best.noise + jnp.maximum(limits.tolerance, 0)
        has_won = (turn == 0) | (end.here.value < best.here.value - margin)
        has_repeated = _is_repeated(best.here, point, end.here, margin)
        kept = best._replace(steps=end.steps, evaluations=end.evaluations)
        return _Record(
            vectors.where(has_won, end, kept.recorded_since(best.steps)),
            vectors.where(has_won, best.here.point, end.here.point),
            turn + 1,
            jnp.where(has_repeated & (turn > sign_turns), record.repeats + 1, 0),
            (turn > sign_turns) & ~has_won & ~has_repeated,
            ~end.has_terminated & end.here.is_finite,
        )

    no, zero = jnp.array(False), jnp.int32(0)
    record = _Record(start, start.here.point, zero, zero, no, no)
    record = jax.lax.while_loop(goes_on, attempt, record)
    reasons = {
        Status.NOT_FINITE: ~record.best.here.is_finite,
        Status.MAX_STEPS: record.was_cut_short,
        Status.STALLED: (record.best.stage == Stage.STUCK) | is_unconfirmed(record),
    }
    status = jnp.select(list(reasons.values()), list(reasons), Status.CONVERGED)
    return record.best, status.astype(jnp.int32)


def _is_repeated(
    first: Position, start: Vector, again: Position, rounding: Array
) -> Array:
    """Whether a descent from another start has confirmed the first one's loss.

    A loss below the hidden fall may repeat by chance. So it has to be an exact fit, or
    else the point has to come back too.
    """
    size = jnp.abs(first.value) / rounding
    move, gap = (
        vectors.norm(vectors.add(x, -1, first.point)) for x in (start, again.point)
    )
    is_evidence = (size <= noise.NEGLIGIBLE_GAIN) | (size >= HIDDEN_FALL)
    is_evidence |= gap <= _RETURN_SHARE * move
    return is_evidence & (jnp.abs(again.value - first.value) <= rounding)


def _started(problem: Problem, best: State, point: Vector, is_new: Array) -> State:
    """A new descent from the point, or else the first one, with its own memory."""
    point = problem.nearest(vectors.where(is_new, point, best.here.point))
    empty = state.empty(point, len(best.pairs.weights_memory))
    stored = vectors.where(is_new, empty, best.stored())
    begun = state.opened(stored, problem.evaluate(point), best.history)
    pairs = begun.pairs._replace(params=point)
    return begun._replace(
        pairs=pairs, steps=best.steps, evaluations=best.evaluations + 1
    )
