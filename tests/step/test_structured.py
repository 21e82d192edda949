"""The first promise where rounding errors add up, and at the edges of the range."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stiefax
from stiefax._step import repair
from tests import oracle
from tests.helpers import assert_close, one_step, run, stepper

OPTIMIZERS = {
    "sgd": stiefax.cayley_sgd,
    "momentum": lambda rate: stiefax.cayley_sgd(rate, 0.9),
    "adam": stiefax.cayley_adam,
    "muon": stiefax.cayley_muon,
    "unprojected": lambda rate: optax.chain(
        optax.sgd(rate), stiefax.cayley_retraction()
    ),
}


@functools.partial(jax.jit, static_argnums=(0, 1))
def path(name, steps, rate, start, fixed, symmetric):
    """Every point of a run whose gradient is `fixed`, plus a normal part."""

    def gradient(point, _):
        wide = point.shape[0] < point.shape[1]
        return fixed + (symmetric @ point if wide else point @ symmetric)

    return run(OPTIMIZERS[name](rate), start, gradient, steps, keep=True)[0]


def check_errors(points):
    assert oracle.error(points) <= 5e-6
    last = oracle.wide(points[-1])
    last = last if last.shape[0] >= last.shape[1] else oracle.adjoint(last)
    expected = np.linalg.norm(oracle.adjoint(last) @ last - np.eye(last.shape[1]))
    found = stiefax.orthogonality_error(points[-1])
    # Below a tenth of a rounding, nothing is left to report.
    assert expected / 2 - 1e-8 <= found <= 2 * expected + 1e-8


def pattern(kind, shape, random):
    values = np.zeros(shape, "float32")
    row, column = random.integers(shape)
    match kind:
        case "equal":
            values[:] = 1
        case "column":
            values[:, column] = 1
        case "row":
            values[row] = 1
        case "one-hot":
            values[row, column] = 1
        case "low rank":
            left, right = (np.sign(random.normal(size=(size, 2))) for size in shape)
            values[:] = left @ right.T
    return values


@pytest.mark.parametrize(
    ("name", "rate", "start", "kind", "steps"),
    [
        ("sgd", 0.01, np.eye(1000, 3), "equal", 200),
        ("adam", 0.1, np.eye(4096, 16), "equal", 200),
        ("adam", 0.1, np.eye(1_000_000, 2), "equal", 30),
        ("sgd", 0.01, np.eye(256), "column", 100),
        ("sgd", 0.01, oracle.hadamard((256, 256)), "one-hot", 100),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
@pytest.mark.optimized
@pytest.mark.slow
def test_runs_whose_gram_matrices_have_equal_terms(name, rate, start, kind, steps):
    fixed = pattern(kind, start.shape, np.random.default_rng(0))
    none = np.zeros((start.shape[1],) * 2, "float32")
    check_errors(path(name, steps, rate, np.float32(start), fixed, none))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("momentum", (8192, 4), "float32"),
        ("momentum", (64, 64), "float32"),
        ("adam", (16, 512), "float32"),
        ("sgd", (256, 8), "complex64"),
        ("muon", (256, 16), "float32"),
        ("muon", (16, 16), "float32"),
        ("unprojected", (512, 16), "float32"),
        ("unprojected", (32, 32), "float32"),
    ],
    ids=str,
)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([lambda shape: np.eye(*shape), oracle.hadamard]),
    st.sampled_from(["equal", "column", "row", "one-hot", "low rank", "zero"]),
    st.sampled_from(["zero", "equal", "one-hot", "low rank"]),
    st.floats(-5, 2),
    st.sampled_from([1.0, 1e3, 1e12]),
    st.integers(0, 1000),
)
@pytest.mark.optimized
@pytest.mark.slow
def test_drawn_patterns(name, shape, dtype, start, kind, normal, exponent, size, seed):
    random = np.random.default_rng(seed)
    fixed = (pattern(kind, shape, random) * (1j if dtype == "complex64" else 1)).astype(
        dtype
    )
    half = pattern(normal, (min(shape),) * 2, random)
    symmetric = (size * (half + half.T)).astype(dtype)
    check_errors(
        path(name, 30, 10.0**exponent, start(shape).astype(dtype), fixed, symmetric)
    )


@pytest.mark.parametrize("shape", [(64, 64), (200, 64)], ids=str)
def test_a_normal_part_that_the_probes_cannot_see(shape):
    point, probes = oracle.point(shape), repair._probes(64)
    blind = np.eye(64) - probes @ np.linalg.pinv(probes)
    step = np.float32(oracle.step(point, 0.05, tangent=True) + 0.05 * point @ blind)
    moved, _ = one_step(stiefax.cayley_retraction(), point, step)
    assert_close(moved, oracle.retract(point, step))
    assert oracle.error(moved) <= 5e-6


@pytest.mark.parametrize("shape", [(64, 64), (64, 12)], ids=str)
@pytest.mark.parametrize(
    "tx",
    [
        stiefax.cayley_sgd(1e-3, 0.9),
        stiefax.cayley_adam(0.1),
        stiefax.on_manifold(optax.sgd(1e-3, 0.9)),
        optax.chain(
            stiefax.tangent_momentum(0.9), optax.sgd(1e-3), stiefax.cayley_retraction()
        ),
    ],
    ids=["sgd", "adam", "on_manifold", "chain"],
)
@pytest.mark.slow(keep=["sgd-(64, 64)", "chain-(64, 12)"])
def test_a_start_off_the_manifold_trains_as_its_polar_factor(tx, shape):
    raw, gradient = oracle.normal(shape), oracle.normal(shape, seed=1)
    train = jax.jit(lambda x: run(tx, x, lambda _, i: gradient * (i == 0), 50)[0])
    polar = np.float32(oracle.polar(raw))
    assert np.linalg.norm(train(polar) - polar) > 0.1
    assert_close(train(raw), train(polar), 1e-6 * np.linalg.cond(raw))


@pytest.mark.parametrize("shape", [(12, 3), (10, 10)], ids=str)
@pytest.mark.parametrize("factory", [stiefax.cayley_sgd, stiefax.cayley_adam])
@pytest.mark.slow(keep=["cayley_sgd-(12, 3)", "cayley_adam-(10, 10)"])
def test_the_edges_of_the_range(factory, shape):
    tx, point = optax.inject_hyperparams(factory)(1.0), oracle.point(shape)
    step, fresh = jax.jit(stepper(tx)), tx.init(point)
    for rate, cap, size in itertools.product(
        (0, 1e-30, 1, 1e25, 3e38), (0, 1e-30, 1), (0, 1e-30, 1, 1e15)
    ):
        gradient = size * oracle.normal(shape)
        rate, cap = jnp.float32(rate), jnp.float32(cap)
        state = optax.tree.set(fresh, learning_rate=rate, max_step=cap)
        moved, state = step(point, state, np.float32(gradient))
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
        assert oracle.error(moved) <= 5e-6
        if min(rate, cap) < 1:
            assert_close(moved, point)
        elif rate > 1 and size >= 1:
            unit = gradient / oracle.size(point, gradient)
            assert_close(moved, oracle.retract(point, -unit))

    for size in (1e20, 1e37):
        moved, state = size * oracle.normal(shape), fresh
        for _ in range(8):
            moved, state = step(moved, state, oracle.normal(shape, seed=1))
            assert all(np.isfinite(x).all() for x in jax.tree.leaves((moved, state)))
        assert oracle.error(moved) <= 5e-6


@pytest.mark.slow
def test_a_second_derivative_through_a_scan():
    ones = np.ones((3, 2), "float32")

    def entry(rate):
        return run(stiefax.cayley_sgd(rate), jnp.eye(3, 2), lambda *_: ones, 2)[0][0, 0]

    def dense(rate):
        first = oracle.retract(np.eye(3, 2), -rate * oracle.wide(ones))
        return oracle.retract(first, -rate * oracle.wide(ones))[0, 0]

    expected = (dense(0.1001) - 2 * dense(0.1) + dense(0.0999)) / 1e-8
    assert expected == pytest.approx(-5.9, abs=0.05)
    assert jax.jit(jax.grad(jax.grad(entry)))(0.1) == pytest.approx(expected, rel=1e-4)
