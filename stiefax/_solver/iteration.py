"""One iteration: Optax's L-BFGS direction, and its zoom line search along the curve."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._base import linalg
from stiefax._base.trees import PyTree
from stiefax._leaves.leafwise import Leaves
from stiefax._solver.problem import Position, Problem, divide, dot, norm

# As in `optax.lbfgs`.
_MOST_TRIALS = 20
# The curve has all but ended here, and its solve has a condition of only 65.
_LONGEST_STEP = 16.0
# A loss is known to this many roundings of itself, and of what its point can change.
_NOISE_ULPS = 16
# A search can shorten a step a million times, so the next one overlaps it by half.
_RETREAT = 1e-3


class Memory(NamedTuple):
    """What an iteration leaves for the next."""

    pairs: Any
    unit: Array  # Divides the loss, so that its scale has no say.
    reach: Array  # The length of the step that starts afresh.
    failures: Array  # Searches in a row that found no point.
    evaluations: Array


class _Trial(NamedTuple):
    slope: Array
    position: Position


def start(problem: Problem, point: Leaves, size: int) -> Memory:
    one, zero = jnp.ones((), problem.dtype), jnp.zeros((), jnp.int32)
    return Memory(optax.scale_by_lbfgs(size).init(point), one, one, zero, zero)


def advance(
    problem: Problem,
    loss: Callable[[PyTree], Any],
    here: Position,
    tangent: Leaves,
    memory: Memory,
) -> tuple[Position, Memory]:
    """The next position, which is this one if the search fails."""
    direction, memory = _direction(problem, here.point, tangent, memory)
    noise = jnp.abs(here.value) + norm(here.gradient) * norm(here.point)
    noise *= _NOISE_ULPS * problem.epsilon
    slope = dot(divide(tangent, memory.unit), direction)
    there, trials = _search(problem, loss, here, direction, slope, memory.unit, noise)

    length = norm(optax.tree.sub(there.point, here.point))
    found = (
        jnp.isfinite(there.value) & (there.value <= here.value + noise) & (length > 0)
    )
    reach = jnp.where(found, length, _RETREAT * memory.reach)
    return optax.tree.where(found, there, here), memory._replace(
        reach=jnp.clip(reach, problem.epsilon**2, 1),
        failures=jnp.where(found, 0, memory.failures + 1),
        evaluations=memory.evaluations + trials.astype(jnp.int32),
    )


def _direction(
    problem: Problem, point: Leaves, tangent: Leaves, memory: Memory
) -> tuple[Leaves, Memory]:
    # A pair without positive curvature would lead to saddles, or uphill. So would none
    # at all, after a failed search, lead nowhere new. Both start afresh.
    pairs: Any = memory.pairs
    moved: Any = optax.tree.sub(point, pairs.params)
    changed: Any = optax.tree.sub(divide(tangent, memory.unit), pairs.updates)
    least = problem.epsilon * jnp.sqrt(dot(moved, moved) * dot(changed, changed))
    keep = (pairs.count > 0) & (dot(moved, changed) > least)
    pairs = optax.tree.where(keep, pairs, optax.tree.zeros_like(pairs))
    length = norm(tangent)
    unit = jnp.where(keep | (length == 0), memory.unit, length / memory.reach)

    gradient = divide(tangent, unit)
    lbfgs = optax.scale_by_lbfgs(len(pairs.weights_memory))
    uphill, new_pairs = lbfgs.update(gradient, pairs, point)
    uphill = optax.tree.where(dot(gradient, uphill) > 0, uphill, gradient)
    direction = optax.tree.cast_like(optax.tree.scale(-1, uphill), point)
    return direction, memory._replace(
        pairs=optax.tree.cast_like(new_pairs, pairs), unit=unit
    )


def _search(
    problem: Problem,
    loss: Callable[[PyTree], Any],
    here: Position,
    direction: Leaves,
    slope: Array,
    unit: Array,
    noise: Array,
) -> tuple[Position, Array]:
    """The position that the search ends on, and how many it evaluated.

    Optax keeps only the accepted trial's gradient. So it searches a line of `_Trial`s
    whose first field is the distance, and whose "gradient" is the whole trial.
    """

    def evaluate(probe: _Trial) -> tuple[Array, _Trial]:
        point, velocity = problem.move(here.point, direction, probe.slope)
        there = problem.evaluate(loss, point)
        slope = dot(divide(there.gradient, unit), velocity)
        return (there.value - here.value + noise) / unit, _Trial(slope, there)

    score = jax.custom_vjp(lambda probe: evaluate(probe)[0])
    score.defvjp(evaluate, lambda trial, _: (trial,))

    matrices = problem.selected(direction).values()
    longest = jnp.max(jnp.array([jnp.max(linalg.norm(each)) for each in matrices]))
    search = optax.scale_by_zoom_linesearch(
        _MOST_TRIALS,
        max_learning_rate=_LONGEST_STEP / longest,
        # The score starts at the noise. Within that much, slopes decide alone.
        approx_dec_rtol=1.0,
        initial_guess_strategy="one",
    )
    first = _Trial(slope, here)
    origin = optax.tree.zeros_like(first)
    line = origin._replace(slope=jnp.ones_like(slope))
    state: Any = search.update(
        line,
        search.init(origin),
        origin,
        value=noise / unit,
        grad=first,
        value_fn=lambda probe: score(probe),
    )[1]
    return state.grad.position, state.info.num_linesearch_steps
