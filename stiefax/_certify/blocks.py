"""The rules for the marks of a residual block, x − 2·Aᵀ·activation(Ax + b).

Its Jacobian is I − 2·AᵀDA, for a diagonal D of the activation's slopes (Meunier and
others, arXiv 2110.12690). Each mark starts a node, and checks one part of that form.
"""

import math
from typing import Any

import numpy as np

from stiefax._certify.graph import Entries, Graph
from stiefax._certify.program import Operation
from stiefax._certify.values import Value, entries_of, nonlinear

# The relative rounding of float64 sums of a million terms is far below this.
_ROUNDING = 1e-9


def _refusal(operation: Operation, fault: str) -> ValueError:
    return ValueError(
        f"The residual block at {operation.source()} has no bound: {fault}. Give "
        "lipschitz.residual an affine function of its input alone, such as a layer, "
        "and an entrywise activation, such as relu."
    )


def _copy(graph: Graph, operand: Any, origin: Any = None) -> Value:
    """A node at which every pulling back of coefficients stops."""
    entries = entries_of(graph, operand)
    return Value(graph.add(entries.shape, lambda w: [(entries, w)], origin=origin))


def _gradient(graph: Graph, entries: Entries, *sources: Entries) -> Any:
    """A random u, and the coefficients of uᵀ·entries for each source, or else None."""
    weights = np.random.default_rng(len(sources)).standard_normal(entries.size)
    features, (row,) = graph.pull_back(entries, weights[None])
    if not np.isin(features, np.concatenate([x.ravel() for x in sources])).all():
        return None
    features, row = np.append(features, np.iinfo(int).max), np.append(row, 0)
    places = [np.searchsorted(features, x.ravel()) for x in sources]
    pairs = zip(places, sources, strict=True)
    return weights, *(np.where(features[i] == x.ravel(), row[i], 0) for i, x in pairs)


def _hidden(graph: Graph, operation: Operation, hidden: Any, x: Value) -> Value:
    entries = entries_of(graph, hidden)
    if (gradient := _gradient(graph, entries, x.base)) is None:
        raise _refusal(operation, "its first function is not affine")
    return _copy(graph, hidden, (graph.bound(entries, x.base), *gradient))


def _activated(
    graph: Graph, operation: Operation, activated: Any, hidden: Value
) -> Value:
    if not isinstance(activated, Value) or not np.array_equal(
        activated.base, hidden.base
    ):
        raise _refusal(operation, "its activation is not entrywise")
    return _copy(graph, activated, activated.slopes()[0])


def _output(graph: Graph, operation: Operation, output: Value, *marks: Value) -> Value:
    x, hidden, activated = (mark.base for mark in marks)
    (norm, right, transposed), slopes = (
        graph.origin(each)[0] for each in (hidden, activated)
    )
    # A custom derivative need not give the transpose. But if it does, then uᵀ(Aᵀv) from
    # the way forward equals (Au)ᵀv from the way back, for random u and v.
    found = _gradient(graph, output.entries(graph), x, activated)
    if found is not None and output.base.size == x.size:
        left, _, image = found
        terms = np.concatenate([2 * left * transposed, image * right])
        if not abs(terms.sum()) > _ROUNDING * np.linalg.norm(terms):
            least, greatest = 2 * norm**2 * slopes.min(), 2 * norm**2 * slopes.max()
            bound = max(1 - min(least, 0), greatest - 1)
            bound = math.inf if math.isnan(least + greatest) else bound
            return nonlinear(graph, operation, marks[0], bound)
    raise _refusal(
        operation, "its first function's derivative is not that function's own"
    )


RULES: dict[str, Any] = {
    "block input": lambda graph, _, x: _copy(graph, x),
    "block hidden": _hidden,
    "block activated": _activated,
    "block output": _output,
}
