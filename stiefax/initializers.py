"""Initialisers that start a leaf on the manifold, in any layout and dtype.

Like those of `jax.nn.initializers`, each returns `init(key, shape, dtype)`. A leaf of
more than two axes needs the layout that its mask gives it, such as `"conv"`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from stiefax._base import flat_matrices, linalg
from stiefax._leaves import layouts
from stiefax._leaves.layouts import LayoutLike
from stiefax._step.orthogonalize import gram_schmidt, newton_schulz_step

__all__ = ["hadamard", "identity", "orthogonal"]

_Shape = tuple[int, ...]


def orthogonal(
    layout: LayoutLike = True, dtype: DTypeLike = jnp.float32
) -> Initializer:
    """Draws from the uniform (Haar) distribution on the manifold.

    Examples:
      >>> import jax, jax.numpy as jnp, stiefax
      >>> init = stiefax.initializers.orthogonal("stack")
      >>> unitary = init(jax.random.key(0), (3, 8, 8), jnp.complex64)
      >>> print(stiefax.orthogonality_error(unitary) < 1e-5)
      True
    """
    return _initializer(_haar, layout, dtype)


def identity(layout: LayoutLike = True, dtype: DTypeLike = jnp.float32) -> Initializer:
    """Makes each matrix the identity, cut to its shape.

    With `"conv"` the identity is on the centre tap, so the image stays where it is.
    """
    init = _initializer(_identity, layout, dtype)

    def centred(key: Array, shape: Sequence[int], *args: Any, **kwargs: Any) -> Array:
        def tall(key: Array, matrix_shape: _Shape, dtype: jnp.dtype) -> Array:
            centre = [(size - 1) // 2 for size in shape[:-2]]
            first = int(np.ravel_multi_index([*centre, 0], shape[:-1]))
            # A wide kernel's matrix is made as its transpose.
            axis = 0 if math.prod(shape[:-1]) >= shape[-1] else 1
            return jnp.roll(_identity(key, matrix_shape, dtype), first, axis)

        return _initializer(tall, layout, dtype)(key, shape, *args, **kwargs)

    return centred if layout == "conv" else init  # type: ignore[return-value]


def hadamard(layout: LayoutLike = True, dtype: DTypeLike = jnp.float32) -> Initializer:
    """A Hadamard matrix with random signs on its rows, cut to the matrix's shape.

    Paley's and Sylvester's constructions give most widths of models, such as 576, 896
    and 1536. Any other size n gets the Hartley matrix, whose entries are at most
    √(2/n).

    Examples:
      >>> import jax, stiefax
      >>> init = stiefax.initializers.hadamard()
      >>> print(f"{1 / abs(init(jax.random.key(0), (576, 576))).max():.3f}")
      24.000
    """
    return _initializer(_signed, layout, dtype)


def _initializer(
    tall: Callable[[Array, _Shape, jnp.dtype], Array],
    layout: LayoutLike,
    default_dtype: DTypeLike,
) -> Initializer:
    layouts.require_layout(layout)

    def init(
        key: Array,
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        out_sharding: Any = None,
    ) -> Array:
        dtype = jax.dtypes.canonicalize_dtype(default_dtype if dtype is None else dtype)
        resolved = layouts.resolve(
            "", jax.ShapeDtypeStruct(tuple(shape), dtype), layout
        )
        *batch, rows, columns = resolved.matrix_shape
        tall_shape = (*batch, max(rows, columns), min(rows, columns))
        matrices = tall(key, tall_shape, linalg.working_dtype(dtype))
        if resolved.is_rotation:
            # Negating one column of each reflection keeps a uniform draw uniform.
            sign = jnp.linalg.slogdet(matrices).sign
            matrices = matrices.at[..., -1].multiply(sign[..., None])
        matrices = resolved.rescale(matrices if rows >= columns else matrices.mT, 1)
        leaf = resolved.to_leaf(matrices).astype(dtype)
        return (
            leaf if out_sharding is None else jax.sharding.reshard(leaf, out_sharding)
        )

    return init


@functools.partial(jax.jit, static_argnums=(1, 2))
def _haar(key: Array, shape: _Shape, dtype: jnp.dtype) -> Array:
    return newton_schulz_step(gram_schmidt(jax.random.normal(key, shape, dtype)))


def _identity(key: Array, shape: _Shape, dtype: jnp.dtype) -> Array:
    return jnp.broadcast_to(jnp.eye(shape[-2], shape[-1], dtype=dtype), shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _signed(key: Array, shape: _Shape, dtype: jnp.dtype) -> Array:
    size, columns = shape[-2:]
    matrix = flat_matrices.dense(
        size, jnp.arange(size)[:, None], jnp.arange(columns)[None, :]
    )
    signs = jax.random.rademacher(key, (*shape[:-1], 1), jnp.int32).astype(dtype)
    return signs * jax.lax.broadcast_to_rank(matrix.astype(dtype), len(shape))
