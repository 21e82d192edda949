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

from stiefax._solver import descent, memory, noise, signs, vectors
from stiefax._solver.memory import Stage
from stiefax._solver.problem import Position, Problem
from stiefax._solver.progress import Limits, Progress
from stiefax._solver.saddles import DOUBTED_FALL, Finding
from stiefax._solver.solution import Status
from stiefax._solver.vectors import Vector

# The moves along a flat step that must both repeat the loss. Where a valley's floor is
# level, only its curvature shows, so the second is long enough for ten times as much.
_MOVES = 1, -3


class _Contest(NamedTuple):
    """The descents so far.

    Attributes:
      best: the lowest one, with the steps and the evaluations of all.
      finding: what its search for a saddle saw.
      other: the end of the last descent, or the best one before it if that won.
      turn: how many descents were made.
      repeats: how many moves along the flat direction led back to the best loss.
      has_failed: whether one neither did that nor led lower.
      was_cut_short: whether the last descent ran out of steps.
    """

    best: Progress
    finding: Finding
    other: Position
    turn: Array
    repeats: Array
    has_failed: Array
    was_cut_short: Array


def solve(
    problem: Problem,
    start: Progress,
    limits: Limits,
    first_steps: ArrayLike,
    tries_signs: bool,
) -> tuple[Progress, Array]:
    """The lowest end of all descents, and its `Status`.

    Args:
      problem: what is minimised.
      start: if its loss is infinite, it is first moved to the manifold and evaluated.
      limits: on all the descents together.
      first_steps: the most steps of the first one.
      tries_signs: whether a determinant may change its sign.
    """
    sign_turns = signs.turns(problem, start.here.point) if tries_signs else 0

    def is_doubted(contest: _Contest) -> Array:
        is_flat = vectors.norm(contest.finding.flat) > 0
        return is_flat & (contest.repeats < len(_MOVES)) & ~limits.has_tolerance

    def goes_on(contest: _Contest) -> Array:
        stands = contest.best.state.stage == Stage.CONVERGED
        stands &= ~contest.was_cut_short & ~contest.has_failed
        # If a move finds a lower minimum, there are enough left to confirm that one.
        has_move = is_doubted(contest) & (contest.turn <= sign_turns + 2 * len(_MOVES))
        has_challenge = (contest.turn <= sign_turns) | has_move
        return (contest.turn == 0) | (stands & has_challenge)

    def attempt(contest: _Contest) -> _Contest:
        best, turn = contest.best, contest.turn
        way = jnp.where(contest.repeats == 0, *_MOVES)
        point = vectors.add(best.here.point, way, contest.finding.flat)
        if sign_turns:
            flipped, spent = signs.start(
                problem, best.here.point, contest.other.point, turn - 1
            )
            is_flip = (turn > 0) & (turn <= sign_turns)
            point = vectors.where(is_flip, flipped, point)
            best = best.having_spent(is_flip * spent)
        begun = jax.lax.cond(
            (turn > 0) | jnp.isinf(best.here.value),
            lambda: _started(problem, best, point, turn > 0),
            lambda: best,
        )
        most = jnp.where(turn == 0, first_steps, limits.max_steps)
        end, finding = descent.descend(problem, begun, limits._replace(max_steps=most))

        # A difference below rounding, or below the tolerance, is no reason to switch.
        margin = contest.finding.noise + jnp.maximum(limits.tolerance, 0)
        has_won = (turn == 0) | (end.here.value < best.here.value - margin)
        has_repeated = _is_repeated(best.here, point, end.here, margin)
        kept = best._replace(steps=end.steps).recorded_since(best.steps)
        kept = kept.with_state(evaluations=end.state.evaluations)
        return _Contest(
            *vectors.where(
                has_won, (end, finding, best.here), (kept, contest.finding, end.here)
            ),
            turn + 1,
            jnp.where(has_repeated & (turn > sign_turns), contest.repeats + 1, 0),
            (turn > sign_turns) & ~has_won & ~has_repeated,
            ~end.state.has_ended & descent.is_finite(end.here),
        )

    no, nothing = jnp.array(False), descent.nothing_found(start.here)
    contest = _Contest(start, nothing, start.here, jnp.int32(0), jnp.int32(0), no, no)
    contest = jax.lax.while_loop(goes_on, attempt, contest)
    return contest.best, _verdict(contest, is_doubted(contest))


def _is_repeated(
    first: Position, start: Vector, again: Position, rounding: Array
) -> Array:
    """Whether a descent from another start has confirmed the first one's loss.

    A loss below the doubted fall may repeat by chance. So it has to be an exact fit, or
    else the point has to come back too.
    """
    size = jnp.abs(first.value) / rounding
    move, gap = (
        vectors.norm(vectors.add(x, -1, first.point)) for x in (start, again.point)
    )
    is_telling = (size <= noise.NEGLIGIBLE) | (size >= DOUBTED_FALL)
    is_telling |= gap <= noise.NEGLIGIBLE * move
    return is_telling & (jnp.abs(again.value - first.value) <= rounding)


def _verdict(contest: _Contest, is_doubted: Array) -> Array:
    reasons = {
        Status.NOT_FINITE: ~descent.is_finite(contest.best.here),
        Status.MAX_STEPS: contest.was_cut_short,
        Status.STALLED: (contest.best.state.stage == Stage.STALLED) | is_doubted,
    }
    status = jnp.select(list(reasons.values()), list(reasons), Status.CONVERGED)
    return status.astype(jnp.int32)


def _started(
    problem: Problem, best: Progress, point: Vector, is_new: Array
) -> Progress:
    """A new descent from the point, or else the first one, with its own memory."""
    here = problem.evaluate(
        problem.nearest(vectors.where(is_new, point, best.here.point))
    )
    empty = memory.empty(point, len(best.state.pairs.weights_memory))
    state = vectors.where(is_new, empty, best.state)
    return best._replace(here=here, state=state).with_state(
        pairs=state.pairs._replace(params=here.point),
        evaluations=best.state.evaluations + 1,
    )
