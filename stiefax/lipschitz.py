"""Tools for 1-Lipschitz networks, whose predictions come with a proof of robustness.

Build one from `OrthogonalConv` and `OrthogonalDense`, in `stiefax.linen` or
`stiefax.nnx`, with `max_min` between them. Train it with `MASK` and `margin_loss`.
Distances are Euclidean, in the units of the network's input.
"""

import math

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import checks, leaf_checks, linalg, trees
from stiefax._base.trees import PyTree
from stiefax._layers import orthogonal

__all__ = ["MASK", "bound", "certified_radius", "margin_loss", "max_min"]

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
    first, second = jnp.unstack(x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2), axis=-1)
    # `jnp.maximum` would split the gradient at a tie, which shortens it.
    swap = second > first
    pairs = jnp.where(swap, second, first), jnp.where(swap, first, second)
    return jnp.stack(pairs, axis=-1).reshape(x.shape)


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
      logits: `(..., classes)`.
      labels: integers of shape `(...)`.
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
    logits, is_label = _with_labels(logits, labels)
    shifted = jnp.where(is_label, logits - margin, logits) / temperature
    losses = optax.softmax_cross_entropy_with_integer_labels(
        shifted, jnp.asarray(labels)
    )
    return temperature * losses


def certified_radius(
    logits: Array, labels: ArrayLike, head: ArrayLike | None = None
) -> Array:
    """For each example, a distance within which every input gets its label.

    It is 0 for a misclassified example. The network must be 1-Lipschitz: divide the
    result by `bound(params)` to account for the parameters as they are.

    Args:
      logits: `(..., classes)`.
      labels: integers of shape `(...)`.
      head: the kernel `(features, classes)` of a last dense layer, which may be any
        matrix. Only the network before it then has to be 1-Lipschitz.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> logits = jnp.array([[3.0, 1.0, 0.0], [3.0, 1.0, 0.0]])
      >>> print(stiefax.lipschitz.certified_radius(logits, jnp.array([0, 1])).round(3))
      [1.414 0.   ]
    """
    logits, is_label = _with_labels(logits, labels)
    leads = (
        jnp.max(logits, -1, where=is_label, initial=-jnp.inf, keepdims=True) - logits
    )
    # How fast the lead over each rival can shrink.
    rates: ArrayLike = math.sqrt(2)
    if head is not None:
        head = linalg.widen(head)
        if head.shape[1:] != logits.shape[-1:]:
            raise ValueError(
                f"head has shape {head.shape}, but the logits {logits.shape}. Pass the "
                "last layer's kernel, of shape (features, classes)."
            )
        distances = jax.lax.map(
            lambda own: linalg.norm((head.T - own[None])[..., None]), head.T
        )
        rates = distances[jnp.asarray(labels)]
    radii = jnp.where(leads > 0, leads / rates, 0)
    return jnp.min(radii, -1, where=~is_label, initial=jnp.inf)


def bound(params: PyTree) -> float:
    """An upper bound on the Lipschitz constant of the orthogonal layers in `params`.

    It is the product of the layers' own bounds, each at least 1, computed in float64
    from the parameters as they are. So it shows a forgotten mask, or the rounding of
    half precision. It holds for a network that uses each layer once, in sequence, and
    is otherwise 1-Lipschitz. **Other layers' parameters are ignored.**

    Args:
      params: linen's parameters, or an NNX model or its state.

    Examples:
      >>> import jax, jax.numpy as jnp, stiefax.linen
      >>> params = stiefax.linen.OrthogonalDense(4).init(jax.random.key(0), jnp.ones(6))
      >>> print(f"{stiefax.lipschitz.bound(jax.tree.map(lambda x: 2 * x, params)):.3f}")
      2.000
    """
    bounds = []
    for path, leaf in trees.by_path(params).items():
        name = path.rpartition("/")[2]
        if name in (orthogonal.MATRIX, orthogonal.PROJECTORS):
            leaf_checks.has_values(path, leaf)
            bounds.append(orthogonal.norm_bound(name, leaf))
    if not bounds:
        raise ValueError(
            "These parameters hold no OrthogonalConv or OrthogonalDense, so there is "
            "nothing to bound. Pass those of the trained model, before any export."
        )
    return math.prod(bounds)


def _with_labels(logits: Array, labels: ArrayLike) -> tuple[Array, Array]:
    """The logits in at least float32, and which of them belong to the labels."""
    logits, labels = linalg.widen(logits), jnp.asarray(labels)
    if labels.shape != logits.shape[:-1] or not jnp.issubdtype(
        labels.dtype, jnp.integer
    ):
        raise ValueError(
            f"labels has shape {labels.shape} and dtype {labels.dtype}, but logits of "
            f"shape {logits.shape} need integers of shape {logits.shape[:-1]}. Use "
            "argmax for a one-hot code."
        )
    return logits, jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
