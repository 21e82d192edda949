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

from stiefax._certify import linear, slopes
from stiefax._certify.graph import Entries, Graph
from stiefax._certify.program import Operation
from stiefax._certify.values import Comparison, Value, entries_of, nonlinear, refusal

_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge", "eq": "eq", "ne": "ne"}
_ALL, _FIRST = slice(None), slice(1)
# The primitives that copy entries by constant indices, and the operands that they copy.
MOVES = {
    **dict.fromkeys("broadcast_in_dim dynamic_slice gather reshape".split(), _FIRST),
    **dict.fromkeys("concatenate pad rev slice split squeeze stack".split(), _ALL),
    **dict.fromkeys("tile transpose unstack".split(), _ALL),
    "dynamic_update_slice": slice(2),
    "scatter": slice(None, None, 2),
}


def _broadcast(graph: Graph, operation: Operation, operand: Any) -> Entries:
    return np.broadcast_to(entries_of(graph, operand), operation.results[0].shape)


def _identity(graph: Graph, operation: Operation, operand: Any) -> Any:
    return operand


def _move(graph: Graph, operation: Operation, *given: Any) -> list[Value]:
    operands, pool, size = list(given), [], 0
    for index in range(len(operands))[MOVES[operation.name]]:
        entries = entries_of(graph, operands[index])
        places = np.arange(size, size + entries.size, dtype=np.int32)
        operands[index], size = places.reshape(entries.shape), size + entries.size
        pool.append(entries.ravel())
    # The primitive itself moves the places, so no rule has to repeat its logic.
    fill = {"fill_value": size} if "fill_value" in operation.equation.params else {}
    joined = np.concatenate([*pool, graph.constants((1,))])
    if operation.name == "reshape" and operation.equation.params["dimensions"] is None:
        # This is the commonest move, and needs no compiling.
        return [Value(joined[:-1].reshape(operation.results[0].shape))]
    with jax.enable_x64():
        moved = operation.apply(*operands, **fill)
    return [Value(joined[np.asarray(places)]) for places in moved]


def _extreme_pool(graph: Graph, operation: Operation, operand: Value) -> Value:
    return nonlinear(graph, operation, operand, math.sqrt(linear.windows(operation)[1]))


def _order_statistic(graph: Graph, operation: Operation, *operands: Any) -> Value:
    if len(operands) > 1:
        raise refusal(operation, "it sorts one array by another, which jumps at a tie")
    return nonlinear(graph, operation, operands[0], 1.0)


def _extreme(graph: Graph, left: Entries, right: Entries, is_maximum: bool) -> Value:
    """A pair's maximum and minimum share a node, since sorting is 1-Lipschitz."""
    unordered = np.sort(np.stack([left.ravel(), right.ravel()]), axis=0)
    pairs, places = np.unique(unordered, axis=1, return_inverse=True)
    if (key := pairs.tobytes()) not in graph.sorted_pairs:
        graph.sorted_pairs[key] = graph.add(
            pairs.shape, lambda w: [(x, w.reshape(2, -1).max(0)) for x in pairs]
        )
    return Value(graph.sorted_pairs[key][int(is_maximum), places].reshape(left.shape))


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
        return linear.sum_of_two(graph, left, right, 1 if name == "add" else -1)
    raise refusal(operation, linear.TWO_FACTORS)


def _clamp(graph: Graph, operation: Operation, low: Any, x: Any, high: Any) -> Value:
    if not isinstance(x, Value):
        raise refusal(operation, "only its limits depend on the input")
    raised = _entrywise(graph, operation, x, low, name="max")
    return _entrywise(graph, operation, raised, high, name="min")


def _compare(graph: Graph, operation: Operation, left: Any, right: Any) -> Any:
    compare, shape = slopes.COMPARISONS[operation.name], operation.results[0].shape
    tested, other = (left, right) if isinstance(left, Value) else (right, left)
    is_infinite = isinstance(other, np.ndarray) and np.isinf(other).all()
    if left is not right and not is_infinite:
        return Comparison(operation, left, right)
    # These are JAX's tests for NaN and for infinity. A value that has a bound is a real
    # number, which is neither. Any other value is refused here.
    tested.slopes()
    return np.full(shape, compare(*(0 if x is tested else x for x in (left, right))))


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


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(slopes.RULES, _entrywise),
    **dict.fromkeys(slopes.COMPARISONS, _compare),
    **dict.fromkeys(MOVES, _move),
    "add_any": functools.partial(_entrywise, name="add"),
    "clamp": _clamp,
    "select_n": _choose,
    "convert_element_type": _convert,
    "dot_general": linear.product,
    "conv_general_dilated": linear.convolution,
    "reduce_sum": linear.sum_along_axes,
    "reduce_window_sum": linear.sum_pool,
    "scatter-add": linear.scattered_sum,
    "reduce_max": _order_statistic,
    "reduce_min": _order_statistic,
    "sort": _order_statistic,
    "reduce_window_max": _extreme_pool,
    "reduce_window_min": _extreme_pool,
    "copy": _identity,
    "name": _identity,
    "sharding_constraint": _identity,
    "stop_gradient": _identity,
}
