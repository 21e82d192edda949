"""The short path of real unit vectors keeps the promises of the matrices' path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from benchmarks.common import imitation
from tests import oracle
from tests.helpers import assert_close, one_step, run

# Each takes a rate. The vectors are the rows, so the last one is given a transpose.
ROUTES = {
    "fused": lambda x: stiefax.constrain(
        stiefax.cayley_sgd(x), optax.sgd(1), "unit_rows"
    ),
    "rows": lambda x: stiefax.on_manifold(optax.sgd(x), mask="unit_rows"),
    "columns": lambda x: stiefax.on_manifold(optax.sgd(x), mask="unit_columns"),
}
routes = pytest.mark.parametrize("route", ROUTES)


@functools.partial(jax.jit, static_argnums=0)
def step(route, rate, rows, gradient):
    turn = jnp.transpose if route == "columns" else jnp.asarray
    moved, state = one_step(ROUTES[route](rate), turn(rows), turn(gradient))
    return turn(moved), stiefax.step_info(state)[""]


def unit(rows):
    return np.float32(oracle.polar(rows[..., None])[..., 0])


def error(rows):
    return np.abs(np.sum(oracle.wide(rows) ** 2, -1) - 1).max()


def dense(rows, step):
    point, step = rows[..., None], step[..., None]
    shortened = step / np.maximum(oracle.size(point, step), 1)[..., None, None]
    return oracle.retract(point, shortened)[..., 0]


@routes
def test_it_is_the_cayley_step_up_to_the_cap(route):
    rows = unit(oracle.normal((8, 13)))
    tangent = unit(
        oracle.project(rows[..., None], oracle.normal((8, 13, 1), seed=1))[..., 0]
    )
    lengths = np.float32([0, 1e-25, 1e-3, 0.5, 0.99, 1.01, 1e3, 1e5])
    gradient = lengths[:, None] * tangent + 0.3 * (lengths[:, None] > 1e-4) * rows
    moved, info = step(route, 1.0, rows, gradient)
    assert_close(moved, dense(rows, -gradient))
    assert_close(info.size, np.minimum(lengths, 1), 0, 1e-4)
    assert info.capped.tolist() == (lengths > 1).tolist()


@routes
def test_zero_tiny_and_huge_vectors_and_nan(route):
    rows, gradient = unit(oracle.normal((8, 13))), oracle.normal((8, 13), seed=1) / 20
    given = rows * np.float32([0, 1e-30, 1e-3, 3, 1e30, 3e38, 1, 1])[:, None]
    rows[0], gradient[6, 3] = np.eye(1, 13), np.nan
    moved, info = step(route, 1.0, given, gradient)
    near = np.array([0, 1, 2, 3, 7])
    assert_close(moved[near], dense(rows[near], -gradient[near]))
    assert np.isnan(moved[6]).all() and np.isfinite(info.drift).all()
    assert_close(info.drift[:4], np.array([1, 1, 1, 8]), 1e-5)
    # An update has too few digits to bring a huge vector back in one go.
    gradient[6] = 0
    for _ in range(8):
        given, _ = step(route, 1.0, given, gradient)
    assert error(given) <= 5e-6


@routes
def test_any_rate_and_any_normal_part(route):
    rows, gradient = unit(oracle.normal((8, 13))), oracle.normal((8, 13), seed=1)
    gradient[:2], rows[1] = 0, np.eye(1, 13)
    for rate in (0.0, 1e-20, *np.geomspace(1e-3, 1e3, 13).tolist(), 1e20):
        for size, normal in ((1, 0), (1e15, 0), (1, 30), (1e-30, 1), (1, 1e15)):
            moved, _ = step(
                route, rate, rows, np.float32(size * gradient + normal * rows)
            )
            assert error(moved) <= 5e-6, (rate, size, normal)


@routes
@pytest.mark.parametrize("length", [777, 8191, 65_000, 1_000_003])
@pytest.mark.parametrize("ordered_sums", [False, True])
@pytest.mark.optimized
@pytest.mark.slow
def test_equal_entries(route, length, ordered_sums):
    rows = np.ones((2, length))
    rows[1, 0] = length**0.5
    rows, gradient = unit(rows), np.full((2, length), length**-0.5, "float32")
    gradient[0, : length // 3] = 0
    with imitation.accelerator("tf32", ordered_sums):
        for rate in np.geomspace(1e-3, 1.5, 9).tolist():
            moved, _ = step(route, rate, rows, gradient)
            along = np.sum(oracle.wide(rows) * gradient, -1, keepdims=True)
            tangent = -rate * (gradient - along * rows)
            tangent /= np.maximum(np.linalg.norm(tangent, axis=-1, keepdims=True), 1)
            quarter = np.sum(tangent**2, -1, keepdims=True) / 4
            expected = ((1 - quarter) * rows + tangent) / (1 + quarter)
            assert error(moved) <= 3e-6
            assert np.linalg.norm(moved - expected, axis=-1).max() <= 1e-4


@routes
@pytest.mark.parametrize("rate", [0.0, 0.1, 3.0])
@pytest.mark.slow
def test_two_derivatives_in_the_rate_and_the_point(route, rate, x64):
    rows, gradient, change, weights = oracle.normal((4, 3, 5), "float64")
    rows /= np.linalg.norm(rows, axis=-1, keepdims=True)
    gradient = oracle.project(rows[..., None], gradient[..., None])[..., 0]

    def outcome(amount):
        moved, _ = step(route, rate + amount, rows + amount * change, gradient)
        return jnp.sum(weights * moved)

    def exact(amount):
        point = oracle.polar((rows + amount * change)[..., None])[..., 0]
        return np.sum(weights * dense(point, -(rate + amount) * gradient))

    low, middle, high = map(exact, (-1e-4, 0, 1e-4))
    found = jax.grad(outcome)(0.0), jax.grad(jax.grad(outcome))(0.0)
    assert_close(found, ((high - low) / 2e-4, (high - 2 * middle + low) / 1e-8), 1e-5)


@pytest.mark.slow
def test_it_has_no_product_and_no_loop():
    rows = unit(oracle.normal((8, 13)))
    for route in ROUTES:
        program = step.lower(route, 1.0, rows, rows).as_text()
        assert "dot_general" not in program and "while" not in program


@pytest.mark.optimized
@pytest.mark.slow
def test_a_long_run():
    def gradient(point, index):
        return jnp.sin(index + 7 * point) * 10 ** (3 * jnp.sin(index / 500) - 2)

    tx = stiefax.constrain(stiefax.cayley_sgd(1.0, 0.9), optax.sgd(1), "unit_rows")
    path, _ = run(tx, unit(oracle.normal((4, 40))), gradient, 30_000, keep=True)
    assert error(path) <= 5e-6
