"""Float32 copies that let half-precision leaves take steps below their rounding."""

import jax.numpy as jnp
from jax import Array

from stiefax import _linalg, _trees
from stiefax._leafwise import Leaves
from stiefax._trees import PyTree


def copies(params: PyTree) -> PyTree:
    """A float32 copy of each half-precision leaf, and `None` for the others."""
    values = {
        path: _linalg.widen(leaf)
        for path, leaf in _trees.by_path(params).items()
        if _linalg.is_half(leaf.dtype)
    }
    return _trees.rebuild(params, values)


def starts(points: Leaves, copies: Leaves, last_sizes: Leaves) -> Leaves:
    """Where each step starts: the copy, unless someone has overwritten the leaf."""
    return points | {
        path: _copy_unless_overwritten(points[path], copy, last_sizes[path])
        for path, copy in copies.items()
    }


def advance(
    points: Leaves, starts: Leaves, copies: Leaves, changes: Leaves
) -> tuple[Leaves, Leaves]:
    """The updates and the new copies, given each change from its start."""
    copies = {path: starts[path] + changes[path] for path in copies}
    # Aiming from the leaf, not from the old copy, keeps rounding from adding up.
    aimed = {path: copy - _linalg.widen(points[path]) for path, copy in copies.items()}
    return changes | aimed, copies


def _copy_unless_overwritten(leaf: Array, copy: Array, last_size: Array) -> Array:
    # A leaf differs from its copy by its own rounding and by that of the last update,
    # whose entries are at most the step's size plus the rounding before it.
    epsilon = _linalg.epsilon(leaf)
    tolerance = epsilon * (jnp.abs(copy) + last_size[..., None, None] + epsilon)
    leaf = _linalg.widen(leaf)
    untouched = jnp.all(jnp.abs(leaf - copy) <= tolerance, axis=(-2, -1), keepdims=True)
    return jnp.where(untouched, copy, leaf)
