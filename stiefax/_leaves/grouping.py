"""Runs a function of one leaf's arrays on all leaves, in a form that suits the device.

Leaves of one shape are copied into a stack and stepped as a batch. Leaf by leaf, a
model would compile slowly, and a GPU's host would wait for the loops of every leaf. But
one stack of everything needs scratch of several models. So the leaves are cut into
chunks, which are made to run one after another.

- On one device, small leaves of one width share a stack, padded with rows of zeros.
- An accelerator gets a few large chunks.
- A CPU gets more and smaller ones, which reuse the same memory.
- On a mesh, each device steps whole matrices of a chunk: see `owners`.
"""

import collections
import functools
import itertools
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
# The share of a whole chunk that padding may add to a stack, to save compiling another.
# That is 3% of a large tree for each stack. It is a judgement, and was not tuned.
_PADDING = 1 / 8


def map_leaves(
    function: Function, shared: PyTree, arguments: Mapping[str, Arguments]
) -> dict[str, PyTree]:
    """`function(shared, arrays)` for each path, sharded as the first of its arrays."""
    tree_bytes = sum(map(_bytes, arguments.values()))
    chunk_bytes = max(tree_bytes // _CHUNKS, _LEAST_CHUNK_BYTES)
    groups = _groups(arguments, chunk_bytes, _PADDING * chunk_bytes)
    paths = [path for group in groups for path in group]
    grouped = [[arguments[path] for path in group] for group in groups]
    # Explicit shardings must be read here, since `with_auto_axes` hides them.
    use_owners = [owners.are_worthwhile(group[0][0], len(group)) for group in grouped]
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
        # Each further group takes a chunk of its own anyway.
        cpu_chunks = max(_MOST_CPU_CHUNKS + 1 - len(groups), 1)
        cpu_bytes = max(_CPU_CHUNK_BYTES, tree_bytes // cpu_chunks)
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


def map_leaf_shaped(
    function: Callable[[Array], Array], tree: PyTree, point: Array
) -> PyTree:
    """Maps the arrays that hold matrices, and not those with a number for each."""
    return jax.tree.map(lambda x: function(x) if x.ndim == point.ndim else x, tree)


def _groups(
    arguments: Mapping[str, Arguments], most_bytes: int, most_padding: float
) -> list[list[str]]:
    """The paths of leaves that share a stack. Shapes mix only within one chunk."""

    def fit_together(paths: list[str]) -> bool:
        sizes = [_bytes(arguments[path]) for path in paths]
        stack = len(sizes) * max(sizes)
        return stack <= min(most_bytes, sum(sizes) + most_padding)

    kinds = collections.defaultdict(list)
    for path, arrays in arguments.items():
        kinds[_kind(arrays)].append(path)
    groups: list[list[str]] = []
    for paths in kinds.values():
        paths.sort(key=lambda x: (-arguments[x][0].size, arguments[x][0].shape))
        shapes = itertools.groupby(paths, lambda x: arguments[x][0].shape)
        for index, (_, found) in enumerate(shapes):
            equals = list(found)
            if index and fit_together(groups[-1] + equals):
                groups[-1] += equals
            else:
                groups.append(equals)
    return groups


def _kind(arrays: Arguments) -> Hashable:
    """Equal for leaves that can be stacked without moving between devices."""
    flat, structure = jax.tree.flatten(arrays)
    point, spec = flat[0], meshes.explicit_spec(flat[0])
    shape: Hashable = point.shape
    if spec is None and xla.device_count(point) == 1:
        # A square matrix is not padded, since it has formulas of its own.
        shape = point.shape[:-2], min(point.shape[-2:]), linalg.is_square(point)
    elif spec is not None and linalg.is_square(point):
        # A square matrix has to move whichever of its two axes is sharded.
        spec = *spec[:-2], any(spec[-2:])
    return structure, spec, shape, *(array.dtype for array in flat)


def _bytes(arrays: Arguments) -> int:
    point = arrays[0]
    return point.size * linalg.working_dtype(point.dtype).itemsize


def _chunks(
    group: list[Arguments], most_bytes: int, owned: bool
) -> list[list[Arguments]]:
    """Cuts a group into chunks of about equal length."""
    count = math.ceil(len(group) * _bytes(group[0]) / most_bytes)
    # Chunks of one length share their kernels, which is worth one more chunk.
    if len(group) % count and not len(group) % (count + 1):
        count += 1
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
    first = chunk[0][0]
    shape = first.shape
    if any(arrays[0].shape != shape for arrays in chunk):
        shape = *shape[:-2], max(shape[-2:]), min(shape[-2:])
    fitted = map_leaf_shaped(functools.partial(_fitted, shape=shape), chunk, first)
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *fitted)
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
        if taken.ndim == point.ndim:
            taken = _fitted(taken, point.shape)
        return xla.sharded_like(taken, point, index < 0)

    return jax.tree.map(take, stacked)


def _fitted(matrices: Array, shape: tuple[int, ...]) -> Array:
    """Transposes the matrices, and adds or removes zeros, to give them this shape."""
    if matrices.shape == shape:
        return matrices
    if (matrices.shape[-2] < matrices.shape[-1]) != (shape[-2] < shape[-1]):
        matrices = matrices.mT
    sizes = zip(shape, matrices.shape, strict=True)
    widths = [(0, wanted - size, 0) for wanted, size in sizes]
    return jax.lax.pad(matrices, jnp.zeros((), matrices.dtype), widths)
