"""The largest slope of a function of one number, by interval arithmetic.

The real line is cut into cells. On each, every step of the function gets an interval
for its value and one for its slope. So an activation is bounded by what it computes,
however it was written.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from jax.typing import ArrayLike

# The cells grow by 2% from 1e-5 to 1e3, which overestimates a smooth slope by about as
# much. From there they double, up to the largest float32.
_POSITIVE = np.concatenate([1e-5 * 1.02 ** np.arange(931), 2.0 ** np.arange(11, 129)])
_EDGES = np.concatenate([-_POSITIVE, [0], _POSITIVE])

# The least and the greatest number for each cell, along the first axis.
Interval = np.ndarray


class Enclosure(NamedTuple):
    value: Interval
    slope: Interval


def _hull(*numbers: ArrayLike) -> Interval:
    stacked = np.stack(np.broadcast_arrays(*numbers))
    return np.stack([stacked.min(0), stacked.max(0)])


def _times(left: Interval, right: Interval) -> Interval:
    return _hull(*(one * other for one in left for other in right))


def _smooth(function: Any, derivative: Any) -> Callable[[Enclosure], Enclosure]:
    """For a function that is monotone on each side of zero, as its derivative is."""

    def rule(x: Enclosure) -> Enclosure:
        extremes = *x.value, np.clip(0, *x.value)
        slope = _times(_hull(*map(derivative, extremes)), x.slope)
        return Enclosure(_hull(*map(function, extremes)), slope)

    return rule


def _wave(x: Enclosure) -> Enclosure:
    unit = _hull(-np.ones_like(x.value[0]), 1)
    return Enclosure(unit, _times(unit, x.slope))


def _add(x: Enclosure, y: Enclosure) -> Enclosure:
    return Enclosure(x.value + y.value, x.slope + y.slope)


def _negate(x: Enclosure) -> Enclosure:
    return Enclosure(-x.value[::-1], -x.slope[::-1])


def _multiply(x: Enclosure, y: Enclosure) -> Enclosure:
    slope = _times(x.slope, y.value) + _times(x.value, y.slope)
    return Enclosure(_times(x.value, y.value), slope)


def _power(x: Enclosure, y: int) -> Enclosure:
    # Near a pole, the extreme at zero is infinite.
    return _smooth(lambda x: x**y, lambda x: y * x ** (y - 1))(x)


def _maximum(x: Enclosure, y: Enclosure) -> Enclosure:
    slope = np.where(y.value[0] >= x.value[1], y.slope, _hull(*x.slope, *y.slope))
    slope = np.where(x.value[0] >= y.value[1], x.slope, slope)
    return Enclosure(np.maximum(x.value, y.value), slope)


def _bell(x: np.ndarray) -> np.ndarray:
    return 2 / np.sqrt(np.pi) * np.exp(-(x**2))


RULES: dict[str, Callable[..., Enclosure]] = {
    "add": _add,
    "sub": lambda x, y: _add(x, _negate(y)),
    "neg": _negate,
    "mul": _multiply,
    "div": lambda x, y: _multiply(x, _power(y, -1)),
    "max": _maximum,
    "min": lambda x, y: _negate(_maximum(_negate(x), _negate(y))),
    "abs": _smooth(np.abs, np.sign),
    "sign": _smooth(np.sign, lambda x: np.where(x == 0, np.inf, 0)),
    "square": lambda x: _power(x, 2),
    "integer_pow": _power,
    "sqrt": _smooth(np.sqrt, lambda x: x**-0.5 / 2),
    "rsqrt": _smooth(lambda x: x**-0.5, lambda x: x**-1.5 / -2),
    "exp": _smooth(np.exp, np.exp),
    "expm1": _smooth(np.expm1, np.exp),
    "log": _smooth(np.log, np.reciprocal),
    "log1p": _smooth(np.log1p, lambda x: 1 / (1 + x)),
    "tanh": _smooth(np.tanh, lambda x: np.cosh(x) ** -2),
    "logistic": _smooth(scipy.special.expit, lambda x: np.cosh(x / 2) ** -2 / 4),
    "atan": _smooth(np.arctan, lambda x: 1 / (1 + x**2)),
    "asinh": _smooth(np.arcsinh, lambda x: (1 + x**2) ** -0.5),
    "erf": _smooth(scipy.special.erf, _bell),
    "erfc": _smooth(scipy.special.erfc, lambda x: -_bell(x)),
    "sin": _wave,
    "cos": _wave,
}
COMPARISONS = {name: getattr(operator, name) for name in "gt ge lt le eq ne".split()}


class Step(NamedTuple):
    """One step of a function. An operand is an earlier result's index, or a constant.

    The function's argument is result 0. The name of a comparison stands for a choice,
    whose operands are the argument, a threshold, and the results for no and for yes.
    """

    name: str
    operands: Sequence[int | np.ndarray]
    params: dict[str, Any]


def largest(steps: Sequence[Step]) -> float:
    """A bound on the slope. It is infinite at a jump, or if it keeps growing."""
    constants = [
        x for step in steps for x in step.operands if isinstance(x, np.ndarray)
    ]
    # The kinks and the thresholds are among these, and must not lie inside a cell.
    special = np.array([x.flat[0] for x in constants if np.isfinite(x.flat[0])])
    edges = np.unique(np.concatenate([_EDGES, special, -special]))
    choices = [step for step in steps if step.name in COMPARISONS]
    if any(step.operands[0] != 0 or np.ptp(step.operands[1]) != 0 for step in choices):
        return np.inf
    with np.errstate(all="ignore"):
        for step in choices:
            threshold = np.full(3, np.ravel(step.operands[1])[0])
            sides = np.nextafter(threshold, [-np.inf, threshold[0], np.inf])
            if np.ptp(_enclose(steps, threshold, threshold, sides).value) != 0:
                return np.inf
        low, high = edges[:-1], edges[1:]
        slopes = np.abs(_enclose(steps, low, high, (low + high) / 2).slope).max(0)
    is_growing = max(slopes[0], slopes[-1]) > slopes[1:-1].max()
    return np.inf if is_growing or np.isnan(slopes).any() else float(slopes.max())


def _enclose(
    steps: Sequence[Step], low: np.ndarray, high: np.ndarray, inside: np.ndarray
) -> Enclosure:
    """The function on cells from `low` to `high`. `inside` decides their choices."""
    zeros = np.zeros((2, len(low)))
    results = [Enclosure(np.stack([low, high]), zeros + 1)]

    def read(operand: int | np.ndarray) -> Enclosure:
        if isinstance(operand, int):
            return results[operand]
        return Enclosure(zeros + [[operand.min()], [operand.max()]], zeros)

    for name, operands, params in steps:
        if name in COMPARISONS:
            _, threshold, no, yes = map(read, operands)
            is_yes = COMPARISONS[name](inside, threshold.value[0])
            results.append(Enclosure(*np.where(is_yes, yes, no)))
        else:
            exponent = [params["y"]] if name == "integer_pow" else []
            results.append(RULES[name](*map(read, operands), *exponent))
    return results[-1]
