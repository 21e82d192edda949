"""The short path of real unit vectors: as matrices, or in a leaf's own axes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import linalg, xla
from stiefax._leaves import grouping, half, meshes
from stiefax._leaves.layouts import ResolvedLayout
from stiefax._optim.rules import GivenStep, Proposal, Rule
from stiefax._optim.states import CayleyRetractionState, after_step
from stiefax._step import sphere
from stiefax._step.retraction import Start, Step
from stiefax._step.tangent import NORMAL_EPSILONS


def _rounding(normal: Array) -> Array:
    return NORMAL_EPSILONS * linalg.epsilon(normal) * jnp.abs(normal)


def _precise(leaf: Array, state: CayleyRetractionState) -> Array:
    return half.precise(leaf, state.float32_copy, state.size, state.drift)


def step(
    leaf: Array,
    gradient: Array,
    state: optax.OptState,
    retraction_state: CayleyRetractionState,
    rule: Rule,
    count: Array | None,
    cap: Array,
    rate: ArrayLike,
) -> tuple[Array, optax.OptState, CayleyRetractionState]:
    """`stages.step_of_leaf`, for matrices of one column."""

    def propose(units: Any, gradient: Array, state: optax.OptState) -> Proposal:
        found = rule(sphere.Units(*units, axis=0), gradient, state, count)  # type: ignore[misc]
        factor = jnp.reshape(found.factor, 1)
        return found._replace(factor=factor, shortened=jnp.reshape(found.shortened, 1))

    for _ in leaf.shape[:-2]:
        propose = jax.vmap(propose)
    # A last axis of 1 makes a CPU several times slower.
    units = sphere.normalized(_precise(leaf, retraction_state)[..., 0], leaf.ndim - 2)
    given = grouping.map_leaf_shaped(lambda x: x[..., 0], (gradient, state), leaf)
    tangent, state, factor, shortened = propose(units[:3], *given)
    # If the momentum is the direction, the step then reads it where the state holds it.
    direction, state = grouping.map_leaf_shaped(
        lambda x: xla.kept_apart(x[..., None]), (tangent.vector, state), units.vectors
    )
    signed = linalg.real_scalar(rate, leaf) * factor
    rounding = _rounding(tangent.normal)
    moved, *rest = sphere.step(units, direction[..., 0], 0, rounding, signed, cap)
    taken = Step(moved[..., None], *rest)
    return (
        taken.point,
        state,
        after_step(retraction_state, taken, units.drift, shortened),
    )


def tangent(
    leaf: Array, gradient: Array, state: CayleyRetractionState
) -> tuple[Array, Start]:
    """`stages.tangent_of_leaf`, for matrices of one column."""
    units = sphere.normalized(_precise(leaf, state)[..., 0], leaf.ndim - 2)
    found = gradient[..., 0] - units.times(units.along(gradient[..., 0]))
    return found[..., None], Start(units.times(1)[..., None], units.drift[..., 0])


def can_stay_in_place(layout: ResolvedLayout, leaf: Array) -> bool:
    """Whether a leaf is vectors along one axis of a view that moves no data.

    A half-precision leaf's copy is stored as matrices, so it is stepped as matrices. So
    is a leaf on an explicit mesh, whose axes cannot be merged freely.
    """
    first = layout.rows[0]
    in_place = layout.batch[:first] + layout.rows + layout.batch[first:]
    is_plain = not linalg.is_half(leaf.dtype) and meshes.explicit_spec(leaf) is None
    return is_plain and in_place == tuple(range(leaf.ndim))


def _view(layout: ResolvedLayout, array: Array, like: Array) -> Array:
    """The vectors along the first of their axes."""
    before, after = layout.shape[: layout.rows[0]], layout.shape[layout.rows[-1] + 1 :]
    return array.astype(like.dtype).reshape(*before, -1, *after)


def _units(layout: ResolvedLayout, leaf: Array) -> sphere.Units:
    vectors = layout.rescale(_view(layout, leaf, leaf), -1)
    return sphere.normalized(vectors, layout.rows[0])


@functools.partial(jax.jit, static_argnums=0)
def tangent_in_place(
    layout: ResolvedLayout, leaf: Array, gradient: Array
) -> tuple[Array, Array]:
    """The tangent gradient, and the point that the leaf stands for, with its scale."""
    units = _units(layout, leaf)
    gradient = _view(layout, gradient, leaf)
    found = gradient - units.times(units.along(gradient))
    return found.reshape(leaf.shape), units.times(layout.scale).reshape(leaf.shape)


@functools.partial(jax.jit, static_argnums=0)
def update_in_place(
    layout: ResolvedLayout,
    leaf: Array,
    proposed: Array,
    state: CayleyRetractionState,
    cap: Array,
) -> tuple[Array, CayleyRetractionState]:
    """The leaf's update for a pipeline's step, and its next state."""
    units = _units(layout, leaf)
    proposed = layout.rescale(_view(layout, proposed, leaf), -1)
    along = units.along(proposed)
    rate, shortened = GivenStep(cap, "highest").shortening(jnp.abs(along))
    step = Step(*sphere.step(units, proposed, along, _rounding(along), rate, cap))
    update = layout.rescale(step.point, 1).reshape(leaf.shape) - leaf
    return update, after_step(state, step, units.drift, shortened)
