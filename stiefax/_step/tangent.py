"""The tangent part of a direction, in the pieces that a step needs."""

from typing import Literal, NamedTuple

from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import Precision, inner, matmul

Metric = Literal["euclidean", "canonical"]

# π(Z) is known to this many roundings of the normal part that was taken from it.
NORMAL_ULPS = 16


class Tangent(NamedTuple):
    """π(Z) = XA + B. Under `jit`, a piece that is not used is not computed."""

    vector: Array  # π(Z)
    turn: Array  # A = skew(XᴴZ)
    outside: Array | None  # B = Z − XXᴴZ, which square matrices lack
    normal: Array  # sym(XᴴZ), which is dropped but for its rounding


def split(
    point: Array,
    direction: Array,
    metric: Metric = "euclidean",
    precision: Precision = "highest",
) -> Tangent:
    """WX, for the metric's skew generator W of a direction Z."""
    along = inner(point, direction, precision)
    turn, normal = linalg.skew(along), linalg.sym(along)
    dropped = normal
    if metric == "canonical":
        turn, dropped = 2 * turn, linalg.adjoint(along)
    within = matmul(point, turn, precision)
    if linalg.is_square(point):
        # Tangent to rounding, however large the normal part was.
        return Tangent(within, turn, None, normal)
    vector = direction - matmul(point, dropped, precision)
    return Tangent(vector, turn, vector - within, normal)


def project(point: Array, direction: Array) -> Array:
    return split(point, direction).vector
