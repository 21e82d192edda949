"""Pure functions for mixtures of orthogonal experts (MOORE, arXiv 2311.11385).

The outputs of k experts for one input are the columns of a d×k matrix, so a batch
of them has shape `(..., d, k)`.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike

from stiefax._base import linalg
from stiefax._step.orthogonalize import gram_schmidt, polar_factor

__all__ = [
    "ExpertOutputs",
    "effective_rank",
    "mix",
    "orthogonality_penalty",
    "pairwise_cosine",
]

Orthogonalization = Literal["gram_schmidt", "symmetric", "normalize"] | None


class ExpertOutputs(NamedTuple):
    """What a mixture computes for a batch of inputs.

    Attributes:
      mixed: `(..., d)`, the features for each input's task.
      raw: `(..., d, k)`, the experts' outputs.
      orthogonalized: `(..., d, k)`, the outputs that were mixed.
    """

    mixed: Array
    raw: Array
    orthogonalized: Array


def mix(
    outputs: Array,
    task_weights: Array,
    task: ArrayLike,
    orthogonalization: Orthogonalization = "gram_schmidt",
) -> ExpertOutputs:
    """Orthogonalises the experts' outputs and mixes them by each input's task.

    Args:
      outputs: `(..., d, k)`, one column for each expert.
      task_weights: `(num_tasks, k)`.
      task: one integer, or an array with one axis for each batch axis `...`. An axis
        of size 1 is shared. An index outside `[0, num_tasks)` raises where it can be
        read, and gives NaN under `jit`.
      orthogonalization: `"gram_schmidt"`; `"symmetric"` for the polar factor, which
        favours no expert; `"normalize"`, which only gives each output unit length; or
        `None` for a plain mixture.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> outputs = jnp.array([[2.0, 5.0], [0.0, 3.0]])
      >>> weights = jnp.array([[1.0, 1.0], [1.0, -1.0]])
      >>> print(stiefax.experts.mix(outputs, weights, task=1).mixed)
      [ 1. -1.]
    """
    if outputs.ndim < 2 or task_weights.shape[1:] != outputs.shape[-1:]:
        raise ValueError(
            f"The experts' outputs have shape {outputs.shape} and the task weights "
            f"{task_weights.shape}. They must be (..., d, k) and (num_tasks, k), with "
            "the k experts along the last axis of both."
        )
    weights = _weights_of(task, task_weights, outputs.shape[:-2])
    if orthogonalization == "gram_schmidt":
        orthogonalized = gram_schmidt(outputs)
    elif orthogonalization == "symmetric":
        orthogonalized = polar_factor(outputs)
    elif orthogonalization == "normalize":
        orthogonalized = _unit_columns(outputs)
    elif orthogonalization is None:
        orthogonalized = outputs
    else:
        raise ValueError(
            f"Unknown orthogonalization {orthogonalization!r}. Use 'gram_schmidt', "
            "'symmetric', 'normalize' or None."
        )
    # With the long axis last the sum vectorises, and the transposes cancel.
    mixed = jnp.sum(orthogonalized.mT * weights.astype(outputs.dtype)[..., None], -2)
    return ExpertOutputs(mixed, outputs, orthogonalized)


def orthogonality_penalty(outputs: Array) -> Array:
    """‖UᴴU − I‖²_F for each d×k matrix U: the soft form of the constraint.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> print(stiefax.experts.orthogonality_penalty(2 * jnp.eye(3, 2)))
      18.0
    """
    outputs = linalg.widen(outputs)
    gram = linalg.inner(outputs, outputs)
    return linalg.squared_norm(gram - linalg.identity_like(gram))


def pairwise_cosine(outputs: Array) -> Array:
    """The mean absolute cosine between different columns of each d×k matrix.

    It is 0 for orthogonal experts and 1 for parallel ones. A zero column counts as
    orthogonal to the rest, so read it beside `effective_rank`.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> outputs = jnp.array([[1.0, 3.0], [0.0, 4.0]])
      >>> print(f"{stiefax.experts.pairwise_cosine(outputs):.2f}")
      0.60
    """
    directions = _unit_columns(linalg.widen(outputs))
    cosines = jnp.abs(jnp.triu(linalg.inner(directions, directions), 1))
    count = outputs.shape[-1]
    return jnp.sum(cosines, axis=(-2, -1)) / max(count * (count - 1) // 2, 1)


def effective_rank(outputs: Array) -> Array:
    """The exponential of the entropy of each matrix's normalised singular values.

    It is k for orthogonal experts of equal length, 1 for parallel ones, and 0 if
    all are zero.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> print(f"{stiefax.experts.effective_rank(jnp.eye(5, 3)):.2f}")
      3.00
    """
    outputs = linalg.widen(outputs)
    values = jnp.linalg.svd(outputs, compute_uv=False)
    total = jnp.sum(values, axis=-1, keepdims=True)
    shares = values / jnp.where(total > 0, total, 1)
    entropy = -jnp.sum(shares * jnp.log(jnp.where(shares > 0, shares, 1)), axis=-1)
    return jnp.where(total[..., 0] == 0, 0, jnp.exp(entropy))


def _unit_columns(outputs: Array) -> Array:
    """Scales each column to length 1, at any magnitude. A zero column stays zero."""
    columns = linalg.widen(outputs).mT[..., None]
    columns = linalg.scale(1 / linalg.largest_entry(columns), columns)
    length = linalg.norm(columns)
    columns = linalg.scale(1 / jnp.where(length == 0, 1, length), columns)
    return columns[..., 0].mT.astype(outputs.dtype)


def _weights_of(
    task: ArrayLike, task_weights: Array, batch_shape: tuple[int, ...]
) -> Array:
    num_tasks = len(task_weights)
    if not isinstance(task, jax.core.Tracer):
        task = np.asarray(task)
    if not jnp.issubdtype(task.dtype, jnp.integer):
        raise ValueError(
            f"task has dtype {task.dtype}, but must hold integer indices. Use argmax "
            "for a one-hot code."
        )
    if isinstance(task, np.ndarray):
        unknown = task[(task < 0) | (task >= num_tasks)]
        if unknown.size:
            raise ValueError(
                f"task {unknown[0]} is out of range: there are {num_tasks} tasks, "
                f"0 to {num_tasks - 1}. Correct the index, or raise num_tasks."
            )
    _check_task_shape(task.shape, batch_shape)
    return (
        jnp.asarray(task_weights)
        .at[jnp.broadcast_to(task, batch_shape)]
        .get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    )


def _check_task_shape(shape: tuple[int, ...], batch_shape: tuple[int, ...]) -> None:
    """Refuses to guess which batch axes the indices belong to."""
    missing = len(batch_shape) - len(shape)
    pairs = zip(shape, batch_shape, strict=False)
    if not shape or (not missing and all(size in (1, whole) for size, whole in pairs)):
        return
    remedy = "Give one index for each input, and let each expert return (..., d)."
    if missing > 0:
        added = ", ".join(["None"] * missing)
        remedy = (
            f"Write task[..., {added}] if the indices belong to the leading axes, as "
            f"with one for each sequence, or task[{added}] if to the last."
        )
    raise ValueError(
        f"task has shape {shape}, but the experts' outputs have the batch shape "
        f"{batch_shape}. It must be a scalar, or have an axis for each batch axis, of "
        f"that axis's size or of size 1. {remedy}"
    )


def _initial_task_weights(
    key: Array, num_tasks: int, num_experts: int, init: Initializer | None
) -> Array:
    """By default, they mix orthonormal experts into features of about unit length."""
    if num_tasks < 1 or num_experts < 1:
        raise ValueError(
            f"Got num_tasks={num_tasks} and num_experts={num_experts}. Make both at "
            "least 1."
        )
    init = init or jax.nn.initializers.normal(num_experts**-0.5)
    return init(key, (num_tasks, num_experts), jnp.float32)
