"""The adjoint of an orthogonal convolution, which enlarges an image."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._layers import orthogonal
from stiefax._layers.orthogonal import Convolution


def _kernels(options: Convolution, params: Mapping[str, Array]) -> Array:
    """The adjoint's kernel `(*kernel_size, inputs, groups, features)` of each group."""
    kernel = jnp.flip(options.kernel(params), tuple(range(len(options.strides))))
    kernel = kernel.reshape(*kernel.shape[:-1], options.feature_group_count, -1)
    return kernel.swapaxes(-1, -3)


def apply(
    options: Convolution, layer: Any, params: Mapping[str, Array], inputs: Array
) -> Array:
    rank, kernels = len(options.strides), _kernels(options, params)
    kernel = kernels.reshape(*kernels.shape[:-2], -1)
    images, kernel = orthogonal.promoted(layer, options.as_batch(layer, inputs), kernel)
    outputs = jax.lax.conv_general_dilated(
        images,
        kernel,
        (1,) * rank,
        [(span, span) for span in options.spans],
        options.strides,
        options.kernel_dilation,
        options.axes,
        options.feature_group_count,
        precision=layer.precision,
    )
    # The adjoint of padding with zeros crops, and that of wrapping round adds.
    for axis, (span, stride) in enumerate(
        zip(options.spans, options.strides, strict=True), 1
    ):
        length = stride * images.shape[axis]
        if options.padding == "SAME":
            start = (span + 1 - stride) // 2
            outputs = jax.lax.slice_in_dim(outputs, start, start + length, axis=axis)
        elif options.padding == "CIRCULAR":
            outputs = _wrapped_round(outputs, axis, span // 2, length)
    outputs = outputs.reshape(*inputs.shape[: -rank - 1], *outputs.shape[1:])
    return orthogonal.add_bias(layer, params, outputs)


def _wrapped_round(images: Array, axis: int, start: int, period: int) -> Array:
    """Adds the pixels that lie a period apart. The one at `start` comes first."""
    before = -start % period
    widths = [(0, 0)] * images.ndim
    widths[axis] = before, -(before + images.shape[axis]) % period
    shape = *images.shape[:axis], -1, period, *images.shape[axis + 1 :]
    return jnp.pad(images, widths).reshape(shape).sum(axis)


def exported(
    options: Convolution, params: Mapping[str, Array]
) -> tuple[Array, dict[str, Any]]:
    """The kernel and the options of a Flax `ConvTranspose` that computes the same."""
    kernels, groups = _kernels(options, params), options.feature_group_count
    # Flax's layer has no groups, so they become a block-diagonal kernel.
    blocks = jnp.eye(groups, dtype=bool)[:, None, :, None]
    blocks = jax.lax.broadcast_to_rank(blocks, kernels.ndim + 1)
    kernel = jnp.where(blocks, kernels[..., None, :, :, :], 0)
    kernel = kernel.reshape(*options.kernel_size, groups * kernels.shape[-3], -1)

    dilations = list(options.kernel_dilation)
    for axis, (span, stride) in enumerate(
        zip(options.spans, options.strides, strict=True)
    ):
        # Flax wraps round from the pixel (span + 1 − stride) // 2, and the convolution
        # from span // 2. Taps of zeros lengthen the span until those agree.
        if options.padding == "CIRCULAR" and (span + 1 - stride) // 2 < span // 2:
            widths = [(0, 0, 0)] * kernel.ndim
            widths[axis] = stride - 1 - span % 2, 0, dilations[axis] - 1
            kernel, dilations[axis] = (
                jax.lax.pad(kernel, kernel.dtype.type(0), widths),
                1,
            )
    return kernel, {
        "kernel_size": kernel.shape[:-2],
        "strides": options.strides,
        "padding": options.padding,
        "kernel_dilation": tuple(dilations),
    }
