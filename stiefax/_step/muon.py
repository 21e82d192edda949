"""Steepest descent in the spectral norm: D = sign(K)X, where K = skew(MXᴴ).

A polynomial iteration finds the sign of the smallest matrix that represents K:

- For square X, that is the p×p skew part A of M = XA + B.
- For n < 2p, it is the n×n matrix K itself.
- Otherwise, with B = QR, K acts on the columns of X and Q as the 2p×2p matrix
  [[A, −Rᴴ/2], [R/2, 0]].
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from stiefax._base import linalg
from stiefax._base.linalg import adjoint, inner, matmul, scale
from stiefax._base.matrix_units import Precision
from stiefax._step import tangent
from stiefax._step.tangent import NORMAL_EPSILONS, Tangent, decompose

# Row (a, b, c) is the polynomial ax + bx³ + cx⁵ whose minimum over [least, 1.05] is
# highest while its maximum stays at 1, found by a linear program. The margin above 1
# absorbs rounding. A longer iteration starts by repeating the first row.
_QUINTICS = np.array(
    [
        (4.03277, -10.75501, 7.22087),  # least = 0.006
        (3.96666, -10.26283, 6.82883),  # least = 0.024
        (3.70509, -8.46347, 5.41196),  # least = 0.096
        (2.89769, -4.25398, 2.25807),  # least = 0.35
        (1.99622, -1.49691, 0.49898),  # least = 0.84, which it takes to 0.998
    ]
)
# Added to the diagonal of a Gram matrix, so that Cholesky's method succeeds at any
# rank. It is several times the rounding error of a Gram matrix of equal entries, which
# a product sums in runs of a few hundred.
_SHIFT_EPSILONS = 1024


def without_stretches(point: Array, gradient: Array) -> tuple[Array, Array]:
    """Takes from each column of the gradient the real multiple of X's that it holds.

    That part is normal, and includes all of a weight decay. Removed entry by entry, it
    meets no rounded product, whose error Muon would magnify into a whole step.

    Returns:
      The rest of the gradient, and the multiples that were taken.
    """
    stretches = jnp.sum(jnp.real(jnp.conj(point) * gradient), axis=-2, keepdims=True)
    return gradient - point * stretches.astype(point.dtype), stretches


def steepest(
    point: Array,
    momentum: Tangent,
    stretches: Array,
    steps: int | Array,
    eps: ArrayLike,
    precision: Precision,
) -> tuple[Tangent, Array]:
    """The tangent vector of spectral norm 1 that is best aligned with the momentum.

    It is zero if the momentum may be only the rounding of a normal component, such as
    the stretches. The second result is false for those matrices.
    """
    length, *normal = linalg.norms_at_any_scale(
        momentum.coordinates, momentum.normal, stretches
    )
    is_real = ~(length <= NORMAL_EPSILONS * linalg.epsilon(length) * sum(normal))
    # Below this, entries that matter underflow.
    limits = jnp.finfo(length.dtype)
    eps = jnp.maximum(linalg.real_scalar(eps, point), limits.tiny / limits.eps)
    # With a length of at most 1, the powers of K stay in range.
    unit = 1 / (length + eps)
    momentum = momentum.scaled(jnp.where(is_real, unit, 0))
    sign = functools.partial(_sign, steps=steps, eps=eps * unit, precision=precision)

    rows, columns = point.shape[-2:]
    if rows == columns:
        skew = sign(momentum.skew)
        return Tangent(matmul(point, skew, precision), skew, linalg.sym(skew)), is_real
    if rows < 2 * columns:
        generator = linalg.skew(matmul(momentum.vector, adjoint(point), precision))
        direction = matmul(sign(generator), point, precision)
        return decompose(point, direction, precision=precision), is_real
    return _in_subspace(point, momentum, sign, precision), is_real


def _in_subspace(
    point: Array,
    momentum: Tangent,
    sign: Callable[[Array], Array],
    precision: Precision,
) -> Tangent:
    """sign(K)X, computed in the 2p-dimensional span of X and B."""
    # Cholesky QR twice: one Gram matrix alone would lose B's small singular values.
    outside = tangent.complement(point, momentum, precision)
    first, inverse = _cholesky_factor(outside, precision)
    basis = matmul(outside, inverse, precision)
    basis -= matmul(point, inner(point, basis, precision), precision)
    second, inverse = _cholesky_factor(basis, precision)

    half = matmul(second, first, precision) / 2
    generator = jnp.block(
        [[momentum.skew, -adjoint(half)], [half, jnp.zeros_like(half)]]
    )
    skew, of_basis = jnp.split(sign(generator)[..., : point.shape[-1]], 2, axis=-2)
    outside = matmul(basis, matmul(inverse, of_basis, precision), precision)
    # If B has a low rank, the product above magnifies the basis's rounding error along
    # X, so that is removed once more.
    along = inner(point, outside, precision)
    vector = outside + matmul(point, skew - along, precision)
    return Tangent(vector, skew, normal=linalg.sym(along))


def _cholesky_factor(matrix: Array, precision: Precision) -> tuple[Array, Array]:
    """The R of QR and its inverse, as if tiny rows had been added to give full rank."""
    # Matrix units sum in float32, so this is the Gram matrix of the rounded operand.
    gram = inner(matrix, matrix, precision)
    identity = jnp.broadcast_to(linalg.identity_like(gram), gram.shape)
    shift = _SHIFT_EPSILONS * linalg.epsilon(gram)
    triangle = adjoint(jnp.linalg.cholesky(gram + shift * identity))
    return triangle, solve_triangular(triangle, identity)


def _sign(
    generator: Array, steps: int | Array, eps: Array, precision: Precision
) -> Array:
    """Takes a skew matrix's singular values towards 1, unless they are below `eps`."""
    quintics = jnp.asarray(_QUINTICS, linalg.real_dtype(generator.dtype))

    def advance(index: int | Array, matrix: Array, is_first: bool = False) -> Array:
        # For a skew matrix, the square has the eigenvalues −x².
        square = matmul(matrix, matrix, precision)
        fourth = matmul(square, square, precision)
        linear, cubic, quintic = quintics[jnp.maximum(index - steps + len(quintics), 0)]
        if is_first:
            # The polynomial needs singular values of at most 1, and ‖K⁴‖_F^¼ bounds
            # them. The floor keeps that bound true where K's eighth power underflows.
            floor = jnp.finfo(eps.dtype).tiny / jnp.finfo(eps.dtype).eps
            unit = 1 / ((linalg.squared_norm(fourth) + floor) ** 0.125 + eps)
            linear, cubic, quintic = linear * unit, cubic * unit**3, quintic * unit**5
        factor = scale(quintic, fourth) - scale(cubic, square)
        # Rounding would otherwise add real eigenvalues, which grow without bound.
        return linalg.skew(scale(linear, matrix) + matmul(matrix, factor, precision))

    return jax.lax.fori_loop(1, steps, advance, advance(0, generator, is_first=True))
