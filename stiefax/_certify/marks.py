"""Two identities that mark where a function with a stated constant starts and ends.

They are primitives, so the marks survive `jit`, `vmap` and `scan`, and no name that a
user gives to a function can imitate them.
"""

import math
from collections.abc import Callable
from typing import Any

from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_START = core.Primitive("stiefax_assumption_start")
# Its operands are the function's result, and the argument from before the start.
_END = core.Primitive("stiefax_assumption_end")
START, END = _START.name, _END.name


def call(function: Callable[[Array], Array], x: Array, constant: float) -> Array:
    return _END.bind(function(_START.bind(x)), x, constant=constant)


def _define(primitive: core.Primitive) -> None:
    def first(value: Any, *_: object, **__: object) -> Any:
        return value

    def jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
        # The tangent is left unmarked: the constant says nothing of a derivative's own.
        return primitive.bind(*primals, **params), tangents[0]

    def batch(values: Any, axes: Any, **params: Any) -> tuple[Any, Any]:
        if axes[0] is not None and axes[-1] is None:
            # One argument goes through several functions, each with this constant.
            params["constant"] *= math.sqrt(values[0].shape[axes[0]])
        return primitive.bind(*values, **params), axes[0]

    primitive.def_impl(first)
    primitive.def_abstract_eval(first)
    mlir.register_lowering(primitive, lambda _, value, *__, **___: [value])
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch


_define(_START)
_define(_END)
