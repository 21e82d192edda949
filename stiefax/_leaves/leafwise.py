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
from stiefax._leaves import grouping, meshes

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


def as_updates(values: Leaves, gradients: PyTree, params: PyTree) -> PyTree:
    """A tree like the gradients, in their dtype unless the parameter's is wider.

    An update that is rounded more coarsely than its parameter would leave the manifold.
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
    *others: Mapping[str, PyTree],
    **options: Any,
) -> dict[str, PyTree]:
    """`function(point, *others, **options)` for each path.

    The function sees a wide leaf, and the arrays shaped like it, as their transposes.
    The point keeps its dtype, and those other arrays get the dtype to compute in. Each
    array and each result is shaped like the leaf, or has one number for each matrix.

    Args:
      function: works on a batch of tall matrices, whose results are independent.
        Rows of zeros must change nothing, and must give rows of zeros.
      points: the leaves, by path.
      *others: for each further argument, a pytree for each path.
      **options: shared by all leaves. Floats and arrays are traced; the rest is static.
    """
    flat, structure = jax.tree.flatten(options)
    traced = [value if _is_traced(value) else None for value in flat]
    static = tuple(None if _is_traced(value) else value for value in flat)

    by_place = collections.defaultdict[Any, dict[str, PyTree]](dict)
    for path, point in points.items():
        by_place[meshes.place(point)][path] = point, *(other[path] for other in others)
    results: dict[str, PyTree] = {}
    for arguments in by_place.values():
        results |= _map_matrices(function, structure, static, traced, arguments)
    return {path: results[path] for path in points}


def _is_traced(value: object) -> bool:
    return isinstance(value, float | np.floating | np.ndarray | jax.Array)


# All leaves go into one program. An eager caller then compiles once, and on a mesh the
# collectives of separate programs cannot deadlock by waiting for each other.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _map_matrices(
    function: Callable[..., Any],
    structure: Any,
    static: tuple[Any, ...],
    traced: list[PyTree],
    arguments: dict[str, tuple[Any, ...]],
) -> dict[str, PyTree]:
    def on_tall_matrices(traced: list[PyTree], arrays: tuple[Any, ...]) -> PyTree:
        point, others = arrays[0], arrays[1:]
        is_wide = point.shape[-2] < point.shape[-1]

        def orient(array: Array) -> Array:
            return array.mT if is_wide else array

        def prepare(array: Array) -> Array:
            return orient(array).astype(linalg.working_dtype(point.dtype))

        pairs = zip(static, traced, strict=True)
        flat = [fixed if value is None else value for fixed, value in pairs]
        others = grouping.map_leaf_shaped(prepare, others, point)
        results = function(orient(point), *others, **structure.unflatten(flat))
        return grouping.map_leaf_shaped(orient, results, point)

    return grouping.map_leaves(on_tall_matrices, traced, arguments)


def unzip(results: Mapping[str, PyTree], count: int) -> list[dict[str, PyTree]]:
    """Turns a tuple for each path into `count` mappings from the paths."""
    return [
        {path: row[index] for path, row in results.items()} for index in range(count)
    ]


def largest_errors(points: Leaves) -> Leaves:
    """For each leaf, the largest ‖XᴴX − I‖_F among its matrices."""
    errors = map_matrices(_error, points)
    return {path: jnp.max(each) for path, each in errors.items()}


def _error(point: Array) -> Array:
    return linalg.norm(gram.fine_error(linalg.widen(point)))
