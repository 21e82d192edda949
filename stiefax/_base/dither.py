"""Products whose operands round independently, even where their entries are equal.

A step counts on a rounded operand being wrong by about u in the spectral norm. Entries
of one magnitude, as in a Hadamard matrix, all round alike, and their error can be √p
times that. So a fixed pseudo-random diagonal matrix T scales the operands first, and
cancels afterwards:

    P·E = T⁻¹·[(T·P·T)(T⁻¹·E·T)]·T⁻¹
"""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from stiefax._base import linalg, matrix_units
from stiefax._base.matrix_units import Precision


def _uniform(count: int) -> np.ndarray:
    # RandomState's stream is frozen, so results do not depend on NumPy's version.
    return np.random.RandomState(0).uniform(size=(count, 2)).T


def direction(count: int, is_complex: bool = False) -> np.ndarray:
    """A fixed pseudo-random unit vector, whose magnitudes lie within a factor of 2."""
    magnitudes, turns = _uniform(count)
    phases = np.exp(2j * np.pi * turns) if is_complex else np.sign(turns - 0.5)
    return (1 + magnitudes) * phases / np.linalg.norm(1 + magnitudes)


def _scaled(matrix: Array, row_power: int, column_power: int) -> Array:
    """The matrix between two powers of T, whose entries span one binade."""
    rows, columns = (2 ** -_uniform(size)[0] for size in matrix.shape[-2:])
    for factors in rows[:, None] ** row_power, columns[None, :] ** column_power:
        matrix *= jax.lax.broadcast_to_rank(factors.astype(matrix.dtype), matrix.ndim)
    return matrix


def _dithered(
    product: Callable[[Array, Array, Precision], Array],
    left: Array,
    right: Array,
    precision: Precision = "highest",
) -> Array:
    def rounded() -> Array:
        scaled = product(_scaled(left, 1, 1), _scaled(right, -1, 1), precision)
        return _scaled(scaled, -1, -1)

    exact = functools.partial(product, left, right, precision)
    return matrix_units.if_rounded(rounded, exact, right.dtype, precision)


matmul = functools.partial(_dithered, linalg.matmul)
inner = functools.partial(_dithered, linalg.inner)
