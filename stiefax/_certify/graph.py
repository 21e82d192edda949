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

import numpy as np

Entries = np.ndarray
# Earlier entries, and a number for each of them.
Terms = Iterable[tuple[Entries, np.ndarray | float]]
# An entry is the index of its node, times this, plus its index within the node.
_STRIDE = 2**32


@dataclasses.dataclass
class _Node:
    size: int
    inequality: Callable[[np.ndarray], Terms]
    transpose: Callable[[np.ndarray], Terms] | None
    squared_bound: float | None = None


class Graph:
    """The nodes of one network.

    Attributes:
      input: the entries of the first node.
      sorted_pairs: the node that sorts two arrays of entries, by their bytes.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self._nodes: list[_Node] = []
        self._constants = 0
        self.sorted_pairs: dict[frozenset[bytes], Entries] = {}
        self.input = self.add(shape, lambda _: ())
        self._nodes[0].squared_bound = 1.0

    def add(
        self,
        shape: Sequence[int],
        inequality: Callable[[np.ndarray], Terms],
        transpose: Callable[[np.ndarray], Terms] | None = None,
    ) -> Entries:
        """The entries of a new node.

        Args:
          shape: of the node.
          inequality: from its flat weights to those of earlier entries.
          transpose: for an affine node, from rows of coefficients for its flat entries
            to those for earlier entries.
        """
        size = math.prod(shape)
        self._nodes.append(_Node(size, inequality, transpose))
        return ((len(self._nodes) - 1) * _STRIDE + np.arange(size)).reshape(shape)

    def constants(self, shape: Sequence[int]) -> Entries:
        """Fixed entries. They are new, since equal entries must mean equal values."""
        self._constants += math.prod(shape)
        return (np.arange(math.prod(shape)) - self._constants).reshape(shape)

    def bound(self, entries: Entries) -> float:
        """How far these entries can move together, if the input moves by 1."""
        weights: dict[int, np.ndarray] = {}
        waiting: list[int] = []

        def receive(terms: Terms) -> None:
            for earlier, amounts in terms:
                for index, summed in self._by_node(earlier, amounts):
                    if index not in weights:
                        heapq.heappush(waiting, -index)
                    weights[index] = weights.get(index, 0) + summed

        receive([(entries, 1.0)])
        while waiting:
            index = -heapq.heappop(waiting)
            node, own = self._nodes[index], weights.pop(index)
            # Stopping at a node with a known bound keeps the cost linear in the depth.
            if not waiting and node.squared_bound is not None:
                return math.sqrt(own.max() * node.squared_bound)
            receive(node.inequality(own))
        return 0.0

    def remember_bound(self, entries: Entries) -> None:
        """Saves the bound of the node whose entries these are, for later searches."""
        self._nodes[entries.flat[0] // _STRIDE].squared_bound = self.bound(entries) ** 2

    def affine_tail(self, entries: Entries) -> tuple[Entries, np.ndarray]:
        """The features x and the matrix M such that these entries are Mx + b."""
        rows = dict(self._by_node(entries.ravel(), np.eye(entries.size), rows=True))
        while rows and (transpose := self._nodes[max(rows)].transpose) is not None:
            for earlier, amounts in transpose(rows.pop(max(rows))):
                for index, summed in self._by_node(earlier, amounts, rows=True):
                    rows[index] = rows.get(index, 0) + summed
        features = [
            index * _STRIDE + np.arange(x.shape[1]) for index, x in rows.items()
        ]
        matrix = np.hstack([np.zeros((entries.size, 0)), *rows.values()])
        is_used = matrix.any(axis=0)
        return np.concatenate([np.zeros(0, int), *features])[is_used], matrix[
            :, is_used
        ]

    def _by_node(
        self, entries: Entries, amounts: np.ndarray | float, rows: bool = False
    ) -> Iterable[tuple[int, np.ndarray]]:
        """For each node among the entries, the summed amounts at each of its own."""
        shape = (len(amounts), entries.size) if rows else (1, entries.size)  # type: ignore[arg-type]
        amounts = np.broadcast_to(np.reshape(amounts, (shape[0], -1)), shape)
        nodes, places = np.divmod(entries.ravel(), _STRIDE)
        for index in np.unique(nodes[nodes >= 0]).tolist():
            chosen, size = nodes == index, self._nodes[index].size
            sums = np.stack(
                [np.bincount(places[chosen], x[chosen], size) for x in amounts]
            )
            yield index, sums if rows else sums[0]
