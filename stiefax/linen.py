"""Flax linen layers."""

from typing import Any

import flax.linen as nn
from jax import Array
from jax.typing import ArrayLike

from stiefax import experts

__all__ = ["OrthogonalExperts"]


class OrthogonalExperts(nn.Module):
    """A mixture of experts whose outputs are made orthonormal for each input.

    The experts run vectorised: their variables lie under `expert`, with a leading
    axis of length `num_experts`.

    Attributes:
      expert: a module that maps the inputs to features `(..., d)`. Each expert is
        a copy with its own initial values.
      num_experts: at most d, unless `orthogonalization` is `None`.
      num_tasks: each task learns one weight for each expert.
      orthogonalization: `"gram_schmidt"`, `"symmetric"` or `None`, as in
        `stiefax.experts.mix`.

    Examples:
      >>> import flax.linen as nn, jax, jax.numpy as jnp, stiefax.linen
      >>> layer = stiefax.linen.OrthogonalExperts(nn.Dense(16), 4, num_tasks=3)
      >>> inputs, task = jnp.ones((2, 8)), jnp.array([0, 2])
      >>> variables = layer.init(jax.random.key(0), inputs, task)
      >>> layer.apply(variables, inputs, task).shape
      (2, 16)
      >>> layer.apply(variables, inputs, task, method="outputs").raw.shape
      (2, 16, 4)
    """

    expert: nn.Module
    num_experts: int
    num_tasks: int
    orthogonalization: experts.Orthogonalization = "gram_schmidt"

    def __call__(self, inputs: Any, task: ArrayLike, **kwargs: Any) -> Array:
        """The mixed features `(..., d)`. Keyword arguments go to the experts."""
        return self.outputs(inputs, task, **kwargs).mixed

    @nn.compact
    def outputs(
        self, inputs: Any, task: ArrayLike, **kwargs: Any
    ) -> experts.ExpertOutputs:
        """The mixed features, with the raw and the orthogonalised outputs."""
        task_weights = self.param(
            "task_weights",
            experts._initial_task_weights,
            self.num_tasks,
            self.num_experts,
        )
        run_all = nn.vmap(
            lambda expert, inputs: expert(inputs, **kwargs),
            variable_axes={True: 0},
            split_rngs={True: True},
            in_axes=None,
            out_axes=-1,
            axis_size=self.num_experts,
            metadata_params={nn.PARTITION_NAME: None},
        )
        raw = run_all(self.expert, inputs)
        return experts.mix(raw, task_weights, task, self.orthogonalization)
