"""Projects a direction onto the tangent space, and keeps the parts that a step uses."""

from typing import Literal, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import linalg
from stiefax._base.linalg import Precision, inner, matmul

Metric = Literal["euclidean", "canonical"]

# Subtracting the normal component leaves its rounding error in the tangent vector. Two
# products and a subtraction cost a few machine epsilons each, and this bounds the sum.
NORMAL_ROUNDING_EPSILONS = 16


class Tangent(NamedTuple):
    """The tangent vector π(Z) = XA + B. Under `jit`, unused fields are not computed.

    Attributes:
      vector: π(Z).
      skew: A = skew(XᴴZ), which rotates the columns of X among themselves.
      complement: B = Z − XXᴴZ, in the orthogonal complement of X's columns. It is
        `None` for a square X, which has no complement.
      normal: sym(XᴴZ), the coordinates of the normal component that was removed. Its
        size tells how much rounding error the other fields hold.
    """

    vector: Array
    skew: Array
    complement: Array | None
    normal: Array

    def scaled(self, factor: ArrayLike) -> "Tangent":
        """The parts of factor·Z, for one factor or one for each matrix."""
        return jax.tree.map(lambda part: linalg.scale(factor, part), self)


def decompose(
    point: Array,
    direction: Array,
    metric: Metric = "euclidean",
    precision: Precision = "highest",
) -> Tangent:
    """The tangent vector WX, where W is the metric's skew generator of a direction."""
    coordinates = inner(point, direction, precision)
    skew, normal = linalg.skew(coordinates), linalg.sym(coordinates)
    removed = normal
    if metric == "canonical":
        skew, removed = 2 * skew, linalg.adjoint(coordinates)
    rotation = matmul(point, skew, precision)
    if linalg.is_square(point):
        # XA needs no subtraction, so it is tangent however large the normal part was.
        return Tangent(rotation, skew, None, normal)
    vector = direction - matmul(point, removed, precision)
    return Tangent(vector, skew, vector - rotation, normal)


def project(point: Array, direction: Array) -> Array:
    """π(Z), the orthogonal projection onto the tangent space."""
    return decompose(point, direction).vector
