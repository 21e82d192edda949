"""Initialisers that start a leaf on the manifold, in any layout and dtype.

Like those of `jax.nn.initializers`, each returns `init(key, shape, dtype)`. The
default layout, `"conv"`, is how Flax reads a kernel. The optimisers' default is
`"stack"`, so give a leaf of more than two axes the layout that its mask gives it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from stiefax._base import checks, flat_matrices, linalg
from stiefax._leaves import layouts
from stiefax._leaves.layouts import LayoutLike
from stiefax._step.orthogonalize import gram_schmidt, newton_schulz_step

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
    layout: LayoutLike = "conv", dtype: DTypeLike = jnp.float32, *, dense: bool = False
) -> Initializer:
    """A Hadamard matrix with random signs on its rows, cut to the matrix's shape.

    Args:
      layout: how the leaf is read as matrices.
      dtype: the default dtype.
      dense: what to do for a size n that is no power of two. `False` gives a
        block-diagonal matrix, whose blocks are the binary digits of n: 576 is 512
        and 64. `True` gives a whole Hadamard matrix if Paley's and Sylvester's
        constructions can, as for 576, 896 and 1536, and otherwise the Hartley
        matrix, whose entries are at most √(2/n).

    Examples:
      >>> import jax, stiefax
      >>> init = stiefax.initializers.hadamard(dense=True)
      >>> print(f"{1 / abs(init(jax.random.key(0), (576, 576))).max():.3f}")
      24.000
    """
    checks.choice("dense", dense, False, True)
    entries = flat_matrices.dense if dense else flat_matrices.block_diagonal
    return _initializer(functools.partial(_signed, entries), layout, dtype)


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


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _signed(
    entries: Callable[..., Array], key: Array, shape: _Shape, dtype: jnp.dtype
) -> Array:
    size, columns = shape[-2:]
    matrix = entries(size, jnp.arange(size)[:, None], jnp.arange(columns)[None, :])
    signs = jax.random.rademacher(key, (*shape[:-1], 1), jnp.int32).astype(dtype)
    return signs * jax.lax.broadcast_to_rank(matrix.astype(dtype), len(shape))
