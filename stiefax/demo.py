"""Trains a small CNN with orthonormal kernels on scikit-learn's handwritten digits."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jax import Array

import stiefax
from stiefax._base.trees import PyTree

__all__ = ["main"]

_MASK = {"Conv_*/kernel": "conv", "Dense_0/kernel": True}
_BATCH_SIZE = 64
# Each optimiser, as a function of the learning rate, and its peak rate.
_OPTIMIZERS: dict[str, tuple[Callable[..., Any], float]] = {
    "sgd": (lambda rate: stiefax.cayley_sgd(rate, momentum=0.9), 0.05),
    "adam": (stiefax.cayley_adam, 0.3),
    "adamw": (lambda rate: stiefax.on_manifold(optax.adamw(rate)), 0.005),
}


class _Network(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        features = nn.relu(nn.Conv(16, (3, 3))(images))
        features = nn.relu(nn.Conv(32, (3, 3), strides=2)(features))
        features = nn.relu(nn.Dense(64)(features.reshape(len(images), -1)))
        return nn.Dense(10)(features)


@jax.jit
def _train_step(state: TrainState, images: Array, labels: Array) -> TrainState:
    def loss(params: PyTree) -> Array:
        logits = state.apply_fn({"params": params}, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m stiefax.demo",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument(
        "--optimizer",
        choices=_OPTIMIZERS,
        default="sgd",
        help="cayley_sgd, cayley_adam, or on_manifold(optax.adamw)",
    )
    parser.add_argument("--steps", type=int, default=800, help="training steps")
    parser.add_argument("--seed", type=int, default=0, help="for weights and batches")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1 or not 0 <= arguments.seed < 2**31:
        parser.error("--steps must be at least 1, and --seed from 0 to 2147483647")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the demo with these command-line arguments."""
    arguments = _parse(argv)
    try:
        from sklearn.datasets import load_digits
        from sklearn.model_selection import train_test_split
        from tqdm import trange
    except ImportError as error:
        raise SystemExit(
            f"The demo needs the extra stiefax[demo] ({error}). Install it with "
            "`pip install '.[demo]'` in a checkout, or `pip install scikit-learn tqdm`."
        ) from error

    digits = load_digits()
    pixels = (digits.images[..., None] / 8 - 0.6).astype(np.float32)
    images, held_out_images, labels, held_out_labels = train_test_split(
        pixels, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )

    model = _Network()
    params = jax.jit(model.init)(jax.random.key(arguments.seed), images[:1])["params"]
    params = stiefax.orthonormalize(params, _MASK)
    print(stiefax.summary(params, _MASK), end="\n\n", flush=True)

    optimizer, peak = _OPTIMIZERS[arguments.optimizer]
    decay = optax.cosine_decay_schedule
    tx = stiefax.constrain(
        optimizer(decay(peak, arguments.steps)),
        optax.adam(decay(0.01, arguments.steps)),
        _MASK,
    )
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    random = np.random.default_rng(arguments.seed)
    for _ in trange(arguments.steps, desc="training"):
        batch = random.choice(len(images), _BATCH_SIZE, replace=False)
        state = _train_step(state, images[batch], labels[batch])

    logits = jax.jit(state.apply_fn)({"params": state.params}, held_out_images)
    accuracy = jnp.mean(logits.argmax(axis=-1) == held_out_labels)
    largest = stiefax.orthogonality_error(state.params, _MASK)
    print(f"held-out accuracy {accuracy:.2%}, orthogonality error {largest:.1e}")


if __name__ == "__main__":
    main()
