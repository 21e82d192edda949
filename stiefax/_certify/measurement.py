"""Checks the reading against the network as its user runs it.

The rules prove a bound for one example, in exact arithmetic. Here the network runs on
the user's own batch, dtype and device, so nothing rests on the rules or on the trace.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stiefax._certify.program import Program, in_float64

Network = Callable[[Any], Any]

# Bounds and logits are computed in float64. This relative allowance covers the rounding
# of sums of a million terms, through thousands of layers.
ROUNDING = 2.0**-32
# Examples are run together while the largest array holds this many numbers, or 8 MiB.
_BATCH_ENTRIES = 2**20
# The rounding is measured on the inputs, and on this many perturbed examples.
_SAMPLES = 64
# A difference of up to this many machine epsilons needs no explaining.
_PLAIN_EPSILONS = 128
# No rounding is taken to explain more than 16 of bfloat16's, the coarsest of a product.
_MOST_ROUNDING = 16 * 2.0**-8
# Rounds of the power method, which turn a random move towards the steepest one.
_ROUNDS = 5


class Reading:
    """A program for one example, as a function of many, in float64."""

    def __init__(self, single: Program, count: int) -> None:
        variables = [
            single.input,
            *(x for each in single.operations for x in each.results),
        ]
        largest = max(math.prod(variable.shape) for variable in variables)
        self.size = min(max(_BATCH_ENTRIES // largest, 1), count)
        self._single, self._compiled = single, jax.jit(self.run)

    def run(self, inputs: Any) -> Any:
        outputs = jax.vmap(self._single.in_float64)(inputs[:, None])
        return jnp.concatenate([x.reshape(len(inputs), -1) for x in outputs], 1)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        parts = []
        with in_float64():
            for start in range(0, len(inputs), self.size):
                # The last part repeats an example, so that one compilation serves all.
                rows = np.minimum(np.arange(start, start + self.size), len(inputs) - 1)
                parts.append(
                    np.asarray(self._compiled(inputs[rows].astype(np.float64)))
                )
        return np.concatenate(parts)[: len(inputs)]


def _differences(found: Any, exact: np.ndarray) -> np.ndarray:
    """The largest for each output, over the examples whose outputs are all defined."""
    found = np.concatenate(
        [np.reshape(x, (len(exact), -1)) for x in jax.tree.leaves(found)], 1
    )
    if found.shape != exact.shape:
        raise unlike_alone()
    is_defined = ~np.isnan(exact).any(axis=1, keepdims=True)
    return np.max(
        np.abs(found - exact), 0, where=is_defined & (found != exact), initial=0
    )


def _sizes(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.max(np.abs(values), axis, where=np.isfinite(values), initial=0)


def unlike_alone() -> ValueError:
    return ValueError(
        "The network gives an example another result in a batch than alone, so no "
        "bound holds for one example. Keep examples along the first axis, let nothing "
        "depend on their number, and put batch norm and dropout into inference mode."
    )


def perturbed(inputs: np.ndarray, lengths: np.ndarray, seed: int) -> np.ndarray:
    """The inputs, with the first few each moved by its length in a random direction."""
    count, moved = min(len(inputs), _SAMPLES), inputs.copy()
    moves = np.random.default_rng(seed).standard_normal((count, inputs[0].size))
    moves *= (lengths[:count] / np.linalg.norm(moves, axis=1))[:, None]
    moved[:count] += moves.reshape(moved[:count].shape).astype(inputs.dtype)
    return moved


def rounding(
    run: Network,
    whole: Callable[[], Program],
    reading: Reading,
    inputs: np.ndarray,
    exact: np.ndarray,
    lengths: np.ndarray,
    bound: float,
) -> np.ndarray:
    """For each output, the most by which the running network differs from its reading.

    Args:
      run: the network, on the batch as its user has it.
      whole: traces the program for that batch.
      reading: of the network.
      inputs: the batch.
      exact: the reading's outputs for it.
      lengths: how far each example is perturbed.
      bound: of the network.
    """
    found = _differences(run(inputs), exact)
    # An output may be small only because its terms cancel.
    sizes = np.fmax(_sizes(exact, 0), bound * _sizes(inputs))
    plain = _PLAIN_EPSILONS * np.finfo(inputs.dtype).eps * _sizes(exact, 0)
    if not np.all(found <= plain):
        # In float64 the rounding is gone, and any other cause of a difference stays.
        program = whole()
        with in_float64():
            joint = jax.jit(program.in_float64)(inputs.astype(np.float64))
        if not np.all(_differences(joint, exact) <= plain + ROUNDING * sizes):
            raise unlike_alone()
    for seed in range(math.ceil(_SAMPLES / len(inputs))):
        moved = perturbed(inputs, lengths, seed)
        outputs = [
            np.reshape(x, (len(inputs), -1))[:_SAMPLES]
            for x in jax.tree.leaves(run(moved))
        ]
        nearby = reading(moved[:_SAMPLES])
        found = np.maximum(found, _differences(outputs, nearby))
        sizes = np.maximum(sizes, _sizes(nearby, 0))
    if not np.all(found <= _MOST_ROUNDING * sizes):
        raise ValueError(
            f"As it runs, the network differs from its float64 reading by "
            f"{found.max():.2g}, which is too much for rounding. Look for state that "
            "changes between calls, for an overflow, and for large terms that cancel."
        )
    return found


def require_both_signs(reading: Reading, inputs: np.ndarray, exact: np.ndarray) -> None:
    """One output stands for two classes, split at 0. So some input has to show each."""
    signs, few = (
        set(np.sign(exact).flat),
        np.resize(inputs, (_SAMPLES, *inputs.shape[1:])),
    )
    for seed, length in enumerate(np.geomspace(0.1, 1e7, 9) * (1 + _sizes(inputs))):
        if signs >= {-1, 1}:
            return
        moved = perturbed(few, np.full(_SAMPLES, length), seed)
        signs |= set(np.sign(reading(np.concatenate([moved, 2 * few - moved]))).flat)
    raise ValueError(
        "The network has one output, which is read as a logit that splits two classes "
        "at 0. But no input was found for one of its signs, so it may be a probability "
        "or a score. Return the logit, less any threshold. If it is one, return "
        "jnp.stack([0 * logit, logit], -1)."
    )


def attack_assumptions(
    pair: Program, reading: Reading, inputs: np.ndarray, bound: float
) -> None:
    """Tests what `assume` took on trust: that examples stay apart, and the constant."""
    count = min(reading.size, _SAMPLES)
    inputs, exact = inputs[:count].astype(np.float64), reading(inputs[:count])
    lengths = np.linalg.norm(inputs.reshape(count, -1), axis=1)
    lengths = np.where(lengths > 0, lengths, 1) / 10
    # A body inside `assume` may round in float32.
    rounding, together = (
        _PLAIN_EPSILONS * np.finfo("float32").eps,
        jax.jit(pair.in_float64),
    )
    for seed, length in enumerate(lengths[0] * np.geomspace(1, 1000, 4)):
        both = perturbed(inputs[[0, 0]], np.full(2, length), seed)
        with in_float64():
            joint, alone = together(both), reading(both)
        if not np.all(_differences(joint, alone) <= rounding * _sizes(alone)):
            raise unlike_alone()

    moved, pull_back = (
        perturbed(inputs, lengths, 0),
        _pull_back(reading, inputs, lengths),
    )
    for _ in range(_ROUNDS):
        nearby = reading(moved)
        changes = np.nan_to_num(np.where(nearby == exact, 0, nearby - exact))
        rises = np.linalg.norm(changes, axis=1)
        allowance = rounding * (_sizes(exact, 1) + _sizes(nearby, 1) + rises)
        if np.any(rises - allowance > bound * lengths):
            raise ValueError(
                f"The network has a slope of {np.max(rises / lengths):.4g} near the "
                f"inputs, but its reading gave the bound {bound:.4g}. Check each "
                "constant that was given to assume."
            )
        with in_float64():
            moves = np.array(pull_back(changes)).reshape(count, -1)
        moves *= (lengths / np.linalg.norm(moves, axis=1))[:, None]
        moved = inputs + np.nan_to_num(moves, posinf=0, neginf=0).reshape(inputs.shape)


def _pull_back(reading: Reading, inputs: np.ndarray, lengths: np.ndarray) -> Network:
    """Turns a change of the outputs into a steeper move. It only has to suggest one."""
    exact = reading(inputs)
    try:
        # Compiled as a whole, a long chain of entrywise derivatives can take minutes.
        with in_float64():
            _, pull_back = jax.vjp(reading.run, inputs)
            pull_back(exact)
        return pull_back
    except (NotImplementedError, ValueError):
        # A loop or a callback has no derivative, so differences stand in for it.
        moves = [perturbed(0 * inputs, lengths, seed) for seed in range(_SAMPLES)]
        changes = np.nan_to_num([reading(inputs + move) - exact for move in moves])
        return lambda x: np.einsum(
            "bo,kbo,kb...->b...", x, changes, moves, optimize=True
        )
