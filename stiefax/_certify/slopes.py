"""The slopes of a function of one number, by interval arithmetic.

The real line is cut into cells. On each, every step of the function gets an interval
for its value and one for its slope. So an activation is bounded by what it computes,
however it was written. A cell that touches a pole, or leaves a function's domain, gets
the value NaN, which every later step passes on.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from jax.typing import ArrayLike

# The cells grow by 2% from 1e-5 to beyond the largest float32, which overestimates a
# smooth slope by about as much.
_POSITIVE = 1e-5 * 1.02 ** np.arange(5064)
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


def _logarithm(x: Enclosure) -> Enclosure:
    return _smooth(np.log, np.reciprocal)(_undefined(x, x.value[0] <= 0))


def _undefined(x: Enclosure, where: np.ndarray) -> Enclosure:
    return Enclosure(np.where(where, np.nan, x.value), x.slope)


def _wave(x: Enclosure) -> Enclosure:
    unit = _hull(-np.ones_like(x.value[0]), 1)
    return _undefined(Enclosure(unit, _times(unit, x.slope)), np.isnan(x.value).any(0))


def _add(x: Enclosure, y: Enclosure) -> Enclosure:
    return Enclosure(x.value + y.value, x.slope + y.slope)


def _negate(x: Enclosure) -> Enclosure:
    return Enclosure(-x.value[::-1], -x.slope[::-1])


def _multiply(x: Enclosure, y: Enclosure) -> Enclosure:
    slope = _times(x.slope, y.value) + _times(x.value, y.slope)
    return Enclosure(_times(x.value, y.value), slope)


def _power(x: Enclosure, y: float) -> Enclosure:
    x = _undefined(x, (y < 0) & (x.value[0] <= 0) & (x.value[1] >= 0))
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
    "sqrt": lambda x: _power(x, 0.5),
    "rsqrt": lambda x: _power(x, -0.5),
    "exp": _smooth(np.exp, np.exp),
    "expm1": _smooth(np.expm1, np.exp),
    "log": _logarithm,
    "log1p": lambda x: _logarithm(x._replace(value=x.value + 1)),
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
    whose operands are the value tested, a threshold, and the results for no and yes.
    """

    name: str
    operands: Sequence[int | np.ndarray]
    params: dict[str, Any]


def extremes(steps: Sequence[Step]) -> Interval:
    """The least and the greatest slope. They are infinite at a jump or a pole."""
    unbounded = np.array([-np.inf, np.inf])
    constants = [
        x for step in steps for x in step.operands if isinstance(x, np.ndarray)
    ]
    # The kinks and the thresholds are among these, and must not lie inside a cell.
    special = np.array([x.flat[0] for x in constants if np.isfinite(x.flat[0])])
    edges = np.unique(np.concatenate([_EDGES, special, -special]))
    with np.errstate(all="ignore"):
        found, choices = _enclose(steps, edges[:-1], edges[1:])
        if len(choices) and _jumps(steps, edges[1:-1], choices):
            return unbounded
    sizes = np.abs(found.slope).max(0)
    is_growing = max(sizes[0], sizes[-1]) > sizes[1:-1].max()
    if is_growing or np.isnan(found).any() or np.isinf(sizes).any():
        return unbounded
    return np.array([found.slope.min(), found.slope.max()])


def _jumps(steps: Sequence[Step], edges: np.ndarray, choices: np.ndarray) -> bool:
    """Whether an edge's own choices, or those of a cell beside it, change its value."""
    at_edges, own = _enclose(steps, edges, edges)
    sides = choices[:, :-1], choices[:, 1:]
    values = [
        at_edges.value,
        *(_enclose(steps, edges, edges, x)[0].value for x in sides),
    ]
    switches = ((own != sides[0]) | (own != sides[1])).any(axis=0)
    return bool(np.any(np.ptp(values, axis=(0, 1))[switches] != 0))


def _enclose(
    steps: Sequence[Step],
    low: np.ndarray,
    high: np.ndarray,
    forced: np.ndarray | None = None,
) -> tuple[Enclosure, np.ndarray]:
    """The function on cells from `low` to `high`, and each choice made within them."""
    zeros = np.zeros((2, len(low)))
    results, choices = [Enclosure(np.stack([low, high]), zeros + 1)], list[np.ndarray]()

    def read(operand: int | np.ndarray) -> Enclosure:
        if isinstance(operand, int):
            return results[operand]
        return Enclosure(zeros + [[operand.min()], [operand.max()]], zeros)

    for step in steps:
        operands = list(map(read, step.operands))
        if step.name not in COMPARISONS:
            exponent = [step.params["y"]] if step.name == "integer_pow" else []
            results.append(RULES[step.name](*operands, *exponent))
            continue
        tested, threshold, no, yes = operands
        least, greatest = lead = tested.value - threshold.value[::-1]
        # A choice may switch only at an edge. A monotone value touches nowhere else.
        is_monotone = np.sign(tested.slope).prod(axis=0) > 0
        is_clear = (least > 0) | (greatest < 0) | (least == greatest)
        is_clear |= is_monotone & ((least == 0) | (greatest == 0))
        is_yes = COMPARISONS[step.name](lead.sum(axis=0), 0)
        choices.append(is_yes if forced is None else forced[len(choices)])
        results.append(
            _undefined(Enclosure(*np.where(choices[-1], yes, no)), ~is_clear)
        )
    return results[-1], np.array(choices)
