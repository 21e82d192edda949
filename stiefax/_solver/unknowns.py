"""Translates between the user's parameters and the solver's vectors."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stiefax._base import leaf_checks, trees, xla
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise, masks, meshes, parts
from stiefax._leaves.leafwise import Leaves
from stiefax._leaves.masks import Mask
from stiefax._solver.vectors import Vector


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def _is_unknown(leaf: Any) -> bool:
    if _is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


class Unknowns:
    """The real and complex leaves of a pytree. All others are carried along unchanged.

    In a vector, each selected leaf is read as its matrices, without its scale.

    Attributes:
      layouts: of the selected leaves, by path.
      groups: the paths of the leaves in each stack of a vector.
      constrained: whether each stack is on the manifold.
      rotations: whether each stack's determinants have to be 1.
    """

    def __init__(self, params: PyTree, mask: Mask) -> None:
        self._params = params
        # A module may keep counters, but an integer in a plain container is a mistake.
        plain, _ = jax.tree.flatten_with_path(
            params, lambda node: not isinstance(node, Mapping | list | tuple)
        )
        for keys, leaf in plain:
            leaf_checks.solver_start(trees.joined(keys), leaf)
        leaves = trees.by_path(params)
        self._leaves = {
            path: jnp.asarray(leaf)
            for path, leaf in leaves.items()
            if _is_unknown(leaf)
        }
        for path, leaf in self._leaves.items():
            leaf_checks.solver_leaf(path, leaf)
        # An integer matrix stays in view, so that a mask which selects it is refused.
        matrices = {
            path: leaf
            for path, leaf in leaves.items()
            if _is_array(leaf) and leaf.ndim > 1
        }
        visible = trees.rebuild(params, matrices | self._leaves)
        self.layouts = {} if mask is False else masks.resolve(mask, visible)
        if not self._leaves:
            raise ValueError(
                "The parameters hold no real or complex leaf, so there is nothing to "
                "solve for. Give the unknowns a floating dtype, as in 0.0 and not 0."
            )

        groups = collections.defaultdict(list)
        for path, leaf in self.by_path(params, parts.POINTS).items():
            kind = leaf.shape, leaf.dtype, meshes.explicit_spec(leaf)
            layout = self.layouts.get(path)
            groups[bool(layout), bool(layout and layout.is_rotation), *kind].append(
                path
            )
        self.groups = tuple(map(tuple, groups.values()))
        self.constrained = tuple(key[0] for key in groups)
        self.rotations = tuple(key[1] for key in groups)

    def only(self, tree: PyTree) -> PyTree:
        """A tree like the parameters, with `None` for the leaves that are carried."""
        leaves = trees.by_path(tree)
        known = leaves.keys() & self._leaves.keys()
        return trees.rebuild(tree, {path: jnp.asarray(leaves[path]) for path in known})

    def by_path(self, tree: PyTree, power: int) -> Leaves:
        """The unknowns of a tree like the parameters. `power` is as in `parts`."""
        selected, rest = parts.split(self.only(tree), self.layouts, power)
        return leafwise.matrices(selected) | trees.by_path(rest)

    def stack(self, leaves: Leaves, axis: int = 0) -> Vector:
        return [
            jnp.stack([leaves[path] for path in each], axis) for each in self.groups
        ]

    def unstack(self, vector: Vector, axis: int = 0) -> Leaves:
        return {
            path: leaf
            for paths, stack in zip(self.groups, vector, strict=True)
            for path, leaf in zip(paths, xla.unstack(stack, axis), strict=True)
        }

    def to_vector(self, tree: PyTree, power: int) -> Vector:
        return self.stack(self.by_path(tree, power))

    def to_tree(self, vector: Vector, power: int) -> PyTree:
        """The inverse of `to_vector`, with `None` for the leaves that are carried."""
        like = trees.rebuild(self._params, self._leaves)
        return parts.replace(like, self.layouts, self.unstack(vector), power)

    def to_params(self, point: Vector) -> PyTree:
        """The parameters at a point, with the carried leaves in their places."""
        moved = trees.by_path(self.to_tree(point, parts.POINTS))
        return trees.rebuild(self._params, trees.by_path(self._params) | moved)

    def describe(self) -> dict[str, str]:
        """What each unknown is, in words. It is equal for problems of the same form."""
        return {
            path: f"{leaf.dtype} of shape {leaf.shape}"
            + (
                f" in {self.layouts[path].stored_constructor}"
                if path in self.layouts
                else ""
            )
            for path, leaf in self._leaves.items()
        }
