"""The maths of the orthogonal layers, shared by their linen and NNX forms.

The convolution is BCOP's (Li and others, arXiv 1911.00937). For an orthonormal c×⌊c/2⌋
matrix U, P = UUᵀ is a projector, and the two-tap filter [P, I − P] is an orthogonal
operator. The kernel is the convolution of such filters along each axis, and of one
orthonormal matrix that changes the number of channels. A stride first moves each block
of pixels into the channels, which only permutes the input. Where the stride does not
divide the kernel's size, filters on single pixels come first and make up the rest, as
in AOC (Boissin and others, arXiv 2501.07930).
"""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from stiefax._base import checks, linalg
from stiefax._base.linalg import matmul
from stiefax._layers.parameters import Parameter

Padding = Literal["CIRCULAR", "SAME", "VALID"]
Shape = tuple[int, ...]
# The names of the constrained parameters. `lipschitz.MASK` selects by their suffix.
MATRIX, PROJECTORS = "matrix_orthonormal", "projectors_orthonormal"
PIXEL_MATRIX, PIXEL_PROJECTORS = "pixel_" + MATRIX, "pixel_" + PROJECTORS


class Convolution(NamedTuple):
    """A convolution's options, checked, under the names that Flax's `Conv` has."""

    kernel_size: Shape
    strides: Shape
    padding: Padding
    kernel_dilation: Shape
    feature_group_count: int

    @classmethod
    def of(cls, layer: Any) -> "Convolution":
        """From a layer that has the options as attributes."""
        checks.choice("padding", layer.padding, "CIRCULAR", "SAME", "VALID")
        checks.count("feature_group_count", layer.feature_group_count)
        rank = len(layer.kernel_size) if isinstance(layer.kernel_size, Sequence) else 2
        sizes, strides, dilations = (
            _for_each_axis(name, getattr(layer, name), rank)
            for name in ("kernel_size", "strides", "kernel_dilation")
        )
        if any(np.less(sizes, strides)) or any(np.gcd(dilations, strides) > 1):
            raise ValueError(
                f"With kernel_size={sizes}, strides={strides} and kernel_dilation="
                f"{dilations} some pixels are never read, so the convolution cannot be "
                "orthogonal. Give each axis a kernel size of at least its stride, and "
                "a dilation that shares no factor with the stride."
            )
        return cls(sizes, strides, layer.padding, dilations, layer.feature_group_count)

    @property
    def filters(self) -> dict[str, list[int]]:
        """The number of two-tap filters along each axis, on blocks and on pixels."""
        blocks, pixels = np.divmod(self.kernel_size, self.strides)
        return {PROJECTORS: (blocks - 1).tolist(), PIXEL_PROJECTORS: pixels.tolist()}

    def shapes(self, inputs: int, features: int) -> dict[str, Shape]:
        """The shapes of one group's constrained parameters, by name."""
        groups, block = self.feature_group_count, math.prod(self.strides)
        if inputs % groups or features % groups:
            raise ValueError(
                f"feature_group_count={groups} must divide the {inputs} input channels "
                f"and the {features} output channels. Change one of them."
            )
        inputs, features = inputs // groups, features // groups
        # Filters on pixels get as many channels as the output has room for.
        has_pixel_filters = any(self.filters[PIXEL_PROJECTORS])
        middle = max(inputs, features // block * has_pixel_filters)
        shapes: dict[str, Shape] = {MATRIX: (middle * block, features)}
        widths = {PROJECTORS: max(middle * block, features), PIXEL_PROJECTORS: middle}
        for name, counts in self.filters.items():
            # With one channel each projector is zero, and its filter only shifts.
            if any(counts) and widths[name] > 1:
                shapes[name] = sum(counts), widths[name], widths[name] // 2
        return shapes | ({PIXEL_MATRIX: (inputs, middle)} if middle > inputs else {})

    def cancelling(self, name: str, haar: Initializer) -> Initializer:
        """Makes projectors in pairs P and I − P, whose filters leave a centre tap."""

        def init(key: Array, shape: Shape, dtype: DTypeLike) -> Array:
            _, channels, half = shape
            halves = [index % 2 for each in self.filters[name] for index in range(each)]
            basis = haar(key, (channels, 2 * half), dtype)
            return jnp.stack(jnp.split(basis, 2, axis=1))[np.array(halves)]

        return init  # type: ignore[return-value]

    def require_cancelling(self, channels: int) -> None:
        if channels % 2 and max(self.kernel_size) > 2 and max(self.strides) == 1:
            raise ValueError(
                f"With {channels} channels in a group the filters cannot cancel, so "
                "the layer cannot start as kernel_init's matrix. Make the larger "
                "number of a group's channels even, or drop kernel_init."
            )

    @functools.partial(jax.jit, static_argnums=0)
    def kernel(self, params: Mapping[str, Array]) -> Array:
        """The plain kernel `(*kernel_size, inputs, features)`, in at least float32."""
        require_one_layer(params, self.feature_group_count)
        matrices = {
            name: linalg.widen(params[name]) for name in params if name != "bias"
        }
        if self.feature_group_count == 1:
            return self._kernel_of_group(matrices)
        kernels = jax.vmap(self._kernel_of_group, out_axes=-2)(matrices)
        return kernels.reshape(*kernels.shape[:-2], -1)

    def _kernel_of_group(self, params: Mapping[str, Array]) -> Array:
        matrix, rank = params[MATRIX], len(self.strides)
        inputs, features = matrix.shape
        # The filters act on the side with more channels.
        kernel = jnp.expand_dims(
            matrix if inputs <= features else matrix.T, range(rank)
        )
        kernel = _filtered(kernel, params.get(PROJECTORS), self.filters[PROJECTORS])
        kernel = kernel if inputs <= features else kernel.mT

        # Move each block's pixels from the channels back beside their axes.
        blocks = kernel.shape[:rank]
        kernel = kernel.reshape(*blocks, *self.strides, -1, features)
        order = [axis + offset for axis in range(rank) for offset in (0, rank)]
        kernel = kernel.transpose(*order, 2 * rank, 2 * rank + 1)
        kernel = kernel.reshape(*np.multiply(blocks, self.strides), -1, features)

        counts = self.filters[PIXEL_PROJECTORS]
        kernel = _filtered(kernel.mT, params.get(PIXEL_PROJECTORS), counts)
        if PIXEL_MATRIX in params:
            rows = matmul(kernel.reshape(-1, kernel.shape[-1]), params[PIXEL_MATRIX].T)
            kernel = rows.reshape(*kernel.shape[:-1], -1)
        return kernel.mT

    @property
    def spans(self) -> list[int]:
        """The distance from the first tap to the last, along each axis."""
        return np.multiply(
            np.subtract(self.kernel_size, 1), self.kernel_dilation
        ).tolist()

    @property
    def axes(self) -> jax.lax.ConvDimensionNumbers:
        rank = len(self.strides)
        channels_last = 0, rank + 1, *range(1, rank + 1)
        kernel = rank + 1, rank, *range(rank)
        return jax.lax.ConvDimensionNumbers(channels_last, kernel, channels_last)

    def as_batch(self, layer: Any, inputs: Array) -> Array:
        """The inputs with one batch axis."""
        rank = len(self.strides)
        if not isinstance(size := layer.kernel_size, Sequence) and inputs.ndim != 4:
            raise ValueError(
                f"The inputs have shape {inputs.shape}, for which kernel_size={size} "
                f"has two readings. Write ({size},) for one spatial axis, or ({size}, "
                f"{size}) for two."
            )
        if inputs.ndim <= rank:
            raise ValueError(
                f"The inputs have shape {inputs.shape}, but need {rank} spatial axes "
                "before the channels. Give kernel_size one entry for each of theirs."
            )
        return inputs.reshape(-1, *inputs.shape[-rank - 1 :])

    def apply(self, layer: Any, params: Mapping[str, Array], inputs: Array) -> Array:
        """What Flax's `Conv` computes with the plain kernel."""
        rank, is_circular = len(self.strides), self.padding == "CIRCULAR"
        images, kernel = promoted(
            layer, self.as_batch(layer, inputs), self.kernel(params)
        )
        if is_circular and any(np.mod(images.shape[1:-1], self.strides)):
            raise ValueError(
                f"The inputs have shape {inputs.shape}, but need {rank} spatial axes "
                f"before the channels, with sizes that the strides {self.strides} "
                "divide. Pad or crop them, or change the strides."
            )
        if is_circular:
            margins = [(span // 2, span - span // 2) for span in self.spans]
            images = jnp.pad(images, [(0, 0), *margins, (0, 0)], "wrap")
        outputs = jax.lax.conv_general_dilated(
            images,
            kernel,
            self.strides,
            "SAME" if self.padding == "SAME" else "VALID",
            rhs_dilation=self.kernel_dilation,
            dimension_numbers=self.axes,
            feature_group_count=self.feature_group_count,
            precision=layer.precision,
        )
        outputs = outputs.reshape(*inputs.shape[: -rank - 1], *outputs.shape[1:])
        return add_bias(layer, params, outputs)


def dense(layer: Any, params: Mapping[str, Array], inputs: Array) -> Array:
    inputs, matrix = promoted(layer, inputs, linalg.widen(params[MATRIX]))
    return add_bias(
        layer, params, jnp.matmul(inputs, matrix, precision=layer.precision)
    )


def parameters(
    layer: Any,
    inputs: int,
    features: int,
    haar: Initializer,
    options: Convolution | None = None,
    is_transposed: bool = False,
) -> dict[str, Parameter]:
    """The constrained parameters and the bias.

    Args:
      layer: has `kernel_init`, `use_bias`, `bias_init` and `param_dtype`.
      inputs: the number of input channels.
      features: the number of output channels.
      haar: draws a stack of orthonormal matrices uniformly.
      options: of a convolution, or `None` for a dense layer.
      is_transposed: whether the layer is that convolution's adjoint.
    """
    dtype, groups = layer.param_dtype, options.feature_group_count if options else 1
    shapes: dict[str, Shape] = {MATRIX: (inputs, features)}
    if options is not None:
        _require_real(dtype)
        shapes = options.shapes(*(inputs, features)[:: -1 if is_transposed else 1])
    found = {
        name: Parameter(haar, shape, dtype, groups=groups)
        for name, shape in shapes.items()
    }
    if layer.kernel_init is not None:
        found[MATRIX] = found[MATRIX]._replace(
            init=layer.kernel_init, is_projected=True
        )
    if layer.kernel_init is not None and options is not None:
        options.require_cancelling(max(shapes[MATRIX]))
        for name in shapes.keys() & options.filters.keys():
            found[name] = found[name]._replace(init=options.cancelling(name, haar))
    if layer.use_bias:
        found["bias"] = Parameter(layer.bias_init, (features,), dtype)
    return found


def require_one_layer(params: Mapping[str, Array], groups: int = 1) -> None:
    if params[MATRIX].ndim != 2 + (groups > 1):
        raise ValueError(
            f"{MATRIX} has shape {params[MATRIX].shape}, so it is a stack of layers. "
            "Map over them, as in nnx.vmap(lambda layer: layer.export())(layers), or "
            "in linen jax.vmap(lambda params: layer.export(params)[1])(params)."
        )


def _require_real(dtype: DTypeLike) -> None:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(
            f"param_dtype={jnp.dtype(dtype).name} is not real, and an orthogonal "
            "convolution's parameters are. Use jnp.float32, with the real and "
            "imaginary parts of a complex signal as channels."
        )


def _filtered(kernel: Array, bases: Array | None, counts: Sequence[int]) -> Array:
    """The kernel, convolved with two-tap filters on the channels of its last axis."""
    axes = [axis for axis, count in enumerate(counts) for _ in range(count)]
    for index, axis in enumerate(axes):
        projected = jnp.zeros_like(kernel)
        if bases is not None:
            basis = bases[index]
            rows = kernel.reshape(-1, len(basis))
            projected = matmul(matmul(rows, basis), basis.T).reshape(kernel.shape)
        kernel = _pad(projected, axis, (0, 1)) + _pad(kernel - projected, axis, (1, 0))
    return kernel


def _for_each_axis(name: str, value: Any, rank: int) -> Shape:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if not 0 < len(values) == rank or not all(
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


def promoted(layer: Any, inputs: Array, kernel: Array) -> tuple[Array, Array]:
    dtype = jnp.result_type(inputs, kernel) if layer.dtype is None else layer.dtype
    return jnp.asarray(inputs, dtype), kernel.astype(dtype)


def add_bias(layer: Any, params: Mapping[str, Array], outputs: Array) -> Array:
    if "bias" not in params:
        return outputs
    bias = params["bias"] if layer.dtype is None else params["bias"].astype(layer.dtype)
    return outputs + jax.lax.broadcast_to_rank(bias, outputs.ndim)
