"""From a network and its inputs to a bound, and to each example's radius."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stiefax._certify import interpreter, program
from stiefax._certify.graph import Entries, Graph
from stiefax._certify.program import Program

Network = Callable[[Any], Any]

# Bounds and logits are computed in float64. This relative allowance covers the rounding
# of sums of a million terms, through thousands of layers.
_ROUNDING = 2.0**-32
# Examples are run together while the largest array holds this many numbers, or 8 MiB.
_BATCH_ENTRIES = 2**20
# The size of the batch that shows whether examples act on each other.
_TRIAL_BATCH = 3


def traced(network: Network, inputs: Any) -> Program:
    """The program for a batch of one example."""
    if not callable(network):
        raise ValueError(
            f"network is a {type(network).__name__}, but must be a function of a "
            "batch. Parameters and logits do not tell what a model does with its "
            "input. Pass one such as lambda x: model.apply(variables, x), and then the "
            "inputs."
        )
    if isinstance(inputs, jax.core.Tracer) or isinstance(
        jnp.zeros(()), jax.core.Tracer
    ):
        raise _not_concrete()
    shape, dtype = np.shape(inputs), jnp.result_type(inputs)
    if not shape or 0 in shape or dtype not in (np.float32, np.float64):
        raise ValueError(
            f"inputs has shape {shape} and dtype {dtype}, but must be a batch of "
            "float32 or float64 numbers. Cast it, and put the examples along the first "
            "axis."
        )
    try:
        return program.trace(network, (1, *shape[1:]), dtype)
    except jax.errors.TracerArrayConversionError as error:
        raise _not_concrete() from error


def _not_concrete() -> ValueError:
    return ValueError(
        "A bound is read from the parameters' values, by tracing the network. So it "
        "cannot be computed under jit, grad or vmap, or of NumPy code. Call it outside "
        "them, on a JAX function; the network itself may be jitted."
    )


def _require_separate_examples(network: Network, single: Program) -> None:
    """Refuses a network that treats an example differently within a batch."""
    shape = _TRIAL_BATCH, *single.input.shape[1:]
    batch = np.random.default_rng(0).standard_normal(shape)
    whole = program.trace(network, shape, single.input.dtype)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        together = jax.device_get(jax.jit(whole.in_float64)(batch))
    for joint, apart in zip(together, _in_float64(single, batch), strict=True):
        # This is far above rounding, which a body inside `assume` does in float32.
        limit = 1e-4 * np.abs(apart).max(initial=0)
        if (
            joint.size != apart.size
            or (np.abs(joint.ravel() - apart.ravel()) > limit).any()
        ):
            raise ValueError(
                "The network gives an example another result in a batch than alone, so "
                "no bound holds for one example. Keep examples along the first axis, "
                "and put batch norm and dropout into inference mode."
            )


def _in_float64(single: Program, inputs: np.ndarray) -> list[np.ndarray]:
    """Each output for every example alone, on the CPU, since a TPU lacks float64."""
    variables = [single.input, *(x for each in single.operations for x in each.results)]
    largest = max(math.prod(variable.shape) for variable in variables)
    size = min(max(_BATCH_ENTRIES // largest, 1), len(inputs))
    run, parts = jax.jit(jax.vmap(single.in_float64)), []
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        for start in range(0, len(inputs), size):
            # The last part repeats an example, so that one compilation serves all.
            rows = np.minimum(np.arange(start, start + size), len(inputs) - 1)
            parts.append(jax.device_get(run(inputs[rows, None].astype(np.float64))))
    return [np.concatenate(each)[: len(inputs)] for each in zip(*parts, strict=True)]


def _checked_graph(network: Network, single: Program) -> tuple[Graph, Entries]:
    found = interpreter.read(single)
    _require_separate_examples(network, single)
    return found


def _bound(graph: Graph, entries: Entries) -> float:
    found = graph.bound(entries) * (1 + _ROUNDING)
    return math.inf if math.isnan(found) else found


@np.errstate(all="ignore")
def bound(network: Network, single: Program) -> float:
    return _bound(*_checked_graph(network, single))


def class_count(single: Program) -> int:
    """The number of classes that a program's logits stand for."""
    shapes = [np.shape(output) for output in single.outputs]
    if len(shapes) != 1 or shapes[0][:1] != (1,) or len(shapes[0]) > 2:
        raise ValueError(
            f"For a batch of one, the network returns arrays of the shapes {shapes}. "
            "Return the logits alone, shaped (batch, classes)."
        )
    return max(math.prod(shapes[0]), 2)


@np.errstate(all="ignore")
def radii(
    network: Network, single: Program, inputs: np.ndarray, labels: np.ndarray | None
) -> np.ndarray:
    """Each example's least lead over a rival, divided by how fast that can shrink."""
    graph, entries = _checked_graph(network, single)
    logits = _in_float64(single, inputs)[0].reshape(len(inputs), -1)
    features, head = graph.affine_tail(entries)
    # A lead is the difference of two outputs, or else the one logit itself.
    general_rate = _bound(graph, entries) * math.sqrt(min(entries.size, 2))
    if entries.size == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
        head = np.vstack([np.zeros_like(head), head])
    labels = logits.argmax(axis=1) if labels is None else labels
    feature_bound, found = _bound(graph, features), np.zeros(len(inputs))
    for label in np.unique(labels):
        rates = feature_bound * np.linalg.norm(head - head[label], axis=1)
        own = logits[labels == label]
        leads = own[:, [label]] - own - _ROUNDING * np.abs(own).max(1, keepdims=True)
        each = np.where(leads > 0, leads / np.minimum(rates, general_rate), 0)
        found[labels == label] = np.delete(each, label, axis=1).min(axis=1)
    # Large inputs can cancel within the network, so their rounding is allowed for too.
    lengths = np.linalg.norm(inputs.reshape(len(inputs), -1), axis=1)
    found -= _ROUNDING * lengths
    return np.where(found > 0, found, 0)
