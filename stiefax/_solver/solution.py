"""What `minimize` returns."""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from stiefax._base.trees import PyTree


class Status(enum.IntEnum):
    """Why a solve stopped. `Solution.status` is an integer array equal to one of these.

    Attributes:
      CONVERGED: the loss cannot fall by more than its rounding error, or the norm of
        the tangent gradient has met the `tolerance` that was given.
      MAX_STEPS: the steps ran out. `resume` goes on from there.
      STALLED: no step lowers the loss, though the point has not converged. The loss has
        a kink or turns NaN nearby, or the problem needs a wider dtype.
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


class _Fields(NamedTuple):
    params: PyTree
    value: Array
    gradient_norm: Array
    steps: Array
    evaluations: Array
    converged: Array


# Programs unpack a solution into its six fields, so the rest are plain attributes.
_ATTRIBUTES = "status", "aux", "history", "_memory"


@jax.tree_util.register_pytree_with_keys_class
class Solution(_Fields):
    """What `minimize` found. It unpacks into the first six of these attributes.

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

    status: Any = None
    aux: Any = None
    history: Any = None
    # What `resume` needs: a description of the unknowns, and the curvature pairs.
    _memory: Any = None

    def _replace(self, **changes: Any) -> "Solution":  # type: ignore[override]
        values = {name: getattr(self, name) for name in (*self._fields, *_ATTRIBUTES)}
        if unknown := changes.keys() - values.keys():
            raise ValueError(f"A Solution has no field {min(unknown)!r}.")
        return self.tree_unflatten(None, list((values | changes).values()))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        keys = map(jax.tree_util.GetAttrKey, (*self._fields, *_ATTRIBUTES))
        return [(key, getattr(self, key.name)) for key in keys], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Solution":
        count = len(cls._fields)
        solution = cls(*children[:count])
        vars(solution).update(zip(_ATTRIBUTES, children[count:], strict=True))
        return solution

    def __repr__(self) -> str:
        status = self.status
        if isinstance(status, jax.Array | np.ndarray | np.integer) and not isinstance(
            status, jax.core.Tracer
        ):
            status = np.array([each.name for each in Status])[np.asarray(status)]
        return f"Solution(status={status}, {super().__repr__().partition('(')[2]}"
