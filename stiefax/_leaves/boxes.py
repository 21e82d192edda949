"""Carries Flax's axis names from a leaf to the state that is shaped like its matrices.

A box names an array's axes for sharding. Without one, Flax would give every device a
whole copy of the momentum. A leaf whose matrices have its own shape keeps its own box,
and needs nothing from here.
"""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import flax.serialization
import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from stiefax._base import trees
from stiefax._base.trees import PyTree
from stiefax._leaves.layouts import ResolvedLayout

# The metadata with which NNX shards a variable, and its state in an optimiser.
_NNX_SHARDINGS = "out_sharding", "optimizer_sharding"
_NNX_MARK = "holds_matrices"


class PartitionedMatrices(nn.Partitioned):
    """A box that Flax stores as its bare array. Pickles name this class."""


class LogicallyPartitionedMatrices(nn.LogicallyPartitioned):
    """The same, for logical names."""


_LINEN = PartitionedMatrices, LogicallyPartitionedMatrices
for _kind in _LINEN:
    flax.serialization.register_serialization_state(
        _kind, lambda box: box.value, _kind.replace_boxed, override=True
    )


def named(
    matrices: PyTree, params: PyTree, resolved: Mapping[str, ResolvedLayout]
) -> PyTree:
    """Puts each leaf's matrices into a box, if the leaf's own names their axes."""
    nodes, _ = jax.tree.flatten_with_path(params, trees.is_box)
    given = {trees.joined(path): node for path, node in nodes}

    def boxed(path: jax.tree_util.KeyPath, node: Any) -> Any:
        key = trees.joined(path)
        return node if trees.is_box(node) else _like(given[key], node, resolved[key])

    return jax.tree.map_with_path(boxed, matrices, is_leaf=trees.is_box)


def _like(box: Any, matrices: Array, layout: ResolvedLayout) -> Any:
    if isinstance(box, nn.LogicallyPartitioned):
        names = _merged(box.names, layout, is_logical=True)
        return LogicallyPartitionedMatrices(matrices, names, box.mesh, box.rules)  # type: ignore[call-arg]
    if isinstance(box, nn.Partitioned):
        names = _merged(box.names, layout, is_logical=False)
        return PartitionedMatrices(matrices, names, box.mesh)  # type: ignore[call-arg]
    # Some versions of NNX cannot be imported, so a variable is known by its method.
    metadata = box.get_metadata() if hasattr(box, "get_metadata") else {}
    is_logical = bool(metadata.get("sharding_rules") or nn.get_logical_axis_rules())
    shardings = {
        key: _merged(metadata[key], layout, is_logical)
        for key in _NNX_SHARDINGS
        if metadata.get(key)
    }
    if not shardings:
        return matrices
    variable = jax.tree.unflatten(jax.tree.structure(box), [matrices])
    variable.set_metadata(**shardings, **{_NNX_MARK: True})
    return variable


def _merged(names: Any, layout: ResolvedLayout, is_logical: bool) -> Any:
    """The names of the matrices' axes. Logical names cannot merge: the first stays."""
    if isinstance(names, NamedSharding):
        spec = PartitionSpec(*_merged(names.spec, layout, is_logical))
        return NamedSharding(names.mesh, spec)
    padded = (*names, *[None] * len(layout.shape))

    def of_group(axes: tuple[int, ...]) -> Any:
        found = [padded[axis] for axis in axes if padded[axis] is not None]
        if is_logical or len(found) <= 1:
            return next(iter(found), None)
        return tuple(jax.tree.leaves(found))

    return tuple(map(of_group, layout.groups))


def _is_ours(node: Any) -> bool:
    return isinstance(node, _LINEN) or (
        hasattr(node, "get_metadata") and _NNX_MARK in node.get_metadata()
    )


def unbox_matrices(state: PyTree) -> PyTree:
    """An optimiser's state without the boxes that stiefax put around reshaped leaves.

    It is the structure that Orbax saved before version 0.4. Unlike `nn.unbox`, this
    keeps the parameters' own boxes.

    Examples:
      >>> import flax.linen as nn, jax.numpy as jnp, optax, stiefax, stiefax.linen
      >>> params = {"kernel": nn.Partitioned(jnp.eye(6, 2).reshape(3, 2, 2), ("x",))}
      >>> tx = stiefax.constrain(stiefax.cayley_adam(0.1), optax.sgd(0.1), "conv")
      >>> state = stiefax.linen.unbox_matrices(tx.init(params))
      >>> print(state.stiefel[0].mu["kernel"].shape)
      (6, 2)
    """
    return jax.tree.map(
        lambda node: trees.unbox(node) if _is_ours(node) else node,
        state,
        is_leaf=_is_ours,
    )


def boxed_like(state: PyTree, old: PyTree) -> PyTree:
    """Puts back what `unbox_matrices` took from the old state."""
    if not any(map(_is_ours, jax.tree.leaves(old, _is_ours))):
        return state
    return jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(state))
