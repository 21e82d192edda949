"""Refuses compositions that would leave the manifold, as their states show them.

An Optax transformation is a pair of closures, so its state is all that can be read of
it. A chain's state is a plain tuple, with one entry for each stage.
"""

import jax
import optax

from stiefax._base import trees

_RETRACTIONS = "CayleyRetractionState", "CayleyLBFGSState", "_ReferenceState"
_LINE_SEARCHES = (
    optax.ScaleByBacktrackingLinesearchState,
    optax.ScaleByZoomLinesearchState,
)
# These wrap an optimiser, and mix its results.
_MIXERS = (
    optax.LookaheadState,
    optax.contrib.MechanicState,
    optax.contrib.ScheduleFreeState,
)


def require_final_retraction(state: optax.OptState, path: str) -> None:
    """For the optimiser that `constrain` gives the leaf at this path."""
    require_no_line_search(state, path)
    # `optax.set_to_zero` has an empty state, and frozen leaves stay where they are.
    if not _retracts(state) and not isinstance(state, optax.EmptyState):
        raise ValueError(
            f"{trees.name(path)} is selected, but constrain's first optimiser has no "
            "retraction to keep it orthonormal. The order is constrain(stiefel, other, "
            "mask): swap the two, or wrap the first in stiefax.on_manifold."
        )
    if (culprit := _after_retraction(state)) is not None:
        raise ValueError(
            f"{trees.name(path)} would leave the manifold, because the stage with the "
            f"state {type(culprit).__name__} acts after the retraction. Move it before "
            "the optimiser, or give the whole pipeline to stiefax.on_manifold."
        )


def require_no_line_search(state: optax.OptState, path: str) -> None:
    def is_search(node: object) -> bool:
        return isinstance(node, _LINE_SEARCHES)

    if any(map(is_search, jax.tree.leaves(state, is_search))):
        raise ValueError(
            f"{trees.name(path)} is on the manifold, but Optax's line searches follow "
            "straight lines, which leave it. Use stiefax.cayley_lbfgs or "
            "stiefax.minimize, which search along it."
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
