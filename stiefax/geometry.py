"""The Stiefel manifold's geometry, on plain arrays.

A point X is n×p with XᴴX = I, and leading axes are a batch. A wide point is handled
as its adjoint, so its rows are orthonormal.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import checks, leaf_checks, linalg, trees
from stiefax._base import whitening as whitened
from stiefax._base.linalg import adjoint, inner, matmul
from stiefax._leaves import leafwise
from stiefax._step import tangent
from stiefax._step.retractions import cayley as cayley_step
from stiefax._step.tangent import Metric

__all__ = [
    "cayley",
    "inverse_cayley",
    "project_tangent",
    "retract",
    "skew",
    "skew_generator",
    "sym",
    "whitening",
]


def sym(matrix: ArrayLike) -> Array:
    """The Hermitian part (M + Mᴴ)/2 of square matrices."""
    return linalg.sym(_square(matrix))


def skew(matrix: ArrayLike) -> Array:
    """The skew-Hermitian part (M − Mᴴ)/2 of square matrices."""
    return linalg.skew(_square(matrix))


def project_tangent(point: ArrayLike, direction: ArrayLike) -> Array:
    """D − X sym(XᴴD): the nearest tangent vector at X to a direction D."""
    return _on_matrices(tangent.project, point, direction)


def skew_generator(
    point: ArrayLike, direction: ArrayLike, metric: Metric = "euclidean"
) -> Array:
    """The dense n×n skew matrix W that turns X along a direction D.

    For a wide point it is the generator of the adjoints. n may be 16,384 at most.

    Args:
      point: X.
      direction: D.
      metric: with `"euclidean"`, WX is the projection of D. With `"canonical"`,
        W = DXᴴ − XDᴴ.
    """
    checks.metric(metric)
    leaf_checks.matrix_leaf("point", point)
    leaf_checks.dense_size("point", point)
    point, direction = _pair(point, direction)
    dtype = point.dtype
    point, direction = linalg.widen(point), linalg.widen(direction)
    if point.shape[-2] < point.shape[-1]:
        point, direction = adjoint(point), adjoint(direction)
    if metric == "euclidean":
        direction -= matmul(point, inner(point, direction)) / 2
    half = matmul(direction, adjoint(point))
    return (half - adjoint(half)).astype(dtype)


def cayley(matrix: ArrayLike) -> Array:
    """(I − A)⁻¹(I + A), which is orthogonal or unitary for skew A.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> print(stiefax.geometry.cayley(jnp.array([[0.0, -0.5], [0.5, 0.0]])).round(3))
      [[ 0.6 -0.8]
       [ 0.8  0.6]]
    """
    matrix = _square(matrix)
    widened = linalg.widen(matrix)
    identity = linalg.identity_like(widened)
    return jnp.linalg.solve(identity - widened, identity + widened).astype(matrix.dtype)


def inverse_cayley(matrix: ArrayLike) -> Array:
    """(Q − I)(Q + I)⁻¹: the A with cay(A) = Q. Q must not have the eigenvalue −1."""
    matrix = _square(matrix)
    widened = linalg.widen(matrix)
    identity = linalg.identity_like(widened)
    return jnp.linalg.solve(widened + identity, widened - identity).astype(matrix.dtype)


def retract(
    point: ArrayLike, step: ArrayLike, *, iterations: int | None = None
) -> Array:
    """cay(W/2)X for the Euclidean generator W of a step, with no n×n matrix.

    This is the bare formula, with neither the cap nor the repair of
    `stiefax.cayley_retraction`.

    Args:
      point: X, on the manifold.
      step: any direction; only its tangent part counts.
      iterations: `None` for the closed form, or s for the iterate Yₛ, which converges
        to it when ‖W‖₂ < 2.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> step = jnp.array([[0.0], [1.0]])
      >>> print(stiefax.geometry.retract(jnp.eye(2, 1), step).T.round(3))
      [[0.6 0.8]]
    """
    if iterations is not None:
        checks.iterations(iterations)
    return _on_matrices(_retract, point, step, iterations=iterations)


def whitening(gram: ArrayLike, *, rank: int | None = None) -> Array:
    """An n×r matrix T with TᴴBT = I. For an orthonormal Y, X = TY then has XᴴBX = I.

    It scales B's diagonal to 1, so that units do not matter, and keeps the leading
    directions. A feature whose deviation is below 16 machine epsilons of the largest
    counts as constant. It can be differentiated, at equal eigenvalues too.

    Args:
      gram: B, which is Hermitian and positive semidefinite, such as a covariance. Any
        other is refused, or gives NaN under `jit`.
      rank: r. `None` keeps every direction that the dtype resolves, and cannot be used
        under `jit`. More than those is refused, or gives NaN under `jit`. `None` is
        refused too if a float32 B has a weak direction that may be only rounding.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> print(abs(stiefax.geometry.whitening(jnp.diag(jnp.array([4.0, 0.0])))).T)
      [[0.5 0. ]]
    """
    # JAX may cast a float64 array down, but it was still summed accurately.
    is_accurate = getattr(gram, "dtype", "float64") in ("float64", "complex128")
    gram = _square(gram)
    if rank is not None:
        checks.count("rank", rank)
    if gram.ndim > 2 or linalg.is_half(gram.dtype) or (rank or 1) > len(gram):
        raise ValueError(
            f"{trees.describe('gram', gram)} and dtype {gram.dtype}, with rank={rank}. "
            "Give one matrix of at least 32 bits, and a rank up to its size. For a "
            "batch, use jax.vmap."
        )
    return whitened.whitening(gram, rank, is_accurate)


def _retract(point: Array, step: Array, iterations: int | None) -> Array:
    # The second projection removes the rounding error of a large normal component.
    parts = tangent.decompose(point, tangent.project(point, step))
    return point + cayley_step.bare_displacement(point, parts, iterations=iterations)


def _square(matrix: ArrayLike) -> Array:
    matrix = jnp.asarray(matrix)
    if matrix.ndim < 2 or not linalg.is_square(matrix):
        raise ValueError(
            f"{trees.describe('matrix', matrix)}, but must be square in its last two "
            "axes. For a tall point, see project_tangent and retract."
        )
    return matrix if jnp.issubdtype(matrix.dtype, jnp.inexact) else matrix.astype(float)


def _pair(point: ArrayLike, direction: ArrayLike) -> tuple[Array, Array]:
    point, direction = jnp.asarray(point), jnp.asarray(direction)
    leaf_checks.matrix_leaf("point", point)
    if direction.shape != point.shape:
        raise ValueError(
            f"{trees.describe('point', point)}, but the direction {direction.shape}. "
            "Give both the same shape."
        )
    dtype = jnp.result_type(point, direction)
    return point.astype(dtype), direction.astype(dtype)


def _on_matrices(
    function: Callable[..., Array],
    point: ArrayLike,
    direction: ArrayLike,
    **options: Any,
) -> Array:
    point, direction = _pair(point, direction)
    points = leafwise.matrices({"point": linalg.widen(point)})
    results = leafwise.map_matrices(function, points, {"point": direction}, **options)
    return results["point"].astype(point.dtype)
