"""The Cayley retraction Y = cay(W/2)X, for the Euclidean generator W of D = XA + B.

W maps X to XA + B, and B to −XC with C = BᴴB. So Y is a combination of X and D whose
p×p coefficients follow from A and C, and no n×n matrix is needed.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import inner, matmul
from stiefax._base.matrix_units import Precision
from stiefax._step import series, tangent
from stiefax._step.tangent import Tangent

Method = Literal["iterative", "solve"]


def displacement(
    point: Array, step: Tangent, gram_error: Array, precision: Precision
) -> Array:
    """Y − X = D + DE − ½XC(I + E), where E = (I − R)⁻¹ − I and R = A/2 − C/4.

    C is taken from H, which removes the drift too.
    """
    if linalg.is_square(point):
        # For square X, W maps D = XA to XA² = −X·DᴴD, just as it maps B to −XC. So D
        # can play the part of B. Then no A is left, and −½C(I + E) is 2E.
        total = series.geometric(gram_error / -4, precision)
        return step.vector + matmul(2 * point + step.vector, total, precision)
    # DᴴD = AᴴA + BᴴB = C − A².
    complement_gram = gram_error + matmul(step.skew, step.skew, precision)
    total = series.geometric(step.skew / 2 - complement_gram / 4, precision)
    # For a Hermitian C this is C·E. Written so, it shares no right operand with D·E
    # below, for which a GPU's compiler would copy D and C into one array.
    product = linalg.adjoint(inner(total, complement_gram, precision))
    of_point = (complement_gram + product) / -2
    change = matmul(step.vector, total, precision) + matmul(point, of_point, precision)
    return step.vector + change


def bare_displacement(
    point: Array,
    step: Tangent,
    method: Method = "solve",
    iterations: int | Array | None = None,
) -> Array:
    """The step of any length, or the paper's iterate of it. It leaves the drift.

    Y − X = B + XP + BQ. In the closed form, P = 2E and Q = E.
    """
    outside = tangent.complement(point, step)
    is_square = linalg.is_square(point)
    complement_gram = jnp.zeros_like(outside) if is_square else inner(outside, outside)
    if iterations is not None:
        of_point, of_complement = _iterate(step.skew, complement_gram, iterations)
        return outside + matmul(point, of_point) + matmul(outside, of_complement)
    ratio = step.skew / 2 - complement_gram / 4
    is_solve = method == "solve"
    total = series.solve(ratio) if is_solve else series.geometric(ratio, "highest")
    return outside + matmul(2 * point + outside, total)


def _iterate(
    skew: Array, complement_gram: Array, count: int | Array
) -> tuple[Array, Array]:
    """P and Q after `count` iterations of Y ← X + ½W(X + Y), from Y = X + WX."""

    def advance(_: int, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        of_point, of_complement = factors
        change = matmul(skew, of_point)
        change -= complement_gram + matmul(complement_gram, of_complement)
        return skew + change / 2, of_point / 2

    return jax.lax.fori_loop(0, count, advance, (skew, jnp.zeros_like(skew)))
