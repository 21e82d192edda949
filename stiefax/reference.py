"""Cayley SGD and Cayley Adam of Li, Fuxin and Todorovic (ICLR 2020), dense and plain.

They form the n×n generator W, limit the step size to 1/(‖W‖₁ + 1e-8), run a fixed
number of iterations, and never repair the drift. Use them for teaching, as a
baseline, or for recipes tuned to that limit.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax import geometry
from stiefax._base import checks, leaf_checks, linalg
from stiefax._base.linalg import matmul, scale
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise
from stiefax._step import rules

__all__ = ["cayley_adam", "cayley_sgd"]


def cayley_sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike = 0.0,
    iterations: int = 2,
) -> optax.GradientTransformationExtraArgs:
    """Cayley SGD with momentum.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> tx, point = stiefax.reference.cayley_sgd(0.1), jnp.eye(2, 1)
      >>> updates, _ = tx.update(jnp.array([[0.0], [-1.0]]), tx.init(point), point)
      >>> print(*(f"{entry:.3f}" for entry in (point + updates)[:, 0]))
      0.995 0.100
    """
    checks.decay("momentum", momentum)
    return _optimizer(_sgd_step, learning_rate, iterations, decay=momentum)


def cayley_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    iterations: int = 2,
) -> optax.GradientTransformationExtraArgs:
    """Cayley Adam, with the moments of `stiefax.scale_by_tangent_adam`."""
    checks.adam(b1, b2, eps)
    return _optimizer(_adam_step, learning_rate, iterations, b1=b1, b2=b2, eps=eps)


def _sgd_step(
    point: Array,
    gradient: Array,
    momentum: Array,
    second_moment: Array,
    *,
    count: Array,
    decay: ArrayLike,
    **options: Any,
) -> tuple[Array, Array, Array]:
    generator = geometry.skew_generator(point, scale(decay, momentum) + gradient)
    return (
        _descend(point, generator, **options),
        matmul(generator, point),
        second_moment,
    )


def _adam_step(
    point: Array,
    gradient: Array,
    momentum: Array,
    second_moment: Array,
    *,
    count: Array,
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    **options: Any,
) -> tuple[Array, Array, Array]:
    adam = rules.Adam(count, b1, b2, eps, "highest")
    momentum, factor, second_moment = adam.accumulate(gradient, momentum, second_moment)
    generator = geometry.skew_generator(point, momentum)
    update = _descend(point, scale(factor, generator), **options)
    return update, matmul(generator, point), second_moment


def _descend(point: Array, generator: Array, rate: ArrayLike, iterations: int) -> Array:
    """Y − X after iterating Y ← X − ½αW(X + Y) from Y = X − αWX."""
    one_norm = jnp.max(jnp.sum(jnp.abs(generator), axis=-2), axis=-1)
    step_size = jnp.minimum(linalg.real_scalar(rate, point), 1 / (one_norm + 1e-8))

    def iterate(_: int, change: Array) -> Array:
        return scale(-step_size / 2, matmul(generator, 2 * point + change))

    first = scale(-step_size, matmul(generator, point))
    return jax.lax.fori_loop(0, iterations, iterate, first)


class _ReferenceState(NamedTuple):
    count: Array  # type: ignore[assignment]
    momentum: PyTree
    second_moment: PyTree


def _optimizer(
    step: Any, learning_rate: optax.ScalarOrSchedule, iterations: int, **options: Any
) -> optax.GradientTransformationExtraArgs:
    checks.learning_rate(learning_rate)
    checks.iterations(iterations)

    def init(params: PyTree) -> _ReferenceState:
        for path, leaf in leafwise.matrices(params).items():
            leaf_checks.dense_size(path, leaf)
        zeros = leafwise.zeros(params), leafwise.zeros_per_matrix(params)
        return _ReferenceState(jnp.zeros((), jnp.int32), *zeros)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, _ReferenceState]:
        points, gradients = leafwise.points_and_gradients(params, updates)
        count = jnp.asarray(optax.safe_increment(state.count))
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        results = leafwise.map_matrices(
            step,
            jax.tree.map(linalg.widen, points),
            gradients,
            leafwise.state_leaves(state.momentum, points),
            leafwise.state_leaves(state.second_moment, points, per_matrix=True),
            count=count,
            rate=rate,
            iterations=iterations,
            **options,
        )
        changes, momentum, second_moment = leafwise.unzip(results, 3)
        state = _ReferenceState(
            count,
            leafwise.as_state(momentum, state.momentum),
            leafwise.as_state(second_moment, state.second_moment),
        )
        return leafwise.as_updates(changes, updates, params), state

    return optax.GradientTransformationExtraArgs(init, update)
