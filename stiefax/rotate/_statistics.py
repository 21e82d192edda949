"""Measures how sensitive the model's predictions are to each weight.

The Fisher information of a weight Wᵢⱼ is the mean of δᵢ²xⱼ² over tokens, for the input
x and the gradient δ at the output. As in K-FAC (Martens and Grosse, arXiv 1503.05671),
it is taken to be a product of two second moments. Those can be rotated and scaled
without running the model again.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

from stiefax.rotate import _model
from stiefax.rotate._checkpoint import Checkpoint, Layer
from stiefax.rotate._config import Geometry
from stiefax.rotate._folding import PROJECTIONS, Site

# Projections whose inputs are the same and whose outputs are not rotated share a
# moment.
GROUPS = (
    ("q_proj", "k_proj"),
    ("v_proj",),
    ("o_proj",),
    ("gate_proj", "up_proj"),
    ("down_proj",),
)


class Moments(NamedTuple):
    """Second moments for one of `GROUPS`, as the diagonal blocks that a rotation mixes.

    Attributes:
      inputs: of x, where each token counts in proportion to its ‖δ‖². For a projection
        after a norm, x is taken before that norm's weight.
      outputs: of δ.
    """

    inputs: Array
    outputs: Array


def measure(
    model: Checkpoint, tokens: np.ndarray, rotates_residual: bool
) -> list[list[Moments]]:
    """The moments of each layer, for next tokens that the model itself draws."""
    config = model.config
    with tqdm(desc="measuring", total=2 * config.depth + 1) as progress:
        inputs = []
        for stream in _model.streams(model, tokens):
            inputs.append(stream)
            progress.update()
        gradients = _gradients_at_head(_model.head_of(model), inputs.pop())
        found = []
        for index in reversed(range(config.depth)):
            layer, window = model.layer(index), config.windows[index]
            arguments = inputs.pop(), gradients, layer, config.geometry, window
            gradients, moments = _backward(*arguments, rotates_residual)
            found.append(jax.block_until_ready(moments))
            progress.update()
    return found[::-1]


@jax.jit
def _gradients_at_head(head: Any, streams: Array) -> Array:
    def loss(stream: Array, key: Array) -> Array:
        logits = head(stream)
        # One uniform number for each token is far cheaper than one for each logit.
        chances = jax.nn.softmax(jax.lax.stop_gradient(logits))
        thresholds = jax.random.uniform(key, (len(logits), 1))
        drawn = jnp.sum(jnp.cumsum(chances, -1)[:, :-1] < thresholds, -1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, drawn).sum()

    keys = jax.random.split(jax.random.key(0), len(streams))
    return jax.lax.map(lambda each: jax.grad(loss)(*each), (streams, keys))


def _second_moment(rows: Array, block: int) -> Array:
    cut = rows.reshape(len(rows), -1, block)
    if block == 1:
        return jnp.mean(cut**2, 0)[..., None]
    return jnp.einsum("rna,rnb->nab", cut, cut) / len(rows)


@functools.partial(jax.jit, static_argnames="rotates_residual")
def _backward(
    streams: Array,
    gradients: Array,
    layer: Layer,
    geometry: Geometry,
    window: int,
    rotates_residual: bool,
) -> tuple[Array, list[Moments]]:
    """The gradients at a layer's input, from those at its output, and its moments."""
    weights, (_, length, width) = _model.widened(layer), streams.shape
    blocks = {
        "residual": width if rotates_residual else 1,
        "values": 2 * len(geometry.angles),
        None: 1,
    }
    # With each norm's weight moved into the next matrices, `project` sees x without it.
    for name, (site, _) in PROJECTIONS.items():
        if site.norm:
            weights[f"{name}.weight"] *= layer[site.norm].astype(jnp.float32)[None]
    weights |= {site.norm: jnp.ones(width) for site in Site if site.norm}

    def forward(stream: Array, offsets: dict[str, Array]) -> tuple[Array, Any]:
        """The gradient of a zero offset is that of its projection's output."""
        seen = {}

        def project(name: str, inputs: Array) -> Array:
            seen[name] = inputs
            return _model.linear(weights, name, inputs) + offsets[name]

        return _model.decoder_layer(stream, weights, project, geometry, window), seen

    def of_sequence(stream: Array, gradient: Array) -> tuple[Array, list[Moments]]:
        zeros = {
            name: jnp.zeros((length, len(weights[f"{name}.weight"])))
            for name in PROJECTIONS
        }
        _, pullback, seen = jax.vjp(forward, stream, zeros, has_aux=True)
        gradient, at_outputs = pullback(gradient)
        moments = []
        for names in GROUPS:
            site, output_rotation = PROJECTIONS[names[0]]
            deltas = jnp.concatenate([at_outputs[name] for name in names], -1)
            weighted = seen[names[0]] * jnp.linalg.norm(deltas, axis=-1, keepdims=True)
            inputs = _second_moment(weighted, blocks[site.rotation])
            moments.append(
                Moments(inputs, _second_moment(deltas, blocks[output_rotation]))
            )
        return gradient, moments

    def accumulate(total: Any, each: tuple[Array, Array]) -> tuple[Any, Array]:
        gradient, moments = of_sequence(*each)
        return optax.tree.add_scale(total, 1 / len(streams), moments), gradient

    types = jax.eval_shape(of_sequence, streams[0], gradients[0])[1]
    total, gradients = jax.lax.scan(
        accumulate, optax.tree.zeros_like(types), (streams, gradients)
    )
    return gradients, [_normalized(moments) for moments in total]


def _normalized(moments: Moments) -> Moments:
    """Divides the inputs' moment by the mean of the tokens' weights."""
    mean_weight = jnp.trace(moments.outputs, axis1=1, axis2=2).sum()
    return moments._replace(
        inputs=moments.inputs / jnp.where(mean_weight > 0, mean_weight, 1)
    )
