"""Drawn shapes, layouts, dtypes, step sizes and masks, against the oracle."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stiefax
from tests import oracle
from tests.helpers import assert_close, one_step, promised_error

MASKS = [
    lambda layout: {"*/w": layout},
    lambda layout: {"*": layout, "layer/b": False},
    lambda layout: {"layer": {"w": layout, "b": False}},
    lambda layout: lambda params: jax.tree.map(lambda x: x.ndim > 1 and layout, params),
]


@st.composite
def leaves(draw):
    """A shape, its layout, and an independent way to read it as matrices."""
    shape = draw(st.lists(st.integers(1, 7), min_size=2, max_size=4))
    order = draw(st.permutations(range(len(shape))))
    first_row = draw(st.integers(0, len(shape) - 2))
    first_column = draw(st.integers(first_row + 1, len(shape) - 1))
    layout = stiefax.Layout(
        columns=tuple(axis - len(shape) for axis in order[first_column:]),
        batch=tuple(order[:first_row]),
    )
    sizes = [shape[axis] for axis in order]
    rows, columns = (
        math.prod(sizes[first_row:first_column]),
        math.prod(sizes[first_column:]),
    )
    return (
        shape,
        layout,
        lambda x: oracle.wide(x).transpose(order).reshape(-1, rows, columns),
    )


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    leaves(),
    st.sampled_from(
        ["float32", "complex64", "float64", "complex128", "bfloat16", "float16"]
    ),
    st.sampled_from(MASKS),
    st.lists(st.floats(-8, 12), min_size=4, max_size=4),
    st.integers(0, 1000),
)
@pytest.mark.slow
def test_one_step(leaf, dtype, mask_of, exponents, seed):
    shape, layout, read = leaf
    mask, half = mask_of(layout), dtype.endswith("t16")
    with jax.enable_x64(dtype in ("float64", "complex128")):
        params = {"layer": {"w": oracle.normal(shape, dtype, seed), "b": jnp.zeros(2)}}
        params = stiefax.orthonormalize(params, mask)
        gradient = oracle.normal(shape, dtype, seed + 1)
        start = oracle.polar(read(params["layer"]["w"]))
        tolerance = 2 * float(jnp.finfo(dtype).eps) if half else promised_error(dtype)
        for rate in (0.01, *(10**exponent for exponent in exponents)):
            tx = stiefax.constrain(stiefax.cayley_sgd(rate, 0.9), optax.sgd(0.1), mask)
            moved, _ = one_step(
                tx, params, {"layer": {"w": gradient, "b": jnp.ones(2)}}
            )
            assert moved["layer"]["w"].dtype == dtype
            assert_close(moved["layer"]["b"], np.full(2, -0.1))
            assert oracle.error(read(moved["layer"]["w"])) <= tolerance
            if rate <= 0.01:
                expected = oracle.retract(start, -rate * read(gradient))
                assert_close(read(moved["layer"]["w"]), expected, tolerance)
