"""The Cayley step, from top to bottom as docs/maths.md has it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from stiefax._base import gram, linalg
from stiefax._base.linalg import Precision, matmul, norm, scale
from stiefax._step import cap, repair, series
from stiefax._step.tangent import Tangent

# A step keeps a share of the drift that it found. Up to a half, that cannot pile up.
_MOST_KEPT = 0.5


class Stepped(NamedTuple):
    point: Array
    size: Array
    capped: Array


def step(
    point: Array, tangent: Tangent, rate: Array, max_step: Array, precision: Precision
) -> Stepped:
    """cay(W/2)X for the step rate·π(Z), from a point that has only drifted."""
    trial = cap.trial(tangent, rate, max_step)
    # A square point has no B. Its whole step can stand for B, which leaves no A.
    outside = tangent.vector if tangent.outside is None else tangent.outside
    turn = turn_squared = jnp.zeros_like(tangent.turn)

    # Products. H holds the step's Gram matrix and the point's drift together.
    excess = gram.error(point + scale(trial.rate, outside))
    if tangent.outside is not None:
        turn = scale(trial.rate, tangent.turn)
        turn_squared = matmul(turn, turn, precision)

    # Size and cap. H cannot resolve less than one rounding.
    squared_size = norm(excess - turn_squared) + linalg.epsilon(point)
    factor, size, capped = cap.apply(trial, squared_size)

    # Series.
    ratio = scale(factor / 2, turn) - scale(factor**2 / 4, excess)
    total = series.geometric(ratio, precision)

    # Update.
    straight = point + scale(factor * trial.rate, outside)
    bend = matmul(point + straight, total, precision)

    # That repaired the drift too, unless the step was shortened, turned far, or came
    # from a mostly normal direction. Those steps are polished.
    turned = size if tangent.outside is None else factor * jnp.sqrt(norm(turn_squared))
    kept = jnp.maximum(1 - factor**2, turned)
    kept = jnp.maximum(kept, size * factor * trial.normal_size / 2)
    moved = repair.polish(straight, bend, kept > _MOST_KEPT, precision)
    return Stepped(moved, size, capped)
