"""Reads and sets the shardings of arrays, on explicit meshes and in `shard_map`."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from stiefax._base import trees
from stiefax._base.trees import PyTree

Spec = tuple[Any, ...]


def explicit_spec(array: Array) -> Spec | None:
    """The mesh axes of each array axis, or `None` without an explicit mesh."""
    sharding = jax.typeof(array).sharding
    return _padded(sharding.spec, array.ndim) if sharding.mesh.explicit_axes else None


def _padded(spec: PartitionSpec, rank: int) -> Spec:
    return tuple(spec) + (None,) * (rank - len(spec))


def place(array: Array) -> Hashable:
    """Equal for arrays that one compiled program can process together."""
    if isinstance(array, jax.core.Tracer | np.ndarray):
        return jax.typeof(array).sharding.mesh, varying_axes(array)
    return getattr(array.sharding, "mesh", array.sharding)


def with_auto_axes(
    function: Callable[..., Any], specs_of: Callable[[PyTree], PyTree], *arguments: Any
) -> PyTree:
    """Calls `function`, leaving the collectives on an explicit mesh to the compiler.

    Explicit axes refuse to contract or merge a sharded axis. `specs_of` turns the
    results' shapes into their `PartitionSpec`s; the first array gives the mesh. Call
    this under `jit`, which alone can find the devices outside `jax.set_mesh`.
    """
    first = jax.tree.leaves(arguments)[0]
    if explicit_spec(first) is None:
        return function(*arguments)
    mesh = jax.typeof(first).sharding.mesh

    def automatic(specs: PyTree) -> Callable[..., Any]:
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
        axes = mesh.explicit_axes
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)

    with jax.sharding.use_abstract_mesh(mesh):
        shapes = jax.eval_shape(automatic(PartitionSpec()), *arguments)
        return automatic(specs_of(shapes))(*arguments)


def specs_like(array: Array, results: PyTree) -> PyTree:
    """Specs that shard each result as the array's leading axes are."""
    spec = explicit_spec(array) or ()
    return jax.tree.map(lambda result: PartitionSpec(*spec[: result.ndim]), results)


def typed_like(value: Array, like: Array) -> Array:
    """Gives a value the sharding that `like` has on an explicit mesh."""
    spec, own = explicit_spec(like), explicit_spec(value)
    return value if spec is None or own in (None, spec) else _reshard(value, spec)


@functools.partial(jax.jit, static_argnums=1)
def _reshard(value: Array, spec: Spec) -> Array:
    return with_auto_axes(lambda value: value, lambda _: PartitionSpec(*spec), value)


def zeros_per_matrix(matrices: Array, dtype: DTypeLike) -> Array:
    """One zero for each matrix, sharded as the batch axes are."""
    traced = isinstance(matrices, jax.core.Tracer)
    sharding = getattr(jax.typeof(matrices) if traced else matrices, "sharding", None)
    batch = matrices.shape[:-2]
    if isinstance(sharding, NamedSharding):
        spec = PartitionSpec(*_padded(sharding.spec, matrices.ndim)[:-2])
        if not traced:
            return jnp.zeros(batch, dtype, device=NamedSharding(sharding.mesh, spec))
        if sharding.mesh.explicit_axes:
            return jnp.zeros(
                batch, dtype, out_sharding=NamedSharding(sharding.mesh, spec)
            )
    return jnp.zeros(batch, dtype)


def varying_axes(array: Array) -> frozenset[str]:
    return jax.typeof(array).manual_axis_type.varying


def require_whole_matrices(path: str, matrices: Array, per_matrix: Any = None) -> None:
    """Refuses a leaf that `shard_map` may have cut within its matrices.

    A shard does not say along which axis it was cut. But state with one number for each
    matrix has only batch axes. If that state varies along a mesh axis too, then this
    mesh axis cuts the batch, which is safe.
    """
    suspect = varying_axes(matrices)
    if matrices.ndim > 2:
        suspect -= suspect if per_matrix is None else varying_axes(per_matrix)
    if suspect:
        raise ValueError(
            f"{trees.describe(path, matrices)} and differs along the shard_map axes "
            f"{sorted(suspect)}, so it may be a piece of a matrix, and a step on a "
            "piece would be wrong. Call update outside shard_map, where jit shards it "
            "without gathering. Inside, keep the leaf replicated, or split it and its "
            "state from tx.init along a leading batch axis only."
        )


def merge(entries: Iterable[Any]) -> tuple[str, ...] | None:
    """The entry of a spec for an axis that is merged from several."""
    return tuple(jax.tree.leaves(list(entries))) or None


def shards(array: Array, entry: tuple[str, ...] | None) -> int:
    """Into how many parts this entry of a spec cuts an axis, on the array's mesh."""
    mesh = jax.typeof(array).sharding.mesh
    return math.prod(mesh.shape[axis] for axis in entry or ())


def placed_like(value: Array, like: Array) -> Array:
    """Puts a value on the mesh as `like` is, where that can be read."""
    if isinstance(value, jax.core.Tracer):
        return value
    sharding = getattr(like, "sharding", None)
    return (
        jax.device_put(value, sharding)
        if isinstance(sharding, NamedSharding)
        else value
    )
