"""Identities that mark the parts of a function that the reading takes as a whole.

They are one primitive, so the marks survive `jit`, `vmap` and `scan`, and no name that
a user gives to a function can imitate them. A mark returns its first operand. The
others are earlier marks that it belongs with.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_MARK = core.Primitive("stiefax_mark")
NAME = _MARK.name


def assumed(function: Callable[[Array], Array], x: Array, constant: float) -> Array:
    result = function(_MARK.bind(x, role="assumed argument"))
    return _MARK.bind(result, x, role="assumed result", constant=constant)


def residual(
    linear: Callable[[Array], Array], activation: Callable[[Array], Array], x: Array
) -> Array:
    x = _MARK.bind(x, role="block input")
    hidden, transposed = jax.vjp(linear, x)
    hidden = _MARK.bind(hidden, x, role="block hidden")
    activated = activation(hidden)
    if jnp.shape(activated) != hidden.shape:
        raise ValueError(
            f"residual's activation turned the shape {hidden.shape} into "
            f"{jnp.shape(activated)}, so it is not entrywise. Use one such as relu."
        )
    activated = _MARK.bind(
        activated.astype(hidden.dtype), hidden, role="block activated"
    )
    output = x - 2 * transposed(activated)[0]
    return _MARK.bind(output, x, hidden, activated, role="block output")


def _first(value: Any, *_: object, **__: object) -> Any:
    return value


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    # The tangent is left unmarked: a bound says nothing of a derivative's own.
    return _MARK.bind(*primals, **params), tangents[0]


def _batch(values: Any, axes: Any, **params: Any) -> tuple[Any, Any]:
    if params["role"].startswith("block"):
        # A block's marks are compared entry by entry, so their axes have to agree.
        values = [
            x if i is None else jnp.moveaxis(x, i, 0)
            for x, i in zip(values, axes, strict=True)
        ]
        return _MARK.bind(*values, **params), None if axes[0] is None else 0
    if axes[0] is not None and axes[-1] is None:
        # One argument goes through several functions, each with this constant.
        params["constant"] *= math.sqrt(values[0].shape[axes[0]])
    return _MARK.bind(*values, **params), axes[0]


_MARK.def_impl(_first)
_MARK.def_abstract_eval(_first)
mlir.register_lowering(_MARK, lambda _, value, *__, **___: [value])
ad.primitive_jvps[_MARK] = _jvp
batching.primitive_batchers[_MARK] = _batch
