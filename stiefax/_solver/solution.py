"""What `minimize` returns."""

import dataclasses
import enum
from typing import Any, NamedTuple

import flax.serialization
import jax
import numpy as np
from jax import Array

from stiefax._base.trees import PyTree


class Status(enum.IntEnum):
    """Why a solve stopped. `Solution.status` is an integer array equal to one of these.

    Attributes:
      CONVERGED: the solver's tests found nothing lower nearby. The loss's model cannot
        fall beyond rounding, or the tangent gradient has met the given `tolerance`.
      MAX_STEPS: the steps ran out. `resume` goes on from there.
      STALLED: no step lowers the loss, but a minimum cannot be confirmed. The loss has
        a kink or turns NaN nearby, or the data need centring or a wider dtype.
      NOT_FINITE: the loss or its gradient is NaN or infinite at the start.
    """

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NOT_FINITE = 3


class History(NamedTuple):
    """The loss and the gradient norm after each step, and NaN after the last."""

    value: Array
    gradient_norm: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """What `minimize` found. It is a pytree, which Flax, Orbax and pickle store whole.

    Attributes:
      params: the best finite point, to within the rounding error of the loss.
      value: the loss there.
      gradient_norm: the norm of its tangent gradient, over all leaves.
      steps: how many line searches were made.
      evaluations: how often the loss, with or without its gradient, or a product with
        its Hessian was computed.
      converged: whether `status` is `Status.CONVERGED`.
      status: why the solve stopped, as a `Status`.
      aux: with `has_aux`, the second part of the loss's result at `params`.
      history: with `history=True`, the arrays `value` and `gradient_norm`.
    """

    params: PyTree
    value: Array
    gradient_norm: Array
    steps: Array
    evaluations: Array
    converged: Array
    status: Any = None
    aux: PyTree = None
    history: History | None = None
    # What `resume` needs: a description of the unknowns, and the solver's memory.
    _memory: Any = None

    def __new__(cls, *stored: Any, **_: object) -> "Solution":
        """Opens stored data: version 0.1 pickled the first six fields as a tuple."""
        solution = super().__new__(cls)
        vars(solution).update(zip(_NAMES, stored, strict=False))
        return solution

    def __repr__(self) -> str:
        status = self.status
        if isinstance(status, jax.Array | np.ndarray | np.integer) and not isinstance(
            status, jax.core.Tracer
        ):
            status = np.array([each.name for each in Status])[np.asarray(status)]
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in _NAMES[:6])
        return f"Solution(status={status}, {fields})"


_NAMES = [field.name for field in dataclasses.fields(Solution)]


def _restore(target: Solution, stored: dict[str, Any]) -> Solution:
    """Opens stored data: version 0.1 gave Flax only the first six fields."""
    like = {name: getattr(target, name) for name in stored}
    return Solution(**flax.serialization.from_state_dict(like, stored))


flax.serialization.register_serialization_state(
    Solution,
    lambda solution: {
        name: flax.serialization.to_state_dict(getattr(solution, name))
        for name in _NAMES
    },
    _restore,
)
