"""The scalings of the rotary position embedding, by their names in config.json.

Each takes the plain angles per position, one for each pair of a head's entries, and the
settings. It returns the scaled angles, and the factor on their cosines and sines.
"""

import math

import numpy as np

from stiefax.rotate._families import Settings

Scaled = tuple[np.ndarray, float]


def _unscaled(angles: np.ndarray, settings: Settings) -> Scaled:
    return angles, 1.0


def _linear(angles: np.ndarray, settings: Settings) -> Scaled:
    return angles / settings["factor"], 1.0


def _llama3(angles: np.ndarray, settings: Settings) -> Scaled:
    """Slows down the pairs that make few revolutions within the original context."""
    revolutions = angles * settings["original_max_position_embeddings"] / (2 * np.pi)
    ends = settings["low_freq_factor"], settings["high_freq_factor"]
    return angles * np.interp(revolutions, ends, (1 / settings["factor"], 1)), 1.0


def _yarn(angles: np.ndarray, settings: Settings) -> Scaled:
    """Likewise, but linearly in the index (Peng and others, arXiv 2309.00071)."""
    context, pairs = settings["original_max_position_embeddings"], len(angles)
    factor = settings["factor"] or settings["max_position_embeddings"] / context

    def pair_with(revolutions: float) -> float:
        angle = 2 * np.pi * revolutions / context
        return -pairs * math.log(angle, settings["rope_theta"])

    first = pair_with(settings.get("beta_fast") or 32)
    last = pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    amplitude = gain(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        amplitude = gain(settings["mscale"]) / gain(settings["mscale_all_dim"])
    if settings.get("attention_factor") is not None:
        amplitude = settings["attention_factor"]
    return angles * (1 - slowed + slowed / factor), amplitude


SCALINGS = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    # This one acts only beyond `max_position_embeddings`, which no window here exceeds.
    "dynamic": _unscaled,
}
