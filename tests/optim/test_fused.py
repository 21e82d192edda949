"""A fused optimiser is its chain of public blocks: the same state and results."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, promised_error, stepper


def sgd(rate, momentum=None, nesterov=False, metric="euclidean", **retraction):
    precision = retraction.get("precision", "highest")
    return optax.chain(
        stiefax.project_to_skew(metric, precision=precision),
        optax.identity()
        if momentum is None
        else stiefax.tangent_momentum(momentum, nesterov, precision=precision),
        optax.scale_by_learning_rate(rate),
        stiefax.cayley_retraction(**retraction),
    )


def adam(rate, b1=0.9, b2=0.999, eps=1e-8, **retraction):
    return optax.chain(
        stiefax.scale_by_tangent_adam(b1, b2, eps),
        optax.scale_by_learning_rate(rate),
        stiefax.cayley_retraction(**retraction),
    )


def muon(rate, max_step=1.0, **options):
    return optax.chain(
        stiefax.scale_by_tangent_muon(**options),
        optax.scale_by_learning_rate(rate),
        stiefax.cayley_retraction(max_step=max_step),
    )


FUSED = {sgd: stiefax.cayley_sgd, adam: stiefax.cayley_adam, muon: stiefax.cayley_muon}
SQUARE, TALL, WIDE, TINY = (20, 20), (40, 6), (2, 3, 9), (40, 3, 3)


def rate(count):
    """From steps below rounding to steps far beyond the cap."""
    return jnp.float32([1e-9, 1e-4, 0.01, 0.1, 1.0, 30.0, 1e4, 0.0])[count]


@pytest.mark.parametrize(
    ("chain", "options", "shape", "dtype"),
    [
        (sgd, {"momentum": 0.9}, SQUARE, "float32"),
        (sgd, {"momentum": 0.9}, TALL, "float32"),
        (sgd, {"momentum": 0.9}, TINY, "float32"),
        (sgd, {"momentum": 0.9}, TALL, "bfloat16"),
        (sgd, {}, WIDE, "complex64"),
        (sgd, {"metric": "canonical", "max_step": 0.1}, TALL, "float64"),
        (sgd, {"momentum": 0.5, "metric": "canonical"}, SQUARE, "complex128"),
        (sgd, {"momentum": 0.5, "nesterov": True}, WIDE, "complex128"),
        (sgd, {"momentum": 0.9, "iterations": 2}, TALL, "float64"),
        (sgd, {"momentum": 0.9, "precision": "highest"}, TALL, "float64"),
        (adam, {}, SQUARE, "float32"),
        (adam, {}, TALL, "float16"),
        (adam, {"b1": 0.5, "b2": 0.9, "eps": 0.1, "max_step": 0.3}, WIDE, "complex128"),
        (adam, {"iterations": 3}, SQUARE, "float64"),
        (muon, {}, TALL, "float32"),
        (muon, {"nesterov": False, "steps": 3, "max_step": 0.5}, SQUARE, "complex128"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
@pytest.mark.slow(keep=["sgd-{'momentum': 0.9}-(20, 20)-float32"])
def test_it_equals_its_chain(chain, options, shape, dtype):
    half = dtype.endswith("t16")
    # The chain projects at a half leaf's rounded value, and the optimiser at its copy.
    tolerance = 2 * float(jnp.finfo(dtype).eps) if half else promised_error(dtype)
    with jax.enable_x64(dtype in ("float64", "complex128")):
        both = FUSED[chain](rate, **options), chain(rate, **options)
        fused_step, chain_step = (jax.jit(stepper(tx)) for tx in both)
        point = jnp.asarray(oracle.point(shape, dtype))
        state = both[1].init(point)
        chex.assert_trees_all_equal(both[0].init(point), state, strict=True)
        for seed in range(8):
            gradient = oracle.normal(shape, "float32" if half else dtype, seed) / 8
            found, found_state = fused_step(point, state, gradient)
            point, state = chain_step(point, state, gradient)
            chex.assert_trees_all_equal_shapes_and_dtypes(found_state, state)
            assert_close((found, found_state[:-1]), (point, state[:-1]), tolerance)
            assert_close(found_state[-1].capped, state[-1].capped, 0)
            # A size is the root of a square that is known to rounding.
            assert_close(found_state[-1].size ** 2, state[-1].size ** 2, tolerance)
        assert state[-1].capped.all()
