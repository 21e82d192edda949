"""Projects a direction onto the tangent space, and keeps the parts that a step uses."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import linalg, matrix_units, xla
from stiefax._base.linalg import inner, matmul
from stiefax._base.matrix_units import Precision
from stiefax._step.sphere import Units

Metric = Literal["euclidean", "canonical"]
# A batch of tall matrices, or one real unit vector on its short path.
Point = Array | Units

# Subtracting the normal component leaves its rounding error in the tangent vector. Two
# products and a subtraction cost a few machine epsilons each, and this bounds the sum.
NORMAL_EPSILONS = 16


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

    @property
    def coordinates(self) -> Array:
        """A matrix with the norms of π(Z). For a square X, A needs no product."""
        return self.skew if linalg.is_square(self.vector) else self.vector


def decompose(
    point: Point,
    direction: Array,
    metric: Metric = "euclidean",
    precision: Precision = "highest",
) -> Tangent:
    """The tangent vector WX, where W is the metric's skew generator of a direction."""
    if isinstance(point, Units):
        # A real unit vector has no skew part, so both metrics agree.
        along = point.along(direction)
        return Tangent(direction - point.times(along), jnp.zeros_like(along), along)
    along = inner(point, direction, precision)
    skew = linalg.skew(along)
    normal = removed = along - skew
    if metric == "canonical":
        skew, removed = 2 * skew, linalg.adjoint(along)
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


def transported(
    point: Point, direction: Array, tangent: Tangent, precision: Precision
) -> Array:
    """π(Z) for a momentum to store, given Z and its decomposition.

    All of a square matrix's XA has passed through rounded products, and that loss would
    compound from step to step. Z − X·sym(XᴴZ) rounds only the small part it removes.
    """
    if isinstance(point, Units) or not linalg.is_square(point):
        return tangent.vector

    def subtracted() -> Array:
        # Finished now, it holds one array until the step's end instead of two.
        normal = linalg.matmul(point, tangent.normal, precision)
        return xla.computed_once(direction - normal)

    return matrix_units.if_rounded(
        subtracted, lambda: tangent.vector, point.dtype, precision
    )


def project(point: Array, direction: Array) -> Array:
    """π(Z), the orthogonal projection onto the tangent space."""
    return decompose(point, direction).vector
