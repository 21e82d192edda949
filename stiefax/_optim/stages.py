"""A rule's pass over a tree: to its directions, or on through a retraction."""

import chex
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import gram, linalg
from stiefax._base.trees import PyTree
from stiefax._leaves import fields, half, leafwise
from stiefax._optim import unit_vectors
from stiefax._optim.rules import Muon, Proposal, Rule
from stiefax._optim.states import RETRACTION_ROLES, CayleyRetractionState, after_step
from stiefax._step import repair
from stiefax._step.retraction import Retraction, Start


def directions(
    rule: Rule, gradients: PyTree, state: optax.OptState, params: PyTree
) -> tuple[PyTree, optax.OptState]:
    """Applies a rule at the points on the manifold that the leaves stand for."""
    points, given = leafwise.points_and_gradients(params, gradients)
    results = leafwise.map_matrices(
        _direction_of_leaf,
        points,
        given,
        fields.by_leaf(rule.roles, state, points),
        rule=rule,
        count=fields.next_count(rule.roles, state),
    )
    found, new_state = leafwise.unzip(results, 2)
    state = fields.joined(rule.roles, state, new_state)
    return leafwise.as_updates(found, gradients, params), state


def _direction_of_leaf(
    leaf: Array, gradient: Array, state: optax.OptState, rule: Rule, count: Array | None
) -> tuple[Array, optax.OptState]:
    point, tolerance = linalg.widen(leaf), repair.tolerance(leaf)
    point, _ = repair.reorthonormalize(point, tolerance, gram.plain_error)
    proposal = _propose(rule, point, gradient, state, count)
    return linalg.scale(proposal.factor, proposal.tangent.vector), proposal.state


def updates(
    rule: Rule,
    gradients: PyTree,
    state: optax.OptState,
    params: PyTree,
    retraction: Retraction,
    retraction_state: CayleyRetractionState,
    rate: ArrayLike = 1.0,
) -> tuple[PyTree, optax.OptState, CayleyRetractionState]:
    """Applies a rule, multiplies by a signed rate and retracts, in one pass.

    Returns:
      The updates, and the next states of the rule and of the retraction.
    """
    points, given = leafwise.points_and_gradients(params, gradients)
    results = leafwise.map_matrices(
        step_of_leaf,
        points,
        given,
        fields.by_leaf(rule.roles, state, points),
        fields.by_leaf(RETRACTION_ROLES, retraction_state, points),
        dict.fromkeys(points),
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


def tangent_of_leaf(
    leaf: Array,
    gradient: Array,
    retraction_state: CayleyRetractionState,
    rule: Rule,
    retraction: Retraction,
) -> tuple[Array, Start]:
    """A stateless rule's direction, at the very point that the step will start from."""
    if retraction.has_short_path(leaf):
        return unit_vectors.tangent(leaf, gradient, retraction_state)
    start = _start_of_leaf(leaf, retraction_state, retraction)
    proposal = _propose(rule, start.point, gradient, optax.EmptyState(), None)
    return proposal.tangent.vector, start


def step_of_leaf(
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
    if retraction.has_short_path(leaf) and not isinstance(rule, Muon):
        options = rule, count, retraction.longest_step(leaf), rate
        return unit_vectors.step(leaf, gradient, state, retraction_state, *options)
    start = start or _start_of_leaf(leaf, retraction_state, retraction)
    proposal = _propose(rule, start.point, gradient, state, count)
    rate = linalg.real_scalar(rate, leaf) * proposal.factor
    step = retraction.step(start, proposal.tangent, rate)
    retraction_state = after_step(
        retraction_state, step, start.drift, proposal.shortened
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
