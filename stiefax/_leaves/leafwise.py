"""Runs array code over leaves, so that it sees only batches of tall matrices."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from stiefax._base import gram, leaf_checks, linalg, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import meshes, stacking

Leaves = dict[str, Array]


def matrices(params: PyTree) -> Leaves:
    """The leaves by path, each checked to be a batch of whole matrices."""
    leaves = trees.by_path(params)
    for path, leaf in leaves.items():
        leaf_checks.matrix_leaf(path, leaf)
        meshes.require_whole_matrices(path, leaf)
    return leaves


def points_and_gradients(params: PyTree, updates: PyTree) -> tuple[Leaves, Leaves]:
    leaf_checks.params_given(params)
    points, gradients = matrices(params), trees.by_path(updates)
    leaf_checks.gradients_match(gradients, points)
    return points, gradients


def state_leaves(state: PyTree, points: Leaves, *, per_matrix: bool = False) -> Leaves:
    """One field of a state by path, checked to belong to these parameters."""
    leaves = trees.by_path(state)
    axes = slice(-2 if per_matrix else None)
    leaf_checks.state_matches(
        {path: f"state of shape {jnp.shape(leaf)}" for path, leaf in leaves.items()},
        {path: f"state of shape {point.shape[axes]}" for path, point in points.items()},
        absent="no state",
    )
    if per_matrix:
        for path, point in points.items():
            meshes.require_whole_matrices(path, point, leaves[path])
    return leaves


def zeros(params: PyTree) -> PyTree:
    """State shaped like the parameters, in at least single precision."""
    values = {
        path: jnp.zeros_like(leaf, linalg.working_dtype(leaf.dtype))
        for path, leaf in matrices(params).items()
    }
    return trees.rebuild(params, values)


def zeros_per_matrix(params: PyTree, *, counts: bool = False) -> PyTree:
    """State with one real number, or one count, for each matrix."""
    if trees.is_probe(params):
        return trees.UNLIKE_PARAMS
    values = {
        path: meshes.zeros_per_matrix(
            leaf, jnp.int32 if counts else linalg.real_dtype(leaf.dtype)
        )
        for path, leaf in matrices(params).items()
    }
    return trees.rebuild(params, values)


def as_state(values: Leaves, old: PyTree) -> PyTree:
    """The next value of a state's field, which keeps its boxes and its sharding."""
    leaves = trees.by_path(old)
    return trees.rebuild(
        old, {path: meshes.typed_like(values[path], leaves[path]) for path in leaves}
    )


def as_updates(values: Leaves, gradients: PyTree, params: PyTree) -> PyTree:
    """A tree like the gradients, in their dtype unless the parameter's is wider.

    Rounding an update more coarsely than its parameter would leave the manifold.
    """
    points, given = trees.by_path(params), trees.by_path(gradients)
    with jax.numpy_dtype_promotion("standard"):
        cast = {
            path: value.astype(jnp.result_type(given[path], points[path]))
            for path, value in values.items()
        }
    return trees.rebuild(gradients, cast)


def map_matrices(
    function: Callable[..., Any],
    points: Leaves,
    *others: Mapping[str, Any],
    **options: Any,
) -> dict[str, Any]:
    """`function(point, *others, **options)` for each path.

    Arrays among the arguments and results are shaped like the point, or have one
    number for each of its matrices. The point keeps its dtype; others of its shape get
    the working dtype. Floats among the options are traced, and the rest is static.
    """
    flat, structure = jax.tree.flatten(options)
    traced = [value if _is_traced(value) else None for value in flat]
    static = tuple(None if _is_traced(value) else value for value in flat)

    by_place = collections.defaultdict[Any, dict[str, Any]](dict)
    for path, point in points.items():
        by_place[meshes.place(point)][path] = point, *(other[path] for other in others)
    results: dict[str, Any] = {}
    for arguments in by_place.values():
        results |= _map_matrices(function, structure, static, traced, arguments)
    return {path: results[path] for path in points}


def _is_traced(value: Any) -> bool:
    return isinstance(value, float | np.floating | np.ndarray | jax.Array)


# One program for all leaves: eager callers compile once, and their collectives cannot
# wait for each other.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _map_matrices(
    function: Callable[..., Any],
    structure: Any,
    static: tuple[Any, ...],
    traced: list[Any],
    arguments: dict[str, tuple[Any, ...]],
) -> dict[str, Any]:
    def on_tall_matrices(traced: list[Any], arrays: tuple[Any, ...]) -> Any:
        point = arrays[0]
        wide = point.shape[-2] < point.shape[-1]

        def orient(array: Array) -> Array:
            return array.mT if wide and array.ndim == point.ndim else array

        pairs = zip(static, traced, strict=True)
        flat = [fixed if value is None else value for fixed, value in pairs]
        results = function(*jax.tree.map(orient, arrays), **structure.unflatten(flat))
        return jax.tree.map(orient, results)

    widened = {path: _widen_others(*arrays) for path, arrays in arguments.items()}
    return stacking.map_alike(on_tall_matrices, traced, widened)


def _widen_others(point: Array, *others: Any) -> tuple[Any, ...]:
    def widen(array: Array) -> Array:
        dtype = linalg.working_dtype(point.dtype)
        return array.astype(dtype) if array.ndim == point.ndim else array

    return point, *jax.tree.map(widen, others)


def unzip(results: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """Turns a tuple for each path into `count` mappings from the paths."""
    return [
        {path: row[index] for path, row in results.items()} for index in range(count)
    ]


def largest_errors(points: Leaves) -> Leaves:
    """For each leaf, the largest ‖XᴴX − I‖_F among its matrices."""
    return {path: jnp.max(each) for path, each in map_matrices(_error, points).items()}


def _error(point: Array) -> Array:
    return linalg.norm(gram.exact_error(linalg.widen(point)))
