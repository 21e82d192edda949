"""Descends, challenges the minimum by descending from elsewhere, and gives a verdict.

No local test sees the other sign of a determinant. Nor does one tell a symmetry of the
loss from a valley that is too narrow for the dtype, as uncentred data make. But after a
random move, a symmetry gives the same loss again, and such a valley does not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._solver import descent, memory, signs, vectors
from stiefax._solver.memory import Stage
from stiefax._solver.problem import Position, Problem
from stiefax._solver.progress import Limits, Progress
from stiefax._solver.saddles import Finding
from stiefax._solver.solution import Status
from stiefax._solver.vectors import Vector

# A flat direction is doubted if it could hide a fall of this many rounding errors.
_DOUBTED_FALL = 1000
# The share of each leaf by which a random move changes it.
_MOVE = 0.1
# The first move may run into another minimum, and the second then has to repeat that.
_MOVES = 2


class _Contest(NamedTuple):
    """The descents so far.

    Attributes:
      best: the lowest one, with the steps and the evaluations of all.
      finding: what its search for a saddle saw.
      other: the end of the last descent, or the best one before it if that won.
      has_won: whether it did.
      turn: how many descents were made.
      has_repeated: whether a random move led back to the loss that it started from.
      was_cut_short: whether the last descent ran out of steps.
    """

    best: Progress
    finding: Finding
    other: Position
    has_won: Array
    turn: Array
    has_repeated: Array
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
        hides_much = contest.finding.hidden_fall > _DOUBTED_FALL * contest.finding.noise
        return hides_much & ~contest.has_repeated & ~limits.has_tolerance

    def goes_on(contest: _Contest) -> Array:
        stands = (contest.best.state.stage == Stage.CONVERGED) & ~contest.was_cut_short
        has_move = is_doubted(contest) & (contest.turn <= sign_turns + _MOVES)
        return (contest.turn == 0) | (
            stands & ((contest.turn <= sign_turns) | has_move)
        )

    def attempt(contest: _Contest) -> _Contest:
        best, turn = contest.best, contest.turn
        # A second random move starts where the first one led.
        follows_on = (turn > sign_turns + 1) & ~contest.has_won
        origin = vectors.where(follows_on, contest.other, best.here)
        point = _moved_at_random(problem, origin.point, turn)
        if sign_turns:
            flipped, spent = signs.start(
                problem, origin.point, contest.other.point, turn - 1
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
        values = jnp.stack([origin.value, best.here.value])
        has_repeated = jnp.any(jnp.abs(end.here.value - values) <= margin)
        kept = best._replace(steps=end.steps).recorded_since(best.steps)
        kept = kept.with_state(evaluations=end.state.evaluations)
        return _Contest(
            *vectors.where(
                has_won, (end, finding, best.here), (kept, contest.finding, end.here)
            ),
            has_won,
            turn + 1,
            (turn > sign_turns) & has_repeated,
            ~end.state.has_ended & descent.is_finite(end.here),
        )

    no, nothing = jnp.array(False), descent.nothing_found(start.here)
    contest = _Contest(start, nothing, start.here, no, jnp.int32(0), no, no)
    contest = jax.lax.while_loop(goes_on, attempt, contest)
    return contest.best, _verdict(contest, is_doubted(contest))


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


def _moved_at_random(problem: Problem, point: Vector, seed: Array) -> Vector:
    """A matrix moves by a share of its size, and a free entry by a share of its own."""
    sizes = [
        max(stack.shape[-2:]) ** -0.5 if constrained else stack
        for stack, constrained in zip(point, problem.constrained, strict=True)
    ]
    return vectors.add(point, _MOVE, vectors.times(sizes, vectors.pattern(point, seed)))
