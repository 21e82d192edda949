"""Puts any Optax pipeline between the projection and the retraction."""

from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from stiefax._base import checks, leaf_checks, linalg, trees
from stiefax._base.matrix_units import Precision
from stiefax._base.trees import PyTree
from stiefax._leaves import boxes, fields, leafwise, masks, parts
from stiefax._leaves.leafwise import Leaves
from stiefax._leaves.masks import Mask
from stiefax._optim import composition, rules, stages, transformations, unit_vectors
from stiefax._optim.states import RETRACTION_ROLES, CayleyRetractionState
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
    """Runs an Optax optimiser, or a whole pipeline, and retracts its steps last.

    Entry 1 of the state is `optimizer`'s own. To release the constraint, go on with
    `optimizer` and that entry. Line searches, `lookahead` and private aggregation are
    refused, with the place where each one works.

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

    def read(params: PyTree) -> parts.ResolvedLayouts:
        return masks.resolve(mask, params) if jax.tree.leaves(params) else {}

    def init(params: PyTree) -> tuple[optax.OptState, ...]:
        resolved = read(params)
        points, _ = parts.split(params, resolved, parts.POINTS)
        parts.check_rotations(points, resolved)
        last = final.init(boxes.named(points, params, resolved))
        # An optimiser that stores the parameters, as a schedule-free one does, has to
        # store them on the manifold. Any gradient serves to find those points.
        seen = params
        if resolved:
            _, seen, _ = _Selected(params, resolved, options, last).project(
                params, projection
            )
        first = (
            optax.EmptyState() if mask is None else parts.selection(params, resolved)
        )
        inner_state = inner.init(seen)
        if resolved:
            composition.require_possible(inner_state, next(iter(resolved)))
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

        selected = _Selected(params, resolved, options, last)
        tangents, seen, starts = selected.project(updates, projection)
        steps, new_state = inner.update(tangents, inner_state, seen, **extra_args)
        changes, last = selected.retract(steps, starts)
        changes = trees.by_path(leafwise.as_updates(changes, updates, params))
        steps = trees.rebuild(updates, trees.by_path(steps) | changes)
        if selected.are_widened_alone(updates):
            steps = optax.tree.cast_like(steps, updates)
            # Optax's monitor adds to its state in the first update.
            if jax.tree.structure(new_state) == jax.tree.structure(inner_state):  # type: ignore[operator]
                new_state = optax.tree.cast_like(new_state, inner_state)
        return steps, (first, new_state, last)

    return optax.GradientTransformationExtraArgs(init, update)


class _Selected:
    """The selected leaves of one update, before and after the pipeline."""

    def __init__(
        self,
        params: PyTree,
        resolved: parts.ResolvedLayouts,
        retraction: Retraction,
        state: CayleyRetractionState,
    ) -> None:
        self._params, self._leaves = params, trees.by_path(params)
        self._retraction, self._state = retraction, state
        points = leafwise.matrices(parts.split(params, resolved, parts.POINTS)[0])
        self._states = fields.by_leaf(RETRACTION_ROLES, state, points)
        self._vectors = {
            path: layout
            for path, layout in resolved.items()
            if retraction.has_short_path(points[path])
            and unit_vectors.can_stay_in_place(layout, self._leaves[path])
        }
        self._matrices = {x: y for x, y in resolved.items() if x not in self._vectors}
        self._points = {path: points[path] for path in self._matrices}

    def _as_matrices(self, tree: PyTree, power: int) -> Leaves:
        return trees.by_path(parts.split(tree, self._matrices, power)[0])

    def project(
        self, gradients: PyTree, projection: rules.Projection
    ) -> tuple[PyTree, PyTree, dict[str, Start]]:
        """The gradients and the parameters for the pipeline, and the steps' starts."""
        results = leafwise.map_matrices(
            stages.tangent_of_leaf,
            self._points,
            self._as_matrices(gradients, parts.UNSCALED),
            self._states,
            rule=projection,
            retraction=self._retraction,
        )
        tangents, starts = leafwise.unzip(results, 2)
        points = {path: start.point for path, start in starts.items()}
        given = trees.by_path(gradients)
        for path, layout in self._vectors.items():
            tangents[path], points[path] = unit_vectors.tangent_in_place(
                layout, self._leaves[path], given[path]
            )
        return (
            parts.replace(gradients, self._matrices, tangents, parts.UNSCALED),
            parts.replace(self._params, self._matrices, points, parts.POINTS),
            starts,
        )

    def retract(
        self, steps: PyTree, starts: dict[str, Start]
    ) -> tuple[Leaves, CayleyRetractionState]:
        """The leaves' updates by path, and the retraction's next state."""
        retraction, given = self._retraction, trees.by_path(steps)
        parts.check_gradients(steps, self._params, self._matrices | self._vectors)
        results = leafwise.map_matrices(
            stages.step_of_leaf,
            self._points,
            self._as_matrices(steps, parts.POINTS),
            dict.fromkeys(starts, optax.EmptyState()),
            self._states,
            starts,
            rule=rules.GivenStep(retraction.max_step, retraction.products),
            count=None,
            retraction=retraction,
            rate=1.0,
        )
        moved, _, states = leafwise.unzip(results, 3)
        changes = {x: moved[x] - linalg.widen(self._points[x]) for x in moved}
        updates = parts.leaf_updates(self._params, self._matrices, changes)
        for path, layout in self._vectors.items():
            leaf = self._leaves[path]
            updates[path], states[path] = unit_vectors.update_in_place(
                layout,
                leaf,
                given[path],
                self._states[path],
                retraction.longest_step(leaf),
            )
        return updates, fields.joined(RETRACTION_ROLES, self._state, states)

    def are_widened_alone(self, gradients: PyTree) -> bool:
        """Whether only our float32 view of a half-precision leaf widens the pipeline.

        Through an injected number or a global norm, that would spread to other leaves.
        """
        given = trees.by_path(gradients).items()
        return any(linalg.is_half(x.dtype) for x in self._points.values()) and all(
            jax.typeof(gradient).dtype == jax.typeof(self._leaves[path]).dtype
            for path, gradient in given
        )
