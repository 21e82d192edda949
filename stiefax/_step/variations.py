"""The step without its built-in repair: the paper's iterates, a solve, or the series.

Every iterate is X + XP + BQ for some p×p matrices P and Q, found from A and C = BᴴB.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import Precision, inner, matmul, scale
from stiefax._step import cap, series
from stiefax._step.cayley import Stepped
from stiefax._step.tangent import Tangent

Method = Literal["iterative", "solve"]


def step(
    point: Array,
    tangent: Tangent,
    rate: Array,
    max_step: Array,
    precision: Precision,
    iterations: int | Array | None,
    method: Method,
) -> Stepped:
    trial = cap.trial(tangent, rate, max_step)
    turn = scale(trial.rate, tangent.turn)
    outside, outside_gram = None, jnp.zeros_like(turn)
    if tangent.outside is not None:
        outside = scale(trial.rate, tangent.outside)
        outside_gram = inner(outside, outside, precision)

    squared_size = linalg.norm(outside_gram - matmul(turn, turn, precision))
    factor, size, capped = cap.apply(trial, squared_size)
    turn, outside_gram = scale(factor, turn), scale(factor**2, outside_gram)

    if iterations is not None:
        of_point, of_outside = _iterate(turn, outside_gram, iterations, precision)
    else:
        ratio = turn / 2 - outside_gram / 4
        solved = method == "solve"
        total = series.solve(ratio) if solved else series.geometric(ratio, precision)
        of_point, of_outside = 2 * total, total

    change = matmul(point, of_point, precision)
    if outside is not None:
        change += scale(factor, outside + matmul(outside, of_outside, precision))
    return Stepped(point + change, size, capped)


def _iterate(
    turn: Array, outside_gram: Array, count: int | Array, precision: Precision
) -> tuple[Array, Array]:
    """P and Q − I after `count` turns of Y ← X + ½W(X + Y), from Y = X + WX."""

    def again(_: int, old: tuple[Array, Array]) -> tuple[Array, Array]:
        of_point, of_outside = old
        change = matmul(turn, of_point, precision)
        change -= outside_gram + matmul(outside_gram, of_outside, precision)
        return turn + change / 2, of_point / 2

    return jax.lax.fori_loop(0, count, again, (turn, jnp.zeros_like(turn)))
