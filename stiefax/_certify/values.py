"""What the interpreter knows of an array that depends on the input."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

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

    def _as_node(self, graph: Graph) -> Entries:
        gains, is_affine = np.ones(self.base.shape), True
        for steps, operation in self._links():
            gain = _affine_gain(steps)
            is_affine &= gain is not None
            gain = slopes.largest(steps) if gain is None else gain
            if not is_affine and np.ndim(gain) == 0 and gain == math.inf:
                raise refusal(operation, "it jumps, or its slope has no limit")
            gains = gains * gain
        base, flat = self.base, gains.ravel()
        entries = graph.add(
            base.shape,
            lambda weights: [(base, weights * flat**2)],
            (lambda rows: [(base, rows * flat)]) if is_affine else None,
        )
        return np.where((gains == 0) | (base < 0), graph.constants(base.shape), entries)

    def _links(self) -> Iterator[tuple[list[slopes.Step], Operation]]:
        """The function as a chain, cut wherever one result is all that is passed on."""
        found, waiting = set(), [self]
        while waiting:
            if (value := waiting.pop()).step is not None and value not in found:
                found.add(value)
                waiting += [x for x in value.step.operands if isinstance(x, Value)]
        values = sorted(found, key=lambda value: value._order)
        # Number 0 stands for the base.
        numbers = {value: number for number, value in enumerate(values, 1)}

        def numbered(value: Any, start: int) -> slopes.Step:
            return value.step._replace(
                operands=[
                    numbers.get(x, 0) - start if isinstance(x, Value) else x
                    for x in value.step.operands
                ]
            )

        end = start = len(values)
        for number in range(len(values), 0, -1):
            operands = numbered(values[number - 1], 0).operands
            start = min(start, *(x for x in operands if isinstance(x, int)))
            if start == number - 1:
                link = values[start:end]
                yield [numbered(value, start) for value in link], link[-1].operation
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


class Comparison(NamedTuple):
    """Truth values that depend on the input. Only a choice can use them."""

    operation: Operation
    left: Any
    right: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Assumed:
    """Any value inside a function that was given to `assume`, by its argument."""

    argument: Value
