"""What one iteration leaves for the next, and the form in which that is stored."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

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


class State(NamedTuple):
    """The solver's state between iterations.

    Attributes:
      pairs: the curvature pairs.
      unit: the gradients in `pairs` are divided by this, to keep their products in
        range. It is the gradient's norm when that last fell tenfold.
      slow_steps: how many steps of L-BFGS ago that was.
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

    def stored(self) -> "Memory":
        failures = jnp.where(self.stage == Stage.LBFGS, self.slow_steps, -self.stage)
        return Memory(self.pairs, self.unit, self.reach, failures, self.evaluations)


class Memory(NamedTuple):
    """A `State` in the stored format, where `failures` is `slow_steps` or `-stage`."""

    pairs: Pairs
    unit: Array
    reach: Array
    failures: Array
    evaluations: Array

    def opened(self) -> State:
        slow_steps, stage = (
            jnp.maximum(self.failures, 0),
            jnp.maximum(-self.failures, 0),
        )
        return State(
            self.pairs, self.unit, slow_steps, self.reach, stage, self.evaluations
        )


def empty(point: Any, size: int) -> State:
    """The state before the first iteration, for a vector or for leaves by path."""
    one = jnp.ones((), real_dtype(jax.tree.leaves(point)))
    zero = jnp.zeros((), jnp.int32)
    return State(optax.scale_by_lbfgs(size).init(point), one, zero, one, zero, zero)
