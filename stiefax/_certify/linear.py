"""The rules for linear maps: products, convolutions and sums."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from stiefax._certify import norms
from stiefax._certify.graph import Entries, Graph, Rows, Terms
from stiefax._certify.program import Operation, Variable, in_float64
from stiefax._certify.values import Scaling, Value, entries_of, refusal

TWO_FACTORS = "both of its factors depend on the input, as in layer norm or attention"
# Coefficients are pulled back through a map while they fill 256 MiB at most.
_MOST_COEFFICIENTS = 2**25
# The algorithms of a product that keep float32's digits, or nearly so.
_EXACT = (
    "DEFAULT F32_F32_F32 F64_F64_F64 BF16_BF16_F32_X6 BF16_BF16_F32_X9 TF32_TF32_F32_X3"
)


class _Sums(NamedTuple):
    """The origin of a node whose entries are the sums of these rows."""

    terms: Entries


class _Convolved(NamedTuple):
    """The origin of a node that holds all outputs of a convolution without a stride.

    Attributes:
      image: its input.
      arguments: those of `norms.of_circular_convolution`, but for the periods.
      periods: in pixels of the input.
      lengths: of the input.
      coordinates: of each entry: its example, its channel and its pixel. A sum of
        padding alone has −1.
    """

    image: Entries
    arguments: tuple[np.ndarray, Sequence[int], Sequence[int]]
    periods: Sequence[int]
    lengths: Sequence[int]
    coordinates: np.ndarray


def _linear(
    graph: Graph,
    operation: Operation,
    operand: Value,
    norm: float,
    counted: Any = None,
    origin: Any = None,
    matrix: np.ndarray | None = None,
) -> Value:
    """A linear map of one operand, whose norm is measured on the `counted` entries."""
    entries, shape = operand.entries(graph), operation.results[0].shape
    counted = entries if counted is None else counted

    def function(x: Any) -> Any:
        operands = (x if isinstance(y, Variable) else y for y in operation.operands)
        return operation.in_float64(*operands)[0].ravel()

    def transpose(rows: Rows) -> Terms | None:
        if matrix is not None and rows.shape[0] * entries.size <= max(
            matrix.size, _MOST_COEFFICIENTS
        ):
            return [(entries, rows @ matrix.T)]
        if rows.shape[0] * max(rows.shape[1], entries.size) > _MOST_COEFFICIENTS:
            return None
        rows = rows.toarray() if scipy.sparse.issparse(rows) else rows
        with in_float64():
            transposed = jax.linear_transpose(function, np.zeros(entries.shape))
            found = np.asarray(jax.vmap(transposed)(rows)[0])
        return [(entries, found.reshape(len(rows), -1))]

    return Value(
        graph.add(shape, lambda w: [(counted, w.max() * norm**2)], transpose, origin)
    )


def product(graph: Graph, operation: Operation, left: Any, right: Any) -> Value:
    if isinstance(left, Value) and isinstance(right, Value):
        raise refusal(operation, TWO_FACTORS)
    precision = operation.equation.params["precision"]
    is_algorithm = isinstance(
        precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset
    )
    if is_algorithm and getattr(precision, "name", "") not in _EXACT.split():
        raise refusal(operation, f"its algorithm, {precision}, is below float32")
    side = int(isinstance(left, Value))
    matrix, operand = np.asarray((left, right)[side], np.float64), (right, left)[side]
    summed, batch = (x[side] for x in operation.equation.params["dimension_numbers"])
    matrix = np.moveaxis(matrix, [*batch, *summed], range(len(batch) + len(summed)))
    depth = math.prod(matrix.shape[len(batch) :][: len(summed)])
    matrices = matrix.reshape(*matrix.shape[: len(batch)], depth, -1)
    # A head of many classes is one vector's product, which sparse rows can pass.
    is_plain = not batch and len(summed) == 1 and operand.base.size == depth
    norm = norms.of_matrices(matrices)
    return _linear(
        graph, operation, operand, norm, matrix=matrices if is_plain else None
    )


def convolution(graph: Graph, operation: Operation, image: Any, kernel: Any) -> Value:
    params = operation.equation.params
    if isinstance(kernel, Value) or params["batch_group_count"] != 1:
        raise refusal(operation, "its kernel depends on the input or on the example")
    image_axes, kernel_axes, output_axes = params["dimension_numbers"]
    kernel = np.asarray(kernel, np.float64).transpose(
        *kernel_axes[2:], *kernel_axes[1::-1]
    )
    groups = params["feature_group_count"]
    kernel = kernel.reshape(*kernel.shape[:-1], groups, -1).swapaxes(-3, -2)
    strides, spreads = params["window_strides"], params["lhs_dilation"]
    if max(strides, default=1) == 1 < max(spreads, default=1):
        # A transposed convolution has the norm of the strided one that it transposes.
        kernel, strides = kernel.mT, spreads

    # A convolution is a part of a circular one whose period holds the padded image. If
    # the image was padded by wrapping, then one period of it is all that it holds.
    counted, periods = image.entries(graph), []
    for index, (axis, stride) in enumerate(zip(image_axes[2:], strides, strict=True)):
        padding, length = params["padding"][index], counted.shape[axis]
        period = stride * operation.results[0].shape[output_axes[2 + index]]
        rows = np.moveaxis(counted, axis, 0)
        is_plain = not any(padding) and max(spreads) == 1 and length >= period
        if is_plain and np.array_equal(rows[period:], rows[: length - period]):
            counted = np.moveaxis(rows[:period], 0, axis)
        else:
            period = length * spreads[index] + sum(max(each, 0) for each in padding)
        periods.append(math.ceil(period / stride))
    arguments, origin = (kernel, strides, params["rhs_dilation"]), None
    spans = np.multiply(np.subtract(kernel.shape[:-3], 1), params["rhs_dilation"])
    is_whole = np.all(np.reshape(params["padding"], (-1, 2)) >= spans[:, None])
    if is_whole and max(params["window_strides"], default=2) == 1 and spans.any():
        places = np.indices(operation.results[0].shape, np.int32)[list(output_axes)]
        lengths = [image.base.shape[axis] for axis in image_axes[2:]]
        coordinates = places.reshape(len(places), -1).T
        origin = _Convolved(
            image.entries(graph), arguments, periods, lengths, coordinates
        )
    norm = norms.of_circular_convolution(*arguments, periods)
    return _linear(graph, operation, image, norm, counted, origin)


def windows(operation: Operation) -> tuple[int, int]:
    """The entries in a window, and the most windows that an entry lies in."""
    params = operation.equation.params
    sizes, strides = params["window_dimensions"], params["window_strides"]
    reaches = zip(sizes, strides, params["window_dilation"], strict=True)
    overlaps = (
        math.ceil(size * math.gcd(gap, step) / step) for size, step, gap in reaches
    )
    return math.prod(sizes), math.prod(overlaps)


def sum_pool(graph: Graph, operation: Operation, operand: Value) -> Value:
    return _linear(graph, operation, operand, math.sqrt(math.prod(windows(operation))))


def sum_along_axes(graph: Graph, operation: Operation, operand: Value) -> Value:
    entries, axes = operand.entries(graph), operation.equation.params["axes"]
    terms = np.moveaxis(entries, axes, range(-len(axes), 0))
    terms = terms.reshape(math.prod(operation.results[0].shape), -1)
    if (wrapped := _wrapped_round(graph, terms)) is not None:
        norm = norms.of_circular_convolution(*wrapped.arguments, wrapped.periods)
        sums = _linear(graph, operation, operand, norm, wrapped.image, wrapped).base
        is_padding = (terms < 0).all(axis=1).reshape(sums.shape)
        return Value(np.where(is_padding, graph.constants(sums.shape), sums))
    return _linear(
        graph, operation, operand, terms.shape[1] ** 0.5, origin=_Sums(terms)
    )


def _wrapped_round(graph: Graph, terms: Entries) -> _Convolved | None:
    """The circular convolution that these sums make of a whole one, if they do.

    They must add all the outputs that lie a period apart along one axis, and no others.
    """
    is_term = terms >= 0
    origin, places = graph.origin(terms[is_term])
    if not isinstance(origin, _Convolved):
        return None
    if not np.array_equal(
        np.sort(places), np.flatnonzero(origin.coordinates[:, 0] >= 0)
    ):
        return None
    sums = np.nonzero(is_term)[0]
    for axis, length in enumerate(origin.lengths):
        wrapped = origin.coordinates[places]
        wrapped[:, 2 + axis] %= length * origin.arguments[1][axis]
        of_sums = np.full((len(terms), wrapped.shape[1]), -1)
        of_sums[sums] = wrapped
        is_whole = len(np.unique(wrapped, axis=0)) == len(np.unique(sums))
        if is_whole and np.array_equal(of_sums[sums], wrapped):
            periods = [*origin.periods[:axis], length, *origin.periods[axis + 1 :]]
            return origin._replace(periods=periods, coordinates=of_sums)
    return None


def scattered_sum(
    graph: Graph, operation: Operation, target: Any, indices: Any, updates: Any
) -> Value:
    """What the transpose of a gather is made of."""
    before, shape = entries_of(graph, target), operation.results[0].shape
    if not isinstance(updates, Value):
        return sum_of_two(graph, before, graph.constants(shape), 1)
    zeros = np.zeros(shape, operation.results[0].dtype)
    counts = operation.apply(zeros, indices, np.ones(updates.base.shape, zeros.dtype))[
        0
    ]
    alone = operation._replace(operands=[zeros, indices, operation.operands[2]])
    added = _linear(graph, alone, updates, math.sqrt(np.max(counts)))
    return sum_of_two(graph, before, added.base, 1)


def sum_of_two(graph: Graph, left: Entries, right: Entries, sign: int) -> Value:
    """Uses (a + b)² ≤ a²/t + b²/(1 − t). The best t gives the sum of the two bounds."""

    def transpose(rows: Rows) -> Terms:
        return [(left, rows), (right, sign * rows)]

    if (norm := _norm_of_centring(graph, left, right, sign)) is not None:
        return Value(
            graph.add(left.shape, lambda w: [(left, w.max() * norm**2)], transpose)
        )
    both = (left >= 0) & (right >= 0)
    first, second = graph.bound(left[both]), graph.bound(right[both])
    share = first / (first + second) if 0 < min(first, second) < math.inf else 0.5
    # Where one term is constant, as under a mask, the other passes unchanged.
    factors = [np.where(both.ravel(), 1 / max(x, 1e-12), 1) for x in (share, 1 - share)]
    entries = graph.add(
        left.shape,
        lambda w: [(left, w * factors[0]), (right, w * factors[1])],
        transpose,
    )
    graph.remember_bound(entries)
    return Value(entries)


def _norm_of_centring(
    graph: Graph, left: Entries, right: Entries, sign: int
) -> float | None:
    """The norm of I + c·11ᵀ, if each group of `left` gets c times its own sum added."""
    gains = np.full(right.size, float(sign))
    origin, places = graph.origin(right.ravel())
    if isinstance(origin, Scaling):
        gains *= origin.gains[places]
        origin, places = graph.origin(origin.base[places])
    if not isinstance(origin, _Sums) or origin.terms.size != left.size:
        return None
    order, (count, size) = np.argsort(places, kind="stable"), origin.terms.shape
    groups = np.sort(left.ravel()[order].reshape(count, size))
    is_each_once = np.array_equal(places[order], np.repeat(np.arange(count), size))
    if (
        is_each_once
        and np.ptp(gains) == 0
        and np.array_equal(groups, np.sort(origin.terms))
    ):
        return max(1, abs(1 + gains[0] * size))
    return None
