"""The roundings that weights are deployed with, each as its owner's code does it."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

# The levels of QLoRA's NormalFloat (Dettmers and others, arXiv 2305.14314, appendix E).
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634),
        *(0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
        *(0.7229568362236023, 1.0),
    ],
    np.float32,
)
# The levels of llama.cpp's IQ4_NL, from its ggml-common.h.
_IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
    np.float32,
)
# The nearest level for each half of an integer from −128 on. Midpoints are such halves.
_IQ4_NEAREST = _IQ4_LEVELS[
    np.searchsorted(_IQ4_LEVELS[1:] + _IQ4_LEVELS[:-1], np.arange(-256, 256), "right")
]


def _reciprocal(spacing: np.ndarray) -> np.ndarray:
    return 1 / np.where(spacing == 0, np.inf, spacing)


def _stored(number: np.ndarray) -> np.ndarray:
    """GGUF keeps each group's numbers in float16."""
    return number.astype(np.float16).astype(np.float32)


def _q4_0(groups: np.ndarray, bits: int) -> np.ndarray:
    """The entry of largest magnitude becomes level −8, of the levels −8 to 7."""
    largest = np.take_along_axis(groups, abs(groups).argmax(-1, keepdims=True), -1)
    spacing = largest / -8
    levels = np.minimum(np.floor(groups * _reciprocal(spacing) + 8.5), 15) - 8
    return levels * _stored(spacing)


def _q4_1(groups: np.ndarray, bits: int) -> np.ndarray:
    least = groups.min(-1, keepdims=True)
    spacing = (groups.max(-1, keepdims=True) - least) / 15
    levels = np.floor((groups - least) * _reciprocal(spacing) + 0.5)
    return levels * _stored(spacing) + _stored(least)


def _q8_0(groups: np.ndarray, bits: int) -> np.ndarray:
    spacing = abs(groups).max(-1, keepdims=True) / 127
    fraction, whole = np.modf(groups * _reciprocal(spacing))
    # Halves round away from zero.
    return (whole + np.trunc(2 * fraction)) * _stored(spacing)


def _iq4_nl(groups: np.ndarray, bits: int, importance: Any = None) -> np.ndarray:
    """Tries 16 scales for each group, and keeps the one of least weighted error."""

    def nearest(values: np.ndarray) -> np.ndarray:
        halves = np.floor(2 * values).astype(np.int32)
        return _IQ4_NEAREST.take(halves + 256, mode="clip")

    # With a group along the first axis, NumPy adds its terms in llama.cpp's order.
    entries = np.ascontiguousarray(np.moveaxis(groups, -1, 0))
    weights = entries**2
    if importance is not None:
        importance = np.moveaxis(np.broadcast_to(importance, groups.shape), -1, 0)
        weights = importance * np.sqrt(2 * weights.mean(0) + weights)
    largest = np.take_along_axis(entries, abs(entries).argmax(0)[None], 0)[0]
    divisor = np.where(abs(largest) < 1e-15, np.inf, largest)
    best, spacing = np.zeros_like(largest), np.zeros_like(largest)
    # The largest entry goes just beyond the top level, or near the lowest one.
    for target in (127, *range(-134, -119)):
        levels = nearest(entries * (target / divisor))
        weighted = weights * levels
        overlap, squares = (weighted * entries).sum(0), (weighted * levels).sum(0)
        fitted = overlap / np.where(squares > 0, squares, np.inf)
        is_better = overlap**2 > best * squares
        spacing = np.where(is_better, fitted, spacing)
        best = np.where(is_better, fitted * overlap, best)
    spacing = spacing[..., None]
    return nearest(groups * _reciprocal(spacing)) * _stored(spacing)


def _nf4(groups: np.ndarray, bits: int) -> np.ndarray:
    largest = abs(groups).max(-1, keepdims=True)
    midpoints = (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2
    return (
        NF4_LEVELS[np.searchsorted(midpoints, groups * _reciprocal(largest))] * largest
    )


def _integer(groups: np.ndarray, bits: int, *, symmetric: bool) -> np.ndarray:
    """The grid of compressed-tensors, which always has a level at zero."""
    low = np.minimum(groups.min(-1, keepdims=True), 0)
    high = np.maximum(groups.max(-1, keepdims=True), 0)
    lowest, highest = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    extent = 2 * np.maximum(-low, high) if symmetric else high - low
    spacing = np.where(extent == 0, 1, extent / (highest - lowest))
    zero = 0 if symmetric else np.round(lowest - low / spacing)
    levels = np.clip(np.round(groups / spacing + zero), lowest, highest)
    return (levels - zero) * spacing


class Format(NamedTuple):
    """How a model is rounded. The embedding, the head and the norms never are.

    Attributes:
      name: a key of `FORMATS`.
      round_groups: rounds float32 groups along the last axis, given `bits`.
      bits: of a weight.
      group_size: how many neighbours in a row share a grid.
      activation_bits: of each projection's input, which has a grid for each token.
    """

    name: str
    round_groups: Callable[[np.ndarray, int], np.ndarray]
    bits: int
    group_size: int
    activation_bits: int | None = None

    @property
    def is_adjustable(self) -> bool:
        return self.name.startswith("int")

    @property
    def is_symmetric(self) -> bool:
        """Whether a grid is centred on zero, and not on its group's range."""
        return self.name not in ("q4_1", "int")

    @property
    def is_gguf(self) -> bool:
        return not self.is_adjustable and self.name != "nf4"

    def require_fit(self, widths: Collection[int]) -> None:
        """Refuses what the format's owner does. bitsandbytes alone takes any width."""
        common = math.gcd(*widths)
        if self.name != "nf4" and common % self.group_size:
            sizes = [size for size in range(3, common + 1) if common % size == 0]
            other = f"--format int with a --group-size from {sizes}, or " * bool(sizes)
            raise SystemExit(
                f"{self.name} needs groups of {self.group_size} to divide the model's "
                f"widths {sorted(set(widths))}. Use {other}--format nf4."
            )

    def describe(self) -> str:
        text = self.name
        if self.is_adjustable:
            text += f" ({self.bits} bits in groups of {self.group_size})"
        bits = self.activation_bits
        return f"{text} weights" + (f" and {bits}-bit activations" if bits else "")

    def round(self, weight: np.ndarray) -> np.ndarray:
        """The float32 matrix that a runtime computes with."""
        weight = np.asarray(weight, np.float32)
        # bitsandbytes cuts its groups from the flattened matrix.
        rows = weight.reshape(1, -1) if self.name == "nf4" else weight
        size = self.group_size
        # Repeating the last entry fills its short last group without changing the grid.
        padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % size)], "edge")
        rounded = self.round_groups(padded.reshape(len(rows), -1, size), self.bits)
        return rounded.reshape(len(rows), -1)[:, : rows.shape[1]].reshape(weight.shape)


FORMATS = {
    each.name: each
    for each in (
        Format("q4_0", _q4_0, 4, 32),
        Format("q4_1", _q4_1, 4, 32),
        Format("q8_0", _q8_0, 8, 32),
        Format("iq4_nl", _iq4_nl, 4, 32),
        Format("nf4", _nf4, 4, 64),
        Format("int", functools.partial(_integer, symmetric=False), 4, 64),
        Format("int-symmetric", functools.partial(_integer, symmetric=True), 4, 64),
    )
}


def round_activations(values: Array, bits: int | None) -> Array:
    """Rounds each token to compressed-tensors' symmetric grid."""
    if bits is None:
        return values
    half = 2 ** (bits - 1)
    largest = jnp.abs(values).max(-1, keepdims=True)
    levels = jnp.round(values / jnp.where(largest > 0, largest, 1) * (half - 0.5))
    # An entry of the largest magnitude is a tie, which rounding errors must not decide.
    levels = jnp.where(values == -largest, -half, jnp.minimum(levels, half - 1))
    return largest / (half - 0.5) * levels
