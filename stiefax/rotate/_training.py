"""Learns rotations that lower the harm of rounding, a layer at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm, trange

import stiefax
from stiefax.rotate import _harm
from stiefax.rotate._quantizer import Bits
from stiefax.rotate._weights import Layer, Model, Rotations

# Windows of text on which the weights' sensitivity is measured. For SmolLM2-135M
# they take a quarter of the command's time.
_MOST_WINDOWS = 24
# The first step's spectral norm, which means the same at any width or scale of loss.
# On that model, rates of 0.1 and more left the estimated harm higher.
_RATE = 0.03
# Multiples of the golden ratio cover an interval more evenly than random draws.
_GOLDEN = (5**0.5 - 1) / 2


def _sensitivity(model: Model, like: Rotations, windows: np.ndarray) -> Layer:
    total: Any = None
    for index, window in enumerate(tqdm(windows, "measuring")):
        found = _harm.sensitivity(model, like, window[None, :-1], jax.random.key(index))
        total = jax.block_until_ready(optax.tree.add(total, found) if index else found)
    return optax.tree.scale(1 / len(windows), total)


@jax.jit(static_argnames="bits")
def _layer_harm(rotations: Rotations, layers: Any, index: Array, bits: Bits) -> Array:
    weights, grams = jax.tree.map(lambda stack: stack[index], layers)
    own = rotations._replace(values=rotations.values[index])
    return _harm.of_layer(weights, grams, own, bits)


def learn(
    model: Model, start: Rotations, windows: np.ndarray, bits: Bits, steps: int
) -> Rotations:
    """The model must be folded."""
    layers = (
        model.layers,
        _sensitivity(model, start, windows[: min(steps, _MOST_WINDOWS)]),
    )
    harm = functools.partial(_layer_harm, bits=bits)
    tx = stiefax.cayley_muon(optax.linear_schedule(_RATE, 0, steps))

    @jax.jit
    def step(rotations: Any, state: Any, layers: Any, index: Array) -> Any:
        value, gradients = jax.value_and_grad(harm)(rotations, layers, index)
        gradients = optax.tree.scale(1 / jnp.where(value > 0, value, 1), gradients)
        updates, state = tx.update(gradients, state, rotations)
        return optax.apply_updates(rotations, updates), state, value

    # A few layers do most of the harm. So each is drawn in proportion to its latest,
    # and its gradient is divided by that.
    harms = np.array([harm(start, layers, index) for index in range(len(start.values))])
    rotations, state = start, tx.init(start)
    for count in (progress := trange(steps, desc="learning")):
        index = int(
            np.searchsorted(harms.cumsum()[:-1], count * _GOLDEN % 1 * harms.sum())
        )
        rotations, state, harms[index] = step(rotations, state, layers, index)
        progress.set_postfix_str(f"loss {harms.sum():.4f}", refresh=False)
    return rotations
