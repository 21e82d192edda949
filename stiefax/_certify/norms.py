"""Operator norms of the linear maps that networks use, in float64."""

import math
from collections.abc import Sequence

import numpy as np

# The Fourier transform of a kernel is made in parts of this many numbers, or 64 MiB.
_PART = 2**22


def of_matrices(matrices: np.ndarray) -> float:
    """The largest singular value in a batch of matrices."""
    largest = float(np.abs(matrices).max(initial=0))
    if not 0 < largest < math.inf:
        return 0.0 if largest == 0 else math.inf
    unit = matrices / largest
    unit = unit if unit.shape[-2] >= unit.shape[-1] else unit.mT
    # The Gram matrix loses only small singular values, and is faster than the SVD.
    return largest * math.sqrt(np.linalg.eigvalsh(unit.conj().mT @ unit).max())


def of_circular_convolution(
    kernel: np.ndarray,
    strides: Sequence[int],
    dilations: Sequence[int],
    outputs: Sequence[int],
) -> float:
    """The largest singular value over the kernel's Fourier transform.

    That is the norm, by Sedghi, Gupta and Long (arXiv 1805.10408). With a stride, the
    pixels of each block are its phases, and count as so many more channels.

    Args:
      kernel: shaped `(*sizes, groups, inputs, outputs)`.
      strides: for each spatial axis.
      dilations: of the kernel.
      outputs: the output's length along each axis, which is then periodic.
    """
    *sizes, groups, _, features = kernel.shape
    rank = len(sizes)
    places = np.indices(sizes).reshape(rank, math.prod(sizes)).T * dilations
    blocks, phases = np.divmod(places, strides)
    taps = kernel.reshape(len(places), -1)
    is_in_phase = (np.unique(phases, axis=0)[:, None] == phases).all(-1)
    # A real kernel has conjugate transforms at opposite frequencies, so half will do.
    counts = [*outputs[:-1], *(length // 2 + 1 for length in outputs[-1:])]
    # Along an axis where the kernel spans one block, all frequencies are alike.
    counts = np.where(blocks.any(axis=0), counts, 1).tolist()
    frequencies = np.indices(counts).reshape(rank, math.prod(counts)).T / outputs

    def norm_at(frequencies: np.ndarray) -> float:
        waves = np.exp(2j * np.pi * frequencies @ blocks.T)[:, None] * is_in_phase
        symbols = (waves @ taps).reshape(*waves.shape[:2], groups, -1, features)
        matrices = symbols.swapaxes(1, 2).reshape(len(waves), groups, -1, features)
        return of_matrices(matrices)

    step = max(_PART // (len(is_in_phase) * taps.shape[1]), 1)
    return max(
        norm_at(frequencies[i : i + step]) for i in range(0, len(frequencies), step)
    )
