"""The polar retraction: Y = (X + D)(I + H)^−½, the orthonormal matrix nearest X + D."""

from jax import Array

from stiefax._base.linalg import matmul, squared_norm
from stiefax._base.matrix_units import Precision
from stiefax._step import series
from stiefax._step.tangent import Tangent

# From the longest step's H = I, the seventh iteration is below float64's precision.
_MOST_ITERATIONS = 7


def displacement(
    point: Array, step: Tangent, gram_error: Array, precision: Precision
) -> Array:
    """Runs the Newton–Schulz iteration Y ← Y(I − H/2) on the p×p factor of Y alone."""

    def advance(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Y is (X + D)(I + total), and `error` was its H before the last correction.
        total, error = carry
        squared = matmul(error, error, precision)
        error = (matmul(squared, error, precision) - 3 * squared) / 4
        return total - (error + matmul(total, error, precision)) / 2, error

    def unfinished(carry: tuple[Array, Array]) -> Array:
        return series.is_significant(squared_norm(carry[1]))

    start = -gram_error / 2, gram_error
    total, _ = series.iterate(advance, unfinished, _MOST_ITERATIONS, start)
    return step.vector + matmul(point + step.vector, total, precision)
