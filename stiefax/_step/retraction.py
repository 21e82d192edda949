"""One step on the manifold, in the order of docs/maths.md, for any retraction."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import gram, linalg, matrix_units
from stiefax._base.linalg import inner, norm, scale
from stiefax._base.matrix_units import Precision
from stiefax._step import cap, repair, retractions
from stiefax._step.retractions import cayley
from stiefax._step.tangent import Tangent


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
    precision: Precision = "mixed"

    @property
    def _removes_drift(self) -> bool:
        """Whether the step itself corrects rounding errors, as the default does."""
        return self.iterations is None and self.method == "iterative" and self.repair

    @property
    def products(self) -> Precision:
        """The precision of a step's products. Only a corrected step may round them."""
        return self.precision if self._removes_drift else "highest"

    def start(self, point: Array) -> Start:
        """The point at which to project the gradient, and from which to step."""
        if not self.repair:
            return Start(point, norm(gram.error(point)))
        allowed = repair.tolerance(point) if self._removes_drift else 0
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
        prescaling = cap.prescale(tangent, rate, max_step, self.products)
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

        step = tangent.scaled(factor * prescaling.rate)
        gram_error = scale(factor**2, gram_error)
        displacement = retractions.DISPLACEMENTS[self.kind]
        change = displacement(point, step, gram_error, self.precision)

        def needs_correction(roundoff: float) -> Array:
            length, normal = size, factor * prescaling.normal_size
            if roundoff:
                # Frobenius norms would send most steps of a wide matrix to a
                # correction.
                if not linalg.is_square(point):
                    normal = linalg.spectral_bound(step.normal, "mixed")
                # The rounded normal component can cancel as much of DᴴD in H.
                squared = linalg.spectral_bound(gram_error, "mixed") + roundoff * normal
                length = jnp.sqrt(squared)
            return repair.needs_correction(factor, length, normal, roundoff)

        needed = matrix_units.given_roundoff(
            needs_correction, point.dtype, self.precision
        )
        moved = repair.add_and_correct(point, change, needed, self.precision)
        return Step(moved, size, capped)

    def _bare_step(
        self, point: Array, tangent: Tangent, prescaling: cap.Prescaling
    ) -> Step:
        prescaled = scale(prescaling.rate, tangent.vector)
        squared_size = norm(inner(prescaled, prescaled))
        factor, size, capped = cap.limit(prescaling, squared_size)
        step = tangent.scaled(factor * prescaling.rate)
        moved = point + cayley.bare_displacement(
            point, step, self.method, self.iterations
        )
        if self.method == "solve" and self.repair:
            # A long step makes the solve ill-conditioned, and its result inexact.
            moved, _ = repair.reorthonormalize(moved, 0)
        return Step(moved, size, capped)
