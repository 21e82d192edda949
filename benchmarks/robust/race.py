"""Trains a recipe for a wall time, in which compilation counts, or for some epochs."""

import itertools
import math
import time
from typing import Any

import jax
import numpy as np

from benchmarks.common.data import Examples
from benchmarks.robust import learners
from benchmarks.robust.networks import Recipe


def train(
    library: str,
    recipe: Recipe,
    seed: int,
    training: Examples,
    seconds: float = math.inf,
    epochs: float = math.inf,
) -> tuple[Any, int]:
    """The learner and its steps. The rates fall in a straight line to the limit."""
    if library in learners.PEERS:
        learners.import_peers()
    jax.clear_caches()
    start, random = time.perf_counter(), np.random.default_rng(seed)
    learner: Any = (
        learners.Peer(library, recipe, seed, training.inputs)
        if library in learners.PEERS
        else learners.Ours(recipe, seed, training.inputs)
    )
    size, count = min(recipe.batch, len(training.labels)), len(training.labels)
    orders = (
        random.permutation(count)[: count // size * size] for _ in itertools.count()
    )
    batches = (rows for order in orders for rows in order.reshape(-1, size))
    for steps, rows in enumerate(batches):
        used = max(
            (time.perf_counter() - start) / seconds, steps * size / count / epochs
        )
        if used >= 1:
            break
        learner.step(training.take(rows), 1 - used)
    return learner, steps
