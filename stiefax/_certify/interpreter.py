"""Follows a program with the rules, from its input to the entries of its outputs."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from stiefax._certify import blocks, lengths, marks, rules, slopes
from stiefax._certify.graph import Entries, Graph
from stiefax._certify.lengths import Squares
from stiefax._certify.program import Operation, Program, Variable
from stiefax._certify.values import (
    Assumed,
    Comparison,
    Value,
    entries_of,
    nonlinear,
    refusal,
)

# The only primitives that can take a comparison, which they do as their first operand.
_CHOICES = "select_n", "convert_element_type"


def read(program: Program) -> tuple[Graph, Entries]:
    """The graph of a program, and the flat entries of all its outputs."""
    graph = Graph(program.input.shape)
    known: dict[Variable, Any] = {program.input: Value(graph.input)}

    def value_of(operand: Any) -> Any:
        return known[operand] if isinstance(operand, Variable) else operand

    # The rules take values for real numbers. An infinity or a NaN may enter these.
    suspects: set[Value] = set()
    for operation in program.operations:
        operands = list(map(value_of, operation.operands))
        tested = (x for x in operands if isinstance(x, Value))
        if operation.name in slopes.COMPARISONS and any(x in suspects for x in tested):
            results: Any = Comparison(operation, *operands)
        else:
            results = _apply(graph, operation, operands)
        results = results if isinstance(results, list) else [results]
        known.update(zip(operation.results, results, strict=True))
        if isinstance(results[0], Value) and _admits_no_number(
            operation, operands, results[0], suspects
        ):
            suspects.update(results)
    outputs = list(map(value_of, program.outputs))
    if any(isinstance(output, Comparison | Assumed | Squares) for output in outputs):
        raise ValueError(
            "The network returns a truth value, a sum of squares, or a value from "
            "inside a function that was given to assume. Return the logits alone."
        )
    return graph, np.concatenate([entries_of(graph, x).ravel() for x in outputs])


def _admits_no_number(
    operation: Operation, operands: list[Any], result: Value, suspects: set[Value]
) -> bool:
    """Whether the operation can bring an infinity or a NaN into its result."""
    if any(result is operand for operand in operands):
        return False
    if (
        operation.name == "gather"
        and np.setdiff1d(result.base[result.base < 0], operands[0].base).size
    ):
        # An index out of range gives NaN.
        return True
    if (
        operation.name == "div"
        and isinstance(operands[1], np.ndarray)
        and not operands[1].all()
    ):
        return True
    return any(
        not np.isfinite(x).all()
        if isinstance(x, np.ndarray)
        else isinstance(x, Value) and x in suspects
        for x in operands
    )


def _apply(graph: Graph, operation: Operation, operands: list[Any]) -> Any:
    role = operation.equation.params["role"] if operation.name == marks.NAME else None
    if role == "assumed result":
        return _end_assumption(graph, operation, *operands)
    if inside := [x for x in operands if isinstance(x, Assumed)]:
        if not all(x is inside[0] or isinstance(x, np.ndarray) for x in operands):
            raise _escape(operation)
        return [inside[0]] * len(operation.results)
    if all(isinstance(operand, np.ndarray) for operand in operands):
        # A rule has found that an earlier result is constant after all.
        return list(map(np.asarray, operation.apply(*operands)))
    for index, operand in enumerate(operands):
        if isinstance(operand, Comparison) and (
            index or operation.name not in _CHOICES
        ):
            raise refusal(operand.operation, "a truth value jumps")
    for dtype in (result.dtype for result in operation.results):
        if jnp.issubdtype(dtype, jnp.inexact) and dtype not in (np.float32, np.float64):
            raise refusal(operation, f"it computes in {dtype}, and not float32 or 64")
    if (result := lengths.apply(graph, operation, operands)) is not None:
        return result
    if role == "assumed argument":
        return Assumed(operands[0])
    if role is not None:
        return blocks.RULES[role](graph, operation, *operands)
    if operation.name not in rules.RULES:
        raise refusal(operation, "it has no rule")
    return rules.RULES[operation.name](graph, operation, *operands)


def _end_assumption(
    graph: Graph, operation: Operation, result: Any, argument: Any
) -> Any:
    if isinstance(argument, Assumed) or not isinstance(result, Assumed):
        # An outer assumption covers this one, or the function ignored its argument.
        return result
    if result.argument is not argument:
        raise _escape(operation)
    constant = operation.equation.params["constant"]
    return nonlinear(graph, operation, argument, constant)


def _escape(operation: Operation) -> ValueError:
    return ValueError(
        f"At {operation.source()}, a function that was given to assume shares values "
        "that depend on the input with the code around it, so its constant does not "
        "cover them. Pass them all in its first argument, and out in its result."
    )
