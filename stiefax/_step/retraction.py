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

    def has_short_path(self, leaf: Array) -> bool:
        """Whether these tall matrices are unit vectors that `sphere` can step."""
        is_vector = leaf.shape[-1] == 1 < leaf.shape[-2] and not jnp.iscomplexobj(leaf)
        return is_vector and self.kind == "cayley" and self._removes_drift

    def longest_step(self, like: Array) -> Array:
        max_step = jnp.inf if self.max_step is None else self.max_step
        max_step = linalg.real_scalar(max_step, like)
        # A traced `max_step` could not be checked when it was given.
        return jnp.clip(max_step, 0, 1) if self.method == "iterative" else max_step

    def start(self, point: Array) -> Start:
        """The point at which to project the gradient, and from which to step."""
        if not self.repair:
            return Start(point, norm(gram.error(point)))
        if not self._removes_drift:
            return Start(*repair.reorthonormalize(point, 0))
        # The step measures its own result, so a plain Gram matrix will do here.
        allowed = repair.tolerance(point)
        return Start(*repair.reorthonormalize(point, allowed, gram.plain_error))

    def step(self, start: Start, tangent: Tangent, rate: ArrayLike) -> Step:
        """Retracts the step rate·π(Z), shortened to `max_step` if it is longer."""
        point = start.point
        rate, max_step = linalg.real_scalar(rate, point), self.longest_step(point)
        *batch, _, columns = point.shape
        chex.assert_shape(tangent.vector, point.shape)
        chex.assert_shape(tangent.skew, (*batch, columns, columns))
        prescaling = cap.prescale(tangent, rate, max_step, self.products)
        if not self._removes_drift:
            return self._bare_step(point, tangent, prescaling)
        return matrix_units.if_rounded(
            lambda: self._rounded_step(point, tangent, prescaling),
            lambda: self._exact_step(start, tangent, prescaling),
            point.dtype,
            self.precision,
        )

    def _rounded_step(
        self, point: Array, tangent: Tangent, prescaling: cap.Prescaling
    ) -> Step:
        """Steps on matrix units, and then measures the result and corrects it."""
        prescaled = tangent.scaled(prescaling.rate)
        step_gram = inner(prescaled.vector, prescaled.vector, "mixed")
        factor, size, capped = cap.limit(prescaling, norm(step_gram))
        step = prescaled.scaled(factor)
        displacement = retractions.DISPLACEMENTS[self.kind]
        change = displacement(point, step, scale(factor**2, step_gram), "mixed")
        return Step(repair.add_and_correct_rounded(point, change), size, capped)

    def _exact_step(
        self, start: Start, tangent: Tangent, prescaling: cap.Prescaling
    ) -> Step:
        """Measures X + D, so that the step itself removes the drift."""
        point = start.point
        # H is the sum of the step's Gram matrix and the point's drift. It cannot
        # resolve a squared size below machine epsilon.
        gram_error = gram.error(point + scale(prescaling.rate, tangent.vector))
        squared_size = norm(gram_error) + linalg.epsilon(point)
        factor, size, capped = cap.limit(prescaling, squared_size)
        step = tangent.scaled(factor * prescaling.rate)
        displacement = retractions.DISPLACEMENTS[self.kind]
        change = displacement(point, step, scale(factor**2, gram_error), "highest")
        needed = repair.needs_correction(factor, size, factor * prescaling.normal_size)
        # A repaired point still has the bias of the plain Gram matrix.
        needed |= start.drift > repair.tolerance(point)
        return Step(repair.add_and_correct(point, change, needed), size, capped)

    def _bare_step(
        self, point: Array, tangent: Tangent, prescaling: cap.Prescaling
    ) -> Step:
        prescaled = scale(prescaling.rate, tangent.vector)
        factor, size, capped = cap.limit(prescaling, norm(inner(prescaled, prescaled)))
        step = tangent.scaled(factor * prescaling.rate)
        moved = point + cayley.bare_displacement(
            point, step, self.method, self.iterations
        )
        if self.method == "solve" and self.repair:
            # A long step makes the solve ill-conditioned, and its result inexact.
            moved, _ = repair.reorthonormalize(moved, 0)
        return Step(moved, size, capped)
