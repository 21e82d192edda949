"""Checks of options, which run when a transformation or a layer is made."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def choice(name: str, value: object, *choices: object) -> None:
    if not isinstance(value, str | bool | np.bool_) or value not in choices:
        listed = " or ".join(map(repr, choices))
        raise ValueError(f"{name}={value!r} is not an option. Use {listed}.")


def precision(value: object) -> None:
    choice("precision", value, "highest", "mixed")


def metric(value: object) -> None:
    choice("metric", value, "euclidean", "canonical")


def number(name: str, value: object, holds: Callable[[Any], bool], rule: str) -> None:
    """Checks a Python number. An array scalar may be a tracer, so it is not read."""
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0:
        return
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not holds(value)
    ):
        raise ValueError(f"{name}={value!r} is not allowed. Give {rule}.")


def decay(name: str, value: object) -> None:
    number(
        name, value, lambda decay: 0 <= decay < 1, "a number from 0 up to, but not, 1"
    )


def learning_rate(value: object) -> None:
    if not callable(value):
        rule = "a finite number of at least 0, or a schedule"
        number("learning_rate", value, lambda rate: 0 <= rate < np.inf, rule)


def iterations(value: object, name: str = "iterations") -> None:
    def is_whole(count: object) -> bool:
        return isinstance(count, numbers.Integral) and int(count) >= 0

    number(name, value, is_whole, "a whole number of at least 0")


def is_count(value: object) -> bool:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_whole and value >= 1  # type: ignore[operator]


def count(name: str, value: object) -> None:
    """Checks a number that sets an array's shape, and so cannot be traced."""
    if not is_count(value):
        raise ValueError(
            f"{name}={value!r} is not allowed. Give a whole number of at least 1; "
            "under optax.inject_hyperparams, name it in static_args."
        )


def scale(value: Any) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (
        0 < value < np.inf if is_number else isinstance(value, str) and value == "rms"
    ):
        raise ValueError(
            f"Layout got scale={value!r}. Give a finite Python number above 0, or "
            '"rms". To learn a scale, make it a free parameter of the model.'
        )


def momentum(name: str, value: object, nesterov: object) -> None:
    decay(name, value)
    choice("nesterov", nesterov, False, True)


def muon(decay: object, nesterov: object, steps: object, eps: object) -> None:
    momentum("momentum", decay, nesterov)
    number("steps", steps, is_count, "a whole number of at least 1")
    number("eps", eps, lambda eps: eps >= 0, "a number of at least 0")


def adam(b1: object, b2: object, eps: object) -> None:
    decay("b1", b1)
    decay("b2", b2)
    number("eps", eps, lambda eps: eps >= 0, "a number of at least 0")
    if getattr(b2, "dtype", None) == jnp.bfloat16:
        raise ValueError(
            "b2 is a bfloat16, which rounds 0.999 to 1. Pass "
            "hyperparam_dtype=jnp.float32 to optax.inject_hyperparams."
        )


def retraction(kind: str, max_step: Any, count: Any, method: Any) -> None:
    if kind != "cayley" and count is not None:
        raise ValueError(
            f"iterations={count!r} counts the iterations of the Cayley transform, but "
            f"the retraction is {kind!r}. Drop one of them."
        )
    choice("method", method, "iterative", "solve")
    if max_step is not None:
        number(
            "max_step",
            max_step,
            lambda cap: 0 < cap < np.inf,
            "a finite number above 0",
        )
    if count is not None:
        iterations(count)
    if method == "solve" and count is not None:
        raise ValueError(
            "method='solve' does not iterate, but "
            f"iterations={count!r}. Drop one of them."
        )
    too_long = max_step is None or (
        not isinstance(max_step, jax.Array) and max_step > 1
    )
    if method == "iterative" and too_long:
        raise ValueError(
            f"max_step={max_step!r} allows steps on which the iteration may diverge. "
            "Give at most 1, or end the chain with "
            f"stiefax.cayley_retraction(max_step={max_step!r}, method='solve')."
        )


def transformation(name: str, value: object) -> None:
    if not all(callable(getattr(value, part, None)) for part in ("init", "update")):
        raise ValueError(
            f"{name} must be an Optax transformation, but is {value!r}. Pass one such "
            "as optax.adam(1e-3), or optax.set_to_zero() to freeze the leaves."
        )


def lbfgs(memory_size: object, preconditioner: object) -> None:
    count("memory_size", memory_size)
    if preconditioner is not None and not callable(preconditioner):
        raise ValueError(
            f"preconditioner is a {type(preconditioner).__name__}, but must be a "
            "function. Give one from (params, gradient) to a tree like the gradient."
        )


def solve(
    args: object, has_aux: object, tolerance: object, max_steps: object, history: Any
) -> None:
    if not isinstance(args, tuple | list):
        raise ValueError(
            f"args is a {type(args).__name__}, but must be a tuple of the loss's "
            "further arguments. For one argument, write args=(value,)."
        )
    choice("has_aux", has_aux, False, True)
    choice("history", history, False, True)
    if tolerance is not None:
        rule = "a number of at least 0, or None"
        number("tolerance", tolerance, lambda value: value >= 0, rule)
    iterations(max_steps, "max_steps")
    if history and isinstance(max_steps, jax.core.Tracer):
        raise ValueError(
            "With history=True, max_steps is the length of the history, and so cannot "
            "be traced. Give a Python integer."
        )
