"""Projection and momentum on batches of tall matrices."""

from typing import Literal

from jax import Array
from jax.typing import ArrayLike

from stiefax import _linalg
from stiefax._linalg import Precision, inner, matmul, scale

Metric = Literal["euclidean", "canonical"]


def project(
    point: Array,
    direction: Array,
    *,
    metric: Metric = "euclidean",
    precision: Precision = "highest",
) -> Array:
    """WX, for the metric's skew generator W of a direction."""
    along = inner(point, direction, precision)
    if _linalg.is_square(point):
        # Tangent to rounding, however large the normal part was.
        factor = 1 if metric == "euclidean" else 2
        return matmul(point, factor * _linalg.skew(along), precision)
    normal = _linalg.sym(along) if metric == "euclidean" else _linalg.adjoint(along)
    return direction - matmul(point, normal, precision)


def momentum_step(
    point: Array,
    gradient: Array,
    momentum: Array,
    *,
    decay: ArrayLike,
    nesterov: bool,
    precision: Precision,
) -> tuple[Array, Array]:
    """The direction to step along, and the new momentum."""
    momentum = project(point, gradient + scale(decay, momentum), precision=precision)
    if not nesterov:
        return momentum, momentum
    ahead = project(point, gradient + scale(decay, momentum), precision=precision)
    return ahead, momentum


def adam_step(
    point: Array,
    gradient: Array,
    mean: Array,
    second_moment: Array,
    *,
    count: Array,
    b1: ArrayLike,
    b2: ArrayLike,
    eps: ArrayLike,
    precision: Precision,
) -> tuple[Array, Array, Array]:
    """The direction to step along, and the two new moments."""
    b1, b2, eps = (_linalg.real_scalar(value, point) for value in (b1, b2, eps))
    mean = project(
        point, scale(b1, mean) + scale(1 - b1, gradient), precision=precision
    )
    second_moment = b2 * second_moment + (1 - b2) * _linalg.squared_norm(gradient)
    count = count.astype(second_moment.dtype)
    spread = _linalg.safe_sqrt(second_moment) / (1 - b2**count) ** 0.5
    return scale(1 / ((1 - b1**count) * (spread + eps)), mean), mean, second_moment
