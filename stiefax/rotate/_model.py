"""A Llama's forward pass, in rotated bases and with few bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from stiefax.rotate import _weights
from stiefax.rotate._quantizer import Bits, quantize
from stiefax.rotate._weights import Layer, Model, Rotations, rotate

# Windows scored at once. Their logits take most of the memory.
_BATCH_SIZE = 4


def _project(
    inputs: Array, weight: Array, sides: tuple[Array | None, Array | None], bits: Bits
) -> Array:
    """Applies a weight to inputs in one basis, and gives the result in another."""
    inputs, weight = quantize(inputs, bits.activations), weight.astype(inputs.dtype)
    if bits.weights is not None:
        weight = _weights.rotate_weight(weight, *sides)
        return inputs @ quantize(weight, bits.weights, bits.group_size).T
    # The same product, and far cheaper while there are fewer tokens than outputs.
    return rotate(_rotate_back(inputs, sides[0]) @ weight.T, sides[1])


def _rotate_back(values: Array, rotation: Array | None) -> Array:
    return values if rotation is None else rotate(values, rotation.T)


def normalize(stream: Array, epsilon: float) -> Array:
    return stream * jax.lax.rsqrt(jnp.mean(stream**2, -1, keepdims=True) + epsilon)


def _with_positions(heads: Array, frequencies: Array) -> Array:
    angles = jnp.outer(jnp.arange(heads.shape[1], dtype=heads.dtype), frequencies)
    cosine, sine = jnp.cos(angles)[None, :, None], jnp.sin(angles)[None, :, None]
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate(
        [first * cosine - second * sine, second * cosine + first * sine], axis=-1
    )


def stream(model: Model, rotations: Rotations, tokens: Array, bits: Bits) -> Array:
    """The residual stream after the last layer. Rotations need a folded model."""
    project, head_size = (
        functools.partial(_project, bits=bits),
        2 * len(model.frequencies),
    )

    def split(values: Array) -> Array:
        return values.reshape(*tokens.shape, -1, head_size)

    def run(
        stream: Array, inputs: tuple[Layer, Array, Array, Array]
    ) -> tuple[Array, None]:
        layer, attention_scale, mlp_scale, value_rotation = inputs
        sides = _weights.sides(rotations._replace(values=value_rotation))
        normal = normalize(stream, model.epsilon) * attention_scale
        values = split(project(normal, layer.value, sides.value))
        both = split(project(normal, layer.query_key, sides.query_key))
        queries, keys = jnp.split(
            _with_positions(both, model.frequencies),
            [both.shape[2] - values.shape[2]],
            axis=2,
        )
        attended = jax.nn.dot_product_attention(
            queries, keys, quantize(values, bits.values), is_causal=True
        ).reshape(*tokens.shape, -1)
        stream += project(attended, layer.output, sides.output)

        normal = normalize(stream, model.epsilon) * mlp_scale
        gate, up = jnp.split(project(normal, layer.gate_up, sides.gate_up), 2, axis=-1)
        inner = rotate(jax.nn.silu(gate) * up, rotations.down)
        return stream + project(inner, layer.down, sides.down), None

    embedded = rotate(model.embedding[tokens].astype(jnp.float32), rotations.residual)
    each = model.layers, model.scales.attention, model.scales.mlp, rotations.values
    return jax.lax.scan(run, embedded, each)[0]


def logits(model: Model, rotations: Rotations, tokens: Array, bits: Bits) -> Array:
    # An accelerator's default products would round what should be exact.
    with jax.default_matmul_precision("highest"):
        last = normalize(stream(model, rotations, tokens, bits), model.epsilon)
        return _rotate_back(last, rotations.residual) * model.scales.head @ model.head.T


@jax.jit(static_argnames="bits")
def loss(model: Model, rotations: Rotations, windows: Array, bits: Bits) -> Array:
    """The mean cross-entropy of each next token."""
    return optax.softmax_cross_entropy_with_integer_labels(
        logits(model, rotations, windows[:, :-1], bits), windows[:, 1:]
    ).mean()


def perplexity(
    model: Model, rotations: Rotations, windows: np.ndarray, bits: Bits
) -> float:
    batches = np.split(windows, range(_BATCH_SIZE, len(windows), _BATCH_SIZE))
    losses = [
        float(loss(model, rotations, batch, bits))
        for batch in tqdm(batches, desc="perplexity", leave=False)
    ]
    return float(np.exp(np.average(losses, weights=list(map(len, batches)))))
