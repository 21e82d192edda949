"""A matrix T with TᴴBT = I, on the directions of B that the dtype resolves."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from stiefax._base import linalg
from stiefax._base.linalg import adjoint, inner, matmul

# A covariance's entries are sums, which are wrong by up to this many machine epsilons.
_EPSILONS = 16
# A single-precision sum of 60,000 indicators leaves a zero eigenvalue at up to ±6e-4.
# One that small is suspect if the next larger one is this many times as large.
_SUMMATION_ERROR, _GAP = 1e-3, 100
# The derivatives of the kept subspace are right up to this order.
_ORDERS = 3


def whitening(gram: Array, rank: int | None, is_accurate: bool) -> Array:
    """`is_accurate` says that the matrix was summed in double precision."""
    rounding = _EPSILONS * linalg.epsilon(gram)
    variances = jnp.real(jnp.diagonal(gram))
    roots = jnp.sqrt(jnp.abs(jax.lax.stop_gradient(variances)))
    # A constant feature's variance is rounding, and scaling would make it a direction.
    least = rounding * jnp.max(roots)
    varies = roots > least
    scales = jnp.where(
        varies, jax.lax.rsqrt(jnp.where(varies, jnp.abs(variances), 1)), 0
    )
    scaled = scales[:, None] * gram * scales[None, :]

    fixed = jax.lax.stop_gradient(scaled)
    values, vectors = jnp.linalg.eigh(fixed)
    values, vectors, noise = (
        values[::-1],
        vectors[:, ::-1],
        rounding * linalg.norm(fixed),
    )
    error = noise if is_accurate else jnp.maximum(noise, _SUMMATION_ERROR)
    # A negative eigenvalue shows that positive ones of its size can be errors too.
    is_suspect = (values[:-1] >= _GAP * values[1:]) | (values[1:] <= -2 * values[-1])
    is_ambiguous = jnp.any(is_suspect & (noise < values[1:]) & (values[1:] < error))
    is_valid = (values[-1] >= -error) & (linalg.norm(linalg.skew(fixed)) <= noise)
    # The rows that were left out must obey the Cauchy–Schwarz inequality too.
    limits = 2 * jnp.outer(roots + least, roots + least)
    is_valid &= jnp.all(jnp.abs(gram) <= limits)
    resolved = jnp.sum(values > noise)
    rank = _checked_rank(rank, is_valid, is_ambiguous, resolved)

    basis = _leading_subspace(scaled - fixed, values, vectors, rank, noise)
    factor = jnp.linalg.cholesky(inner(basis, matmul(scaled, basis)))
    whitened = adjoint(solve_triangular(factor, adjoint(basis), lower=True))
    return (
        jnp.where(is_valid & (rank <= resolved), 1, jnp.nan)
        * scales[:, None]
        * whitened
    )


def _checked_rank(
    rank: int | None, is_valid: Array, is_ambiguous: Array, resolved: Array
) -> int:
    try:
        is_known_valid, found = bool(is_valid), int(resolved)
    except jax.errors.ConcretizationTypeError as error:
        if rank is None:
            raise ValueError(
                "Under jit or vmap, the values of gram cannot set the result's shape. "
                "Pass rank=, or call whitening outside."
            ) from error
        return rank
    if not is_known_valid:
        raise ValueError(
            "gram is not finite, Hermitian and positive semidefinite, allowing for "
            "rounding. Form a covariance from centred data, as in x.T @ x, with the "
            'matmul precision "highest".'
        )
    if rank is None and is_ambiguous:
        raise ValueError(
            "gram has a direction so weak that it may be only the rounding of a "
            "float32 sum, as with one-hot columns. Pass rank= if you know it, or form "
            "gram in float64, as NumPy's np.cov does."
        )
    if found < (rank or 1):
        raise ValueError(
            f"gram has only {found} directions that its dtype resolves, and "
            f"{rank or 1} are needed. Lower the rank, or use float64."
        )
    return rank or found


def _leading_subspace(
    change: Array, values: Array, vectors: Array, rank: int, noise: Array
) -> Array:
    """The first eigenvectors, with a derivative that only follows their span.

    That one is finite at equal eigenvalues. `change` is zero, and has the matrix's
    derivative. Each round of the span's Riccati equation makes one more order right.
    """
    kept, rest = vectors[:, :rank], vectors[:, rank:]
    gaps = values[None, :rank] - values[rank:, None]
    # Eigenvalues that are equal across the cut leave the span undefined.
    gaps = jnp.where((gaps > noise) | (values[rank:, None] <= noise), gaps, jnp.nan)
    tilt = jnp.zeros(gaps.shape, vectors.dtype)
    for _ in range(_ORDERS):
        image = matmul(change, kept + matmul(rest, tilt))
        tilt = _zero_over(inner(rest, image) - matmul(tilt, inner(kept, image)), gaps)
    return kept + matmul(rest, tilt)


@jax.custom_jvp
def _zero_over(zero: Array, gaps: Array) -> Array:
    """A quotient whose value stays zero where a gap is NaN."""
    return jnp.zeros_like(zero)


@_zero_over.defjvp
def _zero_over_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _zero_over(*primals), tangents[0] / primals[1]
