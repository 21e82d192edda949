"""A last stage that takes any update back to the manifold."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._base import gram, leaf_checks, linalg, trees, xla
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise, masks, parts
from stiefax._leaves.masks import Mask
from stiefax._optim import states
from stiefax._step import orthogonalize, repair


def keep_orthonormal(mask: Mask = None) -> optax.GradientTransformationExtraArgs:
    """Changes each selected leaf's update U, so that X + U lands on its polar factor.

    It ends a chain, and assumes nothing about what came before. A matrix whose update
    is exactly zero is left alone. It has no state, and so no float32 copy: for
    half-precision leaves, use `on_manifold`.

    Args:
      mask: as in `constrain`. `None` reads every leaf as `"stack"`. A layout with
        `determinant=1` lands on the nearest rotation.

    Examples:
      >>> import jax.numpy as jnp, optax, stiefax
      >>> tx = optax.chain(optax.sgd(0.75), stiefax.keep_orthonormal())
      >>> point, gradient = jnp.eye(2, 1), jnp.array([[0.0], [-1.0]])
      >>> updates, _ = tx.update(gradient, tx.init(point), point)
      >>> print(optax.apply_updates(point, updates).T.round(3))
      [[0.8 0.6]]
    """

    def read(params: PyTree) -> parts.ResolvedLayouts:
        resolved = masks.resolve(mask, params) if trees.by_path(params) else {}
        for path, leaf in trees.by_path(params).items():
            if path in resolved and linalg.is_half(leaf.dtype):
                raise ValueError(
                    f"{trees.describe(path, leaf)} and dtype {leaf.dtype}, which would "
                    "round short steps away, and keep_orthonormal has no float32 copy "
                    "of it. Give the whole pipeline to stiefax.on_manifold, or keep "
                    "the leaf in float32."
                )
        return resolved

    def init(params: PyTree) -> optax.EmptyState:
        points, _ = parts.split(params, read(params), parts.POINTS)
        states.warn_if_off_manifold(leafwise.matrices(points), repair=True)
        return optax.EmptyState()

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        leaf_checks.params_given(params)
        resolved = read(params)
        parts.check_gradients(updates, params, resolved)
        points, _ = parts.split(params, resolved, parts.POINTS)
        changes, _ = parts.split(updates, resolved, parts.POINTS)
        found = parts.leaf_updates(params, resolved, landed(points, changes, resolved))
        found = trees.by_path(leafwise.as_updates(found, updates, params))
        return trees.rebuild(updates, trees.by_path(updates) | found), state

    return optax.GradientTransformationExtraArgs(init, update)


def landed(
    points: PyTree, changes: PyTree, resolved: parts.ResolvedLayouts
) -> leafwise.Leaves:
    """The changes that land, by path, for the matrices that `resolved` names."""
    matrices, found = leafwise.matrices(points), leafwise.Leaves()
    for rotation in (False, True):
        chosen = {
            x: matrices[x] for x in resolved if resolved[x].is_rotation == rotation
        }
        found |= leafwise.map_matrices(
            _landed, chosen, trees.by_path(changes), rotation=rotation
        )
    return found


def _landed(leaf: Array, change: Array, rotation: bool) -> Array:
    point = linalg.widen(leaf)
    moved, has_moved = point + change, xla.reduce_entries(jnp.logical_or, change != 0)
    if linalg.is_half(leaf.dtype):
        # Landing at every step would move such a leaf away from its float32 copy.
        landed, _ = repair.reorthonormalize(moved, repair.tolerance(leaf))
    else:
        # No iteration can change the sign of a determinant, so that takes an SVD.
        nearest = orthogonalize.nearest(moved, rotation=True) if rotation else moved
        landed, _ = repair.land(nearest, has_moved, gram.error)
    # Where nothing moved, this is zero, but it still has the landing's derivative.
    unmoved = jax.lax.stop_gradient(landed - point)
    return landed - point - jnp.where(has_moved[..., None, None], 0, unmoved)
