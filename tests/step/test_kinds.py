"""The polar, QR and exponential retractions, against their dense forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, noise, promised_error, rounding, run, stepper
from tests.step.test_promises import check_every_gradient

KINDS = [kind for kind in oracle.RETRACTIONS if kind != "cayley"]
every_kind = pytest.mark.parametrize("kind", KINDS)


@functools.partial(jax.jit, static_argnums=0)
def retract(kind, point, step):
    tx = stiefax.retraction(kind)
    return stepper(tx)(point, tx.init(point), step)


@every_kind
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((40, 6), "float32"),
        ((24, 24), "float32"),
        ((3, 5, 7), "complex64"),
        ((12, 9), "float64"),
        ((6, 6), "complex128"),
    ],
    ids=str,
)
@pytest.mark.slow(keep=["(40, 6)-float32-polar", "(24, 24)-float32-exponential"])
def test_it_is_the_dense_form_and_is_capped(kind, shape, dtype):
    with jax.enable_x64(dtype in ("float64", "complex128")):
        point = oracle.point(shape, dtype)
        low_rank = np.ones(shape, dtype) / oracle.size(point, np.ones(shape)).max()
        steps = [oracle.step(point, length) for length in (0, 1e-4, 0.03, 0.3, 0.95)]
        for step in (*steps, (0.99 * low_rank).astype(dtype)):
            moved, state = retract(kind, point, step)
            assert_close(moved, oracle.RETRACTIONS[kind](point, step), rounding(dtype))
            assert not state.capped.any()
        unit = oracle.step(point, 1.0, tangent=True)
        moved, state = retract(kind, point, 1e9 * unit)
        assert_close(moved, oracle.RETRACTIONS[kind](point, unit), rounding(dtype))
        assert state.capped.all()


@every_kind
@pytest.mark.parametrize("shape", [(40, 6), (24, 24)], ids=str)
def test_it_removes_drift_and_passes_on_nan(kind, shape):
    point = oracle.point(shape)
    for drift in (1e-6, 1e-4, 0.1):
        start = point + drift * oracle.normal(shape, seed=2) / 10
        for length in (0.0, 0.02, 0.45, 0.95):
            step = oracle.step(point, length, tangent=True)
            expected = oracle.RETRACTIONS[kind](oracle.polar(start), step)
            assert_close(retract(kind, start, step)[0], expected, 5e-6)
    assert np.isnan(retract(kind, point, np.nan * point)[0]).all()


@every_kind
@pytest.mark.parametrize("shape", [(64, 8), (20, 20)], ids=str)
@pytest.mark.optimized
@pytest.mark.slow
def test_any_gradient_at_any_rate(kind, shape):
    def create(rate):
        return optax.chain(optax.sgd(rate), stiefax.retraction(kind))

    check_every_gradient(create, shape, "float32")


@every_kind
@pytest.mark.parametrize("shape", [(32, 6), (20, 20)], ids=str)
@pytest.mark.optimized
@pytest.mark.slow
def test_a_long_run(kind, shape):
    pipeline = optax.sgd(lambda count: 10 ** (-3 + 2.5 * jnp.sin(count / 700)))
    tx = stiefax.on_manifold(pipeline, retraction=kind)
    path, _ = run(tx, oracle.point(shape), noise, 10_000, keep=True)
    assert oracle.error(path) <= promised_error("float32")


@every_kind
@pytest.mark.slow(keep=["polar"])
def test_a_pipeline_takes_the_kind_and_cayleys_state(kind):
    point, gradient = oracle.point((40, 6)), oracle.normal((40, 6))
    state = stiefax.on_manifold(optax.sgd(0.05)).init(point)
    tx = stiefax.on_manifold(optax.sgd(0.05), retraction=kind)
    moved, _ = stepper(tx)(point, state, gradient)
    assert_close(moved, oracle.RETRACTIONS[kind](point, -0.05 * gradient))
    assert np.abs(moved - oracle.retract(point, -0.05 * gradient)).max() > 1e-4


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="'svd' is not an option.*'polar'"):
        stiefax.retraction("svd")
    with pytest.raises(ValueError, match="max_step=2.*at most 1"):
        stiefax.retraction("qr", max_step=2)
    with pytest.raises(ValueError, match="iterations=2.*'qr'"):
        stiefax.on_manifold(optax.sgd(0.1), iterations=2, retraction="qr")
