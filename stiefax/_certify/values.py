"""What the interpreter knows of an array that depends on the input."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from stiefax._certify import slopes
from stiefax._certify.graph import Entries, Graph
from stiefax._certify.program import Operation

_CREATION_ORDER = itertools.count()


def refusal(operation: Operation, reason: str) -> ValueError:
    return ValueError(
        f"No Lipschitz bound is known for {operation.name!r} at {operation.source()}: "
        f"{reason}. Replace it, or, if you can prove a constant for the function that "
        "it is part of, wrap that in stiefax.lipschitz.assume(function, constant)."
    )


@dataclasses.dataclass(eq=False)
class Value:
    """Entries of the graph, or a function that is applied to each of them.

    The function's slope is found only when the value is used in some other way. By
    then an activation of several steps is complete, and can be bounded as a whole.

    Attributes:
      base: the entries.
      step: the function's last step, whose operands are values or constants.
      operation: the user's operation that made the step.
    """

    base: Entries
    step: slopes.Step | None = None
    operation: Any = None
    _order: int = dataclasses.field(default_factory=_CREATION_ORDER.__next__)
    _entries: Entries | None = None

    def entries(self, graph: Graph) -> Entries:
        """The entries that hold the function's results."""
        if self.step is None:
            return self.base
        if self._entries is None:
            self._entries = self._as_node(graph)
        return self._entries

    def slopes(self) -> tuple[np.ndarray, bool]:
        """Each entry's least and greatest slope, and whether the function is affine."""
        found, is_affine = np.ones((2, *self.base.shape)), True
        values = self._values()
        for link in _links(values):
            steps = _numbered(link)
            if (gain := _affine_gain(steps)) is not None:
                found = np.sort(found * gain, axis=0)
                continue
            least, greatest = slopes.extremes(steps)
            if greatest == math.inf:
                # The earlier links may keep this one's argument where it is tame.
                whole = slopes.extremes(_numbered(values))
                if whole[1] == math.inf:
                    raise refusal(
                        link[-1].operation,
                        "it jumps, has a pole, or its slope has no limit",
                    )
                return np.multiply.outer(whole, np.ones(self.base.shape)), False
            products = np.concatenate([least * found, greatest * found])
            found, is_affine = np.stack([products.min(0), products.max(0)]), False
        return found, is_affine

    def _as_node(self, graph: Graph) -> Entries:
        found, is_affine = self.slopes()
        base, gains = self.base, found[0] if is_affine else np.abs(found).max(0)
        flat = gains.ravel()
        entries = graph.add(
            base.shape,
            lambda weights: [(base, weights * flat**2)],
            (lambda rows: [(base, rows @ scipy.sparse.diags_array(flat))])
            if is_affine
            else None,
            Scaling(base.ravel(), flat) if is_affine else None,
        )
        return np.where((gains == 0) | (base < 0), graph.constants(base.shape), entries)

    def _values(self) -> list["Value"]:
        """The results of the function's steps, in the order of their making."""
        found, waiting = set(), [self]
        while waiting:
            if (value := waiting.pop()).step is not None and value not in found:
                found.add(value)
                waiting += [x for x in value.step.operands if isinstance(x, Value)]
        return sorted(found, key=lambda value: value._order)


class Scaling(NamedTuple):
    """The origin of a node that multiplies each entry by a constant, and adds one."""

    base: Entries
    gains: np.ndarray


def _numbered(values: Sequence[Any]) -> list[slopes.Step]:
    """The steps of some results. The number 0 stands for what they start from."""
    numbers = {value: number for number, value in enumerate(values, 1)}
    return [
        value.step._replace(
            operands=[
                numbers.get(x, 0) if isinstance(x, Value) else x
                for x in value.step.operands
            ]
        )
        for value in values
    ]


def _links(values: list[Value]) -> Iterator[list[Value]]:
    """The results as a chain, cut wherever one result is all that is passed on."""
    end = start = len(values)
    for index, step in reversed(list(enumerate(_numbered(values)))):
        start = min(start, *(x for x in step.operands if isinstance(x, int)))
        if start == index:
            yield values[start:end]
            end = start


def _affine_gain(steps: Sequence[slopes.Step]) -> np.ndarray | float | None:
    """Each entry's signed slope, if the link only adds or multiplies by a constant."""
    match steps:
        case [("neg", _, _)] | [("sub", [np.ndarray(), 0], _)]:
            return -1.0
        case [("add" | "sub", [np.ndarray(), _] | [_, np.ndarray()], _)]:
            return 1.0
        case [("mul", [np.ndarray() as factor, _] | [_, np.ndarray() as factor], _)]:
            return factor
        case [("div", [_, np.ndarray() as divisor], _)]:
            return 1 / divisor
    return None


def entries_of(graph: Graph, operand: Any) -> Entries:
    if isinstance(operand, Value):
        return operand.entries(graph)
    return graph.constants(np.shape(operand))


def nonlinear(
    graph: Graph, operation: Operation, operand: Value, bound: float
) -> Value:
    """A function of one operand, with this Lipschitz constant."""
    entries, shape = operand.entries(graph), operation.results[0].shape
    return Value(graph.add(shape, lambda w: [(entries, w.max() * bound**2)]))


class Comparison(NamedTuple):
    """Truth values that depend on the input. Only a choice can use them."""

    operation: Operation
    left: Any
    right: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Assumed:
    """Any value inside a function that was given to `assume`, by its argument."""

    argument: Value
