"""Splits a tree into its selected matrices and the rest, and joins them again."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from stiefax._base import trees
from stiefax._base.trees import PyTree
from stiefax._leaves.layouts import Reading

Readings = dict[str, Reading]


def split(tree: PyTree, readings: Readings) -> tuple[PyTree, PyTree]:
    """The selected leaves as matrices, and the rest, each with gaps for the other."""
    rest = trees.by_path(tree)
    selected = {
        path: reading.to_matrices(rest.pop(path)) for path, reading in readings.items()
    }
    return (
        trees.rebuild(tree, selected, gap=optax.MaskedNode()),
        trees.rebuild(tree, rest, gap=optax.MaskedNode()),
    )


def as_leaves(params: PyTree, readings: Readings, *parts: PyTree) -> dict[str, Any]:
    """What the parts of a split hold, by path, shaped and sharded as the parameters."""
    points = trees.by_path(params)
    return {
        path: readings[path].to_leaf(value, points[path]) if path in readings else value
        for part in parts
        for path, value in trees.by_path(part).items()
    }


def split_arguments(
    arguments: Mapping[str, Any], params: PyTree, readings: Readings
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each part's extra arguments. Optax's names say which concern the parameters."""

    def of_a_part(function: Callable[..., Any]) -> Callable[..., Any]:
        # A line search reads the signature, to see which arguments to pass on.
        @functools.wraps(function)
        def call(part: PyTree, *args: Any, **kwargs: Any) -> Any:
            leaves = trees.by_path(params) | as_leaves(params, readings, part)
            return function(trees.rebuild(params, leaves), *args, **kwargs)

        return call

    selected = {
        name: of_a_part(value)
        if name in ("value_fn", "obj_fn") and callable(value)
        else value
        for name, value in arguments.items()
    }
    rest = dict(selected)
    if jax.tree.structure(arguments.get("grad")) == jax.tree.structure(params):
        selected["grad"], rest["grad"] = split(arguments["grad"], readings)
    return selected, rest
