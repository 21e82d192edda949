"""Flax NNX layers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from stiefax import experts, initializers
from stiefax._base import linalg
from stiefax._base.trees import PyTree
from stiefax._layers import orthogonal, unitary

__all__ = ["OrthogonalConv", "OrthogonalDense", "OrthogonalExperts", "UnitaryCell"]

_GLOROT = nnx.initializers.glorot_normal()
_HAAR = initializers.orthogonal("stack")
_ZEROS = nnx.initializers.zeros


class _OrthogonalLayer(nnx.Module):
    """Holds the constrained parameters and the bias, under linen's names."""

    # A module that was pickled without these options gets them from its class.
    dtype: DTypeLike | None = None
    precision: jax.lax.PrecisionLike = "highest"

    def _create_params(
        self,
        shapes: Mapping[str, Any],
        options: orthogonal.Convolution | None,
        kernel_init: Initializer | None,
        bias_init: Initializer | None,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        def of_group(name: str, key: Array) -> nnx.Param:
            arguments = key, shapes[name], dtype
            if name != orthogonal.MATRIX or kernel_init is None:
                init = orthogonal.other_init(kernel_init, options, name, _HAAR)
                return nnx.Param(init(*arguments))
            param = nnx.Param(kernel_init(*arguments))
            param[...] = orthogonal.nearest(param[...])
            return param

        groups = options.feature_group_count if options else 1
        for name in shapes:
            create, key = functools.partial(of_group, name), rngs.params()
            if groups > 1:
                create = nnx.vmap(create, transform_metadata={nnx.PARTITION_NAME: None})
                key = jax.random.split(key, groups)
            setattr(self, name, create(key))
        self._names = tuple(shapes)
        if bias_init is not None:
            shape = (groups * shapes[orthogonal.MATRIX][1],)
            # The key is derived, so that a bias does not shift later layers' draws.
            key = jax.random.fold_in(key.ravel()[0], 1)
            self.bias = nnx.Param(bias_init(key, shape, dtype))
            self._names += ("bias",)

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
        shapes = {orthogonal.MATRIX: (in_features, out_features)}
        bias = bias_init if use_bias else None
        self._create_params(shapes, None, kernel_init, bias, param_dtype, rngs)

    def __call__(self, inputs: Array) -> Array:
        return orthogonal.dense(self, self._params(), inputs)

    def export(self) -> nnx.Linear:
        """A plain `Linear` that computes what this layer does now."""
        kernel = linalg.widen(self._params()[orthogonal.MATRIX])
        return self._exported(nnx.Linear, kernel, len(kernel))


class OrthogonalConv(_OrthogonalLayer):
    """`stiefax.linen.OrthogonalConv`, with the same parameters and options.

    Examples:
      >>> import jax.numpy as jnp, stiefax.nnx
      >>> from flax import nnx
      >>> layer = stiefax.nnx.OrthogonalConv(1, 12, 3, 2, rngs=nnx.Rngs(0))
      >>> print(f"{jnp.linalg.norm(layer.export()(jnp.ones((1, 6, 6, 1)))):.3f}")
      6.000
    """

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
        orthogonal.require_real(param_dtype)
        # Lists would make the module's definition unhashable.
        self.kernel_size, self.strides, self.kernel_dilation = (
            tuple(each) if isinstance(each, Sequence) else each
            for each in (kernel_size, strides, kernel_dilation)
        )
        self.padding, self.feature_group_count = padding, feature_group_count
        self.dtype, self.precision = dtype, precision
        options = orthogonal.Convolution.of(self)
        shapes = options.shapes(in_features, out_features)
        bias = bias_init if use_bias else None
        self._create_params(shapes, options, kernel_init, bias, param_dtype, rngs)

    def __call__(self, inputs: Array) -> Array:
        return orthogonal.Convolution.of(self).apply(self, self._params(), inputs)

    def export(self) -> nnx.Conv:
        """A plain `Conv` that computes what this layer does now."""
        options = orthogonal.Convolution.of(self)
        kernel = options.kernel(self._params())
        inputs = kernel.shape[-2] * self.feature_group_count
        return self._exported(nnx.Conv, kernel, inputs, **options._asdict())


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
        unitary.check_dtype(param_dtype)
        size = hidden_features
        self.recurrent_kernel = nnx.Param(
            recurrent_kernel_init(rngs.params(), (size, size), param_dtype)
        )
        self.input_kernel = nnx.Param(
            kernel_init(rngs.params(), (in_features, size), param_dtype)
        )
        self.bias = nnx.Param(jnp.zeros(size, linalg.real_dtype(param_dtype)))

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
