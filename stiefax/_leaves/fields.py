"""Creates a state, splits it by leaf and joins it again, by the roles of its fields.

A state is a named tuple whose fields are trees like the parameters. Its roles are
declared by the same named tuple, filled with `Role`s.
"""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from stiefax._base import leaf_checks, linalg, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise, meshes
from stiefax._leaves.leafwise import Leaves
from stiefax._leaves.roles import Role

State = Any


def initial(roles: State, params: PyTree) -> State:
    """The state before the first update."""
    points = leafwise.matrices(params)

    def for_leaf(role: Role, point: Array) -> Any:
        if role is Role.MATRIX:
            return jnp.zeros_like(point, linalg.working_dtype(point.dtype))
        if role is Role.COPY:
            return linalg.widen(point) if linalg.is_half(point.dtype) else None
        dtype = jnp.int32 if role is Role.COUNTER else linalg.real_dtype(point.dtype)
        return meshes.zeros_per_matrix(point, dtype)

    def field(role: Role) -> PyTree:
        if role is Role.STEP_COUNT:
            return jnp.zeros((), jnp.int32)
        if role is not Role.MATRIX and trees.is_probe(params):
            return trees.UNLIKE_PARAMS
        values = {path: for_leaf(role, point) for path, point in points.items()}
        return trees.rebuild(params, values)

    return roles._make(map(field, roles))


def next_count(roles: State, state: State) -> Any:
    """The number of the coming update, from 1, if the state counts them."""
    counts = (
        optax.safe_increment(field)
        for role, field in zip(roles, state, strict=True)
        if role is Role.STEP_COUNT
    )
    return next(counts, None)


def by_leaf(roles: State, state: State, points: Leaves) -> dict[str, State]:
    """Each leaf's own state, checked to belong to it. The step count is `None`."""
    leaf_checks.state_type(state, type(roles))
    fields = [
        _checked(role, field, points) for role, field in zip(roles, state, strict=True)
    ]
    return {path: roles._make(field.get(path) for field in fields) for path in points}


def joined(roles: State, old: State, new: dict[str, State]) -> State:
    """The next state, from each leaf's. It keeps the old one's boxes and sharding."""

    def field(index: int, role: Role) -> PyTree:
        if role is Role.STEP_COUNT:
            return next_count(roles, old)
        values = {
            path: meshes.typed_like(new[path][index], leaf)
            for path, leaf in trees.by_path(old[index]).items()
        }
        return trees.rebuild(old[index], values)

    return roles._make(field(index, role) for index, role in enumerate(roles))


def _checked(role: Role, field: PyTree, points: Leaves) -> Leaves:
    if role is Role.STEP_COUNT:
        return {}
    leaves = trees.by_path(field)
    if role is Role.COPY:
        leaf_checks.copies_match(leaves, points)
        return leaves
    axes = slice(None if role is Role.MATRIX else -2)
    leaf_checks.state_matches(
        {path: f"state of shape {jnp.shape(leaf)}" for path, leaf in leaves.items()},
        {path: f"state of shape {point.shape[axes]}" for path, point in points.items()},
        absent="no state",
    )
    if role is Role.COUNTER or role is Role.NUMBER:
        for path, point in points.items():
            meshes.require_whole_matrices(path, point, leaves[path])
    return leaves
