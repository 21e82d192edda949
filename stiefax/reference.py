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
from stiefax._leaves import fields, leafwise
from stiefax._leaves.roles import Role
from stiefax._optim import rules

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
    state: "_ReferenceState",
    *,
    count: Array,
    decay: ArrayLike,
    **options: Any,
) -> tuple[Array, "_ReferenceState"]:
    generator = geometry.skew_generator(point, scale(decay, state.momentum) + gradient)
    update = _descend(point, generator, **options)
    return update, state._replace(momentum=matmul(generator, point))


def _adam_step(
    point: Array,
    gradient: Array,
    state: "_ReferenceState",
    *,
    count: Array,
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    **options: Any,
) -> tuple[Array, "_ReferenceState"]:
    momentum, factor, second_moment = rules.Adam(b1, b2, eps, "highest").accumulate(
        gradient, state.momentum, state.second_moment, count
    )
    generator = geometry.skew_generator(point, momentum)
    update = _descend(point, scale(factor, generator), **options)
    momentum = matmul(generator, point)
    return update, state._replace(momentum=momentum, second_moment=second_moment)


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


_ROLES = _ReferenceState(Role.STEP_COUNT, Role.MATRIX, Role.NUMBER)  # type: ignore[arg-type]


def _optimizer(
    step: Any, learning_rate: optax.ScalarOrSchedule, iterations: int, **options: Any
) -> optax.GradientTransformationExtraArgs:
    checks.learning_rate(learning_rate)
    checks.iterations(iterations)

    def init(params: PyTree) -> _ReferenceState:
        for path, leaf in leafwise.matrices(params).items():
            leaf_checks.dense_size(path, leaf)
        return fields.initial(_ROLES, params)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, _ReferenceState]:
        points, gradients = leafwise.points_and_gradients(params, updates)
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        results = leafwise.map_matrices(
            step,
            jax.tree.map(linalg.widen, points),
            gradients,
            fields.by_leaf(_ROLES, state, points),
            count=fields.next_count(_ROLES, state),
            rate=rate,
            iterations=iterations,
            **options,
        )
        changes, new_state = leafwise.unzip(results, 2)
        state = fields.joined(_ROLES, state, new_state)
        return leafwise.as_updates(changes, updates, params), state

    return optax.GradientTransformationExtraArgs(init, update)
