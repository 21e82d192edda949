"""Puts any Optax pipeline between the projection and the retraction."""

from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from stiefax._base import checks, leaf_checks, trees
from stiefax._base.matrix_units import Precision
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise, masks, parts
from stiefax._leaves.masks import Mask
from stiefax._optim import composition, rules, stages, transformations
from stiefax._step.retraction import Retraction, Start
from stiefax._step.retractions import Kind
from stiefax._step.tangent import Metric


def on_manifold(
    optimizer: optax.GradientTransformation,
    *,
    mask: Mask = None,
    metric: Metric = "euclidean",
    max_step: ArrayLike = 1.0,
    iterations: int | None = None,
    precision: Precision = "mixed",
    retraction: Kind = "cayley",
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
      retraction: the kind, as in `stiefax.retraction`.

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
    options = Retraction(retraction, max_step, iterations, precision=precision)
    final = transformations.last_block(options)
    projection = rules.Projection(metric, precision)
    empty = optax.EmptyState()
    given_step = rules.GivenStep(max_step, options.products)

    def read(params: PyTree) -> parts.ResolvedLayouts:
        return masks.resolve(mask, params) if jax.tree.leaves(params) else {}

    def init(params: PyTree) -> tuple[optax.OptState, ...]:
        resolved = read(params)
        points, _ = parts.split(params, resolved, parts.POINTS)
        parts.check_rotations(points, resolved)
        last = final.init(points)
        # An optimiser that stores the parameters, as a schedule-free one does, has to
        # store them on the manifold. Any gradient serves to find those points.
        starts: dict[str, Start] = {}
        if resolved:
            *_, starts = stages.directions(
                projection, points, empty, points, options, last
            )
        first = (
            optax.EmptyState() if mask is None else parts.selection(params, resolved)
        )
        inner_state = inner.init(_as_seen(params, resolved, starts))
        if resolved:
            composition.require_no_line_search(inner_state, next(iter(resolved)))
        return first, inner_state, last

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        first, inner_state, last = leaf_checks.chain_entries(state, 3)
        leaf_checks.params_given(params)
        resolved = read(params)
        if mask is None:
            leaf_checks.state_type(first, optax.EmptyState)
        else:
            parts.check_selection(first, resolved, params)
        parts.check_gradients(updates, params, None if mask is None else resolved)
        points, _ = parts.split(params, resolved, parts.POINTS)
        gradients, _ = parts.split(updates, resolved, parts.UNSCALED)

        tangents, _, starts = stages.directions(
            projection, gradients, empty, points, options, last
        )
        steps, inner_state = inner.update(
            parts.replace(updates, resolved, tangents, parts.UNSCALED),
            inner_state,
            _as_seen(params, resolved, starts),
            **extra_args,
        )
        proposed, rest = parts.split(steps, resolved, parts.POINTS)
        changes, _, last = stages.updates(
            given_step, proposed, empty, points, options, last, starts=starts
        )

        changes = parts.leaf_updates(params, resolved, changes)
        changes = trees.by_path(leafwise.as_updates(changes, updates, params))
        updates = trees.rebuild(updates, changes | trees.by_path(rest))
        return updates, (first, inner_state, last)

    return optax.GradientTransformationExtraArgs(init, update)


def _as_seen(
    params: PyTree, resolved: parts.ResolvedLayouts, starts: dict[str, Start]
) -> PyTree:
    """The parameters, with each selected leaf as the point that it stands for."""
    points = {path: start.point for path, start in starts.items()}
    return parts.replace(params, resolved, points, parts.POINTS)
