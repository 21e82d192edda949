"""What is there only to steer XLA. Nothing here changes a result beyond rounding.

The limits come from `benchmarks.step`, on x86 processors.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Product = Callable[[Array, Array], Array]

# A smaller batch takes microseconds whichever way it is multiplied.
_LARGE_BATCH = 32
# Below 8×8, the CPU's batched product is several times slower than entrywise code.
_FAST_SIZE = 8
# Up to this many rows, a transposed copy beats the transposing kernel.
_FEW_ROWS = 16
# Up to this many entries, a reduction that is spelled out beats the reducing kernel.
_FEW_ENTRIES = 16
# From this many entries, a leaf's products outlast the start of their kernels.
_LARGE_LEAF = 16_384


def _on_cpu(
    worthwhile: bool,
    faster: Callable[..., Any],
    plain: Callable[..., Any],
    *arrays: Any,
) -> Any:
    if not worthwhile:
        return plain(*arrays)
    return jax.lax.platform_dependent(*arrays, cpu=faster, default=plain)


def _is_large_batch(matrices: Array) -> bool:
    return math.prod(matrices.shape[:-2]) >= _LARGE_BATCH


def matmul(plain: Product, left: Array, right: Array) -> Array:
    """`plain(left, right)`. A CPU multiplies many tiny matrices entry by entry."""
    (rows, depth), columns = left.shape[-2:], right.shape[-1]

    def entrywise(left: Array, right: Array) -> Array:
        terms = (left[..., k, None] * right[..., k, None, :] for k in range(depth))
        return functools.reduce(jnp.add, terms)

    tiny = depth <= _FAST_SIZE and rows * depth * columns <= (_FAST_SIZE - 1) ** 3
    return _on_cpu(tiny and _is_large_batch(right), entrywise, plain, left, right)


def inner(plain: Product, multiply: Product, left: Array, right: Array) -> Array:
    """`plain(left, right)`, which a CPU may compute as `multiply(left.mT, right)`."""

    def copied(left: Array, right: Array) -> Array:
        return multiply(jax.lax.optimization_barrier(left.mT), right)

    short = left.shape[-2] <= _FEW_ROWS
    return _on_cpu(short and _is_large_batch(left), copied, plain, left, right)


def reduce_entries(combine: Any, matrices: Array) -> Array:
    """Reduces each matrix to one number with a ufunc."""
    rows, columns = matrices.shape[-2:]

    def entrywise(matrices: Array) -> Array:
        entries = (matrices[..., i, j] for i in range(rows) for j in range(columns))
        return functools.reduce(combine, entries)

    plain = functools.partial(combine.reduce, axis=(-2, -1))
    tiny = rows * columns <= _FEW_ENTRIES
    return _on_cpu(tiny and _is_large_batch(matrices), entrywise, plain, matrices)


def over_stack(function: Callable[[Any], Any], stacked: Any) -> Any:
    """`function(stacked)`. A CPU takes large leaves in turn, to stay in its cache."""
    large = math.prod(jax.tree.leaves(stacked)[0].shape[1:]) >= _LARGE_LEAF
    return _on_cpu(large, functools.partial(jax.lax.map, function), function, stacked)


def opaque_index(index: int) -> Array:
    """The index as data. On any platform, each index that XLA knows costs a kernel."""
    return jax.lax.optimization_barrier(np.array([index, -1], np.int32))[0]


def sharded_like(value: Array, like: Array, opaque_truth: Array) -> Array:
    """The value. On an auto mesh, entrywise code makes it follow another's sharding."""
    if value.shape != like.shape or not jax.typeof(like).sharding.mesh.auto_axes:
        return value
    return jnp.where(opaque_truth, value, like.astype(value.dtype))
