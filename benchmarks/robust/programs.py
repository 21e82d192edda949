"""Seeded random networks from every rule's operation, and an attack on their bounds.

The attack uses nothing of the rules. It only runs the network, in float64.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from stiefax import lipschitz
from stiefax._certify import certificates, interpreter

Network = Callable[[Array], Array]
# JAX compiles each operation once for each shape, so there are few of them.
SHAPES = (2, 4, 2), (3, 1, 4)
CONSTANTS = 0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 1e-3, -1e3, 3.3, -0.7
UNARY: list[Any] = [
    *(jnp.negative, jnp.abs, jnp.sign, jnp.square, jnp.sqrt, lax.rsqrt),
    *(jnp.exp, jnp.expm1, jnp.log, jnp.log1p, jnp.tanh, lax.logistic),
    *(jnp.arctan, jnp.arcsinh, lax.erf, lax.erfc),
    *(jnp.sin, jnp.cos, jax.nn.relu, jax.nn.gelu, jax.nn.softplus, jax.nn.elu),
    *(functools.partial(lax.integer_pow, y=power) for power in (-2, -1, 3)),
    lambda x: x * (x > 0),
    lambda x: lax.clamp(-1.0, x, 2.0),
    lambda x: jnp.where(jnp.isnan(x), 5.0, x),
    lambda x: jnp.where(jnp.isinf(x), 5.0, x),
]
BINARY: list[Any] = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum),
    *(
        lambda x, y, f=f: jnp.where(f(x, y), x, y)
        for f in (jnp.less, jnp.greater_equal)
    ),
    *(
        lambda x, y, f=f: jnp.where(f(x, 0), x, y)
        for f in (jnp.greater, jnp.less_equal)
    ),
    lambda x, y: jnp.where(x == 1, y, x),
    lambda x, y: jnp.where(jnp.abs(x) < 2, x, y),
]


class Draw:
    """The choices of one block. Each trace makes them anew from the same seed."""

    def __init__(self, *seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def one(self, options: Any) -> Any:
        return options[self.random.integers(len(options))]

    def array(self, like: Array, *shape: int) -> np.ndarray:
        """Normal numbers, or equal ones, or ones with zeros among them."""
        normal = self.random.standard_normal(shape)
        values = self.one([normal, normal, np.ones(shape), normal.round()])
        return values.astype("float32").astype(like.dtype)

    def entrywise(self, x: Array, depth: int = 3) -> Array:
        kind = self.random.integers(4) if depth else 0
        if kind == 0:
            return x
        first = self.entrywise(x, depth - 1)
        if kind == 1:
            return self.one(UNARY)(first)
        constant = self.one(
            [np.float32(self.one(CONSTANTS)), self.array(x, x.shape[-1])]
        )
        second = self.entrywise(x, depth - 1) if kind == 2 else constant
        return self.one(BINARY)(*(first, second)[:: self.one([1, -1])])

    def convolved(self, x: Array) -> Array:
        groups, stride, spread = self.one([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2)])
        kernel: Any = self.array(x, 3, 2, x.shape[-1] // groups, x.shape[-1])
        padding = self.one([[(2, 2), (1, 1)], [(1, 1), (0, 1)], [(0, 0), (0, 0)]])
        if padding[0] == (0, 0):
            x = jnp.pad(x, [(0, 0), (1, 1), (0, 1), (0, 0)], self.one(["wrap", "edge"]))
        axes = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(
            x, kernel, (stride, 1), padding, (spread, 1), None, axes, groups
        )

    def wrapped_round(self, x: Array) -> Array:
        """A convolution's outputs, summed with a period that may be its own."""
        whole, period = (
            self.convolved(x),
            x.shape[1] * self.one([1, 2]) + self.one([0, 0, 1]),
        )
        whole = jnp.pad(whole, [(0, 0), (-whole.shape[1] % period, 0), (0, 0), (0, 0)])
        return whole.reshape(len(x), -1, period, *whole.shape[2:]).sum(1)

    def pooled(self, x: Array, start: float, combine: Any) -> Array:
        size, step, gap = self.one([(3, 2, 1), (2, 2, 2), (2, 1, 1)])
        windows = (1, size, 2, 1), (1, step, 1, 1), "SAME", None, (1, gap, 1, 1)
        return lax.reduce_window(x, start, combine, *windows)

    def affine(self, x: Array) -> Array:
        matrix, places = self.array(x, x.shape[-1], 3), self.random.integers(2, size=3)
        return self.one(
            [lambda: x @ matrix + 1, lambda: self.convolved(x), lambda: x[..., places]]
        )()


def _scanned(x: Array, y: Array, draw: Draw) -> Array:
    def step(carry: Array, row: Array) -> tuple[Array, Array]:
        return jnp.tanh(carry) - row, carry

    rows = lax.scan(step, y[:, 0], x.swapaxes(0, 1), reverse=draw.one([True, False]))[1]
    return rows.swapaxes(0, 1)


def _centred(x: Array, y: Array, draw: Draw) -> Array:
    mean = draw.one([x, x, y, x[..., ::-1]]).mean(
        draw.one([1, 3, (1, 2)]), keepdims=True
    )
    return x - draw.one([mean, 3 * mean, -mean, mean * draw.array(x, x.shape[-1])])


def _length(x: Array, y: Array, draw: Draw) -> Array:
    squares = draw.one([x * x, x**2, jnp.square(x), x * y])
    sums = draw.one([squares.sum(3, keepdims=True), draw.pooled(squares, 0.0, lax.add)])
    return jnp.sqrt(draw.one(BINARY[:5])(sums, np.float32(draw.one(CONSTANTS))))


def _residual(x: Array, _: Array, draw: Draw) -> Array:
    activation = draw.one([jax.nn.relu, jnp.abs, jax.nn.gelu, draw.entrywise])
    linear = draw.one(
        [draw.affine, draw.affine, lambda x: draw.affine(x) / 4, draw.entrywise]
    )
    return lipschitz.residual(linear, activation)(x)


# Each takes the last result, an earlier one and its choices.
BLOCKS: list[Callable[[Array, Array, Draw], Array]] = [
    *[lambda x, _, draw: draw.entrywise(x)] * 8,
    *[lambda x, y, draw: draw.one(BINARY)(x, y)] * 3,
    *(_scanned, _centred, _length, _residual),
    lambda x, y, draw: x * draw.array(x, x.shape[-1]) + y[..., ::-1],
    lambda x, y, draw: jnp.where(draw.array(x, *x.shape[1:]) > 0, x, y),
    lambda x, y, _: jnp.concatenate([jnp.maximum(x, y), jnp.minimum(y, x)], -1),
    lambda x, y, _: jnp.stack([x, y, x], 2).sum(2) + x.at[:, 1].set(y[:, 0]),
    lambda x, y, _: lax.dynamic_update_slice(x, y[:, :1], (0, 1, 0, 0)),
    lambda x, y, _: x.at[..., np.array([0, 0])].add(y[..., :2]),
    lambda x, y, _: (
        x - jnp.unstack(y, axis=1)[0][:, None] + jnp.split(y, 2, 3)[1][..., :1]
    ),
    lambda x, _, draw: x.at[..., np.array([1, 1])].apply(
        draw.one([jnp.tanh, jnp.negative])
    ),
    lambda x, _, draw: draw.affine(x),
    lambda x, _, draw: draw.convolved(x),
    lambda x, _, draw: draw.wrapped_round(x),
    lambda x, _, draw: jnp.einsum(
        "hij,bhwj->bhwi", draw.array(x, x.shape[1], 2, x.shape[3]), x
    ),
    lambda x, _, draw: draw.pooled(x, 0.0, lax.add),
    lambda x, _, draw: draw.pooled(x, -np.inf, lax.max),
    lambda x, _, draw: draw.pooled(x, np.inf, lax.min),
    lambda x, _, draw: draw.one([jnp.max, jnp.min, jnp.sum])(x, 1, keepdims=True),
    lambda x, _, draw: jnp.sort(x, draw.one([1, 3])),
    lambda x, *_: jnp.tile(lax.dynamic_slice_in_dim(x, 1, 1, 3), 2),
    lambda x, *_: jax.checkpoint(jnp.copy)(x).transpose(0, 2, 3, 1),
    lambda x, *_: lipschitz.max_min(x),
    lambda x, *_: lipschitz.l2_pool(x, (x.shape[1], 1)),
]


def network(seed: int) -> tuple[Network, tuple[int, ...]]:
    """One to three blocks, and the shape of an example."""
    random = np.random.default_rng(seed)
    chosen = [
        seed % len(BLOCKS),
        *random.integers(len(BLOCKS), size=random.integers(3)),
    ]
    others = [random.integers(count + 1) for count in range(len(chosen))]

    def function(x: Array) -> Array:
        results = [x]
        for place, (index, other) in enumerate(zip(chosen, others, strict=True)):
            result = BLOCKS[index](results[-1], results[other], Draw(seed, place))
            # An example of another size is cut or repeated to fit the next block.
            flat = result.reshape(len(x), -1)
            places = np.arange(x[0].size) % flat.shape[1]
            results.append(flat[:, places].reshape(x.shape))
        return result

    return function, SHAPES[random.integers(len(SHAPES))]


def steepest(function: Network, shape: tuple[int, ...], seed: int) -> float:
    """The largest difference quotient that a search finds, less its rounding.

    From points of many sizes, it moves along the Jacobian's top singular vector. It
    also halves segments towards their steeper half, which closes in on a jump or pole.
    """
    random, size = np.random.default_rng(seed), int(np.prod(shape))

    def outputs(points: np.ndarray) -> np.ndarray:
        with jax.enable_x64():
            found = function(jnp.asarray(points.reshape(-1, *shape)))
        return np.asarray(found).reshape(len(points), -1)

    def quotients(first: np.ndarray, second: np.ndarray, values: Any) -> np.ndarray:
        # Sums with constants of 1e3 round by 1e-13, and later blocks magnify that.
        rounding = 1e-9 * (1 + np.abs(values).max((0, 2)) + np.abs(first).max(1))
        changes = np.linalg.norm(values[0] - values[1], axis=1) - rounding
        return changes / np.linalg.norm(first - second, axis=1)

    # Every run has this many points, so that each operation is compiled once.
    count = 8 * (size + 1)
    scales = np.resize(np.geomspace(0.01, 300, 8), count)[:, None]
    first, second = scales * random.standard_normal((2, count, size))
    at_first = outputs(first)

    # An output that is the same infinity or NaN everywhere is a constant, as a masked
    # class is. Subtracting it from itself would look like a change.
    is_same = functools.partial(np.isclose, b=at_first[0], rtol=0, equal_nan=True)
    is_constant = is_same(at_first).all(axis=0) & ~np.isfinite(at_first[0])

    def cleared(values: np.ndarray) -> np.ndarray:
        return np.where(is_constant & is_same(values), 0, values)

    def run(points: np.ndarray) -> np.ndarray:
        return cleared(outputs(points))

    steps = 1e-4 * scales[:8, :, None] * np.eye(size + 1, size)
    around = run((first[:8, None] + steps).reshape(count, size)).reshape(
        8, size + 1, -1
    )
    jacobians = np.nan_to_num(around[:, :-1] - around[:, -1:], posinf=0, neginf=0)
    second[:8] = first[:8] + 1e-3 * scales[:8] * np.linalg.svd(jacobians).U[..., 0]

    values = np.stack([cleared(at_first), run(second)])
    found = [quotients(first, second, values)]
    for _ in range(6):
        middle = (first + second) / 2
        between = run(middle)
        changes = np.linalg.norm(values - between, axis=2)
        keeps_first = (changes[0] > changes[1])[:, None]
        first, second = np.where(keeps_first, first, second), middle
        values = np.stack([np.where(keeps_first, values[0], values[1]), between])
        found.append(quotients(first, second, values))
    # Any other output of a network with a bound is finite everywhere.
    return float(np.max(np.nan_to_num(found, nan=np.inf, posinf=np.inf)))


class Verdict(NamedTuple):
    """`outcome` is "bounded", "refused" or "false"."""

    outcome: str
    bound: float = np.inf
    steepest: float = np.nan


@np.errstate(all="ignore")
def attack(seed: int) -> Verdict:
    """Attacks the rules alone, without the checks that `bound` adds to them."""
    function, shape = network(seed)
    program = certificates.traced(function, np.zeros((1, *shape), "float32"))
    try:
        graph, entries = interpreter.read(program)
    except ValueError as error:
        if "bound" not in str(error) and "returns a" not in str(error):
            raise
        return Verdict("refused")
    if not (bound := graph.bound(entries)) < np.inf:
        return Verdict("refused")
    found = steepest(function, shape, seed)
    # A constant that was computed in float32 differs a little from its float64 form.
    return Verdict("bounded" if found <= bound * (1 + 1e-6) else "false", bound, found)
