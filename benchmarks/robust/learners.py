"""One recipe in each library, behind one interface."""

import functools
import importlib
from typing import Any

import jax
import numpy as np
import optax

import stiefax
from benchmarks.common.data import Examples
from benchmarks.robust.networks import MASK, MEAN, Network, Recipe
from stiefax import lipschitz

PEERS = "deel-torchlip", "orthogonium"
# Adam's peak rate for the biases and the head, in every library.
FREE_RATE = 0.01


class Ours:
    """Trains with `cayley_muon`, or with `cayley_adam` if it has no Muon steps."""

    def __init__(self, recipe: Recipe, seed: int, images: np.ndarray) -> None:
        self._recipe = recipe
        self._carry = _start(recipe, seed, images[:1])

    def step(self, batch: Examples, share: float) -> None:
        """One update at this share of the peak rates."""
        self._carry = jax.block_until_ready(
            _step(self._recipe, share, self._carry, batch)
        )

    def network(self, images: Any, with_head: bool = True) -> Any:
        return Network(self._recipe).apply(self._carry[0], images, with_head)

    def radii(self, examples: Examples) -> np.ndarray:
        return lipschitz.certified_radius(self.network, *examples)


def _optimizer(recipe: Recipe, share: Any) -> optax.GradientTransformation:
    held = stiefax.cayley_adam(share * recipe.rate)
    if recipe.muon_steps:
        held = stiefax.cayley_muon(share * recipe.rate, 0.9, steps=recipe.muon_steps)
    return stiefax.constrain(held, optax.adam(share * FREE_RATE), MASK)


@functools.partial(jax.jit, static_argnums=0)
def _start(recipe: Recipe, seed: int, images: Any) -> Any:
    params = Network(recipe).init(jax.random.key(seed), images)
    return params, _optimizer(recipe, 1.0).init(params)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _step(recipe: Recipe, share: float, carry: Any, batch: Examples) -> Any:
    def loss(params: Any) -> Any:
        logits: Any = Network(recipe).apply(params, batch.inputs)
        options = recipe.margin, recipe.temperature
        return lipschitz.margin_loss(logits, batch.labels, *options).mean()

    params, state = carry
    updates, state = _optimizer(recipe, share).update(
        jax.grad(loss)(params), state, params
    )
    return optax.apply_updates(params, updates), state


class Peer:
    """The same widths and loss in PyTorch, trained with Adam.

    Each peer has its own convolutions, dense layers and head. deel-torchlip's
    convolutions keep the image's size, so they are 3×3 and L2 pooling follows them. A
    peer's layers are taken at their word to be 1-Lipschitz.
    """

    def __init__(
        self, name: str, recipe: Recipe, seed: int, images: np.ndarray
    ) -> None:
        torch, torchlip, orthogonium = import_peers()
        torch.manual_seed(seed)
        layers, (side, _, channels) = [], images.shape[1:]
        for features, size, stride in recipe.convolutions:
            if name == "orthogonium":
                padding = (size - stride + 1) // 2
                make = orthogonium.AdaptiveOrthoConv2d
                layers += [make(channels, features, size, stride, padding)]
                layers += [torchlip.GroupSort2()]
            else:
                layers += [torchlip.SpectralConv2d(channels, features, 3, padding=1)]
                layers += [torchlip.GroupSort2(), torchlip.ScaledL2NormPool2d(stride)]
            side, channels = side // stride, features
        layers, width = [*layers, torch.nn.Flatten()], side**2 * channels
        dense, head = torchlip.SpectralLinear, torchlip.FrobeniusLinear
        if name == "orthogonium":
            dense, head = orthogonium.OrthoLinear, orthogonium.UnitNormLinear
        for features in recipe.widths:
            layers += [dense(width, features), torchlip.GroupSort2()]
            width = features
        self._torch, self._recipe = torch, recipe
        self._head = head(width, 10)
        self._model = torch.nn.Sequential(*layers, self._head)
        held = [x for each in layers for x in each.parameters() if x.ndim > 1]
        free = [x for x in self._model.parameters() if all(x is not y for y in held)]
        self._optimizer = torch.optim.Adam([{"params": held}, {"params": free}])

    def _logits(self, images: np.ndarray) -> Any:
        return self._model(self._torch.tensor(images - MEAN).permute(0, 3, 1, 2))

    def step(self, batch: Examples, share: float) -> None:
        functional, recipe = self._torch.nn.functional, self._recipe
        rates = recipe.rate, FREE_RATE
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = share * rate
        labels = self._torch.tensor(batch.labels).long()
        logits = self._logits(batch.inputs) - recipe.margin * functional.one_hot(
            labels, 10
        )
        loss = functional.cross_entropy(logits / recipe.temperature, labels)
        self._optimizer.zero_grad()
        (recipe.temperature * loss).backward()
        self._optimizer.step()

    def radii(self, examples: Examples) -> np.ndarray:
        with self._torch.no_grad():
            parts = np.array_split(examples.inputs, 10)
            logits = np.concatenate([self._logits(part).numpy() for part in parts])
            head = self._head.weight.numpy()
        leads = np.take_along_axis(logits, examples.labels[:, None], 1) - logits
        rates = np.linalg.norm(head[:, None] - head, axis=-1)[examples.labels]
        is_rival = np.arange(len(head)) != examples.labels[:, None]
        ratios = np.divide(leads, rates, np.full_like(leads, np.inf), where=is_rival)
        # A run that has diverged certifies nothing.
        return np.nan_to_num(ratios.min(axis=1)).clip(0)


def import_peers() -> list[Any]:
    names = "torch", "deel.torchlip", "orthogonium.layers"
    return list(map(importlib.import_module, names))
