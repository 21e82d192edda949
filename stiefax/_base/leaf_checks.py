"""Checks of leaves, gradients and states, which run before any work is done."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from stiefax._base import linalg, trees

# A float32 matrix of this many rows and columns takes 1 GiB.
LARGEST_DENSE_SIZE = 16_384


def matrix_leaf(path: str, leaf: Any, least_rank: int = 2) -> None:
    shape = getattr(leaf, "shape", ())
    if len(shape) < least_rank:
        needs = "a matrix needs at least two axes"
        problem = f"but {needs if least_rank == 2 else 'a unit vector needs an axis'}"
    elif 0 in shape:
        problem = "but an empty matrix cannot be orthonormal"
    elif not jnp.issubdtype(leaf.dtype, jnp.inexact) or leaf.dtype.itemsize < 2:
        problem = (
            f"and dtype {leaf.dtype}, but an orthonormal matrix needs a floating or "
            "complex dtype of at least 16 bits"
        )
    else:
        return
    hint = ""
    if not path and len(shape) == 1:
        hint = " If optax.flatten made it, put that inside stiefax.on_manifold."
    raise ValueError(
        f"{trees.describe(path, leaf)}, {problem}. Leave it out with a mask, as in "
        "stiefax.constrain(stiefel, other, '*/kernel'), or make it such a matrix."
        + hint
    )


def dense_size(path: str, leaf: Any) -> None:
    size = max(leaf.shape[-2:])
    if size > LARGEST_DENSE_SIZE:
        raise ValueError(
            f"{trees.describe(path, leaf)}, so its dense generator would be "
            f"{size}x{size}; the limit is {LARGEST_DENSE_SIZE}. Use the tuned path, "
            "which never forms it: stiefax.cayley_sgd, stiefax.cayley_adam or "
            "stiefax.geometry.retract."
        )


def solver_leaf(path: str, leaf: Array) -> None:
    dtype = leaf.dtype
    if dtype.itemsize < 4:
        raise ValueError(
            f"{trees.describe(path, leaf)} and dtype {dtype}, but a line search needs "
            "floats of at least 32 bits. Cast the leaf, or, if it is no unknown, let "
            "the loss close over it."
        )


def solver_start(path: str, leaf: Any) -> None:
    if type(leaf) is int or jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.integer):
        raise ValueError(
            f"{trees.describe(path, leaf)} and holds "
            f"{getattr(leaf, 'dtype', 'an integer')}, so it cannot be solved for. Give "
            "an unknown a floating dtype, as in 0.0 and not 0, or pass a constant in "
            "args."
        )


def loss_value(value: Any) -> None:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float):
        remedy = "Return the number alone, or a pair with has_aux=True"
        problem = f"a {type(value).__name__}. {remedy}"
    elif jnp.ndim(value) != 0:
        problem = f"shape {jnp.shape(value)}. Reduce it, as with jnp.sum"
    elif not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        problem = f"dtype {jnp.result_type(value)}. Return a float, such as its .real"
    else:
        return
    raise ValueError(f"The loss must return a real scalar, but it returned {problem}.")


def preconditioned(found: Mapping[str, Any], gradients: Mapping[str, Any]) -> None:
    def kind(leaf: Any) -> str:
        if leaf is None:
            return "nothing"
        number = "complex" if jnp.iscomplexobj(leaf) else "real"
        return f"a {number} array of shape {jnp.shape(leaf)}"

    for path in sorted(found.keys() | gradients.keys()):
        if kind(found.get(path)) != kind(gradients.get(path)):
            raise ValueError(
                f"{trees.name(path)} is {kind(gradients.get(path))} in the gradient, "
                f"but the preconditioner returned {kind(found.get(path))} for it. "
                "Return a tree with the gradient's structure and shapes."
            )


def same_unknowns(old: Mapping[str, str], new: Mapping[str, str]) -> None:
    for path in sorted(old.keys() | new.keys()):
        if old.get(path) != new.get(path):
            raise ValueError(
                f"resume is the solution of another problem. {trees.name(path)} was "
                f"{old.get(path, 'absent')} there, and is {new.get(path, 'absent')} "
                "here. Pass the same kind of parameters and mask, or drop resume."
            )


def params_given(params: optax.Params | None) -> None:
    if params is None:
        raise ValueError(
            "A step on the manifold depends on where it starts, so update needs "
            "params. Pass them: tx.update(grads, state, params)."
        )


def gradients_match(
    gradients: Mapping[str, Array], points: Mapping[str, Array]
) -> None:
    for path in sorted(gradients.keys() | points.keys()):
        gradient, point = gradients.get(path), points.get(path)
        leaf = trees.describe(path, gradient if point is None else point)
        if point is None:
            problem = f"{leaf} in the gradients, but is no parameter"
        elif gradient is None:
            problem = f"{leaf}, but has no gradient"
        elif jnp.shape(gradient) != point.shape:
            problem = f"{leaf}, but its gradient {jnp.shape(gradient)}"
        elif jnp.iscomplexobj(gradient) and not jnp.iscomplexobj(point):
            problem = f"{leaf} and is real, but its update is complex"
        else:
            continue
        raise ValueError(
            f"{problem}. Pass gradients with the structure, shapes and kind of params."
        )


def has_values(path: str, leaf: Array | jax.ShapeDtypeStruct) -> None:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise ValueError(
            f"{trees.describe(path, leaf)}, but no values. Pass real arrays, or make "
            "this call inside jax.eval_shape too."
        )


def state_matches(old: Mapping[str, str], new: Mapping[str, str], absent: str) -> None:
    """Compares what each leaf had when the state was made with what it needs now."""
    changes = [
        f"{trees.name(path)} had {old.get(path, absent)} at tx.init, but now needs "
        f"{new.get(path, absent)}."
        for path in sorted(old.keys() | new.keys())
        if old.get(path) != new.get(path)
    ]
    if changes:
        raise ValueError(
            "The optimiser state belongs to another mask or to other parameters. "
            f"{' '.join(changes[:3])} Go back to the mask and the parameters that the "
            "state was made for, or make a new state with tx.init(params)."
        )


def state_type(state: optax.OptState, expected: type) -> None:
    if not isinstance(state, expected):
        raise ValueError(
            f"The optimiser state holds a {type(state).__name__} where this "
            f"optimiser's has a {expected.__name__}. Pass the state that its own "
            "tx.init(params) gave, or restore a checkpoint into that."
        )


def chain_entries(state: optax.OptState, count: int) -> Any:
    if len(state) != count:
        raise ValueError(
            f"The optimiser state has {len(state)} entries, but this optimiser's has "
            f"{count}. Pass the state that its own tx.init(params) gave."
        )
    return state


def copies_match(copies: Mapping[str, Array], points: Mapping[str, Array]) -> None:
    for path, point in points.items():
        if linalg.is_half(point.dtype) and path not in copies:
            raise ValueError(
                f"{trees.describe(path, point)} and dtype {point.dtype}, but the "
                "state was made for a wider dtype and has no float32 copy of it. Cast "
                "the parameters before tx.init."
            )
