"""The actor's and the critic's network, after arXiv 2311.11385."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer

import stiefax.linen
from stiefax.experts import ExpertOutputs, Orthogonalization

MIXTURES: dict[str, Orthogonalization] = {
    "mixture": None,
    "normalised": "normalize",
    "moore": "gram_schmidt",
}
METHODS = ("single", *MIXTURES)
_CHANNELS = (16, 32, 64)


class Windows(NamedTuple):
    """All views of a suite, with each distinct window of them stored once.

    MiniGrid's views are mostly walls, floor and darkness. So a convolution that runs on
    the distinct windows alone gives the same features for a fraction of the work.

    Attributes:
      pixels: the distinct pixels, (pixels, 3).
      corners: for the windows of sides 2, 3 and 4 in turn, the numbers of the four
        smaller windows at their corners, (windows, 4).
      of_view: for each view, the numbers of its 4×4 largest windows, (views, 16).
    """

    pixels: Any
    corners: tuple[Any, ...]
    of_view: Any

    @classmethod
    def of(cls, views: np.ndarray) -> "Windows":
        def numbered(grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = grid.reshape(-1, grid.shape[-1])
            distinct, numbers = np.unique(rows, axis=0, return_inverse=True)
            return distinct, numbers.reshape(grid.shape[:-1])

        pixels, grid = numbered(views)
        corners, ends = [], (slice(None, -1), slice(1, None))
        for _ in _CHANNELS:
            shifted = [grid[:, row, column] for row in ends for column in ends]
            distinct, grid = numbered(np.stack(shifted, -1))
            corners.append(distinct)
        return cls(pixels.astype(np.float32), (*corners,), grid.reshape(len(views), -1))


def uniform(fan_in: int) -> Initializer:
    """PyTorch's default for weights and biases, which the authors leave as it is."""
    limit = fan_in**-0.5

    def init(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
        return jax.random.uniform(key, shape, dtype, -limit, limit)

    return init  # type: ignore[return-value]


def _dense(features: int, inputs: Array) -> Array:
    init = uniform(inputs.shape[-1])
    return nn.Dense(features, kernel_init=init, bias_init=init)(inputs)


class Expert(nn.Module):
    """Three unpadded 2×2 convolutions: a 7×7×3 view becomes 1,024 features."""

    @nn.compact
    def __call__(self, inputs: tuple[Windows, Array]) -> Array:
        windows, view = inputs
        features = windows.pixels
        for channels, corners in zip(_CHANNELS, windows.corners, strict=True):
            features = _dense(channels, features[corners].reshape(len(corners), -1))
            features = features if channels == _CHANNELS[-1] else nn.relu(features)
        return features[windows.of_view[view]].reshape(*view.shape, -1)


class Head(nn.Module):
    num_outputs: int

    @nn.compact
    def __call__(self, features: Array) -> Array:
        return _dense(self.num_outputs, nn.tanh(_dense(128, features)))


class Network(nn.Module):
    """Maps views' numbers (task, batch) to (task, batch, num_outputs).

    It also returns the experts' outputs, or `None` for the method `"single"`.
    """

    method: str
    num_experts: int
    num_outputs: int

    @nn.compact
    def __call__(
        self, windows: Windows, view: Array
    ) -> tuple[Array, ExpertOutputs | None]:
        if self.method == "single":
            outputs, features = None, Expert()((windows, view))
        else:
            outputs = stiefax.linen.OrthogonalExperts(
                Expert(parent=None),
                self.num_experts,
                len(view),
                MIXTURES[self.method],
                task_weights_init=uniform(len(view)),
            ).outputs((windows, view), jnp.arange(len(view))[:, None])
            features = outputs.mixed
        heads = nn.vmap(Head, variable_axes={"params": 0}, split_rngs={"params": True})
        return heads(self.num_outputs)(nn.tanh(features)), outputs
