"""What is there only to steer XLA. Nothing here changes a result beyond rounding.

The limits come from `benchmarks.step`, on x86 processors.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Product = Callable[[Array, Array], Array]

# A smaller batch takes microseconds whichever way it is multiplied.
_LARGE_BATCH = 128
# The CPU's batched product is several times slower below this size than at it.
_FAST_SIZE = 8
# Up to this many terms in each matrix's product, entrywise code beats padding.
_FEW_TERMS = 125
# Up to this many rows, a transposed copy beats the transposing kernel.
_FEW_ROWS = 64


def product(plain: Product, left: Array, right: Array, *, transposed: bool) -> Array:
    """`plain(left, right)`. A CPU takes another route for many tiny matrices.

    `transposed` says that `left` is a transpose, which XLA would fold into the product.
    """
    *batch, rows, depth = left.shape
    columns = right.shape[-1]

    def entrywise(left: Array, right: Array) -> Array:
        terms = (left[..., k, None] * right[..., k, None, :] for k in range(depth))
        return jax.lax.optimization_barrier(sum(terms))

    def padded(left: Array, right: Array) -> Array:
        return plain(_padded_copy(left), _padded_copy(right))[..., :rows, :columns]

    def copied(left: Array, right: Array) -> Array:
        return plain(jax.lax.optimization_barrier(left), right)

    if math.prod(batch) < _LARGE_BATCH:
        return plain(left, right)
    if depth <= _FAST_SIZE and rows * depth * columns <= _FEW_TERMS:
        on_cpu = entrywise
    elif max(rows, depth) < _FAST_SIZE:
        on_cpu = padded
    elif transposed and depth <= _FEW_ROWS:
        on_cpu = copied
    else:
        return plain(left, right)
    return jax.lax.platform_dependent(left, right, cpu=on_cpu, default=plain)


def _padded_copy(matrices: Array) -> Array:
    widths = [(0, 0)] * (matrices.ndim - 2)
    widths += [(0, -size % _FAST_SIZE) for size in matrices.shape[-2:]]
    return jax.lax.optimization_barrier(jnp.pad(matrices, widths))


def opaque_index(index: int) -> Array:
    """The index as data. XLA compiles one more kernel for each index that it knows."""
    return jax.lax.optimization_barrier(np.array([index, -1], np.int32))[0]
