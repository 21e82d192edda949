"""Reads from a program for two examples whether either one can act on the other.

Each entry is tainted if one example can reach it, whatever the values. So this also
sees a path that the inputs at hand leave closed. A function that was given to `assume`
may hold operations that are unknown here, so `measurement` also tries those on values.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stiefax._certify import marks, rules
from stiefax._certify.program import Operation, Program, Variable, in_float64

_PRODUCTS = "dot_general", "conv_general_dilated"
_REDUCTIONS = "reduce_sum", "reduce_max", "reduce_min", "reduce_window_"
_COPIED = rules.MOVES | {"scatter-add": rules.MOVES["scatter"]}


def examples_meet(pair: Program) -> bool:
    own = _own_halves(pair.input.shape, np.eye(2, dtype=bool))
    outputs = [x for x in pair.outputs if isinstance(x, Variable)]
    if any(np.prod(x.shape) % 2 for x in outputs):
        return True
    run = functools.partial(pair.returning(outputs).run, apply=_tainted)
    with in_float64():
        reached = [np.asarray(x).reshape(2, 2, -1) for x in jax.jit(jax.vmap(run))(own)]
    return any(x[0, 1].any() or x[1, 0].any() for x in reached)


def _own_halves(shape: tuple[int, ...], is_reached: Any) -> Any:
    """Spreads a truth value for each of the two examples over its half of an array."""
    halves = is_reached[..., None].repeat(math.prod(shape) // 2, -1)
    return halves.reshape(*is_reached.shape[:-1], *shape)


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
    if name in rules.RULES:
        # All the remaining rules are for entrywise operations.
        return [jnp.broadcast_to(functools.reduce(jnp.logical_or, taints), shapes[0])]

    # An unknown operation passes on all that reaches an example's half of any operand.
    # An array without such halves belongs to both examples.
    def has_halves(shape: tuple[int, ...]) -> bool:
        return bool(shape) and shape[0] % 2 == 0

    halves = (
        x.reshape(2, -1).any(1) if has_halves(x.shape) else x.any() for x in taints
    )
    reached = functools.reduce(jnp.logical_or, halves, jnp.zeros(2, bool))
    return [
        _own_halves(x, reached) if has_halves(x) else jnp.full(x, reached.any())
        for x in shapes
    ]
