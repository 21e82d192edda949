"""Projects a direction onto the tangent space, and keeps the parts that a step uses."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import linalg, matrix_units
from stiefax._base.linalg import inner, matmul
from stiefax._base.matrix_units import Precision

Metric = Literal["euclidean", "canonical"]

# Subtracting the normal component leaves its rounding error in the tangent vector. Two
# products and a subtraction cost a few machine epsilons each, and this bounds the sum.
_NORMAL_EPSILONS = 16
# Matrix units also round the four operands of those products. This is twice their sum.
_NORMAL_ROUNDOFFS = 8


class Tangent(NamedTuple):
    """The tangent vector π(Z). Under `jit`, unused fields are not computed.

    Attributes:
      vector: π(Z).
      skew: A = skew(XᴴZ), which rotates the columns of X among themselves.
      normal: sym(XᴴZ), the coordinates of the normal component that was removed. Its
        size tells how much rounding error the other fields hold.
    """

    vector: Array
    skew: Array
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
    if linalg.is_square(point):
        # XA needs no subtraction, so it is tangent however large the normal part was.
        return Tangent(matmul(point, skew, precision), skew, normal)
    return Tangent(direction - matmul(point, removed, precision), skew, normal)


def complement(
    point: Array, tangent: Tangent, precision: Precision = "highest"
) -> Array:
    """The B of π(Z) = XA + B, which is orthogonal to the columns of X."""
    if linalg.is_square(point):
        return jnp.zeros_like(point)
    return tangent.vector - matmul(point, tangent.skew, precision)


def noise_share(point: Array, precision: Precision) -> ArrayLike:
    """A projection's rounding error at most, over the normal component's norm."""
    roundoff = matrix_units.unit_roundoff(point.dtype, precision)
    return _NORMAL_EPSILONS * linalg.epsilon(point) + _NORMAL_ROUNDOFFS * roundoff


def project(point: Array, direction: Array) -> Array:
    """π(Z), the orthogonal projection onto the tangent space."""
    return decompose(point, direction).vector
