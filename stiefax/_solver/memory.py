"""What one step leaves for the next, and the form in which that is stored."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._solver.problem import real_dtype

# An `optax.ScaleByLBFGSState` of vectors. `params` and `updates` are the last point and
# tangent gradient, the two memories hold the pairs s and y, and the weights are 1/sᵀy.
Pairs = Any


class Stage(enum.IntEnum):
    """What the next iteration does. The numbers are part of the stored format."""

    LBFGS = 0
    CONVERGED = 1
    NEWTON = 2
    SADDLE_SEARCH = 3
    STALLED = 4


_STAGES = 8


class State(NamedTuple):
    """The solver's state between iterations.

    Attributes:
      pairs: the curvature pairs.
      unit: the gradients in `pairs` are divided by this, to keep their products in
        range. It is the gradient's norm when that last fell tenfold.
      slow_steps: how many steps of this stage ago that was. Of Newton's, only those
        below the noise count.
      reach: the length of L-BFGS's first step after a reset, or the trust radius.
      stage: a `Stage`.
      evaluations: of the loss and its derivatives, so far.
    """

    pairs: Pairs
    unit: Array
    slow_steps: Array
    reach: Array
    stage: Array
    evaluations: Array

    @property
    def has_ended(self) -> Array:
        return (self.stage == Stage.CONVERGED) | (self.stage == Stage.STALLED)

    def entering(self, stage: ArrayLike, when: ArrayLike = True) -> "State":
        """The state in this stage, which counts afresh from the widest radius."""
        return self._replace(
            stage=jnp.where(when, stage, self.stage).astype(jnp.int32),
            slow_steps=jnp.where(when, 0, self.slow_steps),
            reach=jnp.where(when, 1, self.reach),
        )

    def stored(self) -> "Memory":
        packed = -(self.stage + _STAGES * self.slow_steps)
        failures = jnp.where(self.stage == Stage.LBFGS, self.slow_steps, packed)
        return Memory(self.pairs, self.unit, self.reach, failures, self.evaluations)


class Memory(NamedTuple):
    """A `State` in the stored format, which has one integer for two of its fields.

    During L-BFGS, `failures` is `slow_steps`. Otherwise it is negative, and holds the
    stage in its last three bits.
    """

    pairs: Pairs
    unit: Array
    reach: Array
    failures: Array
    evaluations: Array

    def opened(self) -> State:
        steps, stage = jnp.divmod(jnp.maximum(-self.failures, 0), _STAGES)
        slow_steps = steps + jnp.maximum(self.failures, 0)
        return State(
            self.pairs, self.unit, slow_steps, self.reach, stage, self.evaluations
        )


def empty(point: Any, size: int) -> State:
    """The state before the first iteration, for a vector or for leaves by path."""
    one = jnp.ones((), real_dtype(jax.tree.leaves(point)))
    zero = jnp.zeros((), jnp.int32)
    return State(optax.scale_by_lbfgs(size).init(point), one, zero, one, zero, zero)
