"""Compiles a function once for many leaves of one shape.

XLA inlines every call, and the retraction takes about a second to compile, so a
model with hundreds of leaves would otherwise take minutes.
"""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

_FEWEST_TO_STACK = 4
_Arguments = tuple[Array, ...]


def map_alike(function: Partial, arguments: Mapping[str, _Arguments]) -> dict[str, Any]:
    """`function(arrays)` for each path. The function must accept a batch axis."""
    groups = collections.defaultdict(list)
    for path, arrays in arguments.items():
        types = tuple(map(jax.typeof, arrays))
        groups[types if _shows_sharding(types[0]) else path].append(path)

    results: dict[str, Any] = {}
    for paths in groups.values():
        group = [arguments[path] for path in paths]
        if len(group) < _FEWEST_TO_STACK:
            results.update(zip(paths, map(function, group), strict=True))
        else:
            results.update(zip(paths, _map_stacked(function, group), strict=True))
    return results


def _shows_sharding(array_type: Any) -> bool:
    """Stacking leaves that are sharded differently would move their data."""
    mesh = array_type.sharding.mesh
    return jax.device_count() == 1 or not (mesh.empty or mesh.auto_axes)


@jax.jit
def _map_stacked(function: Partial, group: list[_Arguments]) -> list[Any]:
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *group)
    # A CPU is faster on one leaf at a time, which stays in its cache.
    on_cpu = jax.default_backend() == "cpu"
    results = jax.lax.map(function, stacked) if on_cpu else function(stacked)
    return [_take(results, index) for index in _opaque_range(len(group))]


@jax.jit
def _take(stacked: Any, index: Array) -> Any:
    def take(array: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(
            array, index, keepdims=False, allow_negative_indices=False
        )

    return jax.tree.map(take, stacked)


def _opaque_range(count: int) -> list[Array]:
    """0, 1, 2, …, hidden from XLA, which compiles a kernel for each index it knows."""
    return jax.lax.cond(
        jax.lax.optimization_barrier(True),
        lambda: list(range(count)),
        lambda: [0] * count,
    )
