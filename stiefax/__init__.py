"""Optax transformations that keep chosen weights orthonormal."""

from stiefax import (
    _pickles,  # noqa: F401
    experts,
    geometry,
    initializers,
    lipschitz,
    reference,
)
from stiefax._leaves.layouts import Layout
from stiefax._optim.blocks import (
    cayley_retraction,
    project_to_skew,
    retraction,
    scale_by_tangent_adam,
    scale_by_tangent_muon,
    tangent_momentum,
)
from stiefax._optim.constrain import ConstrainState, constrain, orthonormalize
from stiefax._optim.diagnostics import StepInfo, orthogonality_error, step_info, summary
from stiefax._optim.landing import keep_orthonormal
from stiefax._optim.optimizers import cayley_adam, cayley_muon, cayley_sgd
from stiefax._optim.pipelines import on_manifold
from stiefax._optim.states import (
    CayleyRetractionState,
    ScaleByTangentAdamState,
    TangentMomentumState,
)
from stiefax._solver.lbfgs import CayleyLBFGSState, cayley_lbfgs
from stiefax._solver.minimize import minimize
from stiefax._solver.solution import Solution, Status
from stiefax._step.orthogonalize import gram_schmidt

__version__ = "0.4.0"

__all__ = [
    "CayleyLBFGSState",
    "CayleyRetractionState",
    "ConstrainState",
    "Layout",
    "ScaleByTangentAdamState",
    "Solution",
    "Status",
    "StepInfo",
    "TangentMomentumState",
    "cayley_adam",
    "cayley_lbfgs",
    "cayley_muon",
    "cayley_retraction",
    "cayley_sgd",
    "constrain",
    "experts",
    "geometry",
    "gram_schmidt",
    "initializers",
    "keep_orthonormal",
    "lipschitz",
    "minimize",
    "on_manifold",
    "orthogonality_error",
    "orthonormalize",
    "project_to_skew",
    "reference",
    "retraction",
    "scale_by_tangent_adam",
    "scale_by_tangent_muon",
    "step_info",
    "summary",
    "tangent_momentum",
]
