"""A network as a flat list of the operations that depend on its input.

Calls and loops are written out, and all that does not depend on the input is evaluated.
So a kernel is a concrete array by the time its product is reached.
"""

import contextlib
import dataclasses
import itertools
import sysconfig
from collections.abc import Callable, Iterator, Sequence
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
# A ResNet of a thousand layers has about 12,000 operations, and an RNN about ten for
# each step. Writing out this many takes seconds.
MOST_OPERATIONS = 100_000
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
        """`apply` in double precision. Call it within `in_float64()`."""
        params = self.equation.params
        if self.name == "scatter-add":
            x, indices, updates = (jnp.asarray(x, _widened(x.dtype)) for x in operands)
            return [
                jax.lax.scatter_add(
                    x,
                    indices,
                    updates,
                    params["dimension_numbers"],
                    mode=params["mode"],
                )
            ]
        if any(core.jaxprs_in_params(params)) or "callback" in params:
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

    def run(
        self, inputs: Any, apply: Callable[..., Any] = Operation.apply
    ) -> list[Any]:
        """The outputs, where `apply(operation, *operands)` gives each one's results."""
        values = {self.input: inputs}

        def read(operand: Any) -> Any:
            return values[operand] if isinstance(operand, Variable) else operand

        for operation in self.operations:
            results = apply(operation, *map(read, operation.operands))
            values.update(zip(operation.results, results, strict=True))
        return list(map(read, self.outputs))

    def in_float64(self, inputs: Any) -> list[Any]:
        """The outputs in double precision. Call it within `in_float64()`."""
        return self.run(inputs, Operation.in_float64)

    @property
    def has_assumption(self) -> bool:
        roles = (each.equation.params.get("role") for each in self.operations)
        return "assumed result" in roles

    def returning(self, outputs: Sequence[Any]) -> "Program":
        """The part of the program that these outputs need."""
        needed = {each for each in outputs if isinstance(each, Variable)}
        kept = []
        for operation in reversed(self.operations):
            if needed.intersection(operation.results):
                needed.update(x for x in operation.operands if isinstance(x, Variable))
                kept.append(operation)
        return Program(self.input, kept[::-1], list(outputs))


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """On the CPU, since a TPU lacks float64."""
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        yield


def trace(
    network: Callable[[Any], Any], shape: tuple[int, ...], dtype: DTypeLike
) -> Program:
    """The program of a function of one array, without what its outputs do not need."""
    given, writer = Variable(shape, dtype), _Writer()
    outputs = list(map(_on_host, writer.call(network, [given], ())))
    return Program(given, writer.operations, outputs).returning(outputs)


class _Writer:
    """Evaluates a jaxpr's constants, and collects its other operations."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self._equations = 0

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
        is_constant = not any(isinstance(operand, Variable) for operand in operands)
        # A jitted constant, such as an orthogonal layer's kernel, is compiled whole.
        if name in _CALLS and not (
            name == "jit" and is_constant and not equation.effects
        ):
            return self._body(params[_CALLS[name]], operands, within)
        operation = Operation(equation, operands, [], callers)
        if equation.effects:
            raise ValueError(
                f"{name!r} at {operation.source()} has an effect, such as a write to a "
                "reference or a print. No bound can follow that, so remove it."
            )
        if is_constant:
            return _bind(equation, operands)
        self._require_room(operation, _size(equation))
        self._equations += 1
        if name == "scatter" and params["update_jaxpr"] is not None:
            return self._apply_at(operation, within)
        if name == "one_minus_square":
            # Newer versions of JAX have a primitive for this part of tanh's derivative.
            return self.call(lambda x: 1 - x**2, operands, within)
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
        operands = list(map(_on_host, operands))
        results = [Variable(x.aval.shape, x.aval.dtype) for x in equation.outvars]
        self.operations.append(Operation(equation, operands, results, callers))
        return results

    def _require_room(self, operation: Operation, count: int) -> None:
        if self._equations + count > MOST_OPERATIONS:
            raise ValueError(
                f"With its loops written out, the network passes the limit of "
                f"{MOST_OPERATIONS:,} operations at {operation.source()}. Bound "
                "its parts one by one, and multiply their bounds."
            )

    def _apply_at(self, operation: Operation, callers: Any) -> list[Any]:
        """`x.at[indices].apply(function)`, as a choice between x and function(x)."""
        target, indices, updates = operation.operands
        params = operation.equation.params
        if isinstance(indices, Variable):
            raise ValueError(
                f"The indices at {operation.source()} depend on the input, and so "
                "jump. Use constant ones."
            )
        zeros, ones = (
            jnp.zeros(target.shape, "int32"),
            jnp.ones(np.shape(updates), "int32"),
        )
        counts = np.asarray(
            jax.lax.scatter_add(
                zeros, indices, ones, params["dimension_numbers"], mode=params["mode"]
            )
        )

        def function(x: Any, update: Any) -> Any:
            return jax.core.eval_jaxpr(
                params["update_jaxpr"], params["update_consts"], x, update
            )[0]

        def applied(x: Any) -> Any:
            # `apply` ignores the updates, and applies it again at a repeated index.
            for count in range(counts.max(initial=0)):
                x = jnp.where(
                    counts > count, jnp.vectorize(function)(x, jnp.zeros_like(x)), x
                )
            return x

        return self.call(applied, [target], callers)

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


def _size(equation: Any) -> int:
    """About how many operations it is once written out, a `while` running once."""
    bodies = core.jaxprs_in_params(equation.params)
    inner = sum(_size(each) for body in bodies for each in body.eqns)
    return max(inner, 1) * (
        equation.params["length"] if equation.primitive.name == "scan" else 1
    )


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
