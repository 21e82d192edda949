"""Splits a tree into its selected matrices and the rest, and joins them again."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._base import leaf_checks, linalg, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import layouts
from stiefax._leaves.layouts import ResolvedLayout

ResolvedLayouts = dict[str, ResolvedLayout]

# A leaf is its scale times orthonormal matrices. So points are divided by the scale
# and, by the chain rule, gradients are multiplied by it. These are the exponents.
POINTS, UNSCALED, GRADIENTS = -1, 0, 1


def split(tree: PyTree, resolved: ResolvedLayouts, power: int) -> tuple[PyTree, PyTree]:
    """The selected leaves as matrices, and the rest, with `MaskedNode` elsewhere."""
    rest = trees.by_path(tree)
    selected = {
        path: layout.rescale(layout.to_matrices(rest.pop(path)), power)
        for path, layout in resolved.items()
    }
    return (
        trees.rebuild(tree, selected, missing=optax.MaskedNode()),
        trees.rebuild(tree, rest, missing=optax.MaskedNode()),
    )


def replace(
    tree: PyTree, resolved: ResolvedLayouts, part: PyTree, power: int
) -> PyTree:
    """The inverse of `split`: writes the leaves of one part back into the tree."""
    leaves = trees.by_path(tree)
    for path, value in trees.by_path(part).items():
        if layout := resolved.get(path):
            value = layout.to_leaf(layout.rescale(value, -power), leaves[path])
        leaves[path] = value
    return trees.rebuild(tree, leaves)


def leaf_updates(
    params: PyTree, resolved: ResolvedLayouts, changes: PyTree
) -> dict[str, Array]:
    """The selected leaves' updates, by path, from those of their matrices."""
    leaves = trees.by_path(params)
    return {
        path: resolved[path].to_update(change, leaves[path])
        for path, change in trees.by_path(changes).items()
    }


def split_arguments(
    arguments: Mapping[str, Any], params: PyTree, resolved: ResolvedLayouts
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The extra arguments for each part. Optax's conventional names are adapted."""

    def of_a_part(function: Callable[..., Any]) -> Callable[..., Any]:
        # A line search reads the signature, to see which arguments to pass on.
        @functools.wraps(function)
        def call(part: PyTree, *args: Any, **kwargs: Any) -> Any:
            return function(replace(params, resolved, part, POINTS), *args, **kwargs)

        return call

    selected = dict(arguments)
    for name in ("value_fn", "obj_fn"):
        if callable(selected.get(name)):
            selected[name] = of_a_part(selected[name])
    rest = dict(selected)
    if callable(arguments.get("grad_fn")):
        whole = of_a_part(arguments["grad_fn"])

        def gradient_of(index: int, *args: Any, **kwargs: Any) -> PyTree:
            return split(whole(*args, **kwargs), resolved, GRADIENTS)[index]

        selected["grad_fn"] = functools.partial(gradient_of, 0)
        rest["grad_fn"] = functools.partial(gradient_of, 1)
    structure: Any = jax.tree.structure(params)
    if structure == jax.tree.structure(arguments.get("grad")):
        selected["grad"], rest["grad"] = split(arguments["grad"], resolved, GRADIENTS)
    return selected, rest


def check_gradients(
    gradients: PyTree, params: PyTree, only: ResolvedLayouts | None
) -> None:
    def chosen(tree: PyTree) -> dict[str, Any]:
        leaves = trees.by_path(tree).items()
        return {path: leaf for path, leaf in leaves if only is None or path in only}

    leaf_checks.gradients_match(chosen(gradients), chosen(params))


def check_rotations(matrices: PyTree, resolved: ResolvedLayouts) -> None:
    """Refuses a reflection where a rotation is asked for, if its values are known."""
    for path, leaf in trees.by_path(matrices).items():
        if resolved[path].is_rotation and not isinstance(leaf, jax.ShapeDtypeStruct):
            is_reflection = jnp.any(jnp.linalg.slogdet(linalg.widen(leaf)).sign < 0)
            if not isinstance(is_reflection, jax.core.Tracer) and is_reflection:
                raise ValueError(
                    f"{trees.describe(path, leaf)} and a negative determinant, but its "
                    "layout asks for a rotation, and no step can change that sign. "
                    "Start from stiefax.orthonormalize(params, mask)."
                )


def selection(params: PyTree, resolved: ResolvedLayouts) -> PyTree:
    """Records the layouts in a state, as `{signature: None}` at each selected leaf.

    Dictionary keys belong to a tree's structure, so they can be read under `jit`.
    """
    if trees.is_probe(params):
        return trees.UNLIKE_PARAMS
    signatures = {path: {layout.signature: None} for path, layout in resolved.items()}
    return trees.rebuild(params, signatures)


def signatures(selection: PyTree) -> dict[str, str]:
    """Reads back what `selection` recorded, by path."""
    paths = trees.by_path(selection, trees.is_placeholder)
    keys = (path.rpartition("/") for path in paths)
    return {path: key for path, _, key in keys if key.startswith("batch=")}


def check_selection(
    selection: PyTree, resolved: ResolvedLayouts, params: PyTree
) -> None:
    """Refuses a state that was made for other layouts."""
    old = signatures(selection)
    new = {path: layout.signature for path, layout in resolved.items()}
    if old == new:
        return
    leaves = trees.by_path(params)

    def in_words(path: str, signature: str) -> str:
        names = layouts.names_by_signature(leaves.get(path, 0))
        if path in resolved:
            names.setdefault(new[path], resolved[path].constructor)
        return f"the layout {names.get(signature, f'({signature})')}"

    leaf_checks.state_matches(
        {path: in_words(path, signature) for path, signature in old.items()},
        {path: in_words(path, signature) for path, signature in new.items()},
        absent="no constraint",
    )
