"""Runs a function once on all the leaves of one shape, as a batch.

XLA inlines every call. Leaf by leaf, a model would take minutes to compile, and a GPU
would ask its host about each leaf's loops.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg, xla
from stiefax._leaves import meshes

_Arguments = tuple[Any, ...]


def map_alike(
    function: Callable[[Any, _Arguments], Any],
    shared: Any,
    arguments: Mapping[str, _Arguments],
) -> dict[str, Any]:
    """`function(shared, arrays)` for each path, sharded as the first of its arrays."""
    groups = collections.defaultdict(list)
    for path, arrays in arguments.items():
        groups[_kind(arrays)].append(path)

    results: dict[str, Any] = {}
    for paths in groups.values():
        found = _map_group(function, shared, [arguments[path] for path in paths])
        results.update(zip(paths, found, strict=True))
    return results


def _kind(arrays: _Arguments) -> Hashable:
    flat, structure = jax.tree.flatten(arrays)
    spec = meshes.explicit_spec(flat[0])
    if spec is not None and linalg.is_square(flat[0]):
        # A square matrix's products move it between devices however it is cut.
        spec = spec[:-2]
    types = ((x.shape, x.dtype, meshes.varying_axes(x)) for x in flat)
    return structure, spec, *types


def _map_group(
    function: Callable[[Any, _Arguments], Any], shared: Any, group: list[_Arguments]
) -> list[Any]:
    def call(group: list[_Arguments], shared: Any) -> list[Any]:
        if len(group) == 1:
            return [function(shared, *group)]
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *group)
        stacked = xla.over_stack(functools.partial(function, shared), stacked)
        return [
            _take(stacked, xla.opaque_index(index), arrays[0])
            for index, arrays in enumerate(group)
        ]

    def specs_of(results: list[Any]) -> list[Any]:
        pairs = zip(group, results, strict=True)
        return [meshes.specs_like(arrays[0], result) for arrays, result in pairs]

    return meshes.with_auto_axes(call, specs_of, group, shared)


@jax.jit
def _take(stacked: Any, index: Array, point: Array) -> Any:
    def take(array: Array) -> Array:
        taken = jax.lax.dynamic_index_in_dim(
            array, index, keepdims=False, allow_negative_indices=False
        )
        return xla.sharded_like(taken, point, index >= 0)

    return jax.tree.map(take, stacked)
