"""Puts any Optax pipeline between the projection and the retraction."""

from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from stiefax._base import checks, leaf_checks, trees
from stiefax._base.linalg import Precision
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise, masks, parts
from stiefax._leaves.masks import Mask
from stiefax._optim import stages
from stiefax._optim.blocks import cayley_retraction
from stiefax._step.retraction import Retraction
from stiefax._step.tangent import Metric


def on_manifold(
    optimizer: optax.GradientTransformation,
    *,
    mask: Mask = None,
    metric: Metric = "euclidean",
    max_step: ArrayLike = 1.0,
    iterations: int | None = None,
    precision: Precision = "highest",
) -> optax.GradientTransformationExtraArgs:
    """Runs any Optax optimiser, or a whole pipeline, and retracts its steps last.

    Entry 1 of the state is `optimizer`'s own. To release the constraint, go on with
    `optimizer` and that entry.

    Args:
      optimizer: gets every leaf, in the leaf's own shape and units. The selected
        leaves' gradients are tangent, and in at least single precision.
      mask: as in `constrain`. `None` reads every leaf as `"stack"`.
      metric: as in `project_to_skew`.
      max_step: as in `cayley_retraction`; at most 1.
      iterations: as in `cayley_retraction`.
      precision: as in `cayley_retraction`.

    Examples:
      >>> import jax.numpy as jnp, optax, stiefax
      >>> params = {"kernel": jnp.eye(4, 2), "bias": jnp.zeros(2)}
      >>> tx = stiefax.on_manifold(optax.lion(0.01), mask="kernel")
      >>> updates, _ = tx.update(optax.tree.ones_like(params), tx.init(params), params)
      >>> moved = optax.apply_updates(params, updates)
      >>> print(moved["bias"], stiefax.orthogonality_error(moved, "kernel") < 1e-6)
      [-0.01 -0.01] True
    """
    checks.transformation("optimizer", optimizer)
    checks.metric(metric)
    inner = optax.with_extra_args_support(optimizer)
    retraction = Retraction(max_step, iterations, precision=precision)
    final = cayley_retraction(**retraction._asdict())

    def read(params: PyTree) -> parts.Readings:
        return masks.resolve(mask, params) if jax.tree.leaves(params) else {}

    def init(params: PyTree) -> tuple[optax.OptState, ...]:
        readings = read(params)
        points, _ = parts.split(params, readings, parts.POINTS)
        last = final.init(points)
        # An optimiser that keeps the parameters has to keep them on the manifold.
        starts = {} if not readings else stages.starts(retraction, last, points)
        first = (
            optax.EmptyState() if mask is None else parts.selection(params, readings)
        )
        return first, inner.init(_as_seen(params, readings, starts)), last

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        first, proposer, last = leaf_checks.chain_entries(state, 3)
        leaf_checks.params_given(params)
        readings = read(params)
        if mask is not None:
            parts.check_selection(first, readings)
        parts.check_gradients(updates, params, None if mask is None else readings)
        points, _ = parts.split(params, readings, parts.POINTS)
        gradients, _ = parts.split(updates, readings, parts.UNSCALED)

        tangents, starts = stages.project(metric, retraction, gradients, last, points)
        steps, proposer = inner.update(
            parts.replace(updates, readings, tangents, parts.UNSCALED),
            proposer,
            _as_seen(params, readings, starts),
            **extra_args,
        )
        proposed, rest = parts.split(steps, readings, parts.POINTS)
        changes, last = stages.retract(retraction, proposed, last, points, starts)

        changes = parts.leaf_updates(params, readings, changes)
        changes = trees.by_path(leafwise.as_updates(changes, updates, params))
        return trees.rebuild(updates, changes | trees.by_path(rest)), (
            first,
            proposer,
            last,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _as_seen(
    params: PyTree, readings: parts.Readings, starts: dict[str, stages.Start]
) -> PyTree:
    """The parameters, with each selected leaf as the point that it stands for."""
    points = {path: start.point for path, start in starts.items()}
    return parts.replace(params, readings, points, parts.POINTS)
