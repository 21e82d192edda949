"""Counts the matrix products that a function runs, with loops run on real values."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import partial_eval

# An H100 does 495 TFLOPS in TF32 and 67 in float32, by NVIDIA's data sheet.
EXACT_COST = 7.4


class Product(NamedTuple):
    multiplications: int
    is_exact: bool
    is_in_loop: bool


def cost(products: Sequence[Product], shape: tuple[int, int]) -> float:
    """In units of one fast product of n·p²."""
    total = sum(x.multiplications * (EXACT_COST if x.is_exact else 1) for x in products)
    return total / (max(shape) * min(shape) ** 2)


def that_run(
    function: Callable[..., Any], *arguments: Any
) -> tuple[list[Product], collections.Counter[str]]:
    """The products of one call, and how often the loops in each named scope ran.

    The fast products round their operands to TF32.
    """
    with jax.default_matmul_precision("tensorfloat32"):
        traced = jax.make_jaxpr(function)(*arguments)
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, True, instantiate=True)
    found: list[Product] = []
    trips = collections.Counter[str]()

    def run(jaxpr: Any, inputs: Sequence[Any], is_in_loop: bool) -> list[Any]:
        values = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))
        values |= dict(zip(jaxpr.jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.jaxpr.eqns:
            results = apply(equation, list(map(read, equation.invars)), is_in_loop)
            values |= dict(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.jaxpr.outvars))

    def apply(equation: Any, inputs: list[Any], is_in_loop: bool) -> list[Any]:
        params = equation.params
        match equation.primitive.name:
            case "jit":
                return run(params["jaxpr"], inputs, is_in_loop)
            case "custom_jvp_call":
                return run(params["call_jaxpr"], inputs, is_in_loop)
            case "cond":
                return run(params["branches"][int(inputs[0])], inputs[1:], is_in_loop)
            case "scan":
                # Only `fori_loop` makes these, so all results are carried.
                fixed = len(inputs) - len(equation.outvars)
                for _ in range(params["length"]):
                    inputs[fixed:] = run(params["jaxpr"], inputs, True)
                return inputs[fixed:]
            case "while":
                tested = params["cond_nconsts"]
                fixed = tested + params["body_nconsts"]
                test = params["cond_jaxpr"]
                while run(test, inputs[:tested] + inputs[fixed:], True)[0]:
                    inputs[fixed:] = run(params["body_jaxpr"], inputs[tested:], True)
                    trips[str(equation.source_info.name_stack).split("/")[-1]] += 1
                return inputs[fixed:]
            case "dot_general":
                (summed, _), _ = params["dimension_numbers"]
                depth = math.prod(inputs[0].shape[axis] for axis in summed)
                work = depth * equation.outvars[0].aval.size
                is_exact = params["precision"][0] == jax.lax.Precision.HIGHEST
                found.append(Product(work, is_exact, is_in_loop))
                if not is_exact:
                    inputs = [jax.lax.reduce_precision(x, 8, 10) for x in inputs]
        results = equation.primitive.bind(*inputs, **params)
        return results if equation.primitive.multiple_results else [results]

    run(core.ClosedJaxpr(needed, traced.consts), jax.tree.leaves(arguments), False)
    return found, trips
