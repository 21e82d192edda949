"""On a mesh, gives each device whole matrices to step, as distributed Muon does.

The products of a matrix that is sharded within would gather it on every device. Here an
all-to-all turns a stack of such matrices into one that is sharded along the stack. Each
device steps the matrices that it now owns, and a second all-to-all goes back.
"""

import math
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from stiefax._base import xla
from stiefax._base.trees import PyTree
from stiefax._leaves import meshes

# An owner needs scratch for about seven matrices. Without owners, each device gathers
# about two copies of every matrix, which is less for up to three matrices.
_FEWEST_MATRICES = 4


def _matrices_in(point: Array) -> int:
    return math.prod(point.shape[:-2])


def are_worthwhile(point: Array, leaves: int) -> bool:
    """Whether this many leaves like `point` should be stepped by owners."""
    devices = xla.device_count(point)
    if devices == 1 or leaves * _matrices_in(point) < min(devices, _FEWEST_MATRICES):
        return False
    short, long = sorted(point.shape[-2:])
    # Sharded along its long axis, a thin matrix needs only all-reduces of p×p matrices,
    # and those are no larger than a device's shard of it.
    is_thin = long >= devices * short
    spec = meshes.explicit_spec(point)
    if spec is None or jax.typeof(point).sharding.mesh.auto_axes:
        # An auto mesh does not tell how a leaf is sharded, so the shape has to decide.
        return not is_thin
    short_axis = -1 if point.shape[-1] == short else -2
    return bool(spec[short_axis]) or (any(spec[-2:]) and not is_thin)


def chunk_length(point: Array, wanted: int) -> int:
    """The number of leaves, near the wanted one, that gives all devices equal work."""
    devices = xla.device_count(point)
    multiple = devices // math.gcd(devices, _matrices_in(point))
    return multiple * max(wanted // multiple, 1)


def run(
    function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, stacked: PyTree
) -> PyTree:
    """`function(shared, stacked)`, with the matrices dealt out among the devices."""
    point = stacked[0]
    mesh, axes = jax.typeof(point).sharding.mesh, xla.sharding_axes(point)
    leaves, *batch, _, _ = point.shape
    chex.assert_tree_shape_prefix(stacked, (leaves, *batch))
    count = leaves * math.prod(batch)
    padding = -count % xla.device_count(point)

    def unsharded_along_first_axis(array: Array) -> Array:
        # Without this, the owners' sharding would spread to the single leaves, and the
        # compiler would move those one by one, through whole copies.
        spec = PartitionSpec(None, *[PartitionSpec.UNCONSTRAINED] * (array.ndim - 1))
        return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))

    def flatten(array: Array) -> Array:
        # With the batch axes first, leaves that are sharded along them need not move.
        array = jnp.moveaxis(unsharded_along_first_axis(array), 0, len(batch))
        array = array.reshape(count, *array.shape[len(batch) + 1 :])
        if not padding:
            return array
        # Copies of real matrices finish their loops as soon as the originals do.
        widths = [(0, padding)] + [(0, 0)] * (array.ndim - 1)
        return unsharded_along_first_axis(jnp.pad(array, widths, "edge"))

    def unflatten(array: Array) -> Array:
        if padding:
            array = unsharded_along_first_axis(array)[:count]
        array = array.reshape(*batch, leaves, *array.shape[1:])
        return unsharded_along_first_axis(jnp.moveaxis(array, len(batch), 0))

    on_each_device = jax.shard_map(
        function,
        mesh=mesh,
        axis_names=set(axes),
        in_specs=(PartitionSpec(), PartitionSpec(axes)),
        out_specs=PartitionSpec(axes),
    )
    results = on_each_device(shared, jax.tree.map(flatten, stacked))
    return jax.tree.map(unflatten, results)
