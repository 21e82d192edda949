"""The networks that race against the clock, and their loss."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from stiefax import lipschitz
from stiefax.linen import OrthogonalConv, OrthogonalDense

MASK = lipschitz.MASK
# About the mean of Fashion-MNIST's pixels.
MEAN = 0.3


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A network and how it is trained.

    Attributes:
      convolutions: the channels, kernel size and stride of each.
      widths: of the dense layers before the head.
      batch: images in a step.
      rate: the peak rate of the constrained parameters.
      margin: of the loss.
      temperature: of the loss.
      muon_steps: the iterations that find Muon's direction.
      blocks: how many dense residual blocks come before the head.
      centres: whether each dense layer's outputs have their mean taken away.
    """

    convolutions: tuple[tuple[int, int, int], ...] = (16, 4, 2), (32, 2, 2)
    widths: tuple[int, ...] = 128, 128
    batch: int = 256
    rate: float = 0.1
    margin: float = 1.0
    temperature: float = 0.25
    muon_steps: int = 4
    blocks: int = 0
    centres: bool = False


# The best of twelve networks of plain layers, on the validation images.
_PLAIN = Recipe(((4, 2, 2), (16, 4, 2)), (256, 256, 256), 512, 0.08, 1.2, 0.17)
# The best of the variants there. It trains for `BEST_EPOCHS`.
BEST = dataclasses.replace(_PLAIN, widths=(256, 256), blocks=2)
BEST_EPOCHS = 24
VARIANTS = {
    "three dense layers": _PLAIN,
    "centring": dataclasses.replace(_PLAIN, centres=True),
    "two residual blocks for the last layer": BEST,
}


class Network(nn.Module):
    """Gives the logits, or else the features before the head."""

    recipe: Recipe

    @nn.compact
    def __call__(self, images: Array, with_head: bool = True) -> Array:
        x = images - MEAN
        for features, size, stride in self.recipe.convolutions:
            x = lipschitz.max_min(OrthogonalConv(features, size, stride)(x))
        x = x.reshape(len(x), -1)
        for features in self.recipe.widths:
            x = OrthogonalDense(features)(x)
            x = lipschitz.max_min(
                x - x.mean(-1, keepdims=True) if self.recipe.centres else x
            )
        for _ in range(self.recipe.blocks):
            x = lipschitz.residual(OrthogonalDense(x.shape[-1]), nn.relu)(x)
        if not with_head:
            return x
        head = self.param("head", nn.initializers.orthogonal(), (x.shape[-1], 10))
        head /= jnp.linalg.norm(head, axis=0, keepdims=True)
        return x @ head + self.param("bias", nn.initializers.zeros, (1, 10))
