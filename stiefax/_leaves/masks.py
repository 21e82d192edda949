"""Resolves every form of mask to a layout for each selected leaf.

A glob, a dict of globs and a pytree all come down to entries from a pattern to a
layout, because a pytree's paths are patterns without wildcards.
"""

import difflib
import fnmatch
from typing import Any

import jax
import numpy as np
import optax

from stiefax._base import trees
from stiefax._base.trees import PyTree
from stiefax._leaves import layouts
from stiefax._leaves.layouts import LayoutLike, ResolvedLayout

Mask = Any


def resolve(mask: Mask, params: PyTree) -> dict[str, ResolvedLayout]:
    """The layout of each leaf that the mask selects, by path."""
    entries: dict[str, LayoutLike] = (
        {"": "stack"} if mask is None else _entries(mask, params)
    )
    # An entry may name a module without parameters, or what an outer mask removed.
    nodes = trees.by_path(params, is_leaf=trees.is_childless)
    subtrees = trees.subtrees(params)
    matches = {
        pattern: subtrees.get(pattern) or _matches(pattern, nodes)
        for pattern in entries
    }
    claims: dict[str, list[str]] = {path: [] for path in nodes}
    for pattern, paths in matches.items():
        for path in paths:
            claims[path].append(pattern)

    resolved = {}
    for path, leaf in nodes.items():
        if claims[path] and jax.tree.leaves(leaf):
            layout = _decide(path, leaf, claims[path], entries, matches)
            if layout is not False:
                resolved[path] = layouts.resolve(path, leaf, layout)
    # An outer transformation, as in freezing, may have taken every selected leaf away.
    is_taken = any(
        isinstance(leaf, optax.MaskedNode)
        and (_is_function(mask) or any(entries[pattern] for pattern in claims[path]))
        for path, leaf in nodes.items()
    )
    if not resolved and not is_taken:
        raise ValueError(
            "The mask selects no leaf, so nothing would be constrained. Select some of "
            f"{list(trees.by_path(params))[:8]}. A mask function sees the parameters "
            "without Flax's boxes."
        )
    return resolved


def _is_function(mask: Mask) -> bool:
    # An Equinox module of layouts is callable too.
    return isinstance(mask, jax.tree_util.Partial) or (
        callable(mask) and jax.tree_util.all_leaves([mask])
    )


def _entries(mask: Mask, params: PyTree) -> dict[str, LayoutLike]:
    if _is_function(mask):
        mask = mask(trees.unbox(params))
    globs = [mask] if isinstance(mask, str) else mask
    if (
        isinstance(globs, list | tuple | set | frozenset)
        and not hasattr(globs, "_fields")
        and all(isinstance(glob, str) for glob in globs)
    ):
        if not all(map(layouts.is_layout, globs)):
            return dict.fromkeys(globs, True)
        if names := sorted(trees.subtrees(params).keys() & set(globs)):
            raise ValueError(
                f"The mask {names[0]!r} names both a layout and a part of the "
                f"parameters. Write {{{names[0]!r}: True}} for that part, or "
                f"{{'*': {names[0]!r}}} for that layout on every leaf."
            )

    entries = {}
    for pattern, layout in trees.by_path(mask).items():
        layout = bool(layout) if isinstance(layout, np.bool_) else layout
        if not layouts.is_layout(layout):
            raise ValueError(
                f"The mask gives {pattern!r} the layout {layout!r}. Use False, "
                f"{layouts.CHOICES}."
            )
        entries[pattern] = layout
    return entries


def _matches(pattern: str, nodes: dict[str, Any]) -> set[str]:
    """The paths that a glob or a prefix selects. A pattern with none is refused."""
    found = {
        path
        for path in nodes
        if path.startswith(f"{pattern}/") or fnmatch.fnmatchcase(path, pattern)
    }
    placeholders = (path for path, node in nodes.items() if trees.is_placeholder(node))
    if not found and not any(
        pattern.startswith(f"{placeholder}/") for placeholder in placeholders
    ):
        nearest = difflib.get_close_matches(pattern, list(nodes), n=3, cutoff=0)
        escaped = pattern.replace("[", "[[]")
        hint = f" Brackets list characters; for real ones, write {escaped!r}."
        raise ValueError(
            f"The mask entry {pattern!r} matches no leaf. The nearest paths are "
            f"{nearest}. Correct the entry or remove it; a glob must match a whole "
            f"path.{hint if escaped != pattern else ''}"
        )
    return found


def _decide(
    path: str,
    leaf: Any,
    patterns: list[str],
    entries: dict[str, LayoutLike],
    matches: dict[str, set[str]],
) -> LayoutLike:
    """The layout of the narrowest entry, so that a mask can state exceptions."""
    if path in patterns:
        return entries[path]
    narrowest = [
        pattern
        for pattern in patterns
        if not any(matches[other] < matches[pattern] for other in patterns)
    ]
    if len({entries[pattern] for pattern in narrowest}) > 1:
        raise ValueError(
            f"{trees.describe(path, leaf)}, and the mask entries {narrowest} give it "
            "different layouts, with none narrower than the rest. Add an entry with "
            "its whole path, or narrow one of them."
        )
    return entries[narrowest[0]]
