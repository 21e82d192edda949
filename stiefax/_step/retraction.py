"""One step on the manifold, in the order of docs/maths.md, for any retraction."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import gram, linalg
from stiefax._base.linalg import Precision, inner, norm, scale
from stiefax._step import cap, repair, retractions
from stiefax._step.retractions import cayley
from stiefax._step.tangent import Tangent

# If a step keeps at most half of the orthogonality error that it found, the error stays
# below twice the rounding of one step, however long the run is.
_MOST_DRIFT_KEPT = 0.5


class Start(NamedTuple):
    """The point on the manifold that a leaf stands for, and the leaf's ‖XᴴX − I‖_F."""

    point: Array
    drift: Array


class Step(NamedTuple):
    """The new point, the size of the step to it, and whether the cap shortened that."""

    point: Array
    size: Array
    capped: Array


class Retraction(NamedTuple):
    """The options of `stiefax.retraction` and `stiefax.cayley_retraction`."""

    kind: retractions.Kind = "cayley"
    max_step: ArrayLike | None = 1.0
    iterations: int | None = None
    method: cayley.Method = "iterative"
    repair: bool = True
    precision: Precision = "highest"

    @property
    def _removes_drift(self) -> bool:
        """Whether the step itself corrects rounding errors, as the default does."""
        return self.iterations is None and self.method == "iterative" and self.repair

    def start(self, point: Array) -> Start:
        """The point at which to project the gradient, and from which to step."""
        if not self.repair:
            return Start(point, norm(gram.error(point)))
        allowed = repair.tolerance(point, self.precision) if self._removes_drift else 0
        return Start(*repair.reorthonormalize(point, allowed))

    def step(self, point: Array, tangent: Tangent, rate: ArrayLike) -> Step:
        """Retracts the step rate·π(Z), shortened to `max_step` if it is longer."""
        *batch, _, columns = point.shape
        chex.assert_axis_dimension_gteq(point, -2, columns)
        chex.assert_shape(tangent.vector, point.shape)
        chex.assert_shape(tangent.skew, (*batch, columns, columns))
        rate = linalg.real_scalar(rate, point)
        max_step = jnp.inf if self.max_step is None else self.max_step
        max_step = linalg.real_scalar(max_step, point)
        if self.method == "iterative":
            # A traced `max_step` could not be checked when it was given.
            max_step = jnp.clip(max_step, 0, 1)
        prescaling = cap.prescale(tangent, rate, max_step)
        take = self._corrected_step if self._removes_drift else self._bare_step
        return take(point, tangent, prescaling)

    def _corrected_step(
        self, point: Array, tangent: Tangent, prescaling: cap.Prescaling
    ) -> Step:
        # H is the sum of the step's Gram matrix and the point's drift. It cannot
        # resolve a squared size below machine epsilon.
        gram_error = gram.error(point + scale(prescaling.rate, tangent.vector))
        squared_size = norm(gram_error) + linalg.epsilon(point)
        factor, size, capped = cap.limit(prescaling, squared_size)

        change = retractions.DISPLACEMENTS[self.kind](
            point,
            tangent.scaled(factor * prescaling.rate),
            scale(factor**2, gram_error),
            self.precision,
        )

        # Three things keep a share of the drift: shortening the step, which scaled
        # the drift in H as well; the higher-order terms of a long step; and a large
        # normal component, whose projection was inexact in proportion to the drift.
        kept = jnp.maximum(1 - factor**2, size)
        kept = jnp.maximum(kept, size * factor * prescaling.normal_size / 2)
        needed = kept > _MOST_DRIFT_KEPT
        moved = repair.add_and_correct(point, change, needed, self.precision)
        return Step(moved, size, capped)

    def _bare_step(
        self, point: Array, tangent: Tangent, prescaling: cap.Prescaling
    ) -> Step:
        prescaled = scale(prescaling.rate, tangent.vector)
        squared_size = norm(inner(prescaled, prescaled, self.precision))
        factor, size, capped = cap.limit(prescaling, squared_size)
        step = tangent.scaled(factor * prescaling.rate)
        moved = point + cayley.bare_displacement(
            point, step, self.precision, self.method, self.iterations
        )
        if self.method == "solve" and self.repair:
            # A long step makes the solve ill-conditioned, and its result inexact.
            moved, _ = repair.reorthonormalize(moved, 0)
        return Step(moved, size, capped)
