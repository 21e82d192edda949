"""Splits a tree into its selected matrices and the rest, and joins them again."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from jax import Array

from stiefax._base import leaf_checks, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import layouts
from stiefax._leaves.layouts import Reading

Readings = dict[str, Reading]

# The power of a layout's scale that takes a leaf's units to its matrices'.
POINTS, UNSCALED, GRADIENTS = -1, 0, 1


def split(tree: PyTree, readings: Readings, power: int) -> tuple[PyTree, PyTree]:
    """The selected leaves as matrices, and the rest, each with gaps for the other."""
    rest = trees.by_path(tree)
    selected = {
        path: reading.rescale(reading.to_matrices(rest.pop(path)), power)
        for path, reading in readings.items()
    }
    return (
        trees.rebuild(tree, selected, gap=optax.MaskedNode()),
        trees.rebuild(tree, rest, gap=optax.MaskedNode()),
    )


def replace(tree: PyTree, readings: Readings, part: PyTree, power: int) -> PyTree:
    """The tree, with what one part of its split now holds in the place of its own."""
    leaves = trees.by_path(tree)
    for path, value in trees.by_path(part).items():
        if reading := readings.get(path):
            value = reading.to_leaf(reading.rescale(value, -power), leaves[path])
        leaves[path] = value
    return trees.rebuild(tree, leaves)


def leaf_updates(
    params: PyTree, readings: Readings, changes: PyTree
) -> dict[str, Array]:
    """The selected leaves' updates, by path, from those of their matrices."""
    leaves = trees.by_path(params)
    return {
        path: readings[path].to_update(change, leaves[path])
        for path, change in trees.by_path(changes).items()
    }


def split_arguments(
    arguments: Mapping[str, Any], params: PyTree, readings: Readings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each part's extra arguments. Optax's names say which concern the parameters."""

    def of_a_part(function: Callable[..., Any]) -> Callable[..., Any]:
        # A line search reads the signature, to see which arguments to pass on.
        @functools.wraps(function)
        def call(part: PyTree, *args: Any, **kwargs: Any) -> Any:
            return function(replace(params, readings, part, POINTS), *args, **kwargs)

        return call

    selected = dict(arguments)
    for name in ("value_fn", "obj_fn"):
        if callable(selected.get(name)):
            selected[name] = of_a_part(selected[name])
    rest = dict(selected)
    structure: Any = jax.tree.structure(params)
    if structure == jax.tree.structure(arguments.get("grad")):
        selected["grad"], rest["grad"] = split(arguments["grad"], readings, GRADIENTS)
    return selected, rest


def check_gradients(gradients: PyTree, params: PyTree, only: Readings | None) -> None:
    def chosen(tree: PyTree) -> dict[str, Any]:
        leaves = trees.by_path(tree).items()
        return {path: leaf for path, leaf in leaves if only is None or path in only}

    leaf_checks.gradients_match(chosen(gradients), chosen(params))


def selection(params: PyTree, readings: Readings) -> PyTree:
    """{signature: None} at each selected leaf. As structure, `jit` can read it."""
    if trees.is_probe(params):
        return trees.UNLIKE_PARAMS
    signatures = {path: {reading.signature: None} for path, reading in readings.items()}
    return trees.rebuild(params, signatures)


def check_selection(selection: PyTree, readings: Readings) -> None:
    keys = (path.rpartition("/") for path in trees.by_path(selection, trees.is_gap))
    old = {path: key for path, _, key in keys if key.startswith("batch=")}
    new = {path: reading.signature for path, reading in readings.items()}

    def in_words(signatures: dict[str, str]) -> dict[str, str]:
        return {
            path: f"the layout {layouts.from_signature(signature)}"
            for path, signature in signatures.items()
        }

    leaf_checks.state_matches(in_words(old), in_words(new), absent="no constraint")
