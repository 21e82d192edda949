"""A network as a flat list of the operations that depend on its input.

Calls and loops are written out, and all that does not depend on the input is evaluated.
So a kernel is a concrete array by the time its product is reached.
"""

import dataclasses
import itertools
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import DTypeLike

# The parameter that holds the body, for each primitive that only calls one. A custom
# derivative is ignored, since it need not be the true one.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES += [str(Path(__file__).parents[1]), "<"]


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """An array that depends on the input."""

    shape: tuple[int, ...]
    dtype: DTypeLike


class Operation(NamedTuple):
    """An equation on variables and constants, and the calls that it stands in."""

    equation: Any
    operands: Sequence[Any]
    results: Sequence[Variable]
    callers: tuple[Any, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def source(self) -> str:
        """The innermost line of the user's own code that led here."""
        for equation in (self.equation, *reversed(self.callers)):
            frames = getattr(equation.source_info.traceback, "frames", ())
            # JAX caches traces, so beyond its tracer the frames may be an older call's.
            for frame in itertools.takewhile(_is_within_trace, frames):
                if not frame.file_name.startswith(tuple(_LIBRARIES)):
                    return f"{frame.file_name}:{frame.line_num}"
        return "a line of an installed package"

    def apply(self, *operands: Any, **changed: Any) -> list[Any]:
        return _bind(self.equation, operands, **changed)

    def in_float64(self, *operands: Any) -> list[Any]:
        """`apply` in double precision. Call it with JAX's 64 bits enabled."""
        params = self.equation.params
        if any(core.jaxprs_in_params(params)):
            # Inside `assume` there may be a body, which is typed for its own operands.
            pairs = zip(operands, self.equation.invars, strict=True)
            return self.apply(*(jnp.asarray(x, each.aval.dtype) for x, each in pairs))
        changed = {
            name: _widened(params[name])
            for name in ("new_dtype", "preferred_element_type")
            if params.get(name) is not None
        }
        changed |= {"precision": None} if "precision" in params else {}
        return self.apply(
            *(jnp.asarray(x, _widened(x.dtype)) for x in operands), **changed
        )


class Program(NamedTuple):
    input: Variable
    operations: list[Operation]
    outputs: list[Any]

    def in_float64(self, example: Any) -> list[Any]:
        """The outputs in double precision. Call it with JAX's 64 bits enabled."""
        values = {self.input: example}

        def read(operand: Any) -> Any:
            return values[operand] if isinstance(operand, Variable) else operand

        for operation in self.operations:
            results = operation.in_float64(*map(read, operation.operands))
            values.update(zip(operation.results, results, strict=True))
        return list(map(read, self.outputs))


def trace(
    network: Callable[[Any], Any], shape: tuple[int, ...], dtype: DTypeLike
) -> Program:
    """The program of a function of one array, without what its outputs do not need."""
    given, writer = Variable(shape, dtype), _Writer()
    # The constants are computed as a CPU would, whatever the device.
    with jax.default_matmul_precision("highest"):
        outputs = writer.call(network, [given], ())
    needed = {each for each in outputs if isinstance(each, Variable)}
    kept = []
    for operation in reversed(writer.operations):
        if needed.intersection(operation.results):
            needed.update(x for x in operation.operands if isinstance(x, Variable))
            operands = list(map(_on_host, operation.operands))
            kept.append(operation._replace(operands=operands))
    return Program(given, kept[::-1], list(map(_on_host, outputs)))


class _Writer:
    """Evaluates a jaxpr's constants, and collects its other operations."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []

    def call(self, function: Any, operands: Sequence[Any], callers: Any) -> list[Any]:
        types = [jax.ShapeDtypeStruct(np.shape(x), _dtype(x)) for x in operands]
        # A new lambda is traced anew, so it reads the parameters as they are now.
        jaxpr = jax.make_jaxpr(lambda *arguments: function(*arguments))(*types)
        return self._body(jaxpr, operands, callers)

    def _body(self, jaxpr: Any, operands: Sequence[Any], callers: Any) -> list[Any]:
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        names = *jaxpr.constvars, *jaxpr.invars
        values = dict(zip(names, (*constants, *operands), strict=True))

        def read(atom: Any) -> Any:
            if isinstance(atom, core.Literal):
                return np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
            return values[atom]

        for equation in jaxpr.eqns:
            results = self._equation(
                equation, list(map(read, equation.invars)), callers
            )
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, operands: list[Any], callers: Any) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        within = *callers, equation
        if name in _CALLS:
            return self._body(params[_CALLS[name]], operands, within)
        if not any(isinstance(operand, Variable) for operand in operands):
            return _bind(equation, operands)
        if name == "scan":
            return self._scan(equation, operands, within)
        if name == "cond" and not isinstance(operands[0], Variable):
            return self._body(
                params["branches"][int(operands[0])], operands[1:], within
            )
        if name == "while":
            tested = params["cond_nconsts"]
            fixed = tested + params["body_nconsts"]
            while True:
                arguments = operands[:tested] + operands[fixed:]
                (goes_on,) = self._body(params["cond_jaxpr"], arguments, within)
                if isinstance(goes_on, Variable):
                    break
                if not goes_on:
                    return operands[fixed:]
                body = params["body_jaxpr"]
                operands[fixed:] = self._body(body, operands[tested:], within)
        results = [Variable(x.aval.shape, x.aval.dtype) for x in equation.outvars]
        self.operations.append(Operation(equation, operands, results, callers))
        return results

    def _scan(self, equation: Any, operands: list[Any], callers: Any) -> list[Any]:
        body, length = equation.params["jaxpr"], equation.params["length"]

        def unsliced(outside: Sequence[Any], inside: Sequence[Any]) -> int:
            return sum(
                x.aval.ndim == y.ndim for x, y in zip(outside, inside, strict=True)
            )

        # The names of these counts differ between versions of JAX, but the ranks do
        # not.
        whole = unsliced(equation.invars, body.in_avals)
        carried = unsliced(equation.outvars, body.out_avals)
        fixed, carry = operands[: whole - carried], operands[whole - carried : whole]
        slices = [self.call(jax.lax.unstack, [x], callers) for x in operands[whole:]]
        rows = {}
        for index in range(length)[:: -1 if equation.params["reverse"] else 1]:
            arguments = [*fixed, *carry, *(each[index] for each in slices)]
            results = self._body(body, arguments, callers)
            carry, rows[index] = results[:carried], results[carried:]
        stacked = [
            self.call(lambda *each: jnp.stack(each), column, callers)[0]
            for column in zip(*map(rows.get, range(length)), strict=True)
        ]
        return carry + stacked


def _bind(equation: Any, operands: Sequence[Any], **changed: Any) -> list[Any]:
    results = equation.primitive.bind(*operands, **(equation.params | changed))
    return list(results) if equation.primitive.multiple_results else [results]


def _dtype(operand: Any) -> Any:
    return (
        operand.dtype if isinstance(operand, Variable) else jnp.asarray(operand).dtype
    )


def _widened(dtype: DTypeLike) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _on_host(operand: Any) -> Any:
    return operand if isinstance(operand, Variable) else np.asarray(operand)


def _is_within_trace(frame: Any) -> bool:
    return not frame.function_name.startswith("trace_to_jaxpr")
