"""Initialisers that start a leaf on the manifold, in any layout and dtype.

Like those of `jax.nn.initializers`, each returns `init(key, shape, dtype)`. The
default layout, `"conv"`, is how Flax reads a kernel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from stiefax._base import linalg
from stiefax._leaves import layouts
from stiefax._leaves.layouts import LayoutLike
from stiefax._step.orthogonalize import gram_schmidt, polished

__all__ = ["hadamard", "identity", "orthogonal"]

_Shape = tuple[int, ...]


def orthogonal(
    layout: LayoutLike = "conv", dtype: DTypeLike = jnp.float32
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


def identity(
    layout: LayoutLike = "conv", dtype: DTypeLike = jnp.float32
) -> Initializer:
    """Makes each matrix the identity, cut to its shape."""
    return _initializer(_identity, layout, dtype)


def hadamard(
    layout: LayoutLike = "conv", dtype: DTypeLike = jnp.float32
) -> Initializer:
    """A Hadamard matrix with random signs on its rows, cut to the matrix's shape.

    A size that is no power of two gives a block-diagonal matrix. Its blocks are the
    size's binary digits, largest first: 576 is 512 and 64.

    Examples:
      >>> import jax, stiefax
      >>> print(abs(stiefax.initializers.hadamard()(jax.random.key(0), (4, 4)))[0])
      [0.5 0.5 0.5 0.5]
    """
    return _initializer(_hadamard, layout, dtype)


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
        reading = layouts.read("", jax.ShapeDtypeStruct(tuple(shape), dtype), layout)
        *batch, rows, columns = reading.matrix_shape
        tall_shape = (*batch, max(rows, columns), min(rows, columns))
        matrices = tall(key, tall_shape, linalg.working_dtype(dtype))
        leaf = reading.to_leaf(matrices if rows >= columns else matrices.mT).astype(
            dtype
        )
        return (
            leaf if out_sharding is None else jax.sharding.reshard(leaf, out_sharding)
        )

    return init


@functools.partial(jax.jit, static_argnums=(1, 2))
def _haar(key: Array, shape: _Shape, dtype: jnp.dtype) -> Array:
    return polished(gram_schmidt(jax.random.normal(key, shape, dtype)))


def _identity(key: Array, shape: _Shape, dtype: jnp.dtype) -> Array:
    return jnp.broadcast_to(jnp.eye(shape[-2], shape[-1], dtype=dtype), shape)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _hadamard(key: Array, shape: _Shape, dtype: jnp.dtype) -> Array:
    size, columns = shape[-2:]
    row, column = jnp.arange(size)[:, None], jnp.arange(columns)[None, :]
    matrix, start = jnp.zeros((size, columns), dtype), 0
    while start < columns:
        block = 1 << (size - start).bit_length() - 1
        inside = (row // block == start // block) & (column // block == start // block)
        # Sylvester's sign is the parity of the bits that the two indices share.
        odd = jax.lax.population_count((row & column) % block) % 2 == 1
        entries = jnp.where(odd, -(block**-0.5), block**-0.5).astype(dtype)
        matrix, start = jnp.where(inside, entries, matrix), start + block
    signs = jax.random.rademacher(key, (*shape[:-1], 1), jnp.int32).astype(dtype)
    return signs * jax.lax.broadcast_to_rank(matrix, len(shape))
