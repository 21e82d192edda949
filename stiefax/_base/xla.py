"""Hints to XLA. Nothing here changes a result by more than rounding.

The thresholds come from `benchmarks.step`, on x86 processors. `benchmarks.hints` shows
what is lost without each hint that hides something from the compiler.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base.trees import PyTree

Product = Callable[[Array, Array], Array]

# A batch of fewer tiny matrices takes microseconds whichever way it is multiplied.
_LARGE_BATCH = 32
# Below 8×8, the CPU's batched product is several times slower than entrywise code.
_FAST_SIZE = 8
# Up to this many rows, copying the transpose is faster than a transposed product.
_FEW_ROWS = 16
# Up to this many entries, an unrolled reduction is faster than XLA's own.
_FEW_ENTRIES = 16
# Each slice adds about a tenth of a second to a solver's compilation, so up to this
# many there is too little to save. This threshold is a judgement, and was not tuned.
_FEW_SLICES = 4


def on_cpu(
    worthwhile: bool,
    faster: Callable[..., Any],
    plain: Callable[..., Any],
    *arrays: Any,
) -> PyTree:
    """`plain(*arrays)`, or `faster` if it is worthwhile and is lowered for a CPU."""
    if not worthwhile:
        return plain(*arrays)
    return jax.lax.platform_dependent(*arrays, cpu=faster, default=plain)


def _is_large_batch(matrices: Array) -> bool:
    return math.prod(matrices.shape[:-2]) >= _LARGE_BATCH


def maybe_entrywise(plain: Product, left: Array, right: Array) -> Array:
    """`plain(left, right)`. A CPU multiplies many tiny matrices entry by entry."""
    (rows, depth), columns = left.shape[-2:], right.shape[-1]

    def entrywise(left: Array, right: Array) -> Array:
        terms = (left[..., k, None] * right[..., k, None, :] for k in range(depth))
        return functools.reduce(jnp.add, terms)

    tiny = depth <= _FAST_SIZE and rows * depth * columns <= (_FAST_SIZE - 1) ** 3
    return on_cpu(tiny and _is_large_batch(right), entrywise, plain, left, right)


def maybe_transposed(
    plain: Product, multiply: Product, left: Array, right: Array
) -> Array:
    """`plain(left, right)`, which a CPU may compute as `multiply(left.mT, right)`."""

    def copied(left: Array, right: Array) -> Array:
        return multiply(computed_once(left.mT), right)

    short = left.shape[-2] <= _FEW_ROWS
    return on_cpu(short and _is_large_batch(left), copied, plain, left, right)


def reduce_entries(combine: Any, matrices: Array) -> Array:
    """Reduces each matrix to one number with a ufunc."""
    rows, columns = matrices.shape[-2:]

    def entrywise(matrices: Array) -> Array:
        entries = (matrices[..., i, j] for i in range(rows) for j in range(columns))
        return functools.reduce(combine, entries)

    plain = functools.partial(combine.reduce, axis=(-2, -1))
    tiny = rows * columns <= _FEW_ENTRIES
    return on_cpu(tiny and _is_large_batch(matrices), entrywise, plain, matrices)


def computed_once(value: Array) -> Array:
    """Keeps XLA from fusing the code for a value into every kernel that reads it."""
    return jax.lax.optimization_barrier(value)


def kept_apart(value: Array) -> Array:
    """Keeps a CPU's reduction from absorbing the entrywise code around a value.

    That code would run slowly there, and each of its operands would be copied. The CPU
    ignores barriers, but its reductions cannot absorb a choice.
    """
    return jnp.where(jnp.isnan(value), jnp.nan, value)


def runtime_index(index: int) -> Array:
    """An integer whose value XLA does not know when it compiles.

    Kernels that differ only in such an index are compiled once.
    """
    return jax.lax.optimization_barrier(np.array([index, -1], np.int32))[0]


def in_any_order(
    earlier: PyTree, function: Callable[[PyTree], PyTree], arguments: PyTree
) -> PyTree:
    """Like the next two functions, but sets no order."""
    return earlier, function(arguments)


def after_barrier(
    earlier: PyTree, function: Callable[[PyTree], PyTree], arguments: PyTree
) -> PyTree:
    """Returns `earlier` and `function(arguments)`, in that order on an accelerator."""
    earlier, arguments = jax.lax.optimization_barrier((earlier, arguments))
    return earlier, function(arguments)


def after_branch(
    earlier: PyTree, function: Callable[[PyTree], PyTree], arguments: PyTree
) -> PyTree:
    """Returns `earlier` and `function(arguments)`, in that order on a CPU.

    The CPU's scheduler ignores barriers. So the function runs in a branch that is
    always taken, but whose condition reads one of the earlier results.
    """
    types = jax.eval_shape(function, arguments)

    def never_taken(_: object) -> PyTree:
        return jax.tree.map(jnp.zeros_like, types)

    always = jax.lax.optimization_barrier(np.True_)
    if arrays := jax.tree.leaves(earlier):
        always |= min(arrays, key=jnp.size).ravel()[0] == 0
    return earlier, jax.lax.cond(always, function, never_taken, arguments)


@functools.partial(jax.jit, static_argnums=1)
def unstack(stack: Array, axis: int) -> tuple[Array, ...]:
    """`jnp.unstack`, but a CPU does not fuse many slices into the code that reads them.

    Fused kernels would differ in their offsets, so the same code would be compiled anew
    for each slice. A branch keeps them apart in the derivatives too.
    """
    plain = functools.partial(jnp.unstack, axis=axis)
    return unfused(stack.shape[axis] > _FEW_SLICES, plain, stack)


def unfused(worthwhile: bool, function: Callable[[Array], Any], array: Array) -> Any:
    """`function(array)`, which a CPU then finishes before any code that reads it."""
    return on_cpu(
        worthwhile, lambda x: after_branch(None, function, x)[1], function, array
    )


def sharded_like(value: Array, like: Array, runtime_false: Array) -> Array:
    """The value, which on an auto mesh then takes the sharding of another array.

    That sharding cannot be read while tracing. But the compiler gives the operands of
    an entrywise operation one sharding, so a `where` that always picks the value works.
    If both operands already have one, the first operand's wins.
    """
    if value.shape != like.shape or not jax.typeof(like).sharding.mesh.auto_axes:
        return value
    return jnp.where(runtime_false, like.astype(value.dtype), value)


def sharding_axes(array: Array) -> tuple[str, ...]:
    """The axes of the array's mesh, except those that `shard_map` has taken over."""
    mesh = jax.typeof(array).sharding.mesh
    return tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)


def device_count(array: Array) -> int:
    """Over how many devices the array's mesh can shard it."""
    mesh = jax.typeof(array).sharding.mesh
    return math.prod(mesh.shape[axis] for axis in sharding_axes(array))
