"""Compares a model's predictions with those of the unquantised source."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from stiefax.rotate import _model
from stiefax.rotate._checkpoint import Checkpoint
from stiefax.rotate._formats import Format

# The written model's logits may differ this many times as much as those of the source
# with its weights rounded afresh. Two draws of that rounding differ by less.
_ALLOWED_FACTOR = 3
# In float32 the forward pass's own rounding matters too, so weights count as this
# precise at most. It is 64 machine epsilons.
_LEAST_EPSILON = 2.0**-17
# Each of these sequences gives millions of logits, which is enough for the comparison.
_CHECKED_SEQUENCES = 2


class Score(NamedTuple):
    """Means over the tokens. The divergence is from the source, in nats."""

    perplexity: float
    divergence: float


@jax.jit
def _compare(logits: Array, expected: Array, targets: Array) -> Array:
    """The cross-entropy, the KL divergence and the logits' mean squared error."""
    found, wanted = jax.nn.log_softmax(logits), jax.nn.log_softmax(expected)
    entropy = -jnp.take_along_axis(found, targets[:, None], -1).mean()
    divergence = jnp.sum(jnp.exp(wanted) * (wanted - found), -1).mean()
    return jnp.array([entropy, divergence, jnp.mean((logits - expected) ** 2)])


def _last_streams(
    label: str, model: Checkpoint, windows: np.ndarray, *changes: Any
) -> Array:
    streams = _model.streams(model, windows[:, :-1], *changes)
    return collections.deque(tqdm(streams, label, model.config.depth + 1), 1).pop()


class Judge:
    """Holds the source's predictions on held-out windows of tokens."""

    def __init__(self, source: Checkpoint, windows: np.ndarray) -> None:
        self._source, self._windows = source, windows
        self._streams = _last_streams("running the source", source, windows)
        self.unquantised = self._score(source, self._streams)
        if not np.isfinite(self.unquantised.divergence):
            raise SystemExit(
                "The model's own predictions are not finite, so there is nothing to "
                "preserve. Check that it generates text in transformers."
            )
        self._allowed = _ALLOWED_FACTOR * self._logit_error(source, self._round_afresh)

    def score(self, model: Checkpoint, rounding: Format, label: str) -> Score:
        changes = rounding.round, rounding.activation_bits
        return self._score(model, _last_streams(label, model, self._windows, *changes))

    def is_faithful(self, model: Checkpoint) -> bool:
        """Whether a model computes the source's logits, to its dtype's rounding."""
        return self._logit_error(model) <= self._allowed

    def _round_afresh(self, matrix: np.ndarray) -> np.ndarray:
        epsilon = max(float(jnp.finfo(self._source.dtype).eps), _LEAST_EPSILON)
        noise = np.random.default_rng(0).random(matrix.shape, np.float32) - 0.5
        return matrix.astype(np.float32) * (1 + epsilon * noise)

    def _logit_error(self, model: Checkpoint, *changes: Any) -> float:
        streams = _last_streams(
            "checking", model, self._windows[:_CHECKED_SEQUENCES], *changes
        )
        return float(np.sqrt(self._means(model, streams)[2]))

    def _score(self, model: Checkpoint, streams: Array) -> Score:
        entropy, divergence, _ = self._means(model, streams)
        return Score(float(jnp.exp(entropy)), float(divergence))

    def _means(self, model: Checkpoint, streams: Array) -> np.ndarray:
        source_head = _model.head_of(self._source)
        head = source_head if model is self._source else _model.head_of(model)
        each = zip(streams, self._streams, self._windows, strict=False)
        rows = [
            np.asarray(_compare(head(stream), source_head(expected), window[1:]), float)
            for stream, expected, window in each
        ]
        return np.mean(rows, axis=0)
