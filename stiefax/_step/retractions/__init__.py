"""The retractions, each a function `displacement(point, step, gram_error, precision)`.

It returns Y − X, for a tangent step D of size at most 1. `gram_error` is the p×p matrix
H = (X + D)ᴴ(X + D) − I. On the manifold H is DᴴD, and a retraction uses it in that
place. H also holds the drift XᴴX − I, which the retraction thereby removes for free.

The result must be D plus products of second order in D. Rounded operands then leave an
error of only u‖H‖, because H was measured on the very X + D that it corrects.
"""

from collections.abc import Callable
from typing import Literal

from jax import Array

from stiefax._base.matrix_units import Precision
from stiefax._step.retractions import cayley, exponential, polar, qr
from stiefax._step.tangent import Tangent

Kind = Literal["cayley", "polar", "qr", "exponential"]

DISPLACEMENTS: dict[Kind, Callable[[Array, Tangent, Array, Precision], Array]] = {
    "cayley": cayley.displacement,
    "polar": polar.displacement,
    "qr": qr.displacement,
    "exponential": exponential.displacement,
}
