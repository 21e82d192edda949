"""Optax transformations that keep chosen weights orthonormal."""

from stiefax import experts, geometry, initializers, reference
from stiefax._constrain import constrain, orthonormalize
from stiefax._diagnostics import StepInfo, orthogonality_error, step_info, summary
from stiefax._layout import Layout
from stiefax._optimizers import cayley_adam, cayley_sgd, on_manifold
from stiefax._orthogonalize import gram_schmidt
from stiefax._transforms import (
    cayley_retraction,
    project_to_skew,
    scale_by_tangent_adam,
    tangent_momentum,
)

__version__ = "0.1.0"

__all__ = [
    "Layout",
    "StepInfo",
    "cayley_adam",
    "cayley_retraction",
    "cayley_sgd",
    "constrain",
    "experts",
    "geometry",
    "gram_schmidt",
    "initializers",
    "on_manifold",
    "orthogonality_error",
    "orthonormalize",
    "project_to_skew",
    "reference",
    "scale_by_tangent_adam",
    "step_info",
    "summary",
    "tangent_momentum",
]
