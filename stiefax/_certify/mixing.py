"""Reads from a program for two examples whether either one can act on the other.

Each entry is tainted if one example can reach it, whatever the values. So this also
sees a path that the inputs at hand leave closed.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stiefax._certify import marks, rules
from stiefax._certify.program import Operation, Program, Variable

_PRODUCTS = "dot_general", "conv_general_dilated"
_REDUCTIONS = "reduce_sum", "reduce_max", "reduce_min", "reduce_window_"
_COPIED = rules.MOVES | {"scatter-add": rules.MOVES["scatter"]}


def examples_meet(pair: Program) -> bool:
    rank = len(pair.input.shape)
    own = np.broadcast_to(
        np.eye(2, dtype=bool).reshape(2, 2, *[1] * (rank - 1)), (2, *pair.input.shape)
    )
    outputs = [x for x in pair.outputs if isinstance(x, Variable)]
    if any(np.prod(x.shape) % 2 for x in outputs):
        return True
    run = jax.jit(
        jax.vmap(functools.partial(pair.returning(outputs).run, apply=_tainted))
    )
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        reached = [np.reshape(x, (2, 2, -1)) for x in run(own)]
    return any(x[0, 1].any() or x[1, 0].any() for x in reached)


def _tainted(operation: Operation, *operands: Any) -> list[Any]:
    name, params = operation.name, operation.equation.params
    types = [x.aval for x in operation.equation.invars]
    taints = [
        x if isinstance(y, Variable) else jnp.zeros(y.shape, bool)
        for x, y in zip(operands, operation.operands, strict=True)
    ]
    numbers = [x.astype(y.dtype) for x, y in zip(taints, types, strict=True)]
    shapes = [x.shape for x in operation.results]
    if name == marks.NAME:
        return taints[:1]
    if name in _PRODUCTS:
        ones = list(map(jnp.ones_like, numbers))
        sides = (numbers[0], ones[1]), (ones[0], numbers[1])
        chosen = [
            x
            for x, y in zip(sides, operation.operands, strict=True)
            if isinstance(y, Variable)
        ]
        return [sum(operation.in_float64(*x)[0] for x in chosen) != 0]
    if name == "sort":
        return [
            jnp.broadcast_to(taints[0].any(params["dimension"], keepdims=True), x)
            for x in shapes
        ]
    if name.startswith(_REDUCTIONS) and len(numbers) == 1:
        sign = -1 if name.endswith("min") else 1
        return [sign * operation.apply(sign * numbers[0])[0] > 0]
    is_fixed = not isinstance(operation.operands[0], Variable)
    if data := slice(1, None) if name == "select_n" and is_fixed else _COPIED.get(name):
        given = [x.astype(y.dtype) for x, y in zip(operands, types, strict=True)]
        given[data] = numbers[data]
        fill = {"fill_value": 0} if "fill_value" in params else {}
        return [x != 0 for x in operation.apply(*given, **fill)]
    if len(shapes) == 1 and all(
        x.ndim in (0, len(shapes[0])) and _fits(x.shape, shapes[0]) for x in taints
    ):
        return [jnp.broadcast_to(functools.reduce(jnp.logical_or, taints), shapes[0])]
    # Only a function that was given to `assume` can hold any other operation.
    return [jnp.zeros(shape, bool) for shape in shapes]


def _fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    return all(size in (1, full) for size, full in zip(shape, whole, strict=False))
