"""Lets `jit` reuse a compiled solver, for a loss that is a new closure on each call.

A cache keyed on the function would miss every lambda. Worse, it would keep the old
value of any variable that the loss reads. So the loss is traced on every call, which is
cheap. The arrays that it closes over become arguments, and the rest of it is compared
by the text of its lowered program.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from stiefax._base.trees import PyTree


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

    def __call__(self, *arguments: Any) -> Any:
        return self.program.run(self.arrays, *arguments)


def trace(function: Callable[..., Any], args: PyTree, *examples: Any) -> Traced:
    """`function(args, *arguments)` for arguments like the examples, with `args` bound.

    The result is equal to no other, until `identified` gives it a key.
    """
    leaves, structure = jax.tree.flatten(args)
    is_data = [
        isinstance(leaf, jax.Array | np.ndarray | np.inexact | float | complex)
        for leaf in leaves
    ]
    data = [
        leaf if chosen else None for leaf, chosen in zip(leaves, is_data, strict=True)
    ]

    def with_args(data: list[Any], *arguments: Any) -> Any:
        pairs = zip(data, leaves, strict=True)
        merged = [static if value is None else value for value, static in pairs]
        return function(jax.tree.unflatten(structure, merged), *arguments)

    traced, shapes = jax.make_jaxpr(with_args, return_shape=True)(data, *examples)
    jaxpr, results = traced.jaxpr, jax.tree.structure(shapes)

    def run(arrays: PyTree, *arguments: Any) -> Any:
        constants, data = arrays
        flat = jax.tree.leaves((data, arguments))
        return jax.tree.unflatten(results, jax.core.eval_jaxpr(jaxpr, constants, *flat))

    return Traced(_Program(object(), run), (list(traced.consts), data))


def identified(traced: Traced, use: Callable[..., Any], *examples: Any) -> Traced:
    """Makes a traced function equal to all others for which `use` lowers alike.

    `use(traced, *examples)` must do all that the solver does with the function, such
    as differentiating it, because functions of equal value can have other derivatives.
    If JAX cannot trace that, its error is raised here.
    """

    def program(arrays: PyTree, *arguments: Any) -> Any:
        return use(Traced(traced.program, arrays), *arguments)

    used = jax.jit(program, keep_unused=True).trace(traced.arrays, *examples)
    leaves = jax.tree.leaves((traced, examples))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        # The caller's own `jit` caches this call, and may bind axes that the loss uses.
        return traced
    lowered = used.lower()
    text = lowered.as_text()
    if "callback" in text:
        # The text does not say which Python function is called back.
        return traced
    key = text, lowered.out_tree
    return Traced(_Program(key, traced.program.run), traced.arrays)
