"""Flax linen layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from stiefax import experts, initializers
from stiefax._base import linalg
from stiefax._layers import orthogonal, unitary

__all__ = ["OrthogonalConv", "OrthogonalDense", "OrthogonalExperts", "UnitaryCell"]


def _create_params(module: Any, shapes: Mapping[str, Any]) -> dict[str, Array]:
    """An orthogonal layer's constrained parameters, and its bias."""
    init, dtype = initializers.orthogonal("stack"), module.param_dtype
    params = {
        name: module.param(name, init, shape, dtype) for name, shape in shapes.items()
    }
    if module.use_bias:
        params["bias"] = module.param(
            "bias", nn.initializers.zeros, (module.features,), dtype
        )
    return params


class OrthogonalDense(nn.Module):
    """A dense layer whose matrix starts orthonormal. `lipschitz.MASK` keeps it so.

    It computes in at least float32, at full precision.

    Attributes:
      features: the number of outputs.
      use_bias: whether to add a bias.
      param_dtype: the real dtype of the parameters.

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

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        shapes = {orthogonal.MATRIX: (inputs.shape[-1], self.features)}
        return orthogonal.dense(_create_params(self, shapes), inputs)


class OrthogonalConv(nn.Module):
    """A convolution whose operator starts orthogonal. `lipschitz.MASK` keeps it so.

    With circular padding all of the operator's singular values are 1, and with zeros
    they are at most 1. It computes in at least float32, at full precision.

    Attributes:
      features: the number of output channels.
      kernel_size: one size for each spatial axis. A single number means a square.
      strides: for all axes or for each. They must divide the kernel's and the input's
        sizes.
      padding: `"CIRCULAR"`, or `"SAME"` or `"VALID"` as in `flax.linen.Conv`.
      use_bias: whether to add a bias.
      param_dtype: the real dtype of the parameters.

    Examples:
      >>> import jax, jax.numpy as jnp, stiefax.linen
      >>> layer, image = stiefax.linen.OrthogonalConv(12, 4, 2), jnp.ones((6, 6, 1))
      >>> outputs, _ = layer.init_with_output(jax.random.key(0), image)
      >>> print(outputs.shape, f"{jnp.linalg.norm(outputs):.3f}")
      (3, 3, 12) 6.000
    """

    features: int
    kernel_size: int | Sequence[int]
    strides: int | Sequence[int] = 1
    padding: orthogonal.Padding = "CIRCULAR"
    use_bias: bool = True
    param_dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        options = orthogonal.Convolution.of(
            self.kernel_size, self.strides, self.padding
        )
        shapes = options.shapes(inputs.shape[-1], self.features)
        return options.apply(_create_params(self, shapes), inputs)

    @nn.nowrap
    def export(self, params: Mapping[str, Any]) -> tuple[nn.Conv, dict[str, Array]]:
        """A plain `Conv` and its parameters, from this layer's own parameters."""
        options = orthogonal.Convolution.of(
            self.kernel_size, self.strides, self.padding
        )
        plain = nn.Conv(
            self.features,
            *options,
            use_bias=self.use_bias,
            precision="highest",
            parent=None,
        )
        bias = {"bias": params["bias"]} if self.use_bias else {}
        return plain, {"kernel": options.kernel(params), **bias}


class OrthogonalExperts(nn.Module):
    """A mixture of experts whose outputs are made orthonormal for each input.

    The experts run vectorised: their variables lie under `expert`, with a leading
    axis of length `num_experts`.

    Attributes:
      expert: a module that maps the inputs to features `(..., d)`. Each expert is
        a copy with its own initial values.
      num_experts: at most d, unless `orthogonalization` is `None`.
      num_tasks: each task learns one weight for each expert.
      orthogonalization: `"gram_schmidt"`, `"symmetric"` or `None`, as in
        `stiefax.experts.mix`.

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

    def __call__(self, inputs: Any, task: ArrayLike, **kwargs: Any) -> Array:
        """The mixed features `(..., d)`. Keyword arguments go to the experts."""
        return self.outputs(inputs, task, **kwargs).mixed

    @nn.compact
    def outputs(
        self, inputs: Any, task: ArrayLike, **kwargs: Any
    ) -> experts.ExpertOutputs:
        """The mixed features, with the raw and the orthogonalised outputs."""
        task_weights = self.param(
            "task_weights",
            experts._initial_task_weights,
            self.num_tasks,
            self.num_experts,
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
    recurrent_kernel_init: Initializer = initializers.orthogonal()
    param_dtype: DTypeLike = jnp.complex64

    @nn.compact
    def __call__(self, carry: Array, inputs: Array) -> tuple[Array, Array]:
        """The next state `(..., features)`, and the output `(..., 2 * features)`."""
        size, dtype = self.features, self.param_dtype
        unitary.check_dtype(dtype)
        return unitary.step(
            carry,
            inputs,
            self.param(
                "recurrent_kernel", self.recurrent_kernel_init, (size, size), dtype
            ),
            self.param(
                "input_kernel", self.kernel_init, (inputs.shape[-1], size), dtype
            ),
            self.param(
                "bias", nn.initializers.zeros, (size,), linalg.real_dtype(dtype)
            ),
        )

    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Array:
        """A state of zeros, for inputs of one time step with this shape."""
        return jnp.zeros((*input_shape[:-1], self.features), self.param_dtype)

    @property
    def num_feature_axes(self) -> int:
        return 1
