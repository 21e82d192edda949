"""Runs a function of one leaf's arrays on all leaves, in a form that suits the device.

Leaves of one shape are copied into a stack and stepped as a batch. Leaf by leaf, a
model would compile slowly, and a GPU's host would wait for the loops of every leaf. But
one stack of everything needs scratch of several models. So the leaves are cut into
chunks, which are made to run one after another.

- An accelerator gets a few large chunks.
- A CPU gets more and smaller ones, which reuse the same memory.
- On a mesh, each device steps whole matrices of a chunk: see `owners`.
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from stiefax._base import linalg, xla
from stiefax._base.trees import PyTree
from stiefax._leaves import meshes, owners

# The arguments for one leaf, of which the first is the point.
Arguments = tuple[Any, ...]
# Takes the options that all leaves share, and the arguments for a leaf or a stack.
Function = Callable[[PyTree, Arguments], PyTree]

# A stack needs up to seven times its size as scratch. Chunks of a quarter of the tree
# keep that under two trees, and each further chunk would add three loops.
_CHUNKS = 4
# Below this size a chunk's memory is negligible, and the cost of its kernels is not.
_LEAST_CHUNK_BYTES = 2**20
# The scratch of a CPU's chunk then stays below the 32 MiB above which glibc maps fresh
# pages for every call. Smaller chunks are no faster, and each one has to be compiled.
_CPU_CHUNK_BYTES = 2**22
# A large tree gets larger chunks, or its compile time would grow without a limit. Each
# chunk adds about half of the time that `optax.adam` takes for a whole transformer.
_MOST_CPU_CHUNKS = 8


def map_leaves(
    function: Function, shared: PyTree, arguments: Mapping[str, Arguments]
) -> dict[str, PyTree]:
    """`function(shared, arrays)` for each path, sharded as the first of its arrays."""
    groups = collections.defaultdict(list)
    for path, arrays in arguments.items():
        groups[_kind(arrays)].append(path)
    paths = [path for group in groups.values() for path in group]
    grouped = [[arguments[path] for path in group] for group in groups.values()]
    # Explicit shardings must be read here, since `with_auto_axes` hides them.
    use_owners = [owners.are_worthwhile(group[0][0], len(group)) for group in grouped]
    tree_bytes = sum(map(_bytes, arguments.values()))
    chunk_bytes = max(tree_bytes // _CHUNKS, _LEAST_CHUNK_BYTES)
    is_large = tree_bytes > chunk_bytes and len(paths) > 1

    def in_chunks(
        most_bytes: int, run_after: Any, grouped: list[list[Arguments]], shared: PyTree
    ) -> list[PyTree]:
        finished: list[PyTree] = []
        previous: list[PyTree] = []
        for group, owned in zip(grouped, use_owners, strict=True):
            run_chunk = functools.partial(_run_chunk, function, owned, shared)
            for chunk in _chunks(group, most_bytes, owned):
                previous, stacked = run_after(previous, run_chunk, chunk)
                finished += previous
                previous = _unstack(stacked, chunk, owned)
        return finished + previous

    def run(grouped: list[list[Arguments]], shared: PyTree) -> list[PyTree]:
        order = xla.after_barrier if is_large else xla.in_any_order
        cpu_bytes = max(_CPU_CHUNK_BYTES, tree_bytes // _MOST_CPU_CHUNKS)
        return xla.on_cpu(
            is_large and xla.device_count(grouped[0][0][0]) == 1,
            functools.partial(in_chunks, min(cpu_bytes, chunk_bytes), xla.after_branch),
            functools.partial(in_chunks, chunk_bytes, order),
            grouped,
            shared,
        )

    def specs_of(results: list[PyTree]) -> list[PyTree]:
        pairs = zip(paths, results, strict=True)
        return [meshes.specs_like(arguments[path][0], each) for path, each in pairs]

    results = meshes.with_auto_axes(run, specs_of, grouped, shared)
    return dict(zip(paths, results, strict=True))


def _kind(arrays: Arguments) -> Hashable:
    """Equal for leaves that can be stacked without moving between devices."""
    flat, structure = jax.tree.flatten(arrays)
    spec = meshes.explicit_spec(flat[0])
    if spec is not None and linalg.is_square(flat[0]):
        # A square matrix has to move whichever of its two axes is sharded.
        spec = *spec[:-2], any(spec[-2:])
    return structure, spec, *((array.shape, array.dtype) for array in flat)


def _bytes(arrays: Arguments) -> int:
    point = arrays[0]
    return point.size * linalg.working_dtype(point.dtype).itemsize


def _chunks(
    group: list[Arguments], most_bytes: int, owned: bool
) -> list[list[Arguments]]:
    """Cuts a group into chunks of about equal length."""
    count = math.ceil(len(group) * _bytes(group[0]) / most_bytes)
    length = math.ceil(len(group) / count)
    if owned:
        length = owners.chunk_length(group[0][0], length)
    return [group[start : start + length] for start in range(0, len(group), length)]


def _is_stacked(chunk: list[Arguments], owned: bool) -> bool:
    return owned or len(chunk) > 1


# Under `jit`, chunks of one shape are traced once.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_chunk(
    function: Function, owned: bool, shared: PyTree, chunk: list[Arguments]
) -> PyTree:
    if not _is_stacked(chunk, owned):
        return function(shared, *chunk)
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *chunk)
    return owners.run(function, shared, stacked) if owned else function(shared, stacked)


@functools.partial(jax.jit, static_argnums=2)
def _unstack(stacked: PyTree, chunk: list[Arguments], owned: bool) -> list[PyTree]:
    if not _is_stacked(chunk, owned):
        return [stacked]
    return [
        _take(stacked, xla.runtime_index(index), arrays[0])
        for index, arrays in enumerate(chunk)
    ]


@jax.jit
def _take(stacked: PyTree, index: Array, point: Array) -> PyTree:
    def take(array: Array) -> Array:
        taken = jax.lax.dynamic_index_in_dim(
            array, index, keepdims=False, allow_negative_indices=False
        )
        return xla.sharded_like(taken, point, index < 0)

    return jax.tree.map(take, stacked)
