"""The maths of the orthogonal layers, shared by their linen and NNX forms.

The convolution is BCOP's (Li and others, arXiv 1911.00937). For an orthonormal c×⌊c/2⌋
matrix U, P = UUᵀ is a projector, and the two-tap filter [P, I − P] is an orthogonal
operator. The kernel is the convolution of such filters along each axis, and of one
orthonormal matrix that changes the number of channels. A stride first moves each block
of pixels into the channels, which only permutes the input.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base import checks, linalg
from stiefax._base.linalg import matmul

Padding = Literal["CIRCULAR", "SAME", "VALID"]
# The names of the constrained parameters. `lipschitz.MASK` selects by their suffix.
MATRIX, PROJECTORS = "matrix_orthonormal", "projectors_orthonormal"


class Convolution(NamedTuple):
    """A convolution's options, checked, with one size and one stride for each axis."""

    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Padding

    @classmethod
    def of(
        cls,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int],
        padding: Any,
    ) -> "Convolution":
        checks.choice("padding", padding, "CIRCULAR", "SAME", "VALID")
        sizes = _for_each_axis("kernel_size", kernel_size, 2)
        steps = _for_each_axis("strides", strides, len(sizes))
        if len(steps) != len(sizes) or any(np.mod(sizes, steps)):
            raise ValueError(
                f"strides={strides} does not divide kernel_size={kernel_size}, as an "
                "orthogonal convolution needs. Give each axis a kernel size that is a "
                "multiple of its stride, such as 4 for a stride of 2."
            )
        return cls(sizes, steps, padding)

    @property
    def taps(self) -> list[int]:
        """The kernel's size along each axis, in blocks of a stride."""
        return [size // step for size, step in zip(*self[:2], strict=True)]

    def shapes(self, inputs: int, features: int) -> dict[str, tuple[int, ...]]:
        """The shapes of the constrained parameters, by name."""
        inputs *= math.prod(self.strides)
        channels, filters = max(inputs, features), sum(self.taps) - len(self.taps)
        shapes: dict[str, tuple[int, ...]] = {MATRIX: (inputs, features)}
        # With one channel each projector is zero, and its filter only shifts.
        if filters and channels > 1:
            shapes[PROJECTORS] = filters, channels, channels // 2
        return shapes

    def kernel(self, params: Mapping[str, Any]) -> Array:
        """The plain kernel `(*kernel_size, inputs, features)`, in at least float32."""
        matrix, rank = linalg.widen(params[MATRIX]), len(self.strides)
        inputs, features = matrix.shape
        # The filters act on the side with more channels. Here that is the last axis.
        kernel = jnp.expand_dims(
            matrix if inputs <= features else matrix.T, range(rank)
        )
        axes = [axis for axis, taps in enumerate(self.taps) for _ in range(taps - 1)]
        for index, axis in enumerate(axes):
            projected = jnp.zeros_like(kernel)
            if PROJECTORS in params:
                basis = linalg.widen(params[PROJECTORS][index])
                rows = kernel.reshape(-1, len(basis))
                projected = matmul(matmul(rows, basis), basis.T).reshape(kernel.shape)
            kernel = _pad(projected, axis, (0, 1)) + _pad(
                kernel - projected, axis, (1, 0)
            )
        kernel = kernel if inputs <= features else kernel.mT

        # Move each block's pixels from the channels back beside their axes.
        kernel = kernel.reshape(*self.taps, *self.strides, -1, features)
        order = [axis + offset for axis in range(rank) for offset in (0, rank)]
        kernel = kernel.transpose(*order, 2 * rank, 2 * rank + 1)
        return kernel.reshape(*self.kernel_size, -1, features)

    def apply(self, params: Mapping[str, Any], inputs: Array) -> Array:
        """What Flax's `Conv` computes with the plain kernel, at full precision."""
        kernel, rank = self.kernel(params), len(self.strides)
        spatial = inputs.shape[-rank - 1 : -1]
        if len(spatial) < rank or any(np.mod(spatial, self.strides)):
            raise ValueError(
                f"The inputs have shape {inputs.shape}, but need {rank} spatial axes "
                f"before the channels, with sizes that the strides {self.strides} "
                "divide. Pad or crop them, or change the strides."
            )
        dtype = jnp.promote_types(inputs.dtype, kernel.dtype)
        images = inputs.reshape(-1, *inputs.shape[-rank - 1 :]).astype(dtype)
        if self.padding == "CIRCULAR":
            margins = [((size - 1) // 2, size // 2) for size in self.kernel_size]
            images = jnp.pad(images, [(0, 0), *margins, (0, 0)], "wrap")
        channels_last = 0, rank + 1, *range(1, rank + 1)
        outputs = jax.lax.conv_general_dilated(
            images,
            kernel.astype(dtype),
            self.strides,
            "SAME" if self.padding == "SAME" else "VALID",
            dimension_numbers=jax.lax.ConvDimensionNumbers(
                channels_last, (rank + 1, rank, *range(rank)), channels_last
            ),
            precision="highest",
        )
        outputs = outputs.reshape(*inputs.shape[: -rank - 1], *outputs.shape[1:])
        return _add_bias(params, outputs)


def dense(params: Mapping[str, Any], inputs: Array) -> Array:
    matrix = linalg.widen(params[MATRIX])
    return _add_bias(params, jnp.matmul(inputs, matrix, precision="highest"))


def norm_bound(name: str, matrices: Any) -> float:
    """A bound on the operator norm that one constrained parameter gives, at least 1."""
    matrices = np.asarray(matrices).astype(np.complex128)
    if not np.isfinite(matrices).all():
        return math.inf
    norms = np.linalg.svd(matrices, compute_uv=False)[..., 0]
    if name == PROJECTORS:
        # At the frequency z, an eigenvalue λ ≥ 0 of P has the gain |λ + z(1 − λ)|. That
        # is at most 1 for λ ≤ 1, and 2λ − 1 beyond.
        norms = 2 * norms**2 - 1
    return float(np.prod(np.maximum(norms, 1)))


def _for_each_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if not values or not all(
        isinstance(x, numbers.Integral) and int(x) > 0 for x in values
    ):
        raise ValueError(
            f"{name}={value!r} is not allowed. Give a whole number of at least 1, or "
            "one for each spatial axis."
        )
    return tuple(map(int, values))


def _pad(kernel: Array, axis: int, widths: tuple[int, int]) -> Array:
    return jnp.pad(
        kernel, [widths if i == axis else (0, 0) for i in range(kernel.ndim)]
    )


def _add_bias(params: Mapping[str, Any], outputs: Array) -> Array:
    if "bias" not in params:
        return outputs
    return outputs + jax.lax.broadcast_to_rank(params["bias"], outputs.ndim)
