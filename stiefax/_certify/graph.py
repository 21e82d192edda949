"""Bounds how far any entries of a network can move when its input does.

Each result that is computed, and not merely moved, is a *node*. An *entry* is an
integer that names one number of one node, and a negative one names a constant. An array
of the network is an array of entries, so moving its data only moves those integers.

A node knows one inequality. Given weights w for its entries y, it gives weights v for
earlier entries x, such that Σ w·Δy² ≤ Σ v·Δx². Following these back to the input gives
the bound. Parts that were split and joined again weigh on different entries, so they do
not add up.
"""

import dataclasses
import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

Entries = np.ndarray
# A dense or sparse matrix, whose rows each hold a coefficient for some entries.
Rows = Any
# Earlier entries, and a weight or a column of coefficients for each of them.
Terms = Iterable[tuple[Entries, Any]]
# An entry is the index of its node, times this, plus its index within the node.
_STRIDE = 2**32


@dataclasses.dataclass
class _Node:
    size: int
    inequality: Callable[[np.ndarray], Terms]
    transpose: Callable[[Rows], Terms | None] | None
    origin: Any
    squared_bound: float | None = None


class Graph:
    """The nodes of one network.

    Attributes:
      input: the entries of the first node.
      sorted_pairs: the node that sorts some pairs of entries, by their bytes.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self._nodes: list[_Node] = []
        self._constants = 0
        self.sorted_pairs: dict[bytes, Entries] = {}
        self.input = self.add(shape, lambda _: ())
        self._nodes[0].squared_bound = 1.0

    def add(
        self,
        shape: Sequence[int],
        inequality: Callable[[np.ndarray], Terms],
        transpose: Callable[[Rows], Terms | None] | None = None,
        origin: Any = None,
    ) -> Entries:
        """The entries of a new node.

        Args:
          shape: of the node.
          inequality: from its flat weights to those of earlier entries.
          transpose: for an affine node, from rows of coefficients for its flat entries
            to those for earlier entries, or to `None` if they would be too many.
          origin: how it was made, for a rule that bounds it together with a later one.
        """
        size = math.prod(shape)
        self._nodes.append(_Node(size, inequality, transpose, origin))
        return ((len(self._nodes) - 1) * _STRIDE + np.arange(size)).reshape(shape)

    def constants(self, shape: Sequence[int]) -> Entries:
        """Fixed entries. They are new, since equal entries must mean equal values."""
        self._constants += math.prod(shape)
        return (np.arange(math.prod(shape)) - self._constants).reshape(shape)

    def origin(self, entries: Entries) -> tuple[Any, np.ndarray]:
        """The origin of the one node that holds these, and their places within it."""
        nodes, places = np.divmod(entries, _STRIDE)
        is_one = nodes.size and nodes.min() == nodes.max() >= 0
        return self._nodes[nodes.flat[0]].origin if is_one else None, places

    def bound(self, entries: Entries, source: Entries | None = None) -> float:
        """How far these entries can move together, if the input moves by 1.

        With `source`, a node that all paths lead through, that moves by 1 instead.
        """
        weights: dict[int, np.ndarray] = {}
        waiting: list[int] = []

        def receive(terms: Terms) -> None:
            for earlier, amounts in terms:
                nodes, places = np.divmod(earlier.ravel(), _STRIDE)
                amounts = np.broadcast_to(np.ravel(amounts), nodes.shape)
                for index in np.unique(nodes[nodes >= 0]).tolist():
                    if index not in weights:
                        heapq.heappush(waiting, -index)
                    chosen, size = nodes == index, self._nodes[index].size
                    summed = np.bincount(places[chosen], amounts[chosen], size)
                    weights[index] = weights.get(index, 0) + summed

        receive([(entries, 1.0)])
        while waiting:
            index = -heapq.heappop(waiting)
            node, own = self._nodes[index], weights.pop(index)
            known = node.squared_bound
            if source is not None:
                known = 1.0 if index == source.flat[0] // _STRIDE else None
            # Stopping at a node with a known bound keeps the cost linear in the depth.
            if not waiting and known is not None:
                return math.sqrt(own.max() * known)
            receive(node.inequality(own))
        return 0.0

    def remember_bound(self, entries: Entries) -> None:
        """Saves the bound of the node whose entries these are, for later searches."""
        self._nodes[entries.flat[0] // _STRIDE].squared_bound = self.bound(entries) ** 2

    def pull_back(self, entries: Entries, rows: Rows) -> tuple[Entries, Rows]:
        """The features x and the matrix M such that rows·entries is Mx + b.

        It goes back until the latest node among the features is not affine.
        """
        features, rows = _merged([(entries, rows)])
        while features.size:
            index = features[-1] // _STRIDE
            node, first = self._nodes[index], np.searchsorted(features, index * _STRIDE)
            if node.transpose is None:
                break
            own = rows[:, first:]
            if len(features) - first < node.size:
                own = scipy.sparse.csr_array(own) @ _selector(
                    features[first:] % _STRIDE, node.size
                )
            if (terms := node.transpose(own)) is None:
                break
            features, rows = _merged([(features[:first], rows[:, :first]), *terms])
        return features, rows


def _selector(places: np.ndarray, size: int) -> Rows:
    """Multiplied from the right, it adds each column to its place, if that is one."""
    (kept,) = np.nonzero(places >= 0)
    ones = np.ones(len(kept)), (kept, places[kept])
    return scipy.sparse.csr_array(ones, (len(places), size))


def _merged(terms: Terms) -> tuple[Entries, Rows]:
    """The terms with each entry once and in order, and without constants."""
    flat = [(entries.ravel(), rows) for entries, rows in terms]
    features = np.unique(np.concatenate([entries[entries >= 0] for entries, _ in flat]))
    parts = [
        rows
        @ _selector(np.where(x >= 0, np.searchsorted(features, x), -1), len(features))
        for x, rows in flat
    ]
    return features, sum(parts[1:], parts[0])
