"""(I − R)⁻¹ − I by matrix products, which shard and batch better than a solve."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg
from stiefax._base.linalg import Precision, matmul, squared_norm

# The order is then 511, which is enough in float64 for ‖R‖₂ ≤ 0.9.
_MOST_DOUBLINGS = 8
# The remainder that may be left, by a bound in the Frobenius norm.
_REMAINDER_ULPS = 2

_Carry = tuple[int, Array, Array]


def solve(ratio: Array) -> Array:
    return jnp.linalg.solve(linalg.identity_like(ratio) - ratio, ratio)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def geometric(ratio: Array, precision: Precision) -> Array:
    """R + R² + …, until the next term is below rounding or NaN in every matrix.

    It multiplies out (I + R)(I + R²)(I + R⁴)…, so two products double the order.
    """
    tolerance = _REMAINDER_ULPS * linalg.epsilon(ratio)

    def unfinished(carry: _Carry) -> Array:
        count, _, power = carry
        return jnp.any(squared_norm(power) > tolerance) & (count < _MOST_DOUBLINGS)

    def double(carry: _Carry) -> _Carry:
        count, total, power = carry
        power = matmul(power, power, precision)
        return count + 1, total + power + matmul(total, power, precision), power

    return jax.lax.while_loop(unfinished, double, (0, ratio, ratio))[1]


# A loop of unknown length cannot be reversed. The solve can, to any order.
geometric.defjvp(lambda _, primals, tangents: jax.jvp(solve, primals, tangents))
