"""The retraction's options, and which step they call for."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import gram, linalg
from stiefax._base.linalg import Precision
from stiefax._step import cayley, repair, variations
from stiefax._step.cayley import Stepped
from stiefax._step.tangent import Tangent
from stiefax._step.variations import Method


class Retraction(NamedTuple):
    """The arguments of `stiefax.cayley_retraction`."""

    max_step: ArrayLike | None = 1.0
    iterations: int | None = None
    method: Method = "iterative"
    repair: bool = True
    precision: Precision = "highest"

    @property
    def is_default(self) -> bool:
        return self.iterations is None and self.method == "iterative" and self.repair

    def start(self, point: Array) -> tuple[Array, Array]:
        """Where to project and step from, and the drift that the point has."""
        if not self.repair:
            return point, linalg.norm(gram.error(point))
        # Only the default step repairs rounding errors by itself.
        tolerance = repair.tolerance(point, self.precision) if self.is_default else 0
        return repair.mend(point, tolerance)

    def step(self, start: Array, tangent: Tangent, rate: ArrayLike) -> Stepped:
        rate = linalg.real_scalar(rate, start)
        cap = jnp.inf if self.max_step is None else self.max_step
        cap = linalg.real_scalar(cap, start)
        if self.method == "iterative":
            # A traced cap has not been checked.
            cap = jnp.clip(cap, 0, 1)
        if self.is_default:
            return cayley.step(start, tangent, rate, cap, self.precision)

        stepped = variations.step(
            start, tangent, rate, cap, self.precision, self.iterations, self.method
        )
        if self.method == "solve" and self.repair:
            # A long step makes the solve ill-conditioned.
            return stepped._replace(point=repair.mend(stepped.point, 0)[0])
        return stepped
