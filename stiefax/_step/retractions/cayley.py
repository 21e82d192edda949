"""The Cayley retraction Y = cay(W/2)X, for the Euclidean generator W of D = XA + B.

W maps X to XA + B, and B to −XC with C = BᴴB. So Y is a combination of X and B whose
p×p coefficients follow from A and C, and no n×n matrix is needed.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base.linalg import Precision, inner, matmul
from stiefax._step import series
from stiefax._step.tangent import Tangent

Method = Literal["iterative", "solve"]


def displacement(
    point: Array, step: Tangent, gram_error: Array, precision: Precision
) -> Array:
    """The default step, which takes C from H and so removes the drift."""
    if step.complement is None:
        # For square X, W maps D = XA to XA² = −X·DᴴD, just as it maps B to −XC. So D
        # can play the part of B, and then no A is left.
        no_skew = jnp.zeros_like(gram_error)
        return _transform(point, no_skew, step.vector, gram_error, precision)
    # DᴴD = AᴴA + BᴴB = C − A².
    complement_gram = gram_error + matmul(step.skew, step.skew, precision)
    return _transform(point, step.skew, step.complement, complement_gram, precision)


def bare_displacement(
    point: Array,
    step: Tangent,
    precision: Precision = "highest",
    method: Method = "solve",
    iterations: int | Array | None = None,
) -> Array:
    """The step of any length, or the paper's iterate of it. It leaves the drift."""
    complement, complement_gram = jnp.zeros_like(point), jnp.zeros_like(step.skew)
    if step.complement is not None:
        complement = step.complement
        complement_gram = inner(complement, complement, precision)
    return _transform(
        point, step.skew, complement, complement_gram, precision, method, iterations
    )


def _transform(
    point: Array,
    skew: Array,
    complement: Array,
    complement_gram: Array,
    precision: Precision,
    method: Method = "iterative",
    iterations: int | Array | None = None,
) -> Array:
    """Y − X = B + XP + BQ. In the closed form, P = 2E and Q = E = (I − R)⁻¹ − I."""
    if iterations is not None:
        of_point, of_complement = _iterate(skew, complement_gram, iterations, precision)
        change = matmul(point, of_point, precision)
        return complement + change + matmul(complement, of_complement, precision)
    ratio = skew / 2 - complement_gram / 4
    is_solve = method == "solve"
    total = series.solve(ratio) if is_solve else series.geometric(ratio, precision)
    return complement + matmul(2 * point + complement, total, precision)


def _iterate(
    skew: Array, complement_gram: Array, count: int | Array, precision: Precision
) -> tuple[Array, Array]:
    """P and Q after `count` iterations of Y ← X + ½W(X + Y), from Y = X + WX."""

    def advance(_: int, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        of_point, of_complement = factors
        change = matmul(skew, of_point, precision)
        change -= complement_gram + matmul(complement_gram, of_complement, precision)
        return skew + change / 2, of_point / 2

    return jax.lax.fori_loop(0, count, advance, (skew, jnp.zeros_like(skew)))
