"""The two passes over a tree: to a rule's directions, or on through a retraction."""

import chex
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import gram, linalg
from stiefax._base.trees import PyTree
from stiefax._leaves import fields, half, leafwise
from stiefax._leaves.leafwise import Leaves
from stiefax._optim.rules import Proposal, Rule
from stiefax._optim.states import RETRACTION_ROLES, CayleyRetractionState
from stiefax._step import repair
from stiefax._step.retraction import Retraction, Start


def directions(
    rule: Rule,
    gradients: PyTree,
    state: optax.OptState,
    params: PyTree,
    retraction: Retraction | None = None,
    retraction_state: CayleyRetractionState | None = None,
) -> tuple[Leaves, optax.OptState, dict[str, Start]]:
    """Applies a rule at the points on the manifold that the leaves stand for.

    Given a retraction and its state, those are the very points that it will step from.

    Returns:
      The directions by path, in at least single precision; the rule's next state; and
      the points, for `updates`.
    """
    points, given = leafwise.points_and_gradients(params, gradients)
    results = leafwise.map_matrices(
        _direction_of_leaf,
        points,
        given,
        fields.by_leaf(rule.roles, state, points),
        dict.fromkeys(points)
        if retraction_state is None
        else fields.by_leaf(RETRACTION_ROLES, retraction_state, points),
        rule=rule,
        count=fields.next_count(rule.roles, state),
        retraction=retraction,
    )
    found, new_state, starts = leafwise.unzip(results, 3)
    return found, fields.joined(rule.roles, state, new_state), starts


def _direction_of_leaf(
    leaf: Array,
    gradient: Array,
    state: optax.OptState,
    retraction_state: CayleyRetractionState,
    rule: Rule,
    count: Array | None,
    retraction: Retraction | None,
) -> tuple[Array, optax.OptState, Start]:
    if retraction is None:
        point, tolerance = linalg.widen(leaf), repair.tolerance(leaf)
        start = Start(*repair.reorthonormalize(point, tolerance, gram.plain_error))
    else:
        start = _start_of_leaf(leaf, retraction_state, retraction)
    proposal = _propose(rule, start.point, gradient, state, count)
    return linalg.scale(proposal.factor, proposal.tangent.vector), proposal.state, start


def updates(
    rule: Rule,
    gradients: PyTree,
    state: optax.OptState,
    params: PyTree,
    retraction: Retraction,
    retraction_state: CayleyRetractionState,
    rate: ArrayLike = 1.0,
    starts: dict[str, Start] | None = None,
) -> tuple[PyTree, optax.OptState, CayleyRetractionState]:
    """Applies a rule, multiplies by a signed rate and retracts, in one pass.

    Returns:
      The updates, and the next states of the rule and of the retraction.
    """
    points, given = leafwise.points_and_gradients(params, gradients)
    results = leafwise.map_matrices(
        _step_of_leaf,
        points,
        given,
        fields.by_leaf(rule.roles, state, points),
        fields.by_leaf(RETRACTION_ROLES, retraction_state, points),
        starts or dict.fromkeys(points),
        rule=rule,
        count=fields.next_count(rule.roles, state),
        retraction=retraction,
        rate=rate,
    )
    moved, new_state, new_retraction_state = leafwise.unzip(results, 3)
    # The update leads from the leaf, not from its float32 copy, so the rounding errors
    # of a half-precision leaf do not add up.
    changes = {path: moved[path] - linalg.widen(points[path]) for path in points}
    return (
        leafwise.as_updates(changes, gradients, params),
        fields.joined(rule.roles, state, new_state),
        fields.joined(RETRACTION_ROLES, retraction_state, new_retraction_state),
    )


def _step_of_leaf(
    leaf: Array,
    gradient: Array,
    state: optax.OptState,
    retraction_state: CayleyRetractionState,
    start: Start | None,
    rule: Rule,
    count: Array | None,
    retraction: Retraction,
    rate: ArrayLike,
) -> tuple[Array, optax.OptState, CayleyRetractionState]:
    start = start or _start_of_leaf(leaf, retraction_state, retraction)
    proposal = _propose(rule, start.point, gradient, state, count)
    rate = linalg.real_scalar(rate, leaf) * proposal.factor
    step = retraction.step(start, proposal.tangent, rate)
    capped = jnp.logical_or(step.capped, proposal.shortened)
    retraction_state = CayleyRetractionState(
        size=step.size,
        drift=start.drift,
        capped=retraction_state.capped + capped.astype(retraction_state.capped.dtype),
        float32_copy=None if retraction_state.float32_copy is None else step.point,
    )
    return step.point, proposal.state, retraction_state


def _propose(
    rule: Rule,
    point: Array,
    gradient: Array,
    state: optax.OptState,
    count: Array | None,
) -> Proposal:
    proposal = rule(point, gradient, state, count)
    chex.assert_equal_shape([point, gradient, proposal.tangent.vector])
    chex.assert_trees_all_equal_shapes(proposal.state, state)
    return proposal


def _start_of_leaf(
    leaf: Array, state: CayleyRetractionState, retraction: Retraction
) -> Start:
    point = half.precise(leaf, state.float32_copy, state.size, state.drift)
    return retraction.start(point)
