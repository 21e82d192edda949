"""What does a 1-Lipschitz denoiser lose, and what does it gain in plug-and-play?

Two networks of the same widths and depth learn to remove Gaussian noise from
Fashion-MNIST. One has orthogonal layers, and the other free ones. They get the same
batches, steps and search over rates, on validation images. Each then fills in missing
pixels, by the iteration x ← denoise(x with the known pixels put back).
"""

import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import stiefax
from benchmarks.common import data, report, tuning
from benchmarks.common.contenders import stepper
from stiefax import lipschitz
from stiefax.linen import OrthogonalConv, OrthogonalConvTranspose

NOISE, BATCH, CHANNELS, BLOCKS = 0.2, 16, 16, 4
# The share of pixels that inpainting is given, and the images that it gets.
KNOWN, INPAINTED = 0.5, 16
# The rate that each one's search starts from.
GUESSES = {"orthogonal": 0.1, "free": 0.003}
BIAS_RATE = 0.003


class Denoiser(nn.Module):
    """The mean of the image and a 1-Lipschitz map of it, so iterating converges."""

    kind: str

    @nn.compact
    def __call__(self, images: Array) -> Array:
        down: Any = OrthogonalConv
        up: Any = OrthogonalConvTranspose
        if self.kind == "free":
            down, up = (
                functools.partial(x, padding="CIRCULAR")
                for x in (nn.Conv, nn.ConvTranspose)
            )
        x = down(CHANNELS, (4, 4), 2)(images)
        for _ in range(BLOCKS):
            x = lipschitz.residual(down(CHANNELS, (3, 3)), nn.relu)(x)
        return (images + up(1, (4, 4), (2, 2))(x)) / 2


def _optimizer(kind: str, rate: Any, share: Any) -> optax.GradientTransformation:
    if kind == "free":
        return optax.adam(share * rate)
    held = stiefax.cayley_adam(share * rate)
    return stiefax.constrain(held, optax.adam(share * BIAS_RATE), lipschitz.MASK)


@functools.partial(jax.jit, static_argnums=0)
def _step(
    kind: str, rate: float, share: float, carry: Any, clean: Any, noisy: Any
) -> Any:
    def loss(params: Any) -> Array:
        return jnp.mean((Denoiser(kind).apply(params, noisy) - clean) ** 2)

    params, state = carry
    return stepper(_optimizer(kind, rate, share))(params, state, jax.grad(loss)(params))


@functools.partial(jax.jit, static_argnums=0)
def _denoise(kind: str, params: Any, images: Any) -> Any:
    return Denoiser(kind).apply(params, images)


def _noisy(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return images + NOISE * random.standard_normal(images.shape, np.float32)


def train(kind: str, rate: float, steps: int, images: np.ndarray) -> Any:
    """The trained function. The rates fall in a straight line to zero."""
    random = np.random.default_rng(0)
    params = jax.jit(Denoiser(kind).init)(jax.random.key(0), images[:1])
    carry = params, _optimizer(kind, rate, 1.0).init(params)
    for step in range(steps):
        clean = images[random.integers(len(images), size=BATCH)]
        carry = _step(kind, rate, 1 - step / steps, carry, clean, _noisy(clean, random))
    return functools.partial(_denoise, kind, jax.block_until_ready(carry[0]))


def psnr(found: Any, clean: np.ndarray) -> float:
    """The mean over the images, in decibels, for pixels from 0 to 1."""
    return float(np.mean(-10 * np.log10(np.mean((found - clean) ** 2, (1, 2, 3)))))


def score(denoise: Any, clean: np.ndarray) -> float:
    parts = np.array_split(
        _noisy(clean, np.random.default_rng(1)), max(len(clean) // 250, 1)
    )
    return psnr(np.concatenate(list(map(denoise, parts))), clean)


def inpaint(denoise: Any, clean: np.ndarray, iterations: int) -> dict[int, Any]:
    """At each power of ten, the PSNR, and the longest last move of any image."""
    is_known = np.random.default_rng(2).random(clean.shape) < KNOWN
    x, found = clean * is_known, {}
    for count in range(1, iterations + 1):
        x, last = np.asarray(denoise(np.where(is_known, clean, x))), x
        if np.log10(count).is_integer():
            moves = np.linalg.norm((x - last).reshape(len(x), -1), axis=1)
            found[count] = {
                "psnr": psnr(np.where(is_known, clean, x), clean),
                "move": moves.max(),
            }
    return found


def study(kind: str, splits: data.Splits, steps: int, quick: bool) -> dict[str, Any]:
    images, validation, test = (part.inputs for part in splits)

    def loss(rate: float) -> float:
        return -score(train(kind, rate, max(steps // 10, 1), images), validation[:500])

    rate, tried = tuning.search(loss, GUESSES[kind], 0 if quick else 2)
    start = time.perf_counter()
    denoise = train(kind, rate, steps, images)
    return {
        "rate": rate,
        "minutes": (time.perf_counter() - start) / 60,
        "psnr": score(denoise, test),
        "bound": lipschitz.bound(denoise, test[:4]),
        "inpainting": inpaint(denoise, test[:INPAINTED], 10 if quick else 1000),
        "validation_psnr_by_rate": {rate: -value for rate, value in tried.items()},
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--data", type=Path, default=data.FASHION_FOLDER)
    report.add_counts(parser, ("--steps", 4000, "of the reported run"))
    arguments = parser.parse_args(argv)
    splits = data.fashion_mnist(arguments.data, standardize=False)
    steps, kinds = (
        (2, ["orthogonal"]) if arguments.quick else (arguments.steps, list(GUESSES))
    )
    results = {}
    for kind in kinds:
        results[kind] = study(kind, splits, steps, arguments.quick)
        print(kind, results[kind], flush=True)
    report.record("denoiser", arguments, results)


if __name__ == "__main__":
    main()
