"""Reads from an optimiser's state whether it keeps its leaves on the manifold.

An Optax transformation is a pair of closures, so its state is all that can be read of
it. A chain's state is a plain tuple, with one entry for each stage.
"""

import collections
from typing import Any

import jax
import optax

from stiefax._base import trees
from stiefax._leaves import parts

# The state of each last stage, and how to read from it the paths that it steps.
_RETRACTIONS: dict[str, Any] = {
    "CayleyRetractionState": lambda state: trees.by_path(state.size),
    "CayleyLBFGSState": lambda state: parts.signatures(state.selection),
    "_ReferenceState": lambda state: trees.by_path(state.momentum),
}
# The wrappers that pass an update on whole or not at all, and their optimiser's field.
_WHOLE = {
    optax.ApplyIfFiniteState: "inner_state",
    optax.ConditionallyMaskState: "inner_state",
    optax.InjectHyperparamsState: "inner_state",
    optax.InjectStatefulHyperparamsState: "inner_state",
    optax.MaskedState: "inner_state",
    optax.MultiStepsState: "inner_opt_state",
}
_LINE_SEARCH = (
    "Optax's line searches follow straight lines, which leave it. Use "
    "stiefax.cayley_lbfgs or stiefax.minimize, which search along it."
)
# What cannot run on a part of the leaves or before a retraction, and where it can.
_IMPOSSIBLE = {
    optax.ScaleByBacktrackingLinesearchState: _LINE_SEARCH,
    optax.ScaleByZoomLinesearchState: _LINE_SEARCH,
    optax.LookaheadState: (
        "optax.lookahead needs two copies of all parameters. Put it outside, and land "
        "both: optax.chain(optax.lookahead(tx, ...), stiefax.keep_orthonormal(mask)), "
        "with a mask such as '*kernel' that matches both copies."
    ),
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "private training needs each example's whole gradient. Aggregate first: "
        "optax.chain(optax.contrib.differentially_private_aggregate(...), tx)."
    ),
}
# These wrap an optimiser, and mix its results.
_MIXERS = optax.contrib.MechanicState, optax.contrib.ScheduleFreeState


def retracted_last(state: Any) -> set[str]:
    """The paths whose updates the state shows to come straight from a retraction."""
    if paths := _RETRACTIONS.get(type(state).__name__):
        return set(paths(state))
    if field := _WHOLE.get(type(state)):
        return retracted_last(getattr(state, field))
    if isinstance(state, optax.PartitionState):
        return set().union(*map(retracted_last, state.inner_states.values()))
    if type(state) is collections.OrderedDict:
        state = tuple(state.values())
    if type(state) is not tuple or not state:
        return set()
    # A bare array among the entries shows a wrapper's own state, and no chain's.
    has_array = any(jax.tree_util.all_leaves([entry]) for entry in state)
    return set() if has_array else retracted_last(state[-1])


def require_possible(state: optax.OptState, path: str) -> None:
    """Refuses a pipeline that cannot train the leaf at this path."""
    for node in jax.tree.leaves(state, lambda node: type(node) in _IMPOSSIBLE):
        if reason := _IMPOSSIBLE.get(type(node)):
            raise ValueError(f"{trees.name(path)} is on the manifold, but {reason}")


def require_retraction(state: optax.OptState, path: str) -> None:
    """For the optimiser that `constrain` gives the leaf at this path."""
    require_possible(state, path)
    # `optax.set_to_zero` has an empty state, and frozen leaves stay where they are.
    if not _retracts(state) and not isinstance(state, optax.EmptyState):
        raise ValueError(
            f"{trees.name(path)} is selected, but constrain's first optimiser has no "
            "retraction to keep it orthonormal. The order is constrain(stiefel, other, "
            "mask): swap the two, or wrap the first in stiefax.on_manifold."
        )


def require_nothing_after_retraction(state: optax.OptState, path: str) -> None:
    """For a half-precision leaf, whose float32 copy would not follow a later stage."""
    if (culprit := _after_retraction(state)) is not None:
        raise ValueError(
            f"{trees.name(path)} is in half precision, and the stage with the state "
            f"{type(culprit).__name__} acts after the retraction. Move it before the "
            "optimiser, or give the whole pipeline to stiefax.on_manifold."
        )


def _retracts(state: optax.OptState) -> bool:
    return any(optax.tree.get_all_with_path([state], kind) for kind in _RETRACTIONS)


def _after_retraction(state: optax.OptState) -> optax.OptState:
    """The state of a stage that changes a retraction's result, if there is one."""
    if not _retracts(state) or type(state).__name__ in _RETRACTIONS:
        return None
    if isinstance(state, _MIXERS):
        return state
    if type(state) is tuple:
        return _after_retraction(state[-1]) if _retracts(state[-1]) else state[-1]
    children = jax.tree.leaves(state, lambda node: node is not state)
    return next((x for x in map(_after_retraction, children) if x is not None), None)
