"""An accelerator's arithmetic on a CPU: its rounded operands and its order of sums."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base import linalg, xla


def _truncated(values: Array) -> Array:
    """Some of a GPU's kernels drop the bits that TF32 lacks. That is the worse case."""
    bits = jax.lax.bitcast_convert_type(values, jnp.uint32) & np.uint32(0xFFFFE000)
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


# JAX's setting, the unit roundoff, and how an operand is rounded.
UNITS: dict[str, tuple[str, float, Any]] = {
    "bfloat16": ("bfloat16", 2**-8, lambda x: jax.lax.reduce_precision(x, 8, 7)),
    "tf32": ("tensorfloat32", 2**-10, _truncated),
    "float32": ("highest", 0, lambda x: x),
}
# In XLA's column reduction, each of 32 threads adds up to 128 terms one by one.
_THREADS, _RUN = 32, 128
_plain_sum = jnp.sum


def _one_by_one(terms: Array) -> Array:
    return jax.lax.scan(lambda x, y: (x + y, None), 0 * terms[0], terms)[0]


def column_sum(values: Array, axis: Any = None, keepdims: bool = False) -> Array:
    """`jnp.sum` in a GPU's order: run j adds the terms j, j + 32, j + 64 and so on."""
    axes = np.atleast_1d(range(values.ndim) if axis is None else axis).tolist()
    terms = jnp.moveaxis(values, axes, range(len(axes)))
    terms = terms.reshape(-1, *terms.shape[len(axes) :])
    if len(terms) > _THREADS:
        run = min(math.ceil(len(terms) / _THREADS), _RUN)
        widths = [(0, -len(terms) % (run * _THREADS))] + [(0, 0)] * (terms.ndim - 1)
        tiles = jnp.pad(terms, widths).reshape(-1, run, _THREADS, *terms.shape[1:])
        terms = _plain_sum(_one_by_one(tiles.swapaxes(0, 1)), axis=1)
    total = _one_by_one(terms)
    return jnp.expand_dims(total, axes) if keepdims else total


def running_product(axes: str, left: Array, right: Array) -> Array:
    """A product whose entries are each one running sum, as in a GPU's exact kernels."""
    left = left if axes.startswith("...ji") else left.mT

    def add(total: Array, rows: tuple[Array, Array]) -> tuple[Array, None]:
        return total + rows[0][..., :, None] * rows[1][..., None, :], None

    zeros = jnp.zeros_like(left[..., 0, :, None] * right[..., 0, None, :])
    rows = jnp.moveaxis(left, -2, 0), jnp.moveaxis(right, -2, 0)
    return jax.lax.scan(add, zeros, rows, unroll=8)[0]


@contextlib.contextmanager
def accelerator(unit: str, ordered_sums: bool = False) -> Iterator[float]:
    """Rounds the library's operands as this unit does, and gives its unit roundoff.

    With `ordered_sums`, reductions and exact products also add as a GPU's do.
    """
    setting, roundoff, rounded = UNITS[unit]
    exact = linalg._product

    def operand(values: Array) -> Array:
        if jnp.iscomplexobj(values):
            return jax.lax.complex(rounded(values.real), rounded(values.imag))
        return rounded(values)

    def product(axes: str, left: Array, right: Array, precision: str) -> Array:
        if precision == "mixed" and roundoff:
            left, right = operand(left), operand(right)
        elif ordered_sums:
            return running_product(axes, left, right)
        return exact(axes, left, right, "highest")

    with (
        mock.patch.object(linalg, "_product", product),
        # A CPU multiplies many tiny matrices entry by entry, which a card does not.
        mock.patch.object(xla, "_LARGE_BATCH", math.inf),
        mock.patch.object(jnp, "sum", column_sum if ordered_sums else _plain_sum),
        jax.default_matmul_precision(setting),
    ):
        jax.clear_caches()
        try:
            yield roundoff
        finally:
            jax.clear_caches()
