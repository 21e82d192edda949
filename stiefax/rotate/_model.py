"""The forward pass, one layer at a time, so that only one is ever in memory."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from stiefax._base.trees import PyTree
from stiefax.rotate import _formats
from stiefax.rotate._checkpoint import Checkpoint, Layer
from stiefax.rotate._config import EMBEDDING, HEAD, NORM, Geometry

# Applies a projection, such as "q_proj", to its inputs.
Projection = Callable[[str, Array], Array]


def widened(tensors: PyTree) -> PyTree:
    return jax.tree.map(lambda tensor: jnp.asarray(tensor, jnp.float32), tensors)


def normalize(values: Array, epsilon: float) -> Array:
    return values * jax.lax.rsqrt(jnp.mean(values**2, -1, keepdims=True) + epsilon)


def linear(weights: PyTree, name: str, inputs: Array) -> Array:
    """A projection with its bias, if it has one."""
    outputs = inputs @ weights[f"{name}.weight"].T
    return (
        outputs + weights[f"{name}.bias"][None]
        if f"{name}.bias" in weights
        else outputs
    )


def _with_positions(heads: Array, geometry: Geometry) -> Array:
    positions = jnp.arange(len(heads), dtype=heads.dtype)
    angles = jnp.outer(positions, jnp.asarray(geometry.angles))[:, None]
    cosine, sine = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(heads, 2, axis=-1)
    rotated = [first * cosine - second * sine, second * cosine + first * sine]
    return geometry.amplitude * jnp.concatenate(rotated, axis=-1)


def decoder_layer(
    stream: Array,
    weights: PyTree,
    project: Projection,
    geometry: Geometry,
    window: ArrayLike,
) -> Array:
    """The residual stream `(tokens, width)` of one sequence, after a layer."""
    length, head_size = len(stream), 2 * len(geometry.angles)

    def norm(name: str, values: Array) -> Array:
        if f"{name}.weight" not in weights:
            return values
        scale = jax.lax.broadcast_to_rank(weights[f"{name}.weight"], values.ndim)
        return normalize(values, geometry.epsilon) * scale

    inputs = norm("input_layernorm", stream)
    queries, keys, values = (
        project(name, inputs).reshape(length, -1, head_size)
        for name in ("q_proj", "k_proj", "v_proj")
    )
    distances = jnp.arange(length)[:, None] - jnp.arange(length)[None]
    attended = jax.nn.dot_product_attention(
        _with_positions(norm("q_norm", queries), geometry),
        _with_positions(norm("k_norm", keys), geometry),
        values,
        mask=((distances >= 0) & (distances < window))[None],
    )
    stream += project("o_proj", attended.reshape(length, -1))

    inputs = norm("post_attention_layernorm", stream)
    inner = jax.nn.silu(project("gate_proj", inputs)) * project("up_proj", inputs)
    return stream + project("down_proj", inner)


@functools.partial(jax.jit, static_argnames="activation_bits")
def _layer_on_all(
    streams: Array,
    layer: Layer,
    geometry: Geometry,
    window: int,
    activation_bits: int | None,
) -> Array:
    weights = widened(layer)

    def project(name: str, inputs: Array) -> Array:
        return linear(
            weights, name, _formats.round_activations(inputs, activation_bits)
        )

    return jax.lax.map(
        lambda stream: decoder_layer(stream, weights, project, geometry, window),
        streams,
    )


def streams(
    model: Checkpoint,
    tokens: np.ndarray,
    change_matrix: Callable[[np.ndarray], np.ndarray] = lambda matrix: matrix,
    activation_bits: int | None = None,
) -> Iterator[Array]:
    """The residual streams `(sequences, tokens, width)` at each depth, from 0.

    Args:
      model: the checkpoint.
      tokens: `(sequences, tokens)`.
      change_matrix: applied to each matrix of the layers, for example to round it.
      activation_bits: to which each projection's input is rounded.
    """
    stream = widened(model.tensor(EMBEDDING)[tokens])
    for index, window in enumerate(model.config.windows):
        # Waiting here keeps the layers from piling up in JAX's queue.
        yield jax.block_until_ready(stream)
        layer = {
            name: change_matrix(tensor) if tensor.ndim == 2 else tensor
            for name, tensor in model.layer(index).items()
        }
        geometry = model.config.geometry
        stream = _layer_on_all(stream, layer, geometry, window, activation_bits)
    yield stream


def head_of(model: Checkpoint) -> Callable[[Array], Array]:
    """The function from the last residual stream of one sequence to its logits."""
    norm, head = (jnp.asarray(model.tensor(name)) for name in (NORM, HEAD))
    return jax.tree_util.Partial(_logits, norm, head, model.config.geometry.epsilon)


@jax.jit
def _logits(norm: Array, head: Array, epsilon: float, stream: Array) -> Array:
    return (normalize(stream, epsilon) * widened(norm)[None]) @ widened(head).T
