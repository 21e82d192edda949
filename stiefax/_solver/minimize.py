"""Runs the solver until the tangent gradient is small."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import checks, linalg
from stiefax._base.trees import PyTree
from stiefax._leaves import parts
from stiefax._leaves.masks import Mask
from stiefax._optim.constrain import orthonormalize
from stiefax._solver import iteration
from stiefax._solver.problem import Position, Problem, dot, norm

_MEMORY_SIZE = 10
# By then, steps from the last one's length down to below rounding have all failed.
_MOST_FAILURES = 4
# The default tolerance is ε to this power, of the gradient's scale: 24 roundings in
# float32, and 1,400 in float64, which has digits to spare.
_TOLERANCE_POWER = 0.8
# Stiffness that no step has seen for a few dozen steps belongs to another place.
_FORGETTING = 0.9


class Solution(NamedTuple):
    """What `minimize` found.

    Attributes:
      params: the best finite point, to within the rounding of the loss.
      value: the loss there.
      gradient_norm: the norm of its tangent gradient, over all leaves.
      steps: how many line searches were made.
      evaluations: how often the loss and its gradient were computed.
      converged: whether `gradient_norm` is at most the tolerance.
    """

    params: PyTree
    value: Array
    gradient_norm: Array
    steps: Array
    evaluations: Array
    converged: Array


class _Progress(NamedTuple):
    here: Position
    tangent: Any
    memory: iteration.Memory
    stiffness: Array
    steps: Array


def minimize(
    loss: Callable[[PyTree], ArrayLike],
    params: PyTree,
    mask: Mask = None,
    *,
    tolerance: ArrayLike | None = None,
    max_steps: int = 1000,
) -> Solution:
    """Finds a local minimum of a deterministic loss, with chosen leaves orthonormal.

    It runs `cayley_lbfgs` from the nearest orthonormal start. Each call compiles the
    loss; to solve many problems, put the call under `jax.jit` or `jax.vmap`.

    Args:
      loss: a smooth function from the parameters to a real scalar.
      params: the start, real or complex, in single or double precision.
      mask: as in `constrain`. `None` reads every leaf as `"stack"`.
      tolerance: for the norm of the tangent gradient. `None` is a little above what
        rounding leaves of it, whatever the scale of the loss.
      max_steps: after which it gives up.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> loss = lambda x: -jnp.sum(jnp.array([1.0, 2.0, 3.0]) @ x**2)
      >>> found = stiefax.minimize(loss, jnp.ones((3, 1)))
      >>> print(f"{found.value:.3f} {found.converged}")
      -3.000 True
    """
    if tolerance is not None:
        rule = "a number of at least 0, or None"
        checks.number("tolerance", tolerance, lambda value: value >= 0, rule)
    checks.iterations(max_steps, "max_steps")
    return jax.jit(functools.partial(_minimize, loss, mask))(
        params, tolerance, max_steps
    )


def _minimize(
    loss: Callable[[PyTree], Any],
    mask: Mask,
    params: PyTree,
    tolerance: Array | None,
    max_steps: Array,
) -> Solution:
    problem = Problem(params, mask)
    point = problem.flatten(orthonormalize(params, mask), parts.POINTS)

    def is_converged(progress: _Progress) -> Array:
        scale = norm(progress.here.gradient) + progress.stiffness
        default = problem.epsilon**_TOLERANCE_POWER * scale
        small = norm(progress.tangent) <= (default if tolerance is None else tolerance)
        return small & is_finite(progress)

    def is_finite(progress: _Progress) -> Array:
        return jnp.isfinite(progress.here.value) & jnp.isfinite(norm(progress.tangent))

    def unfinished(progress: _Progress) -> Array:
        hopeful = is_finite(progress) & (progress.memory.failures < _MOST_FAILURES)
        return hopeful & ~is_converged(progress) & (progress.steps < max_steps)

    def step(progress: _Progress) -> _Progress:
        here, tangent, memory, stiffness, steps = progress
        there, memory = iteration.advance(problem, loss, here, tangent, memory)
        if tolerance is None:
            stiffness = _stiffness(problem, here, there, stiffness)
        return _Progress(there, problem.tangent(there), memory, stiffness, steps + 1)

    # A start that is already a solution takes no step to learn the stiffness from.
    points = [point] if tolerance is not None else [point, _nudged(problem, point)]
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *points)
    found = jax.lax.map(functools.partial(problem.evaluate, loss), stacked)
    first, last = (jax.tree.map(lambda x, i=i: x[i], found) for i in (0, -1))
    progress = _Progress(
        first,
        problem.tangent(first),
        iteration.start(problem, point, _MEMORY_SIZE),
        _stiffness(problem, first, last, jnp.zeros_like(first.value)),
        jnp.zeros((), jnp.int32),
    )
    progress = jax.lax.while_loop(unfinished, step, progress)
    return Solution(
        params=problem.unflatten(progress.here.point, parts.POINTS),
        value=progress.here.value,
        gradient_norm=norm(progress.tangent),
        steps=progress.steps,
        evaluations=len(points) + progress.memory.evaluations,
        converged=is_converged(progress),
    )


def _nudged(problem: Problem, point: Any) -> Any:
    """A point nearby, far enough for `_stiffness` to trust."""

    def nudge(leaf: Array) -> Array:
        pattern = jnp.cos(jnp.arange(leaf.size)).reshape(leaf.shape)
        return leaf * (1 + 10 * problem.epsilon**0.5 * pattern).astype(leaf.dtype)

    return jax.tree.map(nudge, point)


def _stiffness(problem: Problem, here: Position, there: Position, old: Array) -> Array:
    """How much the gradient would change if each leaf moved by its own size, or by 1.

    Rounding the point changes it by ε times that. Only long steps count, lest a kink in
    the loss pass for stiffness.
    """
    squared: Any = 0
    for path, leaf in here.point.items():
        moved = {path: there.point[path] - leaf}
        squared += dot(moved, moved) / jnp.maximum(jnp.sum(linalg.squared(leaf)), 1)
    new = norm(optax.tree.sub(there.gradient, here.gradient)) / jnp.sqrt(squared)
    trusted = (squared > problem.epsilon) & jnp.isfinite(new)
    return jnp.where(trusted, jnp.maximum(new, _FORGETTING * old), old)
