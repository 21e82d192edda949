"""The rules for a Euclidean norm, which has a bound though its squares have none."""

import math
from typing import Any, NamedTuple

import numpy as np

from stiefax._certify import linear, rules
from stiefax._certify.graph import Graph
from stiefax._certify.program import Operation
from stiefax._certify.values import Value, nonlinear, refusal

_SUMS = "reduce_sum", "reduce_window_sum"


class Squares(NamedTuple):
    """A sum of squares, which is held as its root."""

    root: Value


def apply(graph: Graph, operation: Operation, operands: list[Any]) -> Any:
    """The result if the operation sums squares or works on such a sum, or else None."""
    name, sums = operation.name, [x for x in operands if isinstance(x, Squares)]
    if name in _SUMS and (root := sums[0].root if sums else _root(operands[0])):
        overlaps = linear.windows(operation)[1] if name == "reduce_window_sum" else 1
        return Squares(nonlinear(graph, operation, root, math.sqrt(overlaps)))
    if not sums:
        return None
    root, constants = sums[0].root, [x for x in operands if isinstance(x, np.ndarray)]
    if name == "sqrt":
        return root
    if len(operands) == 1 and name in rules.MOVES:
        return list(map(Squares, rules.RULES[name](graph, operation, root)))
    is_whole = root.base.shape == operation.results[0].shape
    if len(operands) == 2 and constants and is_whole and np.all(constants[0] >= 0):
        if name in ("add", "max"):
            return Squares(nonlinear(graph, operation, root, 1))
        if name == "mul" or (name == "div" and operands[1] is constants[0]):
            factor = np.float64(constants[0]) ** (1 if name == "mul" else -1)
            return Squares(nonlinear(graph, operation, root, math.sqrt(np.max(factor))))
    raise refusal(
        operation, "a sum of squares has no limit to its slope before its root is taken"
    )


def _root(value: Value) -> Any:
    """The value of which this one is the square, if it is."""
    match value.step:
        case ("square", [root], _) | ("integer_pow", [root], {"y": 2}):
            return root
        case ("mul", [root, other], _) if root is other:
            return root
    return None
