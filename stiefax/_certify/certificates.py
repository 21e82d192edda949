"""From a network and its inputs to a bound, and to each example's radius."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from stiefax._certify import interpreter, measurement, mixing, program
from stiefax._certify.graph import Entries, Graph
from stiefax._certify.measurement import ROUNDING, Network, Reading
from stiefax._certify.probabilities import without_probabilities
from stiefax._certify.program import Program

# The largest rounding error that was seen is multiplied by this, to cover unseen ones.
_MARGIN = 4


def traced(network: Network, inputs: Any) -> Program:
    """The program for a batch of one example."""
    if not callable(network):
        raise ValueError(
            f"network is a {type(network).__name__}, but must be a function of a "
            "batch. Parameters and logits do not tell what a model does with its "
            "input. Pass one such as lambda x: model.apply(variables, x), and then the "
            "inputs."
        )
    # Under `jit`, even a new constant is a tracer.
    if any(isinstance(x, jax.core.Tracer) for x in (inputs, jnp.zeros(()))):
        raise _not_concrete()
    shape, dtype = np.shape(inputs), jnp.result_type(inputs)
    if not shape or 0 in shape or dtype not in (np.float32, np.float64):
        raise ValueError(
            f"inputs has shape {shape} and dtype {dtype}, but must be a batch of "
            "float32 or float64 numbers. Cast it, and put the examples along the first "
            "axis."
        )
    try:
        return _for_batch(network, 1, shape, dtype)
    except jax.errors.TracerArrayConversionError as error:
        raise _not_concrete() from error


def _not_concrete() -> ValueError:
    return ValueError(
        "A bound is read from the parameters' values, by tracing the network. So it "
        "cannot be computed under jit, grad or vmap, or of NumPy code. Call it outside "
        "them, on a JAX function; the network itself may be jitted."
    )


def _for_batch(
    network: Network, count: int, shape: tuple[int, ...], dtype: Any
) -> Program:
    # The constants are computed as a CPU would, whatever the device.
    with jax.default_matmul_precision("highest"):
        return program.trace(network, (count, *shape[1:]), dtype)


def _bound(graph: Graph, entries: Entries) -> float:
    found = graph.bound(entries) * (1 + ROUNDING)
    return math.inf if math.isnan(found) else found


def _lengths(inputs: np.ndarray) -> np.ndarray:
    return np.linalg.norm(inputs.reshape(len(inputs), -1).astype(float), axis=1)


def _read(
    single: Program, pair: Program, inputs: np.ndarray
) -> tuple[Graph, Entries, Reading]:
    """Reads the programs for one example and for two, and checks what it must trust."""
    (graph, entries), reading = interpreter.read(single), Reading(single, len(inputs))
    if mixing.examples_meet(pair):
        raise measurement.unlike_alone()
    if single.has_assumption:
        measurement.attack_assumptions(pair, reading, inputs, _bound(graph, entries))
    return graph, entries, reading


@np.errstate(all="ignore")
def bound(network: Network, single: Program, inputs: np.ndarray) -> float:
    for_batch = functools.partial(
        _for_batch, network, shape=inputs.shape, dtype=inputs.dtype
    )
    graph, entries, reading = _read(single, for_batch(2), inputs)
    found, lengths = _bound(graph, entries), _lengths(inputs)
    lengths = np.where(lengths > 0, lengths, 1) / 10
    whole, run = functools.partial(for_batch, len(inputs)), _compiled(network, inputs)
    measurement.rounding(run, whole, reading, inputs, reading(inputs), lengths, found)
    return found


def _compiled(network: Network, inputs: np.ndarray) -> Network:
    """As an argument, a parameter is not copied into the program and folded there."""
    traced = jax.make_jaxpr(lambda x: network(x))(inputs)
    run = jax.jit(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))
    return functools.partial(run, traced.consts)


def class_count(network: Network, inputs: np.ndarray) -> int:
    """The number of classes. A squeeze can hide the axis of a batch of one."""
    pair = jax.ShapeDtypeStruct((2, *inputs.shape[1:]), inputs.dtype)
    shapes = [x.shape for x in jax.make_jaxpr(lambda x: network(x))(pair).out_avals]
    if len(shapes) != 1 or shapes[0][:1] != (2,) or len(shapes[0]) > 2:
        raise ValueError(
            f"For a batch of two, the network returns arrays of the shapes {shapes}. "
            "Return the logits alone, shaped (batch, classes)."
        )
    return max(math.prod(shapes[0][1:]), 2)


@np.errstate(all="ignore")
def radii(
    network: Network, traced: Program, inputs: np.ndarray, labels: np.ndarray | None
) -> np.ndarray:
    """Each example's least lead over a rival, divided by how fast that can shrink."""
    single, run = without_probabilities(traced), _compiled(network, inputs)
    has_probabilities, as_given = single is not traced, run

    def for_batch(count: int) -> Program:
        found = _for_batch(network, count, inputs.shape, inputs.dtype)
        return without_probabilities(found) if has_probabilities else found

    graph, entries, reading = _read(single, for_batch(2), inputs)
    if has_probabilities:
        # Probabilities saturate and hide errors, so their logits are compared.
        as_it_runs = program.trace(network, inputs.shape, inputs.dtype)
        run = _compiled(without_probabilities(as_it_runs).run, inputs)
    logits, bound = reading(inputs), _bound(graph, entries)
    if entries.size == 1:
        measurement.require_both_signs(reading, inputs, logits)
    classes = logits if entries.size > 1 else np.hstack([np.zeros_like(logits), logits])
    labels = classes.argmax(axis=1) if labels is None else labels

    # Moves of this length can change the class, so they span the region that matters.
    lengths = np.nan_to_num(_radii(classes, labels, 0, lambda _: bound), posinf=1)
    whole = functools.partial(for_batch, len(inputs))
    errors = _MARGIN * measurement.rounding(
        run, whole, reading, inputs, logits, lengths, bound
    )
    # Logits that differ by less than this can round to one probability.
    errors += has_probabilities * _MARGIN * np.finfo(inputs.dtype).eps
    errors = np.pad(errors, (classes.shape[1] - len(errors), 0))
    found = _radii(classes, labels, errors, _Rates(graph, entries))
    # Large inputs can cancel within the network, so their rounding is allowed for too.
    found -= ROUNDING * _lengths(inputs)
    if has_probabilities:
        given = np.reshape(as_given(inputs), logits.shape)
        predicted = given.argmax(1) if entries.size > 1 else given[:, 0] > 0.5
        if np.any((found > 0) & (predicted != labels)):
            raise measurement.unlike_alone()
    return np.where(found > 0, found, 0)


def _radii(
    logits: np.ndarray, labels: np.ndarray, errors: Any, rates: Any
) -> np.ndarray:
    """`errors` has one number for each class, and so has `rates(label)`."""
    found = np.zeros(len(logits))
    for label in np.unique(labels):
        own = logits[labels == label]
        # A class that is masked with minus infinity stays there.
        margins = errors + ROUNDING * np.abs(np.nan_to_num(own, neginf=0))
        leads = (own - margins)[:, [label]] - (own + margins)
        each = np.where(leads > 0, leads / rates(label), 0)
        found[labels == label] = np.delete(each, label, axis=1).min(axis=1)
    return found


class _Rates:
    """How fast a class's lead over each rival can shrink, as the input moves."""

    def __init__(self, graph: Graph, entries: Entries) -> None:
        # A lead is the difference of two outputs, or else the one logit itself.
        self._general = _bound(graph, entries) * math.sqrt(min(entries.size, 2))
        classes = max(entries.size, 2)
        identity = scipy.sparse.eye_array(
            classes, entries.size, k=entries.size - classes, format="csr"
        )
        features, self._head = graph.pull_back(entries, identity)
        self._squares = np.asarray((self._head * self._head).sum(axis=1))
        is_used = np.asarray(abs(self._head).sum(axis=0)) != 0
        self._feature_bound = _bound(graph, features[is_used])

    def __call__(self, label: int) -> np.ndarray:
        row = self._head.T @ (np.arange(len(self._squares)) == label).astype(float)
        both = (self._squares + self._squares[label]) * (1 + ROUNDING)
        distances = np.sqrt(both - 2 * (self._head @ row))
        return np.fmin(self._feature_bound * distances, self._general)
