"""The public blocks, for chains of your own."""

import numpy as np
import optax
from jax.typing import ArrayLike

from stiefax._base import checks
from stiefax._base.matrix_units import Precision
from stiefax._optim import rules, transformations
from stiefax._step.retraction import Retraction
from stiefax._step.retractions import Kind
from stiefax._step.retractions.cayley import Method
from stiefax._step.tangent import Metric

# Optax's Muon has the same default. `optax.inject_hyperparams` stores every Python
# float in the state, defaults too, but not a NumPy scalar. So checkpoints that hold no
# `eps` still restore, and an `eps` that the user gives is injected as usual.
MUON_EPS = np.float32(1e-8)


def project_to_skew(
    metric: Metric = "euclidean", *, precision: Precision = "mixed"
) -> optax.GradientTransformationExtraArgs:
    """Turns each gradient G into the tangent vector WX of its skew generator W.

    Args:
      metric: `"euclidean"` gives G − X sym(XᴴG), the orthogonal projection.
        `"canonical"` gives G − XGᴴX, which is twice that for square X.
      precision: `"mixed"` follows `jax_default_matmul_precision`, so it uses an
        accelerator's matrix units. `"highest"` rounds no operand.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> tx, point = stiefax.project_to_skew(), jnp.eye(3, 1)
      >>> tangent, _ = tx.update(jnp.ones((3, 1)), tx.init(point), point)
      >>> print(tangent.T)
      [[0. 1. 1.]]
    """
    checks.metric(metric)
    checks.precision(precision)
    return transformations.block(rules.Projection(metric, precision))


def tangent_momentum(
    decay: ArrayLike, nesterov: bool = False, *, precision: Precision = "mixed"
) -> optax.GradientTransformationExtraArgs:
    """Keeps momentum in the tangent space: M ← π(decay·M + G).

    One projection π both makes the gradient tangent and carries the old momentum to
    the current point.

    Args:
      decay: the share of the momentum that each step keeps.
      nesterov: whether to return π(decay·M + G) with the new M, instead of M.
      precision: as in `project_to_skew`.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> tx, point = stiefax.tangent_momentum(0.5), jnp.eye(2, 1)
      >>> _, state = tx.update(jnp.ones((2, 1)), tx.init(point), point)
      >>> print(tx.update(jnp.zeros((2, 1)), state, point)[0].T)
      [[0.  0.5]]
    """
    checks.momentum("decay", decay, nesterov)
    checks.precision(precision)
    return transformations.block(rules.Momentum(decay, nesterov, precision))


def scale_by_tangent_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    *,
    precision: Precision = "mixed",
) -> optax.GradientTransformationExtraArgs:
    """Adam with tangent momentum, and one second moment for each matrix.

    M ← π(b1·M + (1 − b1)G) and v ← b2·v + (1 − b2)‖G‖²_F. The result is M/(√v + eps),
    after Adam's bias corrections, so its Frobenius norm is about 1 at most.

    Args:
      b1: the decay of the momentum.
      b2: the decay of the second moment.
      eps: added to the denominator.
      precision: as in `project_to_skew`.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> tx, point = stiefax.scale_by_tangent_adam(), jnp.eye(3, 1)
      >>> gradient = jnp.array([[0.0], [30.0], [40.0]])
      >>> print(tx.update(gradient, tx.init(point), point)[0].T.round(3))
      [[0.  0.6 0.8]]
    """
    checks.adam(b1, b2, eps)
    checks.precision(precision)
    return transformations.block(rules.Adam(b1, b2, eps, precision))


def scale_by_tangent_muon(
    momentum: ArrayLike = 0.95,
    nesterov: bool = True,
    *,
    steps: int = 3,
    eps: ArrayLike = MUON_EPS,
    precision: Precision = "mixed",
) -> optax.GradientTransformationExtraArgs:
    """Tangent momentum M, and then the steepest direction in the spectral norm.

    Among tangent D with ‖D‖₂ ≤ 1, that is the one with the largest Re⟨M, D⟩. It is
    sign(skew(MXᴴ))·X, found without an n×n matrix. The state is `tangent_momentum`'s.

    Args:
      momentum: the decay of `tangent_momentum`.
      nesterov: as in `tangent_momentum`.
      steps: how many iterations approximate the sign. Three take to 1 each singular
        value above a tenth of the spectral norm's bound, and each further one quarters
        that limit.
      eps: added to that bound when M is normalised, so that a vanishing momentum
        gives a vanishing step. The default is 1e-8.
      precision: as in `project_to_skew`.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> tx, point = stiefax.scale_by_tangent_muon(), jnp.eye(3, 1)
      >>> gradient = jnp.array([[0.0], [30.0], [40.0]])
      >>> direction, _ = tx.update(gradient, tx.init(point), point)
      >>> print(f"{direction[1, 0]:.2f} {direction[2, 0]:.2f}")
      0.60 0.80
    """
    checks.muon(momentum, nesterov, steps, eps)
    checks.precision(precision)
    return transformations.block(rules.Muon(momentum, nesterov, steps, eps, precision))


def cayley_retraction(
    *,
    max_step: ArrayLike | None = 1.0,
    iterations: int | None = None,
    method: Method = "iterative",
    repair: bool = True,
    precision: Precision = "mixed",
) -> optax.GradientTransformationExtraArgs:
    """Turns each step D into Y − X, where Y = cay(W/2)X lies on the manifold.

    W is the Euclidean skew generator of D, which need not be tangent. **It must be
    last in a chain:** whatever changes its updates leaves the manifold.

    Args:
      max_step: the longest step, by an upper bound on its spectral norm. A longer
        one keeps its direction, is shortened, and is counted in `step_info`. More
        than 1, or `None` for no cap, needs `method="solve"`.
      iterations: `None` iterates until the result is the closed form to rounding. A
        number s gives the iterate Yₛ of Li et al., which is not exactly orthonormal.
      method: `"iterative"` uses matrix products only; `"solve"` a p×p solve.
      repair: whether each step also removes the drift that it finds.
      precision: as in `project_to_skew`. The result is on the manifold with either,
        since its Gram matrix is always exact. So is every product of a step that
        does not correct itself: with `iterations`, `"solve"` or `repair=False`.

    Examples:
      >>> import jax.numpy as jnp, optax, stiefax
      >>> tx = optax.chain(optax.sgd(1.0), stiefax.cayley_retraction())
      >>> point, gradient = jnp.eye(2, 1), jnp.array([[0.0], [-1.0]])
      >>> updates, _ = tx.update(gradient, tx.init(point), point)
      >>> print(optax.apply_updates(point, updates).T.round(3))
      [[0.6 0.8]]
    """
    return transformations.last_block(
        Retraction("cayley", max_step, iterations, method, repair, precision)
    )


def retraction(
    kind: Kind = "cayley",
    *,
    max_step: ArrayLike = 1.0,
    precision: Precision = "mixed",
) -> optax.GradientTransformationExtraArgs:
    """Turns each step into Y − X, where Y is a retraction of its tangent part D.

    **It must be last in a chain.** Every kind has the state of `cayley_retraction`,
    so a run can change from one to another.

    Args:
      kind: `"cayley"` is `cayley_retraction`. `"polar"` is the polar factor of X + D.
        `"qr"` is the Q of X + D, with R's diagonal positive. `"exponential"` follows
        the geodesic of the Euclidean metric.
      max_step: as in `cayley_retraction`; at most 1.
      precision: as in `cayley_retraction`.

    Examples:
      >>> import jax.numpy as jnp, optax, stiefax
      >>> tx = optax.chain(optax.sgd(0.75), stiefax.retraction("polar"))
      >>> point, gradient = jnp.eye(2, 1), jnp.array([[0.0], [-1.0]])
      >>> updates, _ = tx.update(gradient, tx.init(point), point)
      >>> print(optax.apply_updates(point, updates).T.round(3))
      [[0.8 0.6]]
    """
    return transformations.last_block(Retraction(kind, max_step, precision=precision))
