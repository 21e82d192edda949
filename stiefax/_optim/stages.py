"""The passes that take a tree down to matrices and back, for blocks and optimisers.

Each public function checks the trees and rebuilds them. Its private partner is what
happens to one batch of tall matrices in between.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from stiefax._base import leaf_checks, linalg, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import half, leafwise
from stiefax._leaves.leafwise import Leaves
from stiefax._optim.states import CayleyRetractionState
from stiefax._step import repair, rules
from stiefax._step.cayley import Stepped
from stiefax._step.retraction import Retraction
from stiefax._step.rules import Moments, Rule
from stiefax._step.tangent import Metric, split


class Start(NamedTuple):
    """The point on the manifold that a leaf stands for, and the drift it had."""

    point: Array
    drift: Array


def direct(
    rule: Rule, gradients: PyTree, moments: Sequence[PyTree], params: PyTree
) -> tuple[PyTree, list[PyTree]]:
    """A rule's directions, and its new moments."""
    points, given = leafwise.points_and_gradients(params, gradients)
    results = leafwise.map_matrices(
        _direct, points, given, _moments_by_path(moments, points), rule=rule
    )
    directions, new = leafwise.unzip(results, 2)
    return leafwise.as_updates(directions, gradients, params), _rebuild(moments, new)


def _direct(
    leaf: Array, gradient: Array, moments: Moments, rule: Rule
) -> tuple[Array, Moments]:
    tolerance = repair.tolerance(leaf, rule.precision)
    point, _ = repair.mend(linalg.widen(leaf), tolerance)
    tangent, factor, moments = rule(point, gradient, moments)
    return linalg.scale(factor, tangent.vector), moments


def fused(
    rule: Rule,
    rate: Array,
    retraction: Retraction,
    gradients: PyTree,
    moments: Sequence[PyTree],
    state: CayleyRetractionState,
    params: PyTree,
) -> tuple[PyTree, list[PyTree], CayleyRetractionState]:
    """`direct`, the rate and `retract` in one pass."""
    points, given = leafwise.points_and_gradients(params, gradients)
    results = leafwise.map_matrices(
        _fused,
        points,
        given,
        _moments_by_path(moments, points),
        _state_by_path(state, points),
        rule=rule,
        rate=rate,
        retraction=retraction,
    )
    changes, new_moments, new_state = leafwise.unzip(results, 3)
    return (
        leafwise.as_updates(changes, gradients, params),
        _rebuild(moments, new_moments),
        CayleyRetractionState(*_rebuild(state, new_state)),
    )


def _fused(
    leaf: Array,
    gradient: Array,
    moments: Moments,
    state: CayleyRetractionState,
    rule: Rule,
    rate: Array,
    retraction: Retraction,
) -> tuple[Array, Moments, CayleyRetractionState]:
    start = _start(leaf, state, retraction)
    tangent, factor, moments = rule(start.point, gradient, moments)
    rate = linalg.real_scalar(rate, leaf) * factor
    stepped = retraction.step(start.point, tangent, rate)
    change, state = _arrive(leaf, state, start, stepped)
    return change, moments, state


def starts(
    retraction: Retraction, state: CayleyRetractionState, params: PyTree
) -> dict[str, Start]:
    points = leafwise.matrices(params)
    by_path = _state_by_path(state, points)
    return leafwise.map_matrices(_start, points, by_path, retraction=retraction)


def project(
    metric: Metric,
    retraction: Retraction,
    gradients: PyTree,
    state: CayleyRetractionState,
    params: PyTree,
) -> tuple[PyTree, dict[str, Start]]:
    """Tangent gradients in full precision, and the starts that `retract` must use."""
    points, given = leafwise.points_and_gradients(params, gradients)
    results = leafwise.map_matrices(
        _project,
        points,
        given,
        _state_by_path(state, points),
        metric=metric,
        retraction=retraction,
    )
    tangents, starts = leafwise.unzip(results, 2)
    return trees.rebuild(gradients, tangents), starts


def _project(
    leaf: Array,
    gradient: Array,
    state: CayleyRetractionState,
    metric: Metric,
    retraction: Retraction,
) -> tuple[Array, Start]:
    start = _start(leaf, state, retraction)
    return split(start.point, gradient, metric, retraction.precision).vector, start


def retract(
    retraction: Retraction,
    steps: PyTree,
    state: CayleyRetractionState,
    params: PyTree,
    starts: dict[str, Start] | None = None,
) -> tuple[PyTree, CayleyRetractionState]:
    """The updates that take the leaves along any steps."""
    points, given = leafwise.points_and_gradients(params, steps)
    results = leafwise.map_matrices(
        _retract,
        points,
        given,
        _state_by_path(state, points),
        starts or dict.fromkeys(points),
        retraction=retraction,
    )
    changes, new = leafwise.unzip(results, 2)
    updates = leafwise.as_updates(changes, steps, params)
    return updates, CayleyRetractionState(*_rebuild(state, new))


def _retract(
    leaf: Array,
    step: Array,
    state: CayleyRetractionState,
    start: Start | None,
    retraction: Retraction,
) -> tuple[Array, CayleyRetractionState]:
    start = start or _start(leaf, state, retraction)
    rule = rules.GivenStep(retraction.max_step, retraction.precision)
    tangent, factor, _ = rule(start.point, step, ())
    stepped = retraction.step(start.point, tangent, factor)
    stepped = stepped._replace(capped=stepped.capped | (jnp.asarray(factor) < 1))
    return _arrive(leaf, state, start, stepped)


def _start(leaf: Array, state: CayleyRetractionState, retraction: Retraction) -> Start:
    point = half.precise(leaf, state.float32_copy, state.size, state.drift)
    return Start(*retraction.start(point))


def _arrive(
    leaf: Array, state: CayleyRetractionState, start: Start, stepped: Stepped
) -> tuple[Array, CayleyRetractionState]:
    # Aiming from the leaf, not from its copy, keeps rounding from adding up.
    return stepped.point - linalg.widen(leaf), CayleyRetractionState(
        size=stepped.size,
        drift=start.drift,
        capped=state.capped + stepped.capped.astype(state.capped.dtype),
        float32_copy=None if state.float32_copy is None else stepped.point,
    )


def _moments_by_path(moments: Sequence[PyTree], points: Leaves) -> dict[str, Moments]:
    """The first moment is shaped like the leaves; any other has a number a matrix."""
    fields = [
        leafwise.state_leaves(moment, points, per_matrix=index > 0)
        for index, moment in enumerate(moments)
    ]
    return {path: tuple(field[path] for field in fields) for path in points}


def _state_by_path(
    state: CayleyRetractionState, points: Leaves
) -> dict[str, CayleyRetractionState]:
    capped = leafwise.state_leaves(state.capped, points, per_matrix=True)
    sizes, drifts, _, copies = map(trees.by_path, state)
    leaf_checks.copies_match(copies, points)
    return {
        path: CayleyRetractionState(
            sizes[path], drifts[path], capped[path], copies.get(path)
        )
        for path in points
    }


def _rebuild(fields: Sequence[PyTree], rows: dict[str, Any]) -> list[PyTree]:
    """Trees like a state's fields, from a tuple of new values for each path."""
    return list(map(leafwise.as_state, leafwise.unzip(rows, len(fields)), fields))
