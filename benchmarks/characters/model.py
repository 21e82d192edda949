"""A small pre-norm transformer, and the text that it learns."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax.rotate._text import speeches

CONTEXT, LAYERS, HEAD_WIDTH = 64, 2, 16
# Printable ASCII. The speeches' few other characters become spaces.
_FIRST, _SYMBOLS = ord(" "), 95


class Text(NamedTuple):
    training: np.ndarray
    # Windows of other speeches: the first to choose settings on, the second to report.
    tuning: np.ndarray
    validation: np.ndarray


def text(windows: int) -> Text:
    def encode(texts: list[str]) -> np.ndarray:
        codes = np.array(list(map(ord, " ".join(texts))), np.int32) - _FIRST
        return np.where((codes >= 0) & (codes < _SYMBOLS), codes, 0)

    training, held_out = map(encode, speeches())
    cut = held_out[: len(held_out) // (CONTEXT + 1) * (CONTEXT + 1)]
    cut = np.random.default_rng(0).permutation(cut.reshape(-1, CONTEXT + 1))
    return Text(training, cut[:windows], cut[windows : 2 * windows])


class Transformer(nn.Module):
    """Every kernel below `layer_*` is a hidden matrix; the rest always get Adam."""

    width: int
    gains: bool = False

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        def dense(name: str, features: int, inputs: Array) -> Array:
            layer = nn.Dense(features, use_bias=False, name=name)
            gain = (
                self.param(f"{name}_gain", nn.initializers.ones, features)
                if self.gains
                else 1
            )
            return layer(inputs) * gain

        embed = nn.initializers.normal(1.0)
        stream = nn.Embed(_SYMBOLS, self.width, embedding_init=embed)(tokens)
        stream += self.param("positions", embed, (CONTEXT, self.width))
        causal = jnp.tri(CONTEXT, dtype=bool)
        for layer in range(LAYERS):
            inputs = nn.RMSNorm()(stream)
            query, key, value = (
                dense(f"layer_{layer}_{name}", self.width, inputs)
                .reshape(*tokens.shape, -1, HEAD_WIDTH)
                .swapaxes(1, 2)
                for name in ("query", "key", "value")
            )
            scores = jnp.where(causal, query @ key.mT / HEAD_WIDTH**0.5, -jnp.inf)
            mixed = (nn.softmax(scores) @ value).swapaxes(1, 2).reshape(stream.shape)
            stream += dense(f"layer_{layer}_out", self.width, mixed)
            hidden = dense(f"layer_{layer}_up", 4 * self.width, nn.RMSNorm()(stream))
            stream += dense(f"layer_{layer}_down", self.width, nn.relu(hidden))
        return nn.Dense(_SYMBOLS, name="head")(nn.RMSNorm()(stream))
