"""Lets `jit` reuse a compiled solver, for a loss that is a new closure on each call.

A cache keyed on the function would miss every lambda. Worse, it would keep the old
value of any variable that the loss reads. So the loss is traced on every call, which is
cheap. The arrays that it closes over become arguments, and the rest of it is compared
by the structure of its jaxpr.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from stiefax._base.trees import PyTree

# The parameters that hold a custom derivative, as a function that is new on each trace.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


@dataclasses.dataclass(frozen=True)
class _Program:
    key: Any
    run: Callable[..., Any] = dataclasses.field(compare=False)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["program"]
)
@dataclasses.dataclass(frozen=True)
class Traced:
    """A function, as a pytree whose leaves are all the arrays that it reads."""

    program: _Program
    arrays: PyTree

    def __call__(self, *arguments: PyTree) -> PyTree:
        return self.program.run(self.arrays, *arguments)


def trace(
    function: Callable[..., Any],
    args: PyTree,
    *examples: PyTree,
    differentiated: bool = False,
) -> Traced:
    """`function(args, *arguments)` for arguments like the examples, with `args` bound.

    It equals any other that computes the same from its arrays. If it is going to be
    `differentiated`, their custom derivatives have to be the same too.
    """
    leaves, structure = jax.tree.flatten(args)
    is_data = [
        isinstance(leaf, jax.Array | np.ndarray | np.inexact | float | complex)
        for leaf in leaves
    ]
    data = [
        leaf if chosen else None for leaf, chosen in zip(leaves, is_data, strict=True)
    ]

    def with_args(data: list[Any], *arguments: PyTree) -> PyTree:
        pairs = zip(data, leaves, strict=True)
        merged = [static if value is None else value for value, static in pairs]
        return function(jax.tree.unflatten(structure, merged), *arguments)

    traced, shapes = jax.make_jaxpr(with_args, return_shape=True)(data, *examples)
    jaxpr, results = traced.jaxpr, jax.tree.structure(shapes)

    def run(arrays: PyTree, *arguments: PyTree) -> PyTree:
        constants, data = arrays
        flat = jax.tree.leaves((data, arguments))
        return jax.tree.unflatten(results, jax.core.eval_jaxpr(jaxpr, constants, *flat))

    arrays, rules = (list(traced.consts), data), set[str]()
    # Some versions of JAX keep the outermost constants in the jaxpr too.
    key: Any = results, _structure(jaxpr, rules)[:-1]  # type: ignore[index]
    if differentiated and rules:
        anonymous = Traced(_Program(object(), run), arrays)
        key += tuple(_structure(x, rules) for x in _derivatives(anonymous, *examples))
    return Traced(_Program(key, run), arrays)


def has_second_derivative(objective: Traced, point: PyTree) -> bool:
    return len(_derivatives(objective, point)) == 2


def _derivatives(objective: Traced, point: PyTree) -> list[Any]:
    """The jaxprs of the first derivative and, if JAX can trace it, of the second."""

    def first(objective: Traced, point: PyTree) -> PyTree:
        return jax.grad(lambda point: objective(point)[0])(point)

    def second(objective: Traced, point: PyTree) -> PyTree:
        return jax.vjp(functools.partial(first, objective), point)[1](point)

    found = [jax.make_jaxpr(first)(objective, point)]
    # These are what JAX raises for a callback or a loop that it cannot differentiate.
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):
        found.append(jax.make_jaxpr(second)(objective, point))
    return found


def _structure(value: Any, rules: set[str]) -> Hashable:
    """A key for a jaxpr or a parameter. Custom derivatives are noted in `rules`."""
    if isinstance(value, tuple | list):
        return type(value), *(_structure(each, rules) for each in value)
    if isinstance(value, jax.Array | np.ndarray) and not isinstance(
        value, jax.core.Tracer
    ):
        return _contents(value)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value if isinstance(value, Hashable) else object()
    jaxpr, numbers = getattr(value, "jaxpr", value), dict[Any, int]()

    def atom(each: Any) -> Hashable:
        if isinstance(each, core.Literal):
            return each.aval, _contents(each.val)
        return each.aval, numbers.setdefault(each, len(numbers))

    parts: list[Hashable] = [*map(atom, (*jaxpr.constvars, *jaxpr.invars))]
    for equation in jaxpr.eqns:
        rules |= equation.params.keys() & _RULES
        params = [each for each in equation.params.items() if each[0] not in _RULES]
        atoms = map(atom, (*equation.invars, *equation.outvars))
        parts.append((equation.primitive, _structure(params, rules), *atoms))
    constants = _structure(getattr(value, "consts", ()), rules)
    return *parts, *map(atom, jaxpr.outvars), constants


def _contents(array: Any) -> Hashable:
    if jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.shape(array), hashlib.sha256(np.asarray(array).tobytes()).digest()
