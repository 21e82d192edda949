"""Which products may round their operands, and by how much.

A GPU or a TPU multiplies fastest once the operands are rounded to TF32 or bfloat16.
A product at the precision `"mixed"` does so if `jax_default_matmul_precision` lets it.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

Precision = Literal["highest", "mixed"]

# A tensor core that is given float32 drops the bits that TF32 lacks, without rounding.
# So TF32's error is a whole unit in its last place, and bfloat16's half of one.
_TF32, _BFLOAT16 = 2.0**-10, 2.0**-8
# The settings that are followed, each with its unit roundoff, or `None` if the platform
# decides. The others are exact already, or have too little range for a gradient.
_LEVELS = {
    None: None,
    "default": None,
    "bfloat16": _BFLOAT16,
    "tensorfloat32": _TF32,
    "high": _TF32,
}
# JAX casts the operands to a named algorithm's own real dtype.
_ALGORITHMS = {
    "BF16_BF16_F32": _BFLOAT16,
    "BF16_BF16_F32_X3": _BFLOAT16**2,
    "TF32_TF32_F32": _TF32,
}
_FOLLOWED = {"float32": _LEVELS | _ALGORITHMS, "complex64": _LEVELS}


def _roundoff(dtype: DTypeLike, precision: Precision) -> float | None:
    followed = _FOLLOWED.get(jnp.dtype(dtype).name, {}) if precision == "mixed" else {}
    setting = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return followed.get(setting, 0.0)


def lax_precision(dtype: DTypeLike, precision: Precision) -> jax.lax.Precision | None:
    """What to ask of a JAX product. `None` leaves it to JAX's setting."""
    return jax.lax.Precision.HIGHEST if _roundoff(dtype, precision) == 0 else None


def unit_roundoff(dtype: DTypeLike, precision: Precision) -> ArrayLike:
    """The largest relative error u in a product's operands, or 0 if they are exact."""
    number = jnp.finfo(dtype).dtype.type
    if (known := _roundoff(dtype, precision)) is not None:
        return number(known)
    # The platform is known only when the program is lowered.
    platforms = {"cpu": 0.0, "cuda": _TF32, "default": _BFLOAT16}
    branches = {name: functools.partial(number, u) for name, u in platforms.items()}
    return jax.lax.platform_dependent(**branches)


def if_rounded(
    rounded: Callable[[], Any],
    exact: Callable[[], Any],
    dtype: DTypeLike,
    precision: Precision,
) -> Any:
    """Calls `rounded` if products round their operands, and otherwise `exact`."""
    if (known := _roundoff(dtype, precision)) is not None:
        return rounded() if known else exact()
    return jax.lax.platform_dependent(cpu=exact, default=rounded)


def never_rounded(values: Array) -> Array:
    """The nearest numbers of 8 significant bits, which every matrix unit holds."""
    if jnp.iscomplexobj(values):
        return jax.lax.complex(never_rounded(values.real), never_rounded(values.imag))
    return jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
