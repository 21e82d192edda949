"""The actor's and the critic's network, after arXiv 2311.11385."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

import stiefax.linen
from stiefax.experts import ExpertOutputs

METHODS = ("single", "mixture", "moore")


class Expert(nn.Module):
    """Three unpadded 2×2 convolutions: a 7×7×3 view becomes 1,024 features."""

    @nn.compact
    def __call__(self, image: Array) -> Array:
        for channels, relu in ((16, True), (32, True), (64, False)):
            # A vmapped nn.Conv is a grouped convolution, which is slow on a CPU.
            corners = (slice(None, -1), slice(1, None))
            patches = [
                image[..., row, column, :] for row in corners for column in corners
            ]
            kernel_init = nn.initializers.orthogonal(2**0.5 if relu else 1)
            image = nn.Dense(channels, kernel_init=kernel_init)(
                jnp.concatenate(patches, -1)
            )
            image = nn.relu(image) if relu else image
        return image.reshape(*image.shape[:-3], -1)


class Head(nn.Module):
    num_outputs: int
    output_scale: float

    @nn.compact
    def __call__(self, features: Array) -> Array:
        hidden = nn.Dense(128, kernel_init=nn.initializers.orthogonal(5 / 3))(features)
        kernel_init = nn.initializers.orthogonal(self.output_scale)
        return nn.Dense(self.num_outputs, kernel_init=kernel_init)(nn.tanh(hidden))


class Network(nn.Module):
    """Maps views (task, batch, 7, 7, 3) to (task, batch, num_outputs).

    It also returns the experts' outputs, or `None` for the method `"single"`.
    """

    method: str
    num_experts: int
    shared_head: bool
    num_outputs: int
    output_scale: float

    @nn.compact
    def __call__(self, views: Array) -> tuple[Array, ExpertOutputs | None]:
        num_tasks, batch = views.shape[:2]
        task = jnp.broadcast_to(jnp.arange(num_tasks)[:, None], (num_tasks, batch))
        views = views.astype(jnp.float32)
        if self.method == "single":
            outputs, features = None, Expert()(views)
        else:
            outputs = stiefax.linen.OrthogonalExperts(
                Expert(parent=None),
                self.num_experts,
                num_tasks,
                "gram_schmidt" if self.method == "moore" else None,
            ).outputs(views, task)
            features = outputs.mixed
        features = nn.tanh(features)
        if self.shared_head:
            features = jnp.concatenate([features, nn.one_hot(task, num_tasks)], -1)
            return Head(self.num_outputs, self.output_scale)(features), outputs
        heads = nn.vmap(Head, variable_axes={"params": 0}, split_rngs={"params": True})
        return heads(self.num_outputs, self.output_scale)(features), outputs
