"""The maths of the unitary recurrent cell, shared by its linen and NNX layers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from stiefax._base import linalg
from stiefax._layers.parameters import Parameter


def parameters(
    inputs: int,
    features: int,
    kernel_init: Any,
    recurrent_kernel_init: Any,
    dtype: DTypeLike,
) -> dict[str, Parameter]:
    _check_dtype(dtype)
    return {
        "recurrent_kernel": Parameter(
            recurrent_kernel_init, (features, features), dtype
        ),
        "input_kernel": Parameter(kernel_init, (inputs, features), dtype),
        "bias": Parameter(
            jax.nn.initializers.zeros, (features,), linalg.real_dtype(dtype)
        ),
    }


def _check_dtype(dtype: DTypeLike) -> None:
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        raise ValueError(
            f"param_dtype={jnp.dtype(dtype).name} is not complex, and a unitary cell's "
            "kernels are. Use jnp.complex64 or jnp.complex128."
        )


def _parts(values: Array) -> Array:
    return jnp.concatenate([values.real, values.imag], axis=-1)


def _product_parts(values: Array, kernel: Array) -> Array:
    """The real and imaginary parts of `values @ kernel`, side by side.

    They come from one real product, which XLA runs faster on a CPU than a complex one.
    """
    rows = _parts(kernel)
    if jnp.iscomplexobj(values):
        times_i = jnp.concatenate([-kernel.imag, kernel.real], axis=-1)
        values, rows = _parts(values), jnp.concatenate([rows, times_i])
    # Rounded products would undo, over a long sequence, what unitarity preserves.
    return jnp.matmul(values.astype(rows.dtype), rows, precision="highest")


def _modrelu_gain(real: Array, imaginary: Array, bias: Array) -> Array:
    """relu(|z| + bias) / |z|, which multiplies z."""
    squared = real**2 + imaginary**2
    bias = jax.lax.broadcast_to_rank(bias, squared.ndim)
    # At z = 0 the gain is undefined, and is set to 1 or 0. Smoothing |z| instead would
    # give a gain far above 1, and a run of zero inputs would overflow the gradient.
    at_zero = squared < linalg.epsilon(squared) ** 2
    gain = jax.nn.relu(1 + bias * jax.lax.rsqrt(jnp.where(at_zero, 1, squared)))
    return jnp.where(at_zero, (bias >= 0).astype(gain.dtype), gain)


def step(
    hidden: Array,
    inputs: Array,
    recurrent_kernel: Array,
    input_kernel: Array,
    bias: Array,
) -> tuple[Array, Array]:
    """The next complex state, and its real and imaginary parts side by side."""
    summed = _product_parts(hidden, recurrent_kernel)
    summed += _product_parts(inputs, input_kernel)
    real, imaginary = jnp.split(summed, 2, axis=-1)
    gain = _modrelu_gain(real, imaginary, bias)
    hidden = jax.lax.complex(gain * real, gain * imaginary)
    return hidden, _parts(hidden)
