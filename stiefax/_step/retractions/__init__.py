"""The retractions, each a function `displacement(point, step, gram_error, precision)`.

It returns Y − X, for a tangent step D of size at most 1. `gram_error` is the p×p matrix
H that stands for DᴴD. Where products round, it is just that. Where they are exact, it
is (X + D)ᴴ(X + D) − I. That also holds the drift XᴴX − I, which the retraction then
removes for free, provided that its result is D plus products of second order in D.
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
