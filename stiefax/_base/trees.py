"""Leaves by their paths, seen through the boxes that Flax puts around arrays.

`nn.Partitioned` and NNX's variables are pytree nodes with one child, `.value`. A box
is not part of a path, since NNX shows boxes to `init` and bare arrays to `update`.
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

PyTree = Any
# `optax.tree_map_params` calls `init` on a placeholder, and maps over the fields in
# which it reappears. A field that is not shaped like the parameters holds this instead.
UNLIKE_PARAMS = 0


def is_box(node: object) -> bool:
    if isinstance(node, dict | list | tuple | jax.Array):
        return False
    children, _ = jax.tree.flatten_with_path(node, lambda child: child is not node)
    if [path for path, _ in children] != [(jax.tree_util.GetAttrKey("value"),)]:
        return False
    return jax.tree_util.all_leaves([children[0][1]])


def _unboxed(node: object) -> Any:
    return jax.tree.leaves(node)[0] if is_box(node) else node


def joined(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_placeholder(node: object) -> bool:
    """Whether a node stands where a filter or a mask removed a leaf."""
    return node is None or isinstance(node, optax.MaskedNode)


def is_childless(node: object) -> bool:
    """Whether a node is a leaf, a placeholder or an empty container."""
    return jax.tree_util.treedef_is_leaf(jax.tree.structure(node))


def is_probe(params: PyTree) -> bool:
    """Whether `init` was called by `optax.tree_map_params`, to find what to map."""
    probes: list[Any] = []
    optax.tree_map_params(probes.append, lambda leaf: leaf, None)
    return isinstance(params, type(probes[0]))


def subtrees(tree: PyTree) -> dict[str, set[str]]:
    """For the path of each node, those of the childless nodes at or below it."""
    nodes, _ = jax.tree.flatten_with_path(
        tree, lambda node: is_childless(node) or is_box(node)
    )
    below = collections.defaultdict(set)
    for path, _ in nodes:
        for depth in range(len(path) + 1):
            below[joined(path[:depth])].add(joined(path))
    return dict(below)


def by_path(
    tree: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> dict[str, Any]:
    """The leaves by their `/`-joined paths."""
    nodes, _ = jax.tree.flatten_with_path(
        tree, lambda node: (is_leaf is not None and is_leaf(node)) or is_box(node)
    )
    leaves: dict[str, Any] = {}
    for path, node in nodes:
        key = joined(path)
        if key in leaves:
            raise ValueError(
                f"Two leaves have the path {key!r}, so they cannot be told apart. "
                "Rename the key that contains a '/'."
            )
        leaves[key] = _unboxed(node)
    return leaves


def rebuild(like: PyTree, values: Mapping[str, Any], *, missing: Any = None) -> PyTree:
    """A tree like `like` that holds `values`, and `missing` where a path has none.

    A box names its array's axes for sharding, so only a value of the same shape
    keeps it.
    """

    def replace(path: jax.tree_util.KeyPath, node: object) -> Any:
        key = joined(path)
        if key not in values:
            return missing
        value = values[key]
        if is_box(node) and _shape(value) == _shape(_unboxed(node)):
            return jax.tree.unflatten(jax.tree.structure(node), [value])
        return value

    return jax.tree.map_with_path(replace, like, is_leaf=is_box)


def unbox(tree: PyTree) -> PyTree:
    return jax.tree.map(_unboxed, tree, is_leaf=is_box)


def _shape(leaf: object) -> tuple[int, ...] | None:
    return getattr(leaf, "shape", None)


def name(path: str) -> str:
    return repr(path) if path else "The array"


def describe(path: str, leaf: Any) -> str:
    """The start of an error message about a leaf."""
    if _shape(leaf) is None:
        return f"{name(path)} is a {type(leaf).__name__} of shape ()"
    return f"{name(path)} has shape {tuple(leaf.shape)}"
