"""Trains a recipe for a given wall time, in which its compilation counts."""

import itertools
import time
from typing import Any

import jax
import numpy as np

from benchmarks.common.data import Examples
from benchmarks.robust import learners
from benchmarks.robust.networks import Recipe


def train(
    library: str, recipe: Recipe, seconds: float, seed: int, training: Examples
) -> tuple[Any, int]:
    """The learner and its steps. The rates fall in a straight line with the time."""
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
    epochs = (
        random.permutation(count)[: count // size * size] for _ in itertools.count()
    )
    batches = (rows for order in epochs for rows in order.reshape(-1, size))
    steps = 0
    while (share := 1 - (time.perf_counter() - start) / seconds) > 0:
        learner.step(training.take(next(batches)), share)
        steps += 1
    return learner, steps
