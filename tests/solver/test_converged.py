"""`converged` is a promise, at any scale of the loss, the data and the leaves."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import stiefax
from tests import oracle
from tests.helpers import assert_close, is_double

# Each family is a loss(params, weight, *data), its mask, and a function that draws the
# start, the data and the optimum from a seed, the data's size and a free leaf's size.


def eigenvector_loss(x, weight, matrix):
    return -weight * (x * (matrix @ x)).sum()


def eigenvectors(seed, size, _):
    basis, values = oracle.point((12, 12), "float64", seed), np.linspace(1, 3, 12)
    start = oracle.normal((12, 3), "float64", seed)
    return start, [size * (basis * values) @ basis.T], basis[:, -3:]


def procrustes_loss(x, weight, target):
    return weight * ((x - target) ** 2).sum()


def procrustes(seed, size, _):
    answer = oracle.point((9, 3), "float64", seed)
    # For an odd seed and a size of 1, the fit is exact.
    target = size * answer * (1 if seed % 2 else np.array([1, 1.5, 2]))
    return oracle.normal((9, 3), "float64", seed + 1), [target], answer


def low_rank_loss(params, weight, matrix, unit):
    fitted = (params["u"] * (params["s"] / unit)) @ params["v"]
    return weight * ((fitted - matrix) ** 2).sum()


def low_rank(seed, size, unit):
    left, right = (oracle.point(x, "float64", seed) for x in ((12, 6), (6, 8)))
    values = size * np.array([4, 3, 2, 0.5, 0.3, 0.2])
    start = {"u": oracle.normal((12, 3), "float64", seed), "s": np.full(3, size * unit)}
    start["v"] = oracle.normal((3, 8), "float64", seed + 1)
    answer = {"u": left[:, :3], "s": unit * values[:3], "v": right[:3]}
    return start, [(left * values) @ right, np.float64(unit)], answer


def regression_loss(params, weight, inputs, outputs, unit):
    fitted = inputs @ params["x"] * (params["gain"] / unit) + params["bias"] * unit
    return weight * ((fitted - outputs) ** 2).sum()


def regression(seed, size, unit):
    """The inputs are centred and white, so the answer is a polar factor."""
    inputs = oracle.normal((40, 6), "float64", seed)
    inputs = np.linalg.qr(inputs - inputs.mean(0)).Q
    outputs = 3 * inputs @ oracle.point((6, 2), "float64", seed) + 1
    outputs = size * (outputs + 0.1 * oracle.normal((40, 2), "float64", seed + 1))
    gain = np.linalg.svdvals(inputs.T @ outputs).mean()
    answer = {"x": oracle.polar(inputs.T @ outputs), "gain": unit * gain}
    start = {
        "x": oracle.normal((6, 2), "float64", seed),
        "gain": np.float64(size * unit),
    }
    bias = outputs.mean(0) / unit
    data = [inputs, outputs, np.float64(unit)]
    return start | {"bias": 0 * bias}, data, answer | {"bias": bias}


FAMILIES = {
    "eigenvectors": (eigenvector_loss, None, eigenvectors),
    "procrustes": (procrustes_loss, None, procrustes),
    "low rank": (low_rank_loss, ["u", "v"], low_rank),
    "regression": (regression_loss, "x", regression),
}


def on_the_manifold(params, mask):
    params = jax.tree.map(oracle.wide, params)
    if mask is None:
        return oracle.polar(params)
    return params | {name: oracle.polar(params[name]) for name in mask}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_known_optima_at_every_scale(family, dtype):
    loss, mask, draw = FAMILIES[family]
    solve = jax.jit(lambda start, args: stiefax.minimize(loss, start, mask, args=args))
    scales = [1e-6, 1e-3, 1.0, 1e3, 1e6]
    for seed, (weight, size, unit) in enumerate(itertools.product(scales, repeat=3)):
        start, data, answer = draw(seed, size, unit)
        start, args = jax.tree.map(np.dtype(dtype).type, (start, (weight, *data)))
        with jax.enable_x64(is_double(dtype)):
            found = jax.device_get(solve(start, args))
        args = jax.tree.map(oracle.wide, args)
        gap = loss(on_the_manifold(found.params, mask), *args) - loss(answer, *args)
        # The dtype resolves the loss to a rounding of its terms, which this bounds.
        terms = abs(loss(on_the_manifold(start, mask), *args))
        assert found.converged, (weight, size, unit, found)
        assert gap <= 16 * np.finfo(dtype).eps * terms, (weight, size, unit)


@pytest.mark.slow
def test_a_stiff_leaf_does_not_excuse_another():
    def loss(params, stiffness):
        return 1 - params["x"][0, 0] + stiffness * (params["b"] - 1) ** 2

    for stiffness in (1e6, 1e12, 1e-9):
        start = {"x": jnp.eye(2, 1, -1), "b": 0.0}
        found = stiefax.minimize(loss, start, "x", args=(stiffness,))
        assert found.converged
        assert_close(found.params, {"x": np.eye(2, 1), "b": 1}, 1e-3)


@pytest.mark.slow
def test_a_stiff_direction_does_not_excuse_the_others():
    values = np.array([1e6, 7, 6, 3, 2, 1, 1, 1])
    for seed in range(10):
        basis = oracle.point((8, 8), "float64", seed) if seed % 2 else np.eye(8)
        matrix = np.float32((basis * values) @ basis.T)
        start = oracle.normal((8, 3), seed=seed)
        found = stiefax.minimize(eigenvector_loss, start, args=(1.0, matrix))
        outside = np.linalg.norm(basis[:, 3:].T @ found.params, 2)
        assert outside < 0.1 or not found.converged, seed


@pytest.mark.parametrize(("dtype", "steepness"), [("float32", 20.0), ("float64", 50.0)])
@pytest.mark.slow
def test_a_steep_start_does_not_excuse_the_end(dtype, steepness):
    with jax.enable_x64(is_double(dtype)):
        start = jnp.eye(2, 1, -1, dtype)
        found = stiefax.minimize(lambda x: jnp.exp(steepness * (1 - x[0, 0])), start)
    assert found.converged
    assert_close(found.value, 1, 100 * np.finfo(dtype).eps)


@pytest.mark.slow
def test_a_poisson_regression_from_a_steep_start():
    inputs = oracle.normal((200, 4), "float64")
    counts = np.random.default_rng(0).poisson(np.exp(inputs @ np.full(4, 0.5) + 1))

    def loss(params, exp=jnp.exp):
        rates = inputs @ params["x"] * params["gain"] + params["bias"]
        return (exp(rates) - counts * rates).sum()

    def free_loss(flat):
        return loss({"x": flat[:4], "gain": 1, "bias": flat[4]}, np.exp)

    start = {"x": oracle.normal((4,), seed=1), "gain": 10.0, "bias": 0.0}
    found = stiefax.minimize(loss, start, {"x": "sphere"})
    assert found.converged
    assert_close(
        found.value, scipy.optimize.minimize(free_loss, np.zeros(5)).fun, 0, 2e-6
    )


@pytest.mark.slow
def test_a_free_leaf_that_starts_far_too_large():
    for seed, size in enumerate([1e-3] * 5 + [1e2] * 2):
        matrix = oracle.normal((30, 20), seed=seed) * size
        start = {"u": oracle.normal((30, 3), seed=seed + 9), "s": jnp.ones(3)}
        start["v"] = oracle.normal((3, 20), seed=seed + 20)
        args = 1.0, matrix, 1.0
        found = stiefax.minimize(low_rank_loss, start, ["u", "v"], args=args)
        assert found.converged
        optimum = np.sum(np.linalg.svdvals(oracle.wide(matrix))[3:] ** 2)
        assert_close(found.value, optimum, 0, 5e-6)


@pytest.mark.slow
def test_a_feature_in_other_units_is_not_overlooked():
    inputs, outputs = oracle.normal((50, 3)), oracle.normal((50,), seed=1)
    outputs += inputs.sum(1)
    optimum = np.linalg.lstsq(oracle.wide(inputs), outputs)[1][0]

    def loss(weights, units):
        return ((inputs * units @ weights - outputs) ** 2).sum()

    for small in (1e-2, 1e-4, 1e-6, 1e-8):
        args = (np.float32([1, 1, small]),)
        found = stiefax.minimize(loss, jnp.zeros(3), False, args=args)
        assert found.converged
        assert_close(found.value, optimum, 0, 1e-5)
