"""Where a descent stands, and how far it may go."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._solver import vectors
from stiefax._solver.problem import Position, real_dtype
from stiefax._solver.solution import History
from stiefax._solver.vectors import Vector

# The default of `max_steps`.
MAX_STEPS = 1000
# An `optax.ScaleByLBFGSState` of vectors. `params` and `updates` are the last point and
# tangent gradient, the two memories hold the pairs s and y, and the weights are 1/sᵀy.
Pairs = Any


class Stage(enum.IntEnum):
    """Which part proposes the next step, or why none does. The numbers are stored."""

    LBFGS = 0
    AT_MINIMUM = 1
    NEWTON = 2
    SADDLE_SEARCH = 3
    STUCK = 4


class Memory(NamedTuple):
    """The stored form of what a later solve needs of a `State`.

    `reach` is the first length or the radius. During L-BFGS, `failures` is its count of
    steps. Otherwise it is minus the stage, less eight times the steps below the noise.
    """

    pairs: Pairs
    unit: Array
    reach: Array
    failures: Array
    evaluations: Array

    @property
    def stage(self) -> Array:
        return jnp.maximum(-self.failures, 0) % 8


class State(NamedTuple):
    """All that one step leaves for the next.

    Attributes:
      here: the current position.
      stage: a `Stage`.
      steps: how many line searches were made.
      evaluations: of the loss and its derivatives.
      history: of the steps, if it is wanted.
      pairs: L-BFGS's curvature pairs.
      unit: the gradients in `pairs` are divided by this, to keep their products in
        range. It is the gradient's norm when that last fell tenfold.
      steps_since_fall: how many steps of L-BFGS ago that was.
      first_length: of L-BFGS's step when it has no pair.
      radius: of Newton's trust region.
      steps_below_noise: how many of Newton's steps could gain no more than rounding.
      noise: the rounding error of the loss, as the last model measured it.
      flat: a step along which the loss looks flat but may fall, or else zero.
    """

    here: Position
    stage: Array
    steps: Array
    evaluations: Array
    history: History | None
    pairs: Pairs
    unit: Array
    steps_since_fall: Array
    first_length: Array
    radius: Array
    steps_below_noise: Array
    noise: Array
    flat: Vector

    @property
    def has_terminated(self) -> Array:
        return (self.stage == Stage.AT_MINIMUM) | (self.stage == Stage.STUCK)

    def entering(self, stage: ArrayLike, when: ArrayLike = True) -> "State":
        """The state in this stage, which counts afresh and starts with a long step."""
        return self._replace(
            stage=jnp.where(when, stage, self.stage).astype(jnp.int32),
            steps_since_fall=jnp.where(when, 0, self.steps_since_fall),
            first_length=jnp.where(when, 1, self.first_length),
            radius=jnp.where(when, 1, self.radius),
            steps_below_noise=jnp.where(when, 0, self.steps_below_noise),
        )

    def recorded_since(self, first_step: Array) -> "State":
        """With the current position in the history, from that step to the last."""
        if self.history is None:
            return self
        index = jnp.arange(len(self.history.value))
        chosen = (first_step <= index) & (index < self.steps)
        entries = History(self.here.value, vectors.norm(self.here.tangent))
        history = jax.tree.map(lambda *x: jnp.where(chosen, *x), entries, self.history)
        return self._replace(history=history)

    def stored(self) -> Memory:
        is_lbfgs = self.stage == Stage.LBFGS
        packed = -(self.stage + 8 * self.steps_below_noise)
        failures = jnp.where(is_lbfgs, self.steps_since_fall, packed)
        reach = jnp.where(is_lbfgs, self.first_length, self.radius)
        return Memory(self.pairs, self.unit, reach, failures, self.evaluations)


def empty(point: Any, size: int) -> Memory:
    """The memory before the first step, for a vector or for leaves by path."""
    one, zero = jnp.ones((), real_dtype(jax.tree.leaves(point))), jnp.int32(0)
    return Memory(optax.scale_by_lbfgs(size).init(point), one, one, zero, zero)


def opened(stored: Memory, here: Position, history: History | None = None) -> State:
    return State(
        here,
        stored.stage,
        jnp.int32(0),
        stored.evaluations,
        history,
        stored.pairs,
        stored.unit,
        steps_since_fall=jnp.maximum(stored.failures, 0),
        first_length=stored.reach,
        radius=stored.reach,
        steps_below_noise=jnp.maximum(-stored.failures, 0) // 8,
        noise=jnp.zeros_like(here.value),
        flat=jax.tree.map(jnp.zeros_like, here.point),
    )


class Limits(NamedTuple):
    """`minimize`'s arguments. Without a tolerance, that field is minus infinity."""

    max_steps: ArrayLike = MAX_STEPS
    tolerance: ArrayLike = -jnp.inf

    @property
    def has_tolerance(self) -> Array:
        return jnp.isfinite(self.tolerance)

    def tolerates(self, here: Position) -> Array:
        return vectors.norm(here.tangent) <= self.tolerance
