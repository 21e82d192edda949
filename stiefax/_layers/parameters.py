"""A layer's parameter, declared once for linen and for NNX to make."""

from typing import Any, NamedTuple

from jax import Array
from jax.typing import DTypeLike

from stiefax._step import orthogonalize


class Parameter(NamedTuple):
    """What to make.

    Attributes:
      init: a Flax initialiser, whose result may carry partitioning metadata.
      shape: for one group.
      dtype: of the parameter.
      is_projected: whether the result is moved to the nearest orthonormal matrix.
      groups: more than one add a leading axis, and each is drawn on its own.
    """

    init: Any
    shape: tuple[int, ...]
    dtype: DTypeLike
    is_projected: bool = False
    groups: int = 1


def nearest(matrix: Array) -> Array:
    """The polar factor of a tall or a wide matrix, in its own dtype."""
    if matrix.shape[0] < matrix.shape[1]:
        return nearest(matrix.T).T
    return orthogonalize.nearest(matrix).astype(matrix.dtype)
