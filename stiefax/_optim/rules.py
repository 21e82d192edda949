"""Each optimiser's definition: what it makes of a gradient, and what state it keeps.

`transformations` derives the rest from a rule: the Optax block, the optimiser that is
fused with a retraction, and the creation and checking of the state.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import linalg
from stiefax._base.linalg import matmul, scale
from stiefax._base.matrix_units import Precision
from stiefax._leaves.roles import Role
from stiefax._optim.states import ScaleByTangentAdamState, TangentMomentumState
from stiefax._step import muon
from stiefax._step.sphere import Units
from stiefax._step.tangent import Metric, Point, Tangent, decompose, transported

# The distance from X to −X. No step between two points of the manifold is longer, so a
# longer normal component cannot come from an optimiser that aims at one.
_LONGEST_NORMAL = 2.0


class Proposal(NamedTuple):
    """A rule's answer for one leaf.

    Attributes:
      tangent: with `factor`, the direction.
      state: the leaf's next state.
      factor: multiplies the tangent. It is kept apart, as the product could overflow.
      shortened: whether the step should be counted as capped.
    """

    tangent: Tangent
    state: optax.OptState
    factor: ArrayLike = 1.0
    shortened: ArrayLike = False


class Rule(Protocol):
    """A named tuple of hyperparameters, which is called on a `Point`."""

    @property
    def roles(self) -> optax.OptState:
        """The rule's state, with a `Role` in each field."""

    def __call__(
        self,
        point: Point,
        gradient: Array,
        state: optax.OptState,
        count: Any,
        /,
    ) -> Proposal:
        """`count` is the update's number from 1, if the state has a `STEP_COUNT`."""


class Projection(NamedTuple):
    """The Riemannian gradient in a metric."""

    metric: Metric
    precision: Precision

    @property
    def roles(self) -> optax.OptState:
        return optax.EmptyState()

    def __call__(
        self, point: Point, gradient: Array, state: optax.OptState, _: object
    ) -> Proposal:
        return Proposal(decompose(point, gradient, self.metric, self.precision), state)


class Momentum(NamedTuple):
    """M ← π(decay·M + G), where G is the Riemannian gradient in a metric."""

    decay: ArrayLike
    nesterov: bool
    precision: Precision
    metric: Metric = "euclidean"

    @property
    def roles(self) -> optax.OptState:
        return TangentMomentumState(momentum=Role.MATRIX)

    def __call__(
        self, point: Point, gradient: Array, state: optax.OptState, _: object
    ) -> Proposal:
        # In the Euclidean metric, the projection of the sum covers the gradient too.
        if self.metric == "canonical":
            gradient = decompose(point, gradient, self.metric, self.precision).vector

        summed = gradient + scale(self.decay, state.momentum)
        direction = decompose(point, summed, precision=self.precision)
        momentum = transported(point, summed, direction, self.precision)
        if self.nesterov:
            ahead = gradient + scale(self.decay, momentum)
            direction = decompose(point, ahead, precision=self.precision)
        return Proposal(direction, TangentMomentumState(momentum))


class Muon(NamedTuple):
    """The steepest direction in the spectral norm, for the tangent momentum."""

    decay: ArrayLike
    nesterov: bool
    steps: int | Array
    eps: ArrayLike
    precision: Precision

    @property
    def roles(self) -> optax.OptState:
        return TangentMomentumState(momentum=Role.MATRIX)

    def __call__(
        self, point: Point, gradient: Array, state: optax.OptState, _: object
    ) -> Proposal:
        assert not isinstance(point, Units), "The iteration needs matrices."
        accumulate = Momentum(self.decay, self.nesterov, self.precision)
        rest, stretches = muon.without_stretches(point, gradient)
        momentum, state, *_ = accumulate(point, rest, state, None)
        direction, is_real = muon.steepest(
            point, momentum, stretches, self.steps, self.eps, self.precision
        )
        # Rounding errors are no direction to follow, nor one to accumulate.
        return Proposal(direction, TangentMomentumState(scale(is_real, state.momentum)))


class Adam(NamedTuple):
    """Tangent momentum, divided by the root of one second moment for each matrix."""

    b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    precision: Precision

    @property
    def roles(self) -> optax.OptState:
        return ScaleByTangentAdamState(Role.STEP_COUNT, mu=Role.MATRIX, nu=Role.NUMBER)  # type: ignore[arg-type]

    def __call__(
        self, point: Point, gradient: Array, state: optax.OptState, count: Array
    ) -> Proposal:
        mean, factor, second = self.accumulate(gradient, state.mu, state.nu, count)
        tangent = decompose(point, mean, precision=self.precision)
        mean = transported(point, mean, tangent, self.precision)
        return Proposal(tangent, state._replace(mu=mean, nu=second), factor)

    def accumulate(
        self, gradient: Array, mean: Array, second: Array, count: Array
    ) -> tuple[Array, Array, Array]:
        """The first moment before its projection, its factor, and the second moment."""
        count, b1, b2, eps = (
            linalg.real_scalar(value, gradient)
            for value in (count, _below_one(self.b1), _below_one(self.b2), self.eps)
        )
        second = b2 * second + (1 - b2) * linalg.squared_norm(gradient)
        divisor = linalg.safe_sqrt(second) / (1 - b2**count) ** 0.5 + eps
        # Without eps, a matrix that has had no gradient would get 0/0.
        factor = 1 / ((1 - b1**count) * jnp.where(divisor == 0, 1, divisor))
        return scale(b1, mean) + scale(1 - b1, gradient), factor, second


def _below_one(decay: ArrayLike) -> Array:
    """A decay that its dtype has rounded up to 1 would divide by zero."""
    decay = jnp.real(jnp.asarray(decay) * 1.0)
    return jnp.where(decay < 1, decay, 1 - float(jnp.finfo(decay.dtype).epsneg))


class GivenStep(NamedTuple):
    """The tangent part of a step that another optimiser has chosen.

    A step with a large normal component is scaled down, since the rounding error of
    that component would dominate the tangent part.
    """

    max_step: ArrayLike | None
    precision: Precision

    @property
    def roles(self) -> optax.OptState:
        return optax.EmptyState()

    def __call__(
        self, point: Point, step: Array, state: optax.OptState, _: object
    ) -> Proposal:
        tangent = decompose(point, step, precision=self.precision)
        if isinstance(point, Units):
            return Proposal(tangent, state, *self.shortening(jnp.abs(tangent.normal)))
        if linalg.is_square(point) or self.max_step is None:
            return Proposal(tangent, state)
        largest = linalg.largest_entry(tangent.normal)
        normal = scale(1 / largest, tangent.normal)
        squared_size = linalg.norm(matmul(normal, normal, self.precision))
        size = largest * linalg.safe_sqrt(squared_size)
        return Proposal(tangent, state, *self.shortening(size))

    def shortening(self, normal: Array) -> tuple[Array, Array]:
        """The factor for a step with such a normal part, and whether it is below 1."""
        assert self.max_step is not None
        cap = linalg.real_scalar(self.max_step, normal)
        longest = _LONGEST_NORMAL * jnp.maximum(cap, 1)
        return longest / jnp.maximum(normal, longest), normal > longest
