"""A Llama's weights, and the rotations that fold into them.

The rotations are those of SpinQuant (Liu and others, arXiv 2405.16406). They change
what is rounded, and at full precision nothing else.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer


class Layer(NamedTuple):
    """One entry for each matrix of a layer. Weights are (outputs, inputs)."""

    query_key: Any
    value: Any
    output: Any
    gate_up: Any
    down: Any


class Scales(NamedTuple):
    """Those of the norms before attention, the MLP and the head."""

    attention: Any
    mlp: Any
    head: Any


class Model(NamedTuple):
    """What belongs to layers is stacked along a leading axis."""

    embedding: Array
    layers: Layer
    head: Array
    scales: Scales
    frequencies: Array
    epsilon: float


class Rotations(NamedTuple):
    """Each multiplies activations from the right, and `None` is the identity.

    `down` acts at run time on blocks of the down projection's input, so a checkpoint
    cannot hold it.
    """

    residual: Any = None
    values: Any = None
    down: Any = None


def first_layers(model: Model, count: int) -> Model:
    attention, mlp, head = model.scales
    return model._replace(
        layers=Layer(*(weights[:count] for weights in model.layers)),
        scales=Scales(attention[:count], mlp[:count], head),
    )


def drawn(init: Initializer, model: Model, seed: int = 0) -> Rotations:
    """One for the residual stream and one for each layer's value heads."""
    depth, width, _ = model.layers.down.shape
    size = 2 * len(model.frequencies)
    first, second = jax.random.split(jax.random.key(seed))
    return Rotations(init(first, (width, width)), init(second, (depth, size, size)))


def sides(rotations: Rotations) -> Layer:
    """The rotations of each matrix's inputs and outputs, given one layer's."""
    residual, values, down = rotations
    return Layer(
        query_key=(residual, None),
        value=(residual, values),
        output=(values, residual),
        gate_up=(residual, None),
        down=(down, residual),
    )


def rotate(values: Array, rotation: Array | None) -> Array:
    """Turns each block of the last axis that is as long as the rotation."""
    if rotation is None:
        return values
    return (values.reshape(-1, len(rotation)) @ rotation).reshape(values.shape)


def rotate_weight(weight: Array, inputs: Array | None, outputs: Array | None) -> Array:
    weight = rotate(weight, inputs)
    if outputs is None:
        return weight
    blocks = weight.reshape(-1, len(outputs), weight.shape[1])
    return (outputs.T @ blocks).reshape(weight.shape)


@jax.jit
def folded(model: Model) -> Model:
    """With their scales in the next weights, the norms commute with rotations."""
    layers, (attention, mlp, head) = model.layers, model.scales
    return model._replace(
        layers=layers._replace(
            query_key=layers.query_key * attention[:, None],
            value=layers.value * attention[:, None],
            gate_up=layers.gate_up * mlp[:, None],
        ),
        head=model.head * head,
        scales=jax.tree.map(jnp.ones_like, model.scales),
    )


@jax.jit(static_argnames="dtype")
def rotated(model: Model, rotations: Rotations, dtype: Any) -> Model:
    """A folded model in the rotations' bases, as a checkpoint of `dtype` holds it."""

    def turn(layer: Layer, values: Array) -> Layer:
        pairs = zip(layer, sides(rotations._replace(values=values)), strict=True)
        return Layer(*(rotate_weight(w, *both).astype(dtype) for w, both in pairs))

    with jax.default_matmul_precision("highest"):
        return model._replace(
            embedding=rotate(model.embedding, rotations.residual).astype(dtype),
            layers=jax.lax.map(lambda x: turn(*x), (model.layers, rotations.values)),
            head=rotate(model.head, rotations.residual).astype(dtype),
        )
