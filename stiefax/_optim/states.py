"""The blocks' states. They are a stored format: see docs/checkpoints.md."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import gram, linalg, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise
from stiefax._leaves.leafwise import Leaves
from stiefax._leaves.roles import Role
from stiefax._step.retraction import Step

# The error for each column that passes without a warning. Other libraries' orthogonal
# initialisers leave about 1e-6 in float32, and a matrix that never was orthonormal 0.1.
_INITIALIZER_ERROR = 1e-4


class TangentMomentumState(NamedTuple):
    """The state of `tangent_momentum` and of `scale_by_tangent_muon`."""

    momentum: PyTree


class ScaleByTangentAdamState(NamedTuple):
    """The state of `scale_by_tangent_adam`; `nu` has one number for each matrix."""

    count: Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


class CayleyRetractionState(NamedTuple):
    """The fields of `StepInfo`, and a float32 copy of each half-precision leaf."""

    size: PyTree
    drift: PyTree
    capped: PyTree
    float32_copy: PyTree


def after_step(
    state: CayleyRetractionState, step: Step, drift: Array, shortened: ArrayLike
) -> CayleyRetractionState:
    """A leaf's state after a step from a point with this drift."""
    shape, capped = state.size.shape, jnp.logical_or(step.capped, shortened)
    return CayleyRetractionState(
        size=step.size.reshape(shape),
        drift=drift.reshape(shape),
        capped=state.capped + capped.reshape(shape).astype(state.capped.dtype),
        float32_copy=None if state.float32_copy is None else step.point,
    )


RETRACTION_ROLES = CayleyRetractionState(
    size=Role.NUMBER, drift=Role.NUMBER, capped=Role.COUNTER, float32_copy=Role.COPY
)


def _rough_error(point: Array) -> Array:
    return linalg.norm(gram.plain_error(linalg.widen(point)))


def warn_if_off_manifold(points: Leaves, repair: bool) -> None:
    """Warns of each leaf whose values are known, and are not orthonormal."""
    for path, point in points.items():
        if isinstance(point, jax.core.Tracer | jax.ShapeDtypeStruct):
            continue
        # One leaf at a time, since many collectives in flight can hang CPU devices.
        errors = leafwise.map_matrices(_rough_error, {"": point})
        error = jnp.max(errors[""])
        allowed = max(_INITIALIZER_ERROR, 2 * linalg.epsilon(point))
        limit = allowed * min(point.shape[-2:]) ** 0.5
        if not isinstance(error, jax.core.Tracer) and not float(error) <= limit:
            # An update in half precision has too few digits for a long move.
            updates = "two updates" if linalg.is_half(point.dtype) else "update"
            outcome = f"The first {updates} will move it there. " if repair else ""
            warnings.warn(
                f"{trees.describe(path, point)} as a matrix and starts off the "
                f"manifold: its orthogonality error is {float(error):.2g}. {outcome}"
                "To start on it, use stiefax.orthonormalize(params, mask).",
                stacklevel=3,
            )
