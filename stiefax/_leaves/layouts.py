"""How a leaf is read as a batch of matrices, and written back."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from stiefax._base import checks, leaf_checks, linalg, trees, xla
from stiefax._leaves import meshes

Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says which axes of a leaf are a matrix's columns, and which are a batch.

    The remaining axes are the rows. A matrix with fewer rows than columns gets
    orthonormal rows.

    Attributes:
      columns: the axis or axes that are merged into the columns. With `()`, each
        entry of the batch is a vector, whose length is `scale`.
      batch: the axis or axes along which the matrices are independent.
      scale: the leaf is this number times orthonormal matrices. `"rms"` stands for
        √(columns/rows), with which a layer's output has at most its input's RMS.
      determinant: `1` asks for rotations, which are real and square. `orthonormalize`,
        the initialisers and `minimize` then give that sign, and the optimisers keep it.
      blocks: cuts the columns into this many equal consecutive blocks, each of which
        is a matrix of its own, as the parts of a fused query, key and value are.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> query = jnp.ones((16, 2, 4))  # features, heads, features of a head
      >>> query = stiefax.orthonormalize(query, stiefax.Layout(columns=(-2, -1)))
      >>> print(stiefax.orthogonality_error(query.reshape(16, 8)) < 1e-5)
      True
    """

    columns: int | Sequence[int] = -1
    batch: int | Sequence[int] = ()
    scale: float | Literal["rms"] = 1.0
    determinant: Literal[1] | None = None
    blocks: int = 1

    def __post_init__(self) -> None:
        checks.scale(self.scale)
        if not checks.is_count(self.blocks):
            raise ValueError(
                f"Layout got blocks={self.blocks!r}. Give a whole number of at least 1."
            )
        if self.determinant not in (None, 1):
            raise ValueError(
                f"Layout got determinant={self.determinant!r}. Give 1 for rotations, "
                "or None for either sign."
            )
        for name in ("columns", "batch"):
            value = getattr(self, name)
            if not all(isinstance(axis, numbers.Integral) for axis in _axes(value)):
                raise ValueError(
                    f"Layout got {name}={value!r}. Give an axis, or a tuple of axes."
                )
            if isinstance(value, list | range):
                object.__setattr__(self, name, tuple(value))


LayoutLike = (
    bool | Literal["conv", "stack", "sphere", "unit_columns", "unit_rows"] | Layout
)
MATRIX_NAMES = "conv", "stack"
# These read a leaf as unit vectors, which are orthonormal matrices of one column.
VECTOR_NAMES = "sphere", "unit_columns", "unit_rows"
CHOICES = 'True, "conv", "stack", "sphere", "unit_columns", "unit_rows" or Layout(...)'


def _axes(value: Any) -> Axes:
    return tuple(value) if isinstance(value, list | tuple | range) else (value,)


class ResolvedLayout(NamedTuple):
    """A layout applied to a leaf's shape."""

    shape: Axes
    batch: Axes
    rows: Axes
    columns: Axes
    scale: float = 1.0
    is_rotation: bool = False
    blocks: int = 1

    @property
    def order(self) -> Axes:
        return self.batch + self.rows + self.columns

    @property
    def groups(self) -> tuple[Axes, ...]:
        """The leaf's axes that make up each axis of the matrices.

        The blocks are the batch's last axis, which has none of the leaf's to itself.
        """
        blocks = [()] * (self.blocks > 1)
        return (*((axis,) for axis in self.batch), *blocks, self.rows, self.columns)

    @property
    def matrix_shape(self) -> Axes:
        *batch, rows, columns = (
            math.prod(self.shape[axis] for axis in group) for group in self.groups
        )
        if self.blocks > 1:
            batch[-1] = self.blocks
        return *batch, rows, columns // self.blocks

    @property
    def signature(self) -> str:
        """The layout as text. It is a key in checkpoints, so its form is fixed."""
        axes = " ".join(
            f"{name}={','.join(map(str, getattr(self, name)))}"
            for name in ("batch", "rows", "columns")
        )
        scale = f" scale={self.scale:.7g}" * (self.scale != 1)
        return axes + scale + f" blocks={self.blocks}" * (self.blocks > 1)

    @property
    def constructor(self) -> str:
        """The call of `Layout` that gives this, for error messages."""
        return self._call(self.columns or "()")

    @property
    def stored_constructor(self) -> str:
        """The form that a stored `Solution` holds, which omits empty columns."""
        return self._call(self.columns)

    def _call(self, columns: Axes | str) -> str:
        scale = "" if self.scale == 1 else f"{self.scale:.7g}"
        given: dict[str, Any] = {
            "columns": columns,
            "batch": self.batch,
            "scale": scale,
        }
        given["determinant"] = "1" * self.is_rotation
        given["blocks"] = self.blocks > 1 and self.blocks
        arguments = (f"{name}={value}" for name, value in given.items() if value)
        return f"Layout({', '.join(arguments)})"

    def describe(self) -> str:
        *batch, rows, columns = self.matrix_shape
        count = f"{math.prod(batch)} of " if batch else ""
        scale = "" if self.scale == 1 else f" times {self.scale:.4g}"
        return f"{count}{rows}x{columns}{' rotation' * self.is_rotation}{scale}"

    def rescale(self, array: Array, power: int) -> Array:
        """Multiplies by a power of the scale, rounding once to the array's dtype."""
        if self.scale**power == 1:
            return array
        array = jnp.asarray(array)
        return (linalg.widen(array) * self.scale**power).astype(array.dtype)

    def to_update(self, change: Array, leaf: Array) -> Array:
        """The leaf's update, from the change of its matrices."""
        change = self.to_leaf(change, leaf)
        if self.scale == 1:
            return change
        # Dividing the leaf by its scale rounded it, and the change leads from that
        # rounded value. The update has to make up for the difference.
        lost = linalg.widen(leaf) - self.scale * linalg.widen(self.rescale(leaf, -1))
        lost = jnp.where(change == 0, 0, lost).astype(
            linalg.working_dtype(change.dtype)
        )
        return (self.scale * linalg.widen(change) - lost).astype(change.dtype)

    def arranged(self, leaf: Any) -> Any:
        """The matrices of a JAX or a NumPy array, with no regard for sharding."""
        if self.blocks == 1:
            return leaf.transpose(self.order).reshape(self.matrix_shape)
        *batch, blocks, rows, columns = self.matrix_shape
        cut = leaf.transpose(self.order).reshape(*batch, rows, blocks, columns)
        return cut.swapaxes(-3, -2)

    def to_matrices(self, leaf: Array) -> Array:
        if self._is_plain():
            return leaf
        spec = meshes.explicit_spec(leaf) or (None,) * len(self.shape)
        merged = [meshes.merge(spec[axis] for axis in group) for group in self.groups]
        if self.matrix_shape[-1] % meshes.shards(leaf, merged[-1]):
            # A block may have too few columns to be sharded as all of them were.
            merged[-1] = None
        return _to_matrices(leaf, self, tuple(merged))

    def to_leaf(self, matrices: Array, like: Array | None = None) -> Array:
        """The inverse of `to_matrices`, sharded as `like` is."""
        if self._is_plain():
            return matrices
        spec = None if like is None else meshes.explicit_spec(like)
        return _to_leaf(matrices, self, spec or ())

    def _is_plain(self) -> bool:
        return self.groups == tuple((axis,) for axis in range(len(self.shape)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _to_matrices(leaf: Array, layout: ResolvedLayout, spec: meshes.Spec) -> Array:
    # The step of unit vectors reads them several times, and would transpose each time.
    is_transposed = not layout.columns and layout.order != tuple(range(leaf.ndim))
    return meshes.with_auto_axes(
        functools.partial(xla.unfused, is_transposed, layout.arranged),
        lambda _: PartitionSpec(*spec),
        leaf,
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _to_leaf(matrices: Array, layout: ResolvedLayout, spec: meshes.Spec) -> Array:
    unmerged = [layout.shape[axis] for axis in layout.order]
    back = [layout.order.index(axis) for axis in range(len(layout.shape))]

    def restored(matrices: Array) -> Array:
        joined = matrices.swapaxes(-3, -2) if layout.blocks > 1 else matrices
        return joined.reshape(unmerged).transpose(back)

    return meshes.with_auto_axes(
        restored,
        lambda _: PartitionSpec(*spec),
        matrices,
    )


def is_layout(value: object) -> bool:
    return isinstance(value, bool | Layout) or (
        isinstance(value, str) and value in MATRIX_NAMES + VECTOR_NAMES
    )


def names_by_signature(leaf: Any) -> dict[str, str]:
    """The named layouts that fit a leaf, as a user would write each, by signature."""
    rank = jnp.ndim(leaf)
    names: list[Any] = [*VECTOR_NAMES[: 1 if rank > 2 else None] * (rank > 0)]
    names += [*MATRIX_NAMES * (rank > 1), *[True] * (rank == 2)]
    like = jax.ShapeDtypeStruct((1,) * rank, jnp.float32)
    return {
        resolve("", like, name).signature: repr(name).replace("'", '"')
        for name in names
    }


def require_layout(value: object) -> None:
    """For a function of one leaf, where `False` means nothing."""
    if value is False or not is_layout(value):
        raise ValueError(f"layout={value!r} is not a layout. Use {CHOICES}.")


def _readings(layout: LayoutLike, rank: int) -> dict[str, Any]:
    """What a layout for two axes could mean for more, as a user would write each."""
    stack = tuple(range(rank - 2))
    if layout is True:
        # A kernel that was scanned over layers has its heads last or first.
        return {'"conv"': "conv", '"stack"': "stack"} | {
            f"stiefax.Layout(batch=0, columns={last})": Layout(last, batch=0)
            for last in ((-2, -1), -1)
            if rank > 3
        }
    own, alone = (rank - 2, 0) if layout == "unit_rows" else (rank - 1, rank - 1)
    return {
        f"stiefax.Layout(batch={batch}, columns=())": Layout((), batch)
        for batch in ((*stack, own), alone)
    }


def resolve(path: str, leaf: Any, layout: LayoutLike) -> ResolvedLayout:
    """Applies a layout to a leaf, or says why it does not fit."""
    is_vector = layout in VECTOR_NAMES or getattr(layout, "columns", None) == ()
    leaf_checks.matrix_leaf(path, leaf, least_rank=1 if is_vector else 2)
    rank = len(leaf.shape)
    if rank > 2 and layout in (True, "unit_columns", "unit_rows"):
        offers = ", ".join(
            f"{written} for {resolve(path, leaf, reading).describe()}"
            for written, reading in _readings(layout, rank).items()
        )
        kind = "unit vectors" if is_vector else "a matrix"
        raise ValueError(
            f"{trees.describe(path, leaf)}, which can be read as {kind} in more "
            f"than one way. Give it a layout: {offers}, or another stiefax.Layout."
        )
    if layout in VECTOR_NAMES:
        axes = tuple(range(rank))
        batch = {"sphere": (), "unit_columns": axes[-1:], "unit_rows": axes[:1]}[layout]  # type: ignore[index]
        rows = tuple(axis for axis in axes if axis not in batch)
        return ResolvedLayout(tuple(leaf.shape), batch, rows, columns=())
    if not isinstance(layout, Layout):
        layout = Layout(batch=range(rank - 2) if layout == "stack" else ())

    columns, batch = _axes(layout.columns), _axes(layout.batch)
    named = {axis % rank for axis in columns + batch}
    if not all(-rank <= axis < rank for axis in columns + batch):
        problem = f"names an axis that it lacks. Use axes from {-rank} to {rank - 1}"
    elif len(named) < len(columns + batch):
        problem = "names an axis twice. Name each axis once"
    elif len(named) == rank:
        problem = "leaves no rows. Keep at least one axis for them"
    elif (count := math.prod(leaf.shape[axis] for axis in columns)) % layout.blocks:
        problem = (
            f"cannot cut {count} columns into {layout.blocks} equal blocks. Name the "
            "fused axis in columns, or keep parts of unequal widths in separate leaves"
        )
    else:
        resolved = ResolvedLayout(
            shape=tuple(leaf.shape),
            batch=tuple(axis % rank for axis in batch),
            rows=tuple(axis for axis in range(rank) if axis not in named),
            columns=tuple(axis % rank for axis in columns),
            blocks=int(layout.blocks),
        )
        height, width = resolved.matrix_shape[-2:]
        scale = math.sqrt(width / height) if layout.scale == "rms" else layout.scale
        is_rotation = layout.determinant == 1
        if not is_rotation or (height == width and leaf.dtype.kind != "c"):
            return resolved._replace(scale=float(scale), is_rotation=is_rotation)
        problem = "needs real square matrices for a rotation. Drop the determinant"
        if rank > 2 and leaf.shape[-2] == leaf.shape[-1] and leaf.dtype.kind != "c":
            stacked = 0 if rank == 3 else tuple(range(rank - 2))
            problem = (
                f"reads it as {resolved.describe()}, and a rotation is square. For a "
                "stack of rotations, write "
                f"stiefax.Layout(batch={stacked}, determinant=1)"
            )
    raise ValueError(f"{trees.describe(path, leaf)}, but {layout} {problem}.")
