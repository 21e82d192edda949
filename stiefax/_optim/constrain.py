"""Applies a mask: to an optimiser, and to the parameters' initial values."""

from typing import Any, NamedTuple

import jax
import optax
from jax import Array

from stiefax._base import checks, leaf_checks, linalg, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import boxes, leafwise, masks, meshes, parts
from stiefax._leaves.layouts import ResolvedLayout
from stiefax._leaves.masks import Mask
from stiefax._optim import composition, landing
from stiefax._step import orthogonalize


class ConstrainState(NamedTuple):
    """The states of `constrain`'s two optimisers, and how it read each leaf."""

    stiefel: optax.OptState
    other: optax.OptState
    selection: PyTree


def constrain(
    stiefel: optax.GradientTransformation,
    other: optax.GradientTransformation,
    mask: Mask,
) -> optax.GradientTransformationExtraArgs:
    """Sends the selected leaves to `stiefel`, as matrices, and the rest to `other`.

    Of the extra arguments to `update`, `grad` is split as the gradients are, and
    `value_fn`, `obj_fn` and `grad_fn` become functions of each optimiser's own leaves.
    The others reach both optimisers as they are.

    Args:
      stiefel: an optimiser with a retraction, such as `cayley_sgd`. Unless its state
        shows that the retraction comes last, its updates are landed as
        `keep_orthonormal` lands them.
      other: any Optax optimiser, or another `constrain`.
      mask: a glob over `/`-joined paths, a list of globs, a dict from glob to
        layout, a pytree (or prefix tree) of layouts, or a function from the
        parameters to one of these. A layout is `False`, `True`, `"conv"`, `"stack"`,
        `"sphere"`, `"unit_columns"`, `"unit_rows"` or a `Layout`.

    Examples:
      >>> import jax.numpy as jnp, optax, stiefax
      >>> params = {"kernel": jnp.eye(3, 2), "bias": jnp.zeros(2)}
      >>> tx = stiefax.constrain(stiefax.cayley_sgd(0.1), optax.sgd(0.1), "kernel")
      >>> gradients = optax.tree.ones_like(params)
      >>> updates, _ = tx.update(gradients, tx.init(params), params)
      >>> print(updates["bias"])
      [-0.1 -0.1]
    """
    checks.transformation("stiefel", stiefel)
    checks.transformation("other", other)
    on_selected = optax.with_extra_args_support(stiefel)
    on_rest = optax.with_extra_args_support(other)

    def init(params: PyTree) -> ConstrainState:
        resolved = masks.resolve(mask, params) if jax.tree.leaves(params) else {}
        selected, rest = parts.split(params, resolved, parts.POINTS)
        parts.check_rotations(selected, resolved)
        stiefel_state = on_selected.init(boxes.named(selected, params, resolved))
        if resolved:
            composition.require_retraction(stiefel_state, next(iter(resolved)))
        leaves = trees.by_path(selected).items()
        if halves := [path for path, leaf in leaves if linalg.is_half(leaf.dtype)]:
            composition.require_nothing_after_retraction(stiefel_state, halves[0])
        selection = parts.selection(params, resolved)
        return ConstrainState(stiefel_state, on_rest.init(rest), selection)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ConstrainState]:
        leaf_checks.params_given(params)
        leaf_checks.state_type(state, ConstrainState)
        resolved = masks.resolve(mask, params)
        parts.check_selection(state.selection, resolved, params)
        parts.check_gradients(updates, params, resolved)
        selected_params, rest_params = parts.split(params, resolved, parts.POINTS)
        widened = _widen_scaled_float16(updates, resolved)
        gradients = trees.rebuild(updates, trees.by_path(updates) | widened)
        selected, rest = parts.split(gradients, resolved, parts.GRADIENTS)
        for_selected, for_rest = parts.split_arguments(extra_args, params, resolved)
        bare = boxes.unbox_matrices(state.stiefel)
        selected, stiefel_state = on_selected.update(
            selected, bare, selected_params, **for_selected
        )
        held = composition.retracted_last(stiefel_state)
        stiefel_state = boxes.boxed_like(stiefel_state, state.stiefel)
        if unheld := {x: y for x, y in resolved.items() if x not in held}:
            landed = landing.landed(selected_params, selected, unheld)
            landed = leafwise.as_updates(landed, selected, selected_params)
            selected = trees.by_path(selected) | trees.by_path(landed)
        rest, other_state = on_rest.update(rest, state.other, rest_params, **for_rest)
        changes = parts.leaf_updates(params, resolved, selected) | trees.by_path(rest)
        if widened:
            # The wider dtype must show neither in the updates nor in the state.
            own = {path: changes[path] for path in widened}
            changes |= trees.by_path(leafwise.as_updates(own, updates, params))
            stiefel_state = optax.tree.cast_like(stiefel_state, state.stiefel)
        state = ConstrainState(stiefel_state, other_state, state.selection)
        return trees.rebuild(updates, changes), state

    return optax.GradientTransformationExtraArgs(init, update)


def _widen_scaled_float16(
    gradients: PyTree, resolved: dict[str, ResolvedLayout]
) -> dict[str, Array]:
    """Float32 versions of the gradients that a scale could push out of float16."""
    return {
        path: linalg.widen(gradient)
        for path, gradient in trees.by_path(gradients).items()
        if path in resolved and resolved[path].scale != 1
        if gradient.dtype == "float16"
    }


def orthonormalize(params: PyTree, mask: Mask = None) -> PyTree:
    """Moves each selected leaf to the nearest orthonormal one, its polar factor.

    A leaf keeps its dtype and sharding, and gets its layout's scale. Where its rank is
    deficient, the missing directions are filled in arbitrarily.

    Args:
      params: a pytree, or one array.
      mask: as in `constrain`. `None` reads every leaf as `"stack"`.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> print(stiefax.orthonormalize(jnp.array([[3.0], [4.0]])).T.round(3))
      [[0.6 0.8]]
    """
    resolved = masks.resolve(mask, params)
    leaves = trees.by_path(params)
    for path in resolved:
        leaf_checks.has_values(path, leaves[path])
    selected = leafwise.matrices(parts.split(params, resolved, parts.UNSCALED)[0])
    nearest: dict[str, Array] = {}
    for rotation in (False, True):
        chosen = {
            x: y for x, y in selected.items() if resolved[x].is_rotation == rotation
        }
        nearest |= leafwise.map_matrices(
            orthogonalize.nearest, chosen, rotation=rotation
        )
    for path, matrices in nearest.items():
        leaf, matrices = leaves[path], resolved[path].rescale(matrices, 1)
        matrices = matrices.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
        leaves[path] = meshes.placed_like(resolved[path].to_leaf(matrices, leaf), leaf)
    return trees.rebuild(params, leaves)
