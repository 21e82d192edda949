"""Tools for networks whose predictions come with a proof of robustness.

Build one from `OrthogonalConv` and `OrthogonalDense`, in `stiefax.linen` or
`stiefax.nnx`, with `max_min` between them. Train it with `MASK` and `margin_loss`.
`bound` and `certified_radius` read the traced function, so they take any JAX network.
Distances are Euclidean, in the units of the network's input.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import checks, linalg
from stiefax._certify import certificates, marks

__all__ = [
    "MASK",
    "assume",
    "bound",
    "certified_radius",
    "l2_pool",
    "margin_loss",
    "max_min",
    "residual",
]

#: The mask that selects the constrained parameters of the orthogonal layers.
MASK = {"*_orthonormal": "stack"}


def max_min(x: Array) -> Array:
    """Sorts each pair of neighbouring channels, with the larger first.

    It only permutes its input. So it is 1-Lipschitz and, unlike ReLU, keeps the norm of
    the gradient (Anil, Lucas and Grosse, arXiv 1811.05381).

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> print(stiefax.lipschitz.max_min(jnp.array([1.0, 2.0, 4.0, 3.0])))
      [2. 1. 4. 3.]
    """
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(
            f"max_min got an array of shape {x.shape}, but it sorts pairs along the "
            "last axis. Give the layer before it an even number of features."
        )
    pairs = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
    # Flipping is several times faster on a CPU than splitting and stacking. And
    # `jnp.maximum` would split the gradient at a tie, which shortens it.
    partners = jnp.flip(pairs, axis=-1)
    larger = jnp.where(partners > pairs, partners, pairs)
    smaller = jnp.where(partners < pairs, partners, pairs)
    is_first = jax.lax.broadcast_to_rank(jnp.array([True, False]), pairs.ndim)
    return jnp.where(is_first, larger, smaller).reshape(x.shape)


def l2_pool(x: Array, window_shape: Sequence[int]) -> Array:
    """The norm of each window. Windows do not overlap, so it is 1-Lipschitz.

    Unlike an average it keeps the norm of the gradient, which is 0 for a window of
    zeros.

    Args:
      x: `(..., *spatial, channels)`, as for Flax's pooling.
      window_shape: a size for each spatial axis, which must divide that axis.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> print(stiefax.lipschitz.l2_pool(jnp.array([[3.0], [4.0]]), (2,)))
      [[5.]]
    """
    window = tuple(window_shape) if isinstance(window_shape, Sequence) else ()
    spatial = x.shape[-len(window) - 1 : -1]
    if (
        len(spatial) != len(window)
        or not window
        or any(
            not isinstance(size, numbers.Integral) or size < 1 or length % size
            for length, size in zip(spatial, window, strict=True)
        )
    ):
        raise ValueError(
            f"l2_pool got window_shape={window_shape!r} for an array of shape "
            f"{x.shape}. Give a tuple with one size for each spatial axis, which "
            "divides that axis."
        )
    pairs = zip(spatial, window, strict=True)
    split = [part for length, size in pairs for part in (length // size, size)]
    windows = x.reshape(*x.shape[: -len(window) - 1], *split, x.shape[-1])
    axes = tuple(range(-2 * len(window), 0, 2))
    return _root(jnp.sum(linalg.squared(windows), axes))


@jax.custom_jvp
def _root(squares: Array) -> Array:
    """A plain square root for `bound` to read, with a derivative of zero at zero."""
    return jnp.sqrt(squares)


_root.defjvps(lambda change, _, x: jax.jvp(linalg.safe_sqrt, (x,), (change,))[1])


def residual(
    linear: Callable[[Array], Array], activation: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """The residual block x ↦ x − 2·Aᵀ·activation(linear(x)), for linear(x) = Ax + b.

    It is 1-Lipschitz if ‖A‖₂ ≤ 1 and the activation's slopes lie between 0 and 1, as
    for an orthogonal layer and ReLU (Meunier and others, arXiv 2110.12690). `bound`
    reads both from the functions, so a steeper block gets its own larger bound.

    Args:
      linear: any affine function of a batch, such as a layer with its parameters bound.
      activation: an entrywise function.

    Examples:
      >>> import jax, jax.numpy as jnp, stiefax
      >>> block = stiefax.lipschitz.residual(lambda x: x[:, :1] - 1, jax.nn.relu)
      >>> print(block(jnp.array([[3.0, 5.0]])))
      [[-1.  5.]]
    """
    for name, function in (("linear", linear), ("activation", activation)):
        if not callable(function):
            raise ValueError(
                f"{name} is a {type(function).__name__}, but must be a function of an "
                "array. Pass one such as lambda x: x @ matrix, or jax.nn.relu."
            )
    return lambda x: marks.residual(linear, activation, jnp.asarray(x))


def margin_loss(
    logits: Array,
    labels: ArrayLike,
    margin: ArrayLike = 1.0,
    temperature: ArrayLike = 0.25,
) -> Array:
    """Each example's cross-entropy, after the margin is taken from its label's logit.

    A 1-Lipschitz network cannot scale its logits up, so the loss has to set their scale
    (Prach and Lampert, arXiv 2208.03160).

    Args:
      logits: `(..., classes)`. One logit means two classes, split at 0.
      labels: integers of shape `(...)`. One that is no class is refused, or gives NaN
        under `jit`.
      margin: the lead that the label's logit should have. Use √2 times the radius that
        you want to certify; more gives up accuracy for robustness.
      temperature: divides the logits, and multiplies the loss. Towards 0, the loss
        becomes a hinge.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> logits = jnp.array([1.0, 0.0])
      >>> print(f"{stiefax.lipschitz.margin_loss(logits, 0, temperature=1.0):.3f}")
      0.693
    """
    checks.number(
        "temperature", temperature, lambda value: value > 0, "a number above 0"
    )
    logits = linalg.widen(logits)
    if logits.shape[-1:] == (1,):
        logits = jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1)
    labels = _checked_labels(labels, logits.shape)
    is_label = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    shifted = jnp.where(is_label, logits - margin, logits) / temperature
    losses = optax.softmax_cross_entropy_with_integer_labels(shifted, labels)
    return temperature * jnp.where(is_label.any(axis=-1), 1, jnp.nan) * losses


def bound(network: Callable[[Array], Any], inputs: ArrayLike) -> float:
    """An upper bound on the Euclidean Lipschitz constant of a network, on one example.

    It traces the network, and bounds each operation in float64 with the parameters as
    they are. An operation without a rule is refused. It cannot be called under `jit`.

    Args:
      network: any function of a batch, with its parameters bound.
      inputs: a batch. The bound holds for any input of this shape and dtype. As a
        check, the network is run on this batch and near it.

    Examples:
      >>> import jax, jax.numpy as jnp, stiefax
      >>> network = lambda x: x + jax.nn.relu(x / 0.5)
      >>> print(f"{stiefax.lipschitz.bound(network, jnp.ones((1, 4))):.3f}")
      3.000
    """
    program = certificates.traced(network, inputs)
    return certificates.bound(network, program, np.asarray(inputs, program.input.dtype))


def certified_radius(
    network: Callable[[Array], Array],
    inputs: ArrayLike,
    labels: ArrayLike | None = None,
) -> np.ndarray:
    """For each example, a distance within which every input gets its label.

    It is proved for the network in exact arithmetic, and then reduced by the rounding
    that the network shows as it runs. If the network ends in a linear map, each rival
    class gets its own rate. It cannot be called under `jit`.

    Args:
      network: as in `bound`. It returns logits `(batch, classes)`, or their softmax.
        One logit, or its sigmoid, means two classes, split at 0. Any other single
        output is refused unless it is seen to take both signs.
      inputs: a batch, on which the network is run whole.
      labels: integers. A misclassified example has the radius 0. `None` certifies the
        network's own predictions.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> inputs = jnp.array([[3.0, 1.0, 0.0], [3.0, 1.0, 0.0]])
      >>> print(stiefax.lipschitz.certified_radius(jnp.abs, inputs, [0, 1]).round(3))
      [1.414 0.   ]
    """
    program = certificates.traced(network, inputs)
    inputs = np.asarray(inputs, program.input.dtype)
    classes = certificates.class_count(network, inputs)
    if labels is not None:
        labels = np.asarray(_checked_labels(labels, (len(inputs), classes)))
    return certificates.radii(network, program, inputs, labels)


def assume(function: Callable[..., Array], constant: float) -> Callable[..., Array]:
    """The same function, which `bound` takes to have this Lipschitz constant.

    The constant is only tested near the inputs, so a certificate is as true as your
    proof of it.

    Args:
      function: from an array to an array. Its further arguments, and what it closes
        over, must not depend on the network's input.
      constant: a Python number.

    Examples:
      >>> import jax, jax.numpy as jnp, stiefax
      >>> softmax = stiefax.lipschitz.assume(jax.nn.softmax, 0.5)
      >>> print(f"{stiefax.lipschitz.bound(softmax, jnp.ones((1, 4))):.3f}")
      0.500
    """
    if not isinstance(constant, numbers.Real) or not 0 <= constant < math.inf:
        raise ValueError(
            f"constant={constant!r} is not allowed. Give a finite Python number of at "
            "least 0."
        )

    def assumed(x: ArrayLike, *args: Any, **kwargs: Any) -> Array:
        return marks.assumed(
            lambda x: function(x, *args, **kwargs), jnp.asarray(x), float(constant)
        )

    return assumed


def _checked_labels(labels: ArrayLike, logits: tuple[int, ...]) -> Array:
    """The labels as integers that are wide enough to compare with every class."""
    given = labels if isinstance(labels, jax.core.Tracer) else np.asarray(labels)
    if not logits or given.shape != logits[:-1] or given.dtype.kind not in "iu":
        raise ValueError(
            f"labels has shape {given.shape} and dtype {given.dtype}, but logits of "
            f"shape {logits} need integers of shape {logits[:-1]}. Use argmax for a "
            "one-hot code."
        )
    if isinstance(given, np.ndarray) and np.any((given < 0) | (given >= logits[-1])):
        raise ValueError(
            f"labels range from {given.min()} to {given.max()}, but the classes are "
            f"0 to {logits[-1] - 1}. Leave out examples that have no class."
        )
    return given.astype(jnp.int32)  # type: ignore[return-value]
