"""How much rounding harms a layer, as a smooth function of its rotations.

Rounding adds noise of variance Δ²/12 to a weight whose grid has the spacing Δ. To
second order, the loss then rises by ½ΣF·Δ²/12, for the Fisher information F of each
weight. As in Shampoo (Gupta and others, arXiv 1802.09568), F is taken to be a product
of the gradient's two Gram matrices, which can be rotated without running the model.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax.rotate import _model, _weights
from stiefax.rotate._quantizer import Bits, groups
from stiefax.rotate._weights import Layer, Model, Rotations

# This norm stands for a group's largest entry, whose gradient would reach no other.
# It learns better rotations for SmolLM2-135M than the true range does.
_POWER = 8
# That norm of a standard normal variable, whose eighth moment is 105.
_NORMAL_NORM = 105 ** (1 / _POWER)


class Grams(NamedTuple):
    """Of a gradient. Only the diagonal blocks that a rotation mixes are kept."""

    inputs: Array
    outputs: Array


def _blocks(rows: Array, rotation: Array | None) -> Array:
    cut = rows.reshape(len(rows), -1, 1 if rotation is None else rotation.shape[-1])
    return jnp.einsum("rna,rnb->nab", cut, cut)


@jax.jit
def sensitivity(model: Model, like: Rotations, tokens: Array, key: Array) -> Layer:
    """Each matrix's `Grams` on one window, for next tokens that the model draws."""

    def loss(layers: Layer) -> Array:
        logits = _model.logits(
            model._replace(layers=layers), Rotations(), tokens, Bits()
        )
        drawn = jax.random.categorical(key, jax.lax.stop_gradient(logits))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, drawn)
        return losses.sum() / losses.size**0.5

    def grams(gradient: Array, sides: Any) -> Grams:
        return Grams(_blocks(gradient, sides[0]), _blocks(gradient.T, sides[1]))

    return jax.lax.map(
        lambda layer: Layer(*map(grams, layer, _weights.sides(like))),
        jax.grad(loss)(model.layers),
    )


def _diagonal(blocks: Array, rotation: Array | None) -> Array:
    if rotation is None:
        return blocks.ravel()
    return jnp.sum(blocks @ rotation * rotation, -2).ravel()


def _ratio(part: Array, whole: Array) -> Array:
    return part / jnp.where(whole > 0, whole, 1)


def _noise(squares: Array, bits: int) -> Array:
    """Δ²/12 for each group, from the squares of its entries."""
    mean = jax.lax.stop_gradient(squares.mean(-1))
    powers = jnp.sum(_ratio(squares, mean[..., None]) ** (_POWER // 2), -1)
    # The sum is at least 1, but for a group of zeros.
    largest = mean * jnp.maximum(powers, 1) ** (2 / _POWER)
    return largest * (2 / (2**bits - 1)) ** 2 / 12


def _of_matrix(weight: Array, grams: Grams, sides: Any, bits: Any) -> Array:
    squares = _weights.rotate_weight(weight, *sides) ** 2
    inputs, outputs = map(_diagonal, grams, sides)
    shares = _ratio(inputs, jax.lax.stop_gradient(inputs.sum()))

    noise = _noise(groups(squares, bits.group_size, "constant"), bits.weights)
    harm = outputs @ noise @ groups(shares, bits.group_size, "constant").sum(-1)
    if bits.activations is not None:
        # Inputs are taken to be normal, with each channel's share as its variance.
        gain = jax.lax.stop_gradient(outputs @ squares.sum(-1))
        harm += gain * _noise(_NORMAL_NORM**2 * shares, bits.activations)
    return harm / 2


def of_layer(weights: Layer, grams: Layer, rotations: Rotations, bits: Bits) -> Array:
    """In nats a token. It overestimates, as the norm does the largest entry."""
    each = zip(weights, grams, _weights.sides(rotations), strict=True)
    return jnp.array([_of_matrix(*arguments, bits) for arguments in each]).sum()
