"""Flax linen layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from stiefax import experts, initializers
from stiefax._base import linalg
from stiefax._base.trees import PyTree
from stiefax._layers import orthogonal, parameters, transposed, unitary
from stiefax._layers.parameters import Parameter
from stiefax._leaves.boxes import unbox_matrices

__all__ = [
    "OrthogonalConv",
    "OrthogonalConvTranspose",
    "OrthogonalDense",
    "OrthogonalExperts",
    "UnitaryCell",
    "unbox_matrices",
]


_HAAR = initializers.orthogonal("stack")


def _create(key: Array, declared: Parameter) -> Any:
    if declared.groups > 1:
        keys = jax.random.split(key, declared.groups)
        stacked = jax.vmap(lambda key: _create(key, declared._replace(groups=1)))(keys)
        return nn.meta.add_axis(stacked, 0, {nn.PARTITION_NAME: None})
    value = declared.init(key, declared.shape, declared.dtype)
    # Mapping keeps the box that holds any partitioning metadata.
    return jax.tree.map(parameters.nearest, value) if declared.is_projected else value


def _params(layer: nn.Module, declared: Mapping[str, Parameter]) -> dict[str, Array]:
    return {name: layer.param(name, _create, each) for name, each in declared.items()}


def _exported(
    layer: Any, kind: Any, kernel: Array, params: Mapping[str, Array], **options: Any
) -> tuple[Any, dict[str, Array]]:
    shared = {name: getattr(layer, name) for name in ("use_bias", "dtype", "precision")}
    bias = {"bias": params["bias"]} if layer.use_bias else {}
    plain = kind(layer.features, **options, **shared, parent=None)
    return plain, {"kernel": kernel, **bias}


class OrthogonalDense(nn.Module):
    """A dense layer whose matrix starts orthonormal. `lipschitz.MASK` keeps it so.

    Attributes:
      features: the number of outputs.
      use_bias: whether to add a bias.
      param_dtype: of the parameters.
      dtype: of the computation. `None` gives the inputs' own, and at least float32.
      precision: of the product. Rounded products would change lengths a little.
      kernel_init: makes the matrix, which is then moved to the nearest orthonormal one.
        `None` draws it uniformly.
      bias_init: makes the bias.

    Examples:
      >>> import jax, jax.numpy as jnp, stiefax.linen
      >>> layer, inputs = stiefax.linen.OrthogonalDense(8), jnp.array([3.0, 4.0])
      >>> outputs, _ = layer.init_with_output(jax.random.key(0), inputs)
      >>> print(f"{jnp.linalg.norm(outputs):.3f}")
      5.000
    """

    features: int
    use_bias: bool = True
    param_dtype: DTypeLike = jnp.float32
    dtype: DTypeLike | None = None
    precision: jax.lax.PrecisionLike = "highest"
    kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        declared = orthogonal.parameters(self, inputs.shape[-1], self.features, _HAAR)
        return orthogonal.dense(self, _params(self, declared), inputs)

    @nn.nowrap
    def export(self, params: Mapping[str, Array]) -> tuple[nn.Dense, dict[str, Array]]:
        """A plain `Dense` and its parameters, from this layer's own parameters."""
        params = nn.unbox(params)
        orthogonal.require_one_layer(params)
        return _exported(
            self, nn.Dense, linalg.widen(params[orthogonal.MATRIX]), params
        )


class _Convolution(nn.Module):
    features: int
    kernel_size: int | Sequence[int]
    strides: int | Sequence[int] = 1
    padding: orthogonal.Padding = "CIRCULAR"
    use_bias: bool = True
    param_dtype: DTypeLike = jnp.float32
    kernel_dilation: int | Sequence[int] = 1
    feature_group_count: int = 1
    dtype: DTypeLike | None = None
    precision: jax.lax.PrecisionLike = "highest"
    kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros


class OrthogonalConv(_Convolution):
    """A convolution whose operator starts orthogonal. `lipschitz.MASK` keeps it so.

    With circular padding all of the operator's singular values are 1, and with zeros
    they are at most 1.

    Attributes:
      features: the number of output channels.
      kernel_size: one size for each spatial axis, at least its stride. A single number
        means a square, and needs inputs of four axes.
      strides: for all axes or for each. With circular padding they must divide the
        input's sizes.
      padding: `"CIRCULAR"`, or `"SAME"` or `"VALID"` as in `flax.linen.Conv`.
      use_bias: whether to add a bias.
      param_dtype: the real dtype of the parameters.
      kernel_dilation: as in `flax.linen.Conv`. It may share no factor with the stride.
      feature_group_count: likewise. Groups add a leading axis to the parameters.
      dtype: as in `OrthogonalDense`.
      precision: likewise.
      kernel_init: makes the matrix from a block of pixels to the outputs. With a stride
        of 1 and odd sizes, the layer then starts as that matrix on the centre tap.
        `None` draws the whole kernel at random.
      bias_init: makes the bias.

    Examples:
      >>> import jax, jax.numpy as jnp, stiefax.linen
      >>> layer, images = stiefax.linen.OrthogonalConv(12, 3, 2), jnp.ones((1, 6, 6, 1))
      >>> outputs, _ = layer.init_with_output(jax.random.key(0), images)
      >>> print(outputs.shape, f"{jnp.linalg.norm(outputs):.3f}")
      (1, 3, 3, 12) 6.000
    """

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        options = orthogonal.Convolution.of(self)
        declared = orthogonal.parameters(
            self, inputs.shape[-1], self.features, _HAAR, options
        )
        return options.apply(self, _params(self, declared), inputs)

    @nn.nowrap
    def export(self, params: Mapping[str, Array]) -> tuple[nn.Conv, dict[str, Array]]:
        """A plain `Conv` and its parameters, from this layer's own parameters."""
        options, params = orthogonal.Convolution.of(self), nn.unbox(params)
        kernel = options.kernel(params)
        return _exported(self, nn.Conv, kernel, params, **options._asdict())


class OrthogonalConvTranspose(_Convolution):
    """The adjoint of an `OrthogonalConv`, with the same attributes.

    It enlarges each spatial axis by its stride, or to Flax's size with the padding
    `"VALID"`. `features` counts its own outputs. Its parameters are those of the
    convolution from `features` channels to the inputs' channels, but for the bias.

    Examples:
      >>> import jax, jax.numpy as jnp, stiefax.linen
      >>> layer = stiefax.linen.OrthogonalConvTranspose(1, 3, 2)
      >>> outputs, _ = layer.init_with_output(jax.random.key(0), jnp.ones((1, 3, 3, 4)))
      >>> print(outputs.shape, f"{jnp.linalg.norm(outputs):.3f}")
      (1, 6, 6, 1) 6.000
    """

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        options, sizes = (
            orthogonal.Convolution.of(self),
            (inputs.shape[-1], self.features),
        )
        declared = orthogonal.parameters(
            self, *sizes, _HAAR, options, is_transposed=True
        )
        return transposed.apply(options, self, _params(self, declared), inputs)

    @nn.nowrap
    def export(
        self, params: Mapping[str, Array]
    ) -> tuple[nn.ConvTranspose, dict[str, Array]]:
        """A plain `ConvTranspose` and its parameters, from this layer's own."""
        params = nn.unbox(params)
        kernel, options = transposed.exported(orthogonal.Convolution.of(self), params)
        return _exported(self, nn.ConvTranspose, kernel, params, **options)


class OrthogonalExperts(nn.Module):
    """A mixture of experts whose outputs are made orthonormal for each input.

    The experts run vectorised: their variables lie under `expert`, with a leading
    axis of length `num_experts`.

    Attributes:
      expert: a module that maps the inputs to features `(..., d)`. Each expert is
        a copy with its own initial values.
      num_experts: at most d, if the outputs are to be orthogonal.
      num_tasks: each task learns one weight for each expert.
      orthogonalization: `"gram_schmidt"`, `"symmetric"`, `"normalize"` or `None`, as
        in `stiefax.experts.mix`.
      task_weights_init: makes the weights `(num_tasks, num_experts)`. `None` draws them
        from a normal distribution with a deviation of 1/√num_experts.

    Examples:
      >>> import flax.linen as nn, jax, jax.numpy as jnp, stiefax.linen
      >>> layer = stiefax.linen.OrthogonalExperts(nn.Dense(16), 4, num_tasks=3)
      >>> inputs, task = jnp.ones((2, 8)), jnp.array([0, 2])
      >>> variables = layer.init(jax.random.key(0), inputs, task)
      >>> layer.apply(variables, inputs, task).shape
      (2, 16)
      >>> layer.apply(variables, inputs, task, method="outputs").raw.shape
      (2, 16, 4)
    """

    expert: nn.Module
    num_experts: int
    num_tasks: int
    orthogonalization: experts.Orthogonalization = "gram_schmidt"
    task_weights_init: Initializer | None = None

    def __call__(self, inputs: PyTree, task: ArrayLike, **kwargs: Any) -> Array:
        """The mixed features `(..., d)`. Keyword arguments go to the experts."""
        return self.outputs(inputs, task, **kwargs).mixed

    @nn.compact
    def outputs(
        self, inputs: PyTree, task: ArrayLike, **kwargs: Any
    ) -> experts.ExpertOutputs:
        """The mixed features, with the raw and the orthogonalised outputs."""
        task_weights = self.param(
            "task_weights",
            experts._initial_task_weights,
            self.num_tasks,
            self.num_experts,
            self.task_weights_init,
        )
        run_all = nn.vmap(
            lambda expert, inputs: expert(inputs, **kwargs),
            variable_axes={True: 0},
            split_rngs={True: True},
            in_axes=None,
            out_axes=-1,
            axis_size=self.num_experts,
            metadata_params={nn.PARTITION_NAME: None},
        )
        raw = run_all(self.expert, inputs)
        return experts.mix(raw, task_weights, task, self.orthogonalization)


class UnitaryCell(nn.RNNCellBase):
    """A recurrent cell with a complex state, for `flax.linen.RNN`.

    The state h becomes `modReLU(h @ recurrent_kernel + x @ input_kernel)`, where
    `modReLU(z) = relu(|z| + bias) z / |z|`. At zero it is 0, with a finite gradient.
    The output is real: the state's real parts, then its imaginary parts.

    `recurrent_kernel` starts unitary. To keep it so, select it in `stiefax.constrain`,
    and conjugate the gradients with `optax.tree.conj`.

    Attributes:
      features: the number of complex hidden units. The output is twice as long.
      kernel_init: makes `input_kernel`.
      recurrent_kernel_init: makes `recurrent_kernel`.
      param_dtype: the complex dtype of the kernels and the state. The bias is real.

    Examples:
      >>> import flax.linen as nn, jax, jax.numpy as jnp, stiefax.linen
      >>> layer, inputs = nn.RNN(stiefax.linen.UnitaryCell(8)), jnp.ones((2, 50, 3))
      >>> variables = layer.init(jax.random.key(0), inputs)
      >>> layer.apply(variables, inputs).shape
      (2, 50, 16)
      >>> print(stiefax.orthogonality_error(variables, "*/recurrent_kernel") < 1e-5)
      True
    """

    features: int
    kernel_init: Initializer = nn.initializers.glorot_normal()
    recurrent_kernel_init: Initializer = _HAAR
    param_dtype: DTypeLike = jnp.complex64

    @nn.compact
    def __call__(self, carry: Array, inputs: Array) -> tuple[Array, Array]:
        """The next state `(..., features)`, and the output `(..., 2 * features)`."""
        inits = self.kernel_init, self.recurrent_kernel_init
        declared = unitary.parameters(
            inputs.shape[-1], self.features, *inits, self.param_dtype
        )
        return unitary.step(carry, inputs, *_params(self, declared).values())

    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Array:
        """A state of zeros, for inputs of one time step with this shape."""
        return jnp.zeros((*input_shape[:-1], self.features), self.param_dtype)

    @property
    def num_feature_axes(self) -> int:
        return 1
