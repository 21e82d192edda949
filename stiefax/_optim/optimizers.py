"""The optimisers. Each has the state of a chain of blocks, and that chain's results.

A chain's retraction would work out again what the block before it knew, so here one
pass does the work of all.
"""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import checks, leaf_checks
from stiefax._base.linalg import Precision
from stiefax._base.trees import PyTree
from stiefax._optim import stages
from stiefax._optim.blocks import (
    cayley_retraction,
    project_to_skew,
    scale_by_tangent_adam,
    scale_by_tangent_muon,
    tangent_momentum,
)
from stiefax._optim.states import ScaleByTangentAdamState, TangentMomentumState
from stiefax._step import rules
from stiefax._step.retraction import Retraction
from stiefax._step.tangent import Metric


def cayley_sgd(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike | None = None,
    nesterov: bool = False,
    *,
    metric: Metric = "euclidean",
    max_step: ArrayLike = 1.0,
    iterations: int | None = None,
    precision: Precision = "highest",
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent, with optional momentum, that keeps every leaf orthonormal.

    Every leaf is read as matrices in its last two axes. Use `constrain` to choose
    leaves and layouts.

    Args:
      learning_rate: a number or a schedule.
      momentum: the decay of `tangent_momentum`, or `None` to keep none.
      nesterov: whether to use Nesterov's form of momentum.
      metric: as in `project_to_skew`.
      max_step: as in `cayley_retraction`; at most 1.
      iterations: as in `cayley_retraction`.
      precision: as in `cayley_retraction`.

    Examples:
      >>> import jax, jax.numpy as jnp, optax, stiefax
      >>> loss = lambda point: -point[2, 0]
      >>> tx, point = stiefax.cayley_sgd(0.5, momentum=0.5), jnp.eye(3, 2)
      >>> state = tx.init(point)
      >>> for _ in range(30):
      ...     updates, state = tx.update(jax.grad(loss)(point), state, point)
      ...     point = optax.apply_updates(point, updates)
      >>> print(f"{loss(point):.3f}")
      -1.000
    """
    checks.learning_rate(learning_rate)
    checks.metric(metric)
    if momentum is None:
        if nesterov:
            raise ValueError("nesterov=True needs momentum. Give one, such as 0.9.")
        accumulate = optax.identity()
    else:
        checks.decay("momentum", momentum)
        accumulate = tangent_momentum(momentum, nesterov, precision=precision)
    scaling = optax.scale_by_learning_rate(learning_rate)
    retraction = Retraction(max_step, iterations, precision=precision)
    chain = optax.chain(
        project_to_skew(metric, precision=precision),
        accumulate,
        scaling,
        cayley_retraction(**retraction._asdict()),
    )

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        projection, kept, schedule, last = leaf_checks.chain_entries(state, 4)
        rate, schedule = _signed_rate(scaling, schedule)
        rule: rules.Rule = rules.Projection(metric, precision)
        if momentum is not None:
            rule = rules.Momentum(momentum, nesterov, precision, metric)
        updates, moments, last = stages.fused(
            rule, rate, retraction, updates, kept, last, params
        )
        kept = kept if momentum is None else TangentMomentumState(*moments)
        return updates, (projection, kept, schedule, last)

    return optax.GradientTransformationExtraArgs(chain.init, update)


def cayley_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    max_step: ArrayLike = 1.0,
    iterations: int | None = None,
    precision: Precision = "highest",
) -> optax.GradientTransformationExtraArgs:
    """Adam with one step size for each matrix, which stays orthonormal.

    The learning rate is about the Frobenius norm of a whole matrix's step, not the
    change of one entry, so it is far larger than `optax.adam`'s: start near 0.1, or
    near 0.001 for a recurrent matrix.

    Args:
      learning_rate: a number or a schedule.
      b1: as in `scale_by_tangent_adam`.
      b2: likewise.
      eps: likewise.
      max_step: as in `cayley_retraction`; at most 1.
      iterations: as in `cayley_retraction`.
      precision: as in `cayley_retraction`.

    Examples:
      >>> import jax.numpy as jnp, optax, stiefax
      >>> tx, point = stiefax.cayley_adam(0.1), jnp.eye(4, 2)
      >>> updates, _ = tx.update(jnp.ones((4, 2)), tx.init(point), point)
      >>> print(stiefax.orthogonality_error(optax.apply_updates(point, updates)) < 1e-6)
      True
    """
    checks.learning_rate(learning_rate)
    scaling = optax.scale_by_learning_rate(learning_rate)
    retraction = Retraction(max_step, iterations, precision=precision)
    chain = optax.chain(
        scale_by_tangent_adam(b1, b2, eps, precision=precision),
        scaling,
        cayley_retraction(**retraction._asdict()),
    )

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        adam, schedule, last = leaf_checks.chain_entries(state, 3)
        rate, schedule = _signed_rate(scaling, schedule)
        rule = rules.Adam(optax.safe_increment(adam.count), b1, b2, eps, precision)
        updates, moments, last = stages.fused(
            rule, rate, retraction, updates, [adam.mu, adam.nu], last, params
        )
        return updates, (ScaleByTangentAdamState(rule.count, *moments), schedule, last)

    return optax.GradientTransformationExtraArgs(chain.init, update)


def cayley_muon(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike = 0.95,
    nesterov: bool = True,
    *,
    steps: int = 8,
    max_step: ArrayLike = 1.0,
    precision: Precision = "highest",
) -> optax.GradientTransformationExtraArgs:
    """Muon on the manifold: steepest descent in the spectral norm, with momentum.

    The learning rate is the spectral norm of each matrix's step: start near 0.05.
    The cap measures up to p^¼ times that, for p columns.

    Args:
      learning_rate: a number or a schedule.
      momentum: as in `scale_by_tangent_muon`.
      nesterov: likewise.
      steps: likewise.
      max_step: as in `cayley_retraction`; at most 1.
      precision: as in `cayley_retraction`.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> tx, point = stiefax.cayley_muon(0.01), jnp.eye(4, 2)
      >>> updates, _ = tx.update(jnp.arange(8.0).reshape(4, 2), tx.init(point), point)
      >>> print(jnp.linalg.svdvals(updates).round(3))
      [0.01 0.01]
    """
    checks.learning_rate(learning_rate)
    scaling = optax.scale_by_learning_rate(learning_rate)
    retraction = Retraction(max_step, precision=precision)
    chain = optax.chain(
        scale_by_tangent_muon(momentum, nesterov, steps=steps, precision=precision),
        scaling,
        cayley_retraction(**retraction._asdict()),
    )

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        kept, schedule, last = leaf_checks.chain_entries(state, 3)
        rate, schedule = _signed_rate(scaling, schedule)
        rule = rules.Muon(momentum, nesterov, steps, precision)
        updates, moments, last = stages.fused(
            rule, rate, retraction, updates, kept, last, params
        )
        return updates, (TangentMomentumState(*moments), schedule, last)

    return optax.GradientTransformationExtraArgs(chain.init, update)


def _signed_rate(
    scaling: optax.GradientTransformation, state: optax.OptState
) -> tuple[Array, optax.OptState]:
    """What Optax's block would multiply by now, and its next state."""
    rate, state = scaling.update(jnp.asarray(1.0), state)
    return jnp.asarray(rate), state
