"""Flax NNX layers."""

from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from stiefax import experts

__all__ = ["OrthogonalExperts"]


class OrthogonalExperts(nnx.Module):
    """A mixture of experts whose outputs are made orthonormal for each input.

    The experts run vectorised: their variables lie under `expert`, with a leading
    axis of length `num_experts`.

    Args:
      create_expert: makes one expert from an `nnx.Rngs`. An expert maps the inputs
        to features `(..., d)`.
      num_experts: at most d, unless `orthogonalization` is `None`.
      num_tasks: each task learns one weight for each expert.
      orthogonalization: `"gram_schmidt"`, `"symmetric"` or `None`, as in
        `stiefax.experts.mix`.
      rngs: the random streams; each expert gets its own split of them.

    Examples:
      >>> import jax.numpy as jnp, stiefax.nnx
      >>> from flax import nnx
      >>> layer = stiefax.nnx.OrthogonalExperts(
      ...     lambda rngs: nnx.Linear(8, 16, rngs=rngs), 4, 3, rngs=nnx.Rngs(0)
      ... )
      >>> layer(jnp.ones((2, 8)), task=jnp.array([0, 2])).shape
      (2, 16)
    """

    def __init__(
        self,
        create_expert: Callable[[nnx.Rngs], nnx.Module],
        num_experts: int,
        num_tasks: int,
        orthogonalization: experts.Orthogonalization = "gram_schmidt",
        *,
        rngs: nnx.Rngs,
    ) -> None:
        weights = experts._initial_task_weights(rngs.params(), num_tasks, num_experts)
        self.task_weights = nnx.Param(weights)
        create_all = nnx.vmap(
            create_expert, transform_metadata={nnx.PARTITION_NAME: None}
        )
        self.expert = create_all(rngs.split(num_experts))
        self.orthogonalization = orthogonalization

    def __call__(self, inputs: Any, task: ArrayLike, **kwargs: Any) -> Array:
        """The mixed features `(..., d)`. Keyword arguments go to the experts."""
        return self.outputs(inputs, task, **kwargs).mixed

    def outputs(
        self, inputs: Any, task: ArrayLike, **kwargs: Any
    ) -> experts.ExpertOutputs:
        """The mixed features, with the raw and the orthogonalised outputs."""
        run_all = nnx.vmap(
            lambda expert, inputs: expert(inputs, **kwargs),
            in_axes=(0, None),
            out_axes=-1,
            transform_metadata={nnx.PARTITION_NAME: None},
        )
        raw = run_all(self.expert, inputs)
        return experts.mix(raw, self.task_weights[...], task, self.orthogonalization)
