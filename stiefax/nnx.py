"""Flax NNX layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from stiefax import experts, initializers
from stiefax._base import linalg
from stiefax._base.trees import PyTree
from stiefax._layers import orthogonal, parameters, transposed, unitary
from stiefax._layers.parameters import Parameter

__all__ = [
    "OrthogonalConv",
    "OrthogonalConvTranspose",
    "OrthogonalDense",
    "OrthogonalExperts",
    "UnitaryCell",
]

_GLOROT = nnx.initializers.glorot_normal()
_HAAR = initializers.orthogonal("stack")
_ZEROS = nnx.initializers.zeros


class _Inits(NamedTuple):
    """The arguments that only make the parameters. A linen layer has them as fields."""

    kernel_init: Initializer | None
    use_bias: bool
    bias_init: Initializer
    param_dtype: DTypeLike


def _create(key: Array, declared: Parameter) -> nnx.Param:
    if declared.groups > 1:
        create_all = nnx.vmap(
            lambda key: _create(key, declared._replace(groups=1)),
            transform_metadata={nnx.PARTITION_NAME: None},
        )
        return create_all(jax.random.split(key, declared.groups))
    param = nnx.Param(declared.init(key, declared.shape, declared.dtype))
    if declared.is_projected:
        param[...] = parameters.nearest(param[...])
    return param


def _add_params(
    layer: nnx.Module, declared: Mapping[str, Parameter], rngs: nnx.Rngs
) -> None:
    key: Any = None
    for name, each in declared.items():
        # A bias's key is derived, so that it does not shift later layers' draws.
        key = jax.random.fold_in(key, 1) if name == "bias" else rngs.params()
        setattr(layer, name, _create(key, each))


class _OrthogonalLayer(nnx.Module):
    """Holds the constrained parameters and the bias, under linen's names."""

    bias: nnx.Param
    # A module that was pickled without these options gets them from its class.
    dtype: DTypeLike | None = None
    precision: jax.lax.PrecisionLike = "highest"

    def _add_params(self, declared: Mapping[str, Parameter], rngs: nnx.Rngs) -> None:
        _add_params(self, declared, rngs)
        self._names = tuple(declared)

    def _params(self) -> dict[str, Array]:
        return {name: getattr(self, name)[...] for name in self._names}

    def _exported(self, kind: Any, kernel: Array, inputs: int, **options: Any) -> Any:
        plain = kind(
            inputs,
            kernel.shape[-1],
            **options,
            use_bias="bias" in self._names,
            dtype=self.dtype,
            param_dtype=kernel.dtype,
            precision=self.precision,
            rngs=nnx.Rngs(0),
        )
        plain.kernel[...] = kernel
        if plain.bias is not None:
            plain.bias[...] = self.bias[...].astype(kernel.dtype)
        return plain


class OrthogonalDense(_OrthogonalLayer):
    """`stiefax.linen.OrthogonalDense`, with the same parameters and options.

    Examples:
      >>> import jax.numpy as jnp, stiefax.nnx
      >>> from flax import nnx
      >>> layer = stiefax.nnx.OrthogonalDense(2, 8, rngs=nnx.Rngs(0))
      >>> print(f"{jnp.linalg.norm(layer(jnp.array([3.0, 4.0]))):.3f}")
      5.000
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        dtype: DTypeLike | None = None,
        precision: jax.lax.PrecisionLike = "highest",
        kernel_init: Initializer | None = None,
        bias_init: Initializer = _ZEROS,
        rngs: nnx.Rngs,
    ) -> None:
        self.dtype, self.precision = dtype, precision
        inits = _Inits(kernel_init, use_bias, bias_init, param_dtype)
        self._add_params(
            orthogonal.parameters(inits, in_features, out_features, _HAAR), rngs
        )

    def __call__(self, inputs: Array) -> Array:
        return orthogonal.dense(self, self._params(), inputs)

    def export(self) -> nnx.Linear:
        """A plain `Linear` that computes what this layer does now."""
        orthogonal.require_one_layer(self._params())
        kernel = linalg.widen(self._params()[orthogonal.MATRIX])
        return self._exported(nnx.Linear, kernel, len(kernel))


class _Convolution(_OrthogonalLayer):
    _is_transposed = False
    kernel_dilation: int | Sequence[int] = 1
    feature_group_count: int = 1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: orthogonal.Padding = "CIRCULAR",
        *,
        kernel_dilation: int | Sequence[int] = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        dtype: DTypeLike | None = None,
        precision: jax.lax.PrecisionLike = "highest",
        kernel_init: Initializer | None = None,
        bias_init: Initializer = _ZEROS,
        rngs: nnx.Rngs,
    ) -> None:
        # Lists would make the module's definition unhashable.
        self.kernel_size, self.strides, self.kernel_dilation = (
            tuple(each) if isinstance(each, Sequence) else each
            for each in (kernel_size, strides, kernel_dilation)
        )
        self.padding, self.feature_group_count = padding, feature_group_count
        self.dtype, self.precision = dtype, precision
        options = orthogonal.Convolution.of(self)
        inits = _Inits(kernel_init, use_bias, bias_init, param_dtype)
        sizes = in_features, out_features
        self._add_params(
            orthogonal.parameters(inits, *sizes, _HAAR, options, self._is_transposed),
            rngs,
        )


class OrthogonalConv(_Convolution):
    """`stiefax.linen.OrthogonalConv`, with the same parameters and options.

    Examples:
      >>> import jax.numpy as jnp, stiefax.nnx
      >>> from flax import nnx
      >>> layer = stiefax.nnx.OrthogonalConv(1, 12, 3, 2, rngs=nnx.Rngs(0))
      >>> print(f"{jnp.linalg.norm(layer.export()(jnp.ones((1, 6, 6, 1)))):.3f}")
      6.000
    """

    def __call__(self, inputs: Array) -> Array:
        return orthogonal.Convolution.of(self).apply(self, self._params(), inputs)

    def export(self) -> nnx.Conv:
        """A plain `Conv` that computes what this layer does now."""
        options = orthogonal.Convolution.of(self)
        kernel = options.kernel(self._params())
        inputs = kernel.shape[-2] * self.feature_group_count
        return self._exported(nnx.Conv, kernel, inputs, **options._asdict())


class OrthogonalConvTranspose(_Convolution):
    """`stiefax.linen.OrthogonalConvTranspose`, with the same parameters and options.

    Examples:
      >>> import jax.numpy as jnp, stiefax.nnx
      >>> from flax import nnx
      >>> layer = stiefax.nnx.OrthogonalConvTranspose(4, 1, 3, 2, rngs=nnx.Rngs(0))
      >>> print(f"{jnp.linalg.norm(layer.export()(jnp.ones((1, 3, 3, 4)))):.3f}")
      6.000
    """

    _is_transposed = True

    def __call__(self, inputs: Array) -> Array:
        options = orthogonal.Convolution.of(self)
        return transposed.apply(options, self, self._params(), inputs)

    def export(self) -> nnx.ConvTranspose:
        """A plain `ConvTranspose` that computes what this layer does now."""
        kernel, options = transposed.exported(
            orthogonal.Convolution.of(self), self._params()
        )
        return self._exported(nnx.ConvTranspose, kernel, kernel.shape[-2], **options)


class OrthogonalExperts(nnx.Module):
    """A mixture of experts whose outputs are made orthonormal for each input.

    The experts run vectorised: their variables lie under `expert`, with a leading
    axis of length `num_experts`.

    Args:
      create_expert: makes one expert from an `nnx.Rngs`. An expert maps the inputs
        to features `(..., d)`.
      num_experts: at most d, if the outputs are to be orthogonal.
      num_tasks: each task learns one weight for each expert.
      orthogonalization: `"gram_schmidt"`, `"symmetric"`, `"normalize"` or `None`, as
        in `stiefax.experts.mix`.
      task_weights_init: makes the weights `(num_tasks, num_experts)`. `None` draws them
        from a normal distribution with a deviation of 1/√num_experts.
      rngs: the random streams; each expert gets its own split of them.

    Examples:
      >>> import jax.numpy as jnp, stiefax.nnx
      >>> from flax import nnx
      >>> layer = stiefax.nnx.OrthogonalExperts(
      ...     lambda rngs: nnx.Linear(8, 16, rngs=rngs), 4, 3, rngs=nnx.Rngs(0)
      ... )
      >>> layer(jnp.ones((2, 8)), task=jnp.array([0, 2])).shape
      (2, 16)
    """

    def __init__(
        self,
        create_expert: Callable[[nnx.Rngs], nnx.Module],
        num_experts: int,
        num_tasks: int,
        orthogonalization: experts.Orthogonalization = "gram_schmidt",
        *,
        task_weights_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        weights = experts._initial_task_weights(
            rngs.params(), num_tasks, num_experts, task_weights_init
        )
        self.task_weights = nnx.Param(weights)
        create_all = nnx.vmap(
            create_expert, transform_metadata={nnx.PARTITION_NAME: None}
        )
        self.expert = create_all(rngs.split(num_experts))
        self.orthogonalization = orthogonalization

    def __call__(self, inputs: PyTree, task: ArrayLike, **kwargs: Any) -> Array:
        """The mixed features `(..., d)`. Keyword arguments go to the experts."""
        return self.outputs(inputs, task, **kwargs).mixed

    def outputs(
        self, inputs: PyTree, task: ArrayLike, **kwargs: Any
    ) -> experts.ExpertOutputs:
        """The mixed features, with the raw and the orthogonalised outputs."""
        run_all = nnx.vmap(
            lambda expert, inputs: expert(inputs, **kwargs),
            in_axes=(0, None),
            out_axes=-1,
            transform_metadata={nnx.PARTITION_NAME: None},
        )
        raw = run_all(self.expert, inputs)
        return experts.mix(raw, self.task_weights[...], task, self.orthogonalization)


class UnitaryCell(nnx.RNNCellBase):
    """A recurrent cell with a complex state, for `flax.nnx.RNN`.

    It has the maths and the parameters of `stiefax.linen.UnitaryCell`.

    Args:
      in_features: the length of one input.
      hidden_features: the number of complex hidden units. The output is twice as long.
      kernel_init: makes `input_kernel`.
      recurrent_kernel_init: makes `recurrent_kernel`.
      param_dtype: the complex dtype of the kernels and the state. The bias is real.
      rngs: the random streams.

    Examples:
      >>> import jax.numpy as jnp, stiefax.nnx
      >>> from flax import nnx
      >>> layer = nnx.RNN(stiefax.nnx.UnitaryCell(3, 8, rngs=nnx.Rngs(0)))
      >>> layer(jnp.ones((2, 50, 3))).shape
      (2, 50, 16)
    """

    recurrent_kernel: nnx.Param
    input_kernel: nnx.Param
    bias: nnx.Param

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        kernel_init: Initializer = _GLOROT,
        recurrent_kernel_init: Initializer = _HAAR,
        param_dtype: DTypeLike = jnp.complex64,
        rngs: nnx.Rngs,
    ) -> None:
        inits = kernel_init, recurrent_kernel_init
        _add_params(
            self,
            unitary.parameters(in_features, hidden_features, *inits, param_dtype),
            rngs,
        )

    def __call__(self, carry: Array, inputs: Array) -> tuple[Array, Array]:
        """The next state, and the output: its real parts, then its imaginary parts."""
        return unitary.step(
            carry,
            inputs,
            self.recurrent_kernel[...],
            self.input_kernel[...],
            self.bias[...],
        )

    def initialize_carry(
        self,
        input_shape: tuple[int, ...],
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        carry_init: Initializer | None = None,
    ) -> Array:
        """A state of zeros, or one from `carry_init` with a key from `rngs`."""
        kernel = self.recurrent_kernel[...]
        shape = (*input_shape[:-1], kernel.shape[-1])
        if carry_init is None:
            return jnp.zeros(shape, kernel.dtype)
        if rngs is None:
            raise ValueError("carry_init needs a key. Pass rngs too.")
        stream = rngs.carry if isinstance(rngs, nnx.Rngs) else rngs
        return carry_init(stream(), shape, kernel.dtype)

    @property
    def num_feature_axes(self) -> int:
        return 1
