"""For each primitive, how far its result moves when its operands do.

A rule is called with the graph, the operation and its operands, which are values or
constant arrays. To support another primitive, add a row to `RULES`. An entrywise
function gets its row in `slopes.RULES` instead.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stiefax._certify import norms, slopes
from stiefax._certify.graph import Entries, Graph, Terms
from stiefax._certify.program import Operation, Variable
from stiefax._certify.values import Comparison, Value, refusal

_PRODUCT = "both of its factors depend on the input, as in layer norm or attention"
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}


def entries_of(graph: Graph, operand: Any) -> Entries:
    if isinstance(operand, Value):
        return operand.entries(graph)
    return graph.constants(np.shape(operand))


def _broadcast(graph: Graph, operation: Operation, operand: Any) -> Entries:
    return np.broadcast_to(entries_of(graph, operand), operation.results[0].shape)


def _identity(graph: Graph, operation: Operation, operand: Any) -> Any:
    return operand


def _move(data: slice) -> Callable[..., Any]:
    """For a primitive that copies entries from these operands, by constant indices."""

    def rule(graph: Graph, operation: Operation, *given: Any) -> list[Value]:
        operands, pool, size = list(given), [], 0
        for index in range(len(operands))[data]:
            entries = entries_of(graph, operands[index])
            places = np.arange(size, size + entries.size, dtype=np.int32)
            operands[index], size = places.reshape(entries.shape), size + entries.size
            pool.append(entries.ravel())
        # The primitive itself moves the places, so no rule has to repeat its logic.
        fill = {"fill_value": size} if "fill_value" in operation.equation.params else {}
        joined = np.concatenate([*pool, graph.constants((1,))])
        with jax.enable_x64():
            moved = operation.apply(*operands, **fill)
        return [Value(joined[np.asarray(places)]) for places in moved]

    return rule


def _linear(
    graph: Graph, operation: Operation, operand: Value, norm: float, counted: Any = None
) -> Value:
    """A linear map of one operand, whose norm is measured on the `counted` entries."""
    entries = operand.entries(graph)
    counted = entries if counted is None else counted

    def function(x: Any) -> Any:
        operands = (x if isinstance(y, Variable) else y for y in operation.operands)
        return operation.in_float64(*operands)[0].ravel()

    def transpose(rows: np.ndarray) -> Terms:
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            transposed = jax.linear_transpose(function, np.zeros(entries.shape))
            return [(entries, np.asarray(jax.vmap(transposed)(rows)[0]))]

    shape = operation.results[0].shape
    return Value(graph.add(shape, lambda w: [(counted, w.max() * norm**2)], transpose))


def nonlinear(
    graph: Graph, operation: Operation, operand: Value, bound: float
) -> Value:
    """A function of one operand, with this Lipschitz constant."""
    entries, shape = operand.entries(graph), operation.results[0].shape
    return Value(graph.add(shape, lambda w: [(entries, w.max() * bound**2)]))


def _product(graph: Graph, operation: Operation, left: Any, right: Any) -> Value:
    if isinstance(left, Value) and isinstance(right, Value):
        raise refusal(operation, _PRODUCT)
    side = int(isinstance(left, Value))
    matrix = np.asarray((left, right)[side], np.float64)
    summed, batch = (x[side] for x in operation.equation.params["dimension_numbers"])
    matrix = np.moveaxis(matrix, [*batch, *summed], range(len(batch) + len(summed)))
    depth = math.prod(matrix.shape[len(batch) :][: len(summed)])
    matrices = matrix.reshape(*matrix.shape[: len(batch)], depth, -1)
    return _linear(graph, operation, (right, left)[side], norms.of_matrices(matrices))


def _convolution(graph: Graph, operation: Operation, image: Any, kernel: Any) -> Value:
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
    norm = norms.of_circular_convolution(
        kernel, strides, params["rhs_dilation"], periods
    )
    return _linear(graph, operation, image, norm, counted)


def _windows(operation: Operation) -> tuple[int, int]:
    """The entries in a window, and the most windows that an entry lies in."""
    params = operation.equation.params
    sizes, strides = params["window_dimensions"], params["window_strides"]
    reaches = zip(sizes, strides, params["window_dilation"], strict=True)
    overlaps = (
        math.ceil(size * math.gcd(gap, step) / step) for size, step, gap in reaches
    )
    return math.prod(sizes), math.prod(overlaps)


def _sum_pool(graph: Graph, operation: Operation, operand: Value) -> Value:
    return _linear(graph, operation, operand, math.sqrt(math.prod(_windows(operation))))


def _extreme_pool(graph: Graph, operation: Operation, operand: Value) -> Value:
    return nonlinear(graph, operation, operand, math.sqrt(_windows(operation)[1]))


def _sum_along_axes(graph: Graph, operation: Operation, operand: Value) -> Value:
    terms = math.prod(operand.base.shape[x] for x in operation.equation.params["axes"])
    return _linear(graph, operation, operand, math.sqrt(terms))


def _order_statistic(graph: Graph, operation: Operation, *operands: Any) -> Value:
    if len(operands) > 1:
        raise refusal(operation, "it sorts one array by another, which jumps at a tie")
    return nonlinear(graph, operation, operands[0], 1.0)


def _sum(graph: Graph, operation: Operation, left: Entries, right: Entries) -> Value:
    """Uses (a + b)² ≤ a²/t + b²/(1 − t). The best t gives the sum of the two bounds."""
    both = (left >= 0) & (right >= 0)
    first, second = graph.bound(left[both]), graph.bound(right[both])
    share = first / (first + second) if 0 < min(first, second) < math.inf else 0.5
    # Where one term is constant, as under a mask, the other passes unchanged.
    factors = [np.where(both.ravel(), 1 / max(x, 1e-12), 1) for x in (share, 1 - share)]
    sign = -1 if operation.name == "sub" else 1
    entries = graph.add(
        left.shape,
        lambda weights: [(left, weights * factors[0]), (right, weights * factors[1])],
        lambda rows: [(left, rows), (right, sign * rows)],
    )
    graph.remember_bound(entries)
    return Value(entries)


def _extreme(graph: Graph, left: Entries, right: Entries, is_maximum: bool) -> Value:
    """A pair's maximum and minimum share a node, since sorting is 1-Lipschitz."""
    key = frozenset([left.tobytes(), right.tobytes()])
    if key not in graph.sorted_pairs:
        graph.sorted_pairs[key] = graph.add(
            (2, left.size),
            lambda w: [(x, w.reshape(2, -1).max(0)) for x in (left, right)],
        )
    return Value(graph.sorted_pairs[key][int(is_maximum)].reshape(left.shape))


def _function_of_one(operation: Operation, name: str, operands: Any) -> Value | None:
    """The next step of an entrywise function, if all operands come from one base."""
    bases = [operand.base for operand in operands if isinstance(operand, Value)]
    if bases[0].shape != operation.results[0].shape:
        return None
    if not all(x is bases[0] or np.array_equal(x, bases[0]) for x in bases):
        return None
    operands = [x if isinstance(x, Value) else np.asarray(x, float) for x in operands]
    return Value(
        bases[0], slopes.Step(name, operands, operation.equation.params), operation
    )


def _entrywise(
    graph: Graph, operation: Operation, *operands: Any, name: str = ""
) -> Value:
    name = name or operation.name
    if value := _function_of_one(operation, name, operands):
        return value
    spread = [
        Value(_broadcast(graph, operation, x)) if isinstance(x, Value) else x
        for x in operands
    ]
    if value := _function_of_one(operation, name, spread):
        return value
    left, right = (value.base for value in spread)
    if name in ("max", "min"):
        return _extreme(graph, left, right, name == "max")
    if name in ("add", "sub"):
        return _sum(graph, operation, left, right)
    raise refusal(operation, _PRODUCT)


def _clamp(graph: Graph, operation: Operation, low: Any, x: Any, high: Any) -> Value:
    if not isinstance(x, Value):
        raise refusal(operation, "only its limits depend on the input")
    raised = _entrywise(graph, operation, x, low, name="max")
    return _entrywise(graph, operation, raised, high, name="min")


def _compare(graph: Graph, operation: Operation, left: Any, right: Any) -> Any:
    compare, shape = slopes.COMPARISONS[operation.name], operation.results[0].shape
    # These are JAX's tests for NaN and for infinity, which no real number is.
    if left is right:
        return np.full(shape, compare(0, 0))
    if isinstance(right, np.ndarray) and np.isinf(right).all():
        return np.full(shape, compare(0, right))
    return Comparison(operation, left, right)


def _is_same(left: Any, right: Any) -> bool:
    plain = all(isinstance(x, Value) and x.step is None for x in (left, right))
    return left is right or (plain and np.array_equal(left.base, right.base))


def _choose(graph: Graph, operation: Operation, which: Any, *cases: Any) -> Any:
    if not isinstance(which, Comparison):
        if np.all(which == which.flat[0]):
            return cases[int(which.flat[0])]
        return Value(np.choose(which, [entries_of(graph, case) for case in cases]))
    name, left, right = which.operation.name, which.left, which.right
    if not isinstance(left, Value):
        name, left, right = _MIRRORED[name], right, left
    no, yes = cases
    if name not in ("eq", "ne"):
        for extreme, first, second in (("max", yes, no), ("min", no, yes)):
            first, second = (first, second) if name[0] == "g" else (second, first)
            if _is_same(first, left) and _is_same(second, right):
                return _entrywise(graph, operation, left, right, name=extreme)
    if not isinstance(right, Value) and (
        value := _function_of_one(operation, name, [left, right, no, yes])
    ):
        return value
    raise refusal(
        operation, "it chooses by the input, and may jump where the choice does"
    )


def _convert(graph: Graph, operation: Operation, operand: Any) -> Any:
    if not jnp.issubdtype(operation.results[0].dtype, jnp.floating):
        raise refusal(operation, "its result is not a real number")
    if isinstance(operand, Comparison):
        return _choose(graph, operation, operand, np.zeros(()), np.ones(()))
    return operand


_ALL, _FIRST = slice(None), slice(1)
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(slopes.RULES, _entrywise),
    **dict.fromkeys(slopes.COMPARISONS, _compare),
    "add_any": functools.partial(_entrywise, name="add"),
    "clamp": _clamp,
    "select_n": _choose,
    "convert_element_type": _convert,
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "reduce_sum": _sum_along_axes,
    "reduce_max": _order_statistic,
    "reduce_min": _order_statistic,
    "sort": _order_statistic,
    "reduce_window_sum": _sum_pool,
    "reduce_window_max": _extreme_pool,
    "reduce_window_min": _extreme_pool,
    "broadcast_in_dim": _move(_FIRST),
    "concatenate": _move(_ALL),
    "dynamic_slice": _move(_FIRST),
    "dynamic_update_slice": _move(slice(2)),
    "gather": _move(_FIRST),
    "pad": _move(_ALL),
    "reshape": _move(_FIRST),
    "rev": _move(_ALL),
    "scatter": _move(slice(None, None, 2)),
    "slice": _move(_ALL),
    "split": _move(_ALL),
    "squeeze": _move(_ALL),
    "stack": _move(_ALL),
    "tile": _move(_ALL),
    "transpose": _move(_ALL),
    "unstack": _move(_ALL),
    "copy": _identity,
    "name": _identity,
    "sharding_constraint": _identity,
    "stop_gradient": _identity,
}
