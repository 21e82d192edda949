"""The public optimisers. Each has the state and the results of a chain of blocks."""

import optax
from jax.typing import ArrayLike

from stiefax._base import checks
from stiefax._base.matrix_units import Precision
from stiefax._optim import rules, transformations
from stiefax._optim.blocks import MUON_EPS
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
    precision: Precision = "mixed",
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
    checks.metric(metric)
    retraction = Retraction("cayley", max_step, iterations, precision=precision)
    rule: rules.Rule = rules.Projection(metric, retraction.products)
    if momentum is not None:
        checks.momentum("momentum", momentum, nesterov)
        rule = rules.Momentum(momentum, nesterov, retraction.products, metric)
    elif nesterov:
        raise ValueError("nesterov=True needs momentum. Give one, such as 0.9.")
    # The chain starts with `project_to_skew`, whose work the rule does too.
    return transformations.fused(rule, learning_rate, retraction, stateless_blocks=1)


def cayley_adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    max_step: ArrayLike = 1.0,
    iterations: int | None = None,
    precision: Precision = "mixed",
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
    checks.adam(b1, b2, eps)
    retraction = Retraction("cayley", max_step, iterations, precision=precision)
    rule = rules.Adam(b1, b2, eps, retraction.products)
    return transformations.fused(rule, learning_rate, retraction)


def cayley_muon(
    learning_rate: optax.ScalarOrSchedule,
    momentum: ArrayLike = 0.95,
    nesterov: bool = True,
    *,
    steps: int = 3,
    eps: ArrayLike = MUON_EPS,
    max_step: ArrayLike = 1.0,
    precision: Precision = "mixed",
) -> optax.GradientTransformationExtraArgs:
    """Muon on the manifold: steepest descent in the spectral norm, with momentum.

    The learning rate is the spectral norm of each matrix's step: start near 0.05.
    The cap measures up to p^¼ times that, for p columns.

    Args:
      learning_rate: a number or a schedule.
      momentum: as in `scale_by_tangent_muon`.
      nesterov: likewise.
      steps: likewise.
      eps: likewise.
      max_step: as in `cayley_retraction`; at most 1.
      precision: as in `cayley_retraction`.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> tx, point = stiefax.cayley_muon(0.01, steps=8), jnp.eye(4, 2)
      >>> updates, _ = tx.update(jnp.arange(8.0).reshape(4, 2), tx.init(point), point)
      >>> print(jnp.linalg.svdvals(updates).round(3))
      [0.01 0.01]
    """
    checks.muon(momentum, nesterov, steps, eps)
    rule = rules.Muon(momentum, nesterov, steps, eps, precision)
    retraction = Retraction("cayley", max_step, precision=precision)
    return transformations.fused(rule, learning_rate, retraction)
