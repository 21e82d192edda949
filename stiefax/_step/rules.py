"""What each optimiser makes of a gradient. Blocks and fused optimisers share these.

A rule is called with points on the manifold, gradients and its moments.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import linalg
from stiefax._base.linalg import Precision, matmul, scale
from stiefax._step import muon
from stiefax._step.tangent import Metric, Tangent, split

Moments = tuple[Array, ...]

# The distance from X to −X, which no step on the manifold exceeds.
_LONGEST_NORMAL = 2.0


class Proposal(NamedTuple):
    """The direction is `factor` times the tangent; apart, neither overflows."""

    tangent: Tangent
    factor: ArrayLike
    moments: Moments


class Rule(Protocol):
    @property
    def precision(self) -> Precision: ...

    def __call__(self, point: Array, gradient: Array, moments: Moments) -> Proposal: ...


class Projection(NamedTuple):
    """The gradient in a metric, with no momentum."""

    metric: Metric
    precision: Precision

    def __call__(self, point: Array, gradient: Array, moments: Moments) -> Proposal:
        return Proposal(split(point, gradient, self.metric, self.precision), 1.0, ())


class Momentum(NamedTuple):
    """M ← π(decay·M + G), where G is the gradient in a metric."""

    decay: ArrayLike
    nesterov: bool
    precision: Precision
    metric: Metric = "euclidean"

    def __call__(self, point: Array, gradient: Array, moments: Moments) -> Proposal:
        if self.metric == "canonical":
            gradient = split(point, gradient, self.metric, self.precision).vector

        def accumulate(momentum: Array) -> Tangent:
            summed = gradient + scale(self.decay, momentum)
            return split(point, summed, precision=self.precision)

        tangent = accumulate(*moments)
        ahead = accumulate(tangent.vector) if self.nesterov else tangent
        return Proposal(ahead, 1.0, (tangent.vector,))


class Muon(NamedTuple):
    """The steepest direction in the spectral norm, for the tangent momentum."""

    decay: ArrayLike
    nesterov: bool
    steps: int
    precision: Precision

    def __call__(self, point: Array, gradient: Array, moments: Moments) -> Proposal:
        accumulate = Momentum(self.decay, self.nesterov, self.precision)
        tangent, _, moments = accumulate(point, gradient, moments)
        steepest = muon.steepest(point, tangent, self.steps, self.precision)
        return Proposal(steepest, 1.0, moments)


class Adam(NamedTuple):
    """Tangent momentum, over the root of one second moment for each matrix."""

    count: Array  # type: ignore[assignment]
    b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    precision: Precision

    def __call__(self, point: Array, gradient: Array, moments: Moments) -> Proposal:
        summed, factor, second = self.accumulate(gradient, *moments)
        tangent = split(point, summed, precision=self.precision)
        return Proposal(tangent, factor, (tangent.vector, second))

    def accumulate(
        self, gradient: Array, mean: Array, second: Array
    ) -> tuple[Array, Array, Array]:
        """The mean before its projection, its factor, and the second moment."""
        count, b1, b2, eps = (
            linalg.real_scalar(value, gradient)
            for value in (
                self.count,
                _below_one(self.b1),
                _below_one(self.b2),
                self.eps,
            )
        )
        second = b2 * second + (1 - b2) * linalg.squared_norm(gradient)
        spread = linalg.safe_sqrt(second) / (1 - b2**count) ** 0.5 + eps
        # Without eps, a matrix that has had no gradient would get 0/0.
        factor = 1 / ((1 - b1**count) * jnp.where(spread == 0, 1, spread))
        return scale(b1, mean) + scale(1 - b1, gradient), factor, second


def _below_one(decay: ArrayLike) -> Array:
    """A decay that its dtype rounded up to 1 would divide by zero."""
    decay = jnp.real(jnp.asarray(decay) * 1.0)
    return jnp.where(decay < 1, decay, 1 - float(jnp.finfo(decay.dtype).epsneg))


class GivenStep(NamedTuple):
    """Someone else's step. A long normal part shortens it, lest its rounding steer."""

    max_step: ArrayLike | None
    precision: Precision

    def __call__(self, point: Array, gradient: Array, moments: Moments) -> Proposal:
        tangent = split(point, gradient, precision=self.precision)
        if tangent.outside is None or self.max_step is None:
            return Proposal(tangent, 1.0, ())
        largest = linalg.largest_entry(tangent.normal)
        normal = scale(1 / largest, tangent.normal)
        squared = linalg.norm(matmul(normal, normal, self.precision))
        size = largest * linalg.safe_sqrt(squared)
        cap = linalg.real_scalar(self.max_step, point)
        longest = _LONGEST_NORMAL * jnp.maximum(cap, 1)
        return Proposal(tangent, longest / jnp.maximum(size, longest), ())
