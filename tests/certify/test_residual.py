"""Residual blocks, and networks that enlarge an image again."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stiefax.linen import OrthogonalConv, OrthogonalConvTranspose
from stiefax.lipschitz import bound, max_min, residual
from tests import oracle
from tests.certify.helpers import steepest
from tests.helpers import assert_close

KEY = jax.random.key(0)
INPUTS, ROTATION = oracle.normal((3, 6)), oracle.point((6, 6))
IMAGES = oracle.normal((2, 4, 4, 2))


def test_a_block_is_its_formula_and_has_its_derivative():
    def ours(matrix):
        return residual(lambda x: x @ matrix + 0.1, jnp.tanh)(INPUTS)

    def by_hand(matrix):
        return INPUTS - 2 * jnp.tanh(INPUTS @ matrix + 0.1) @ matrix.T

    found, expected = ((f(ROTATION), jax.jacrev(f)(ROTATION)) for f in (ours, by_hand))
    assert_close(found, expected, 1e-5)


class Chain(nn.Module):
    @nn.compact
    def __call__(self, x):
        for padding in ["CIRCULAR", "SAME"] * 4:
            x = residual(OrthogonalConv(4, 3, padding=padding), nn.relu)(x)
        return x


class UNet(nn.Module):
    concatenates: bool

    @nn.compact
    def __call__(self, x):
        inner = max_min(OrthogonalConv(8, 3, 2)(x))
        inner = OrthogonalConvTranspose(2, 4, 2)(inner)
        if self.concatenates:
            return OrthogonalConv(2, 1)(jnp.concatenate([x, inner], -1) / 2**0.5)
        return (x + inner) / 2


@pytest.mark.parametrize(
    "model", [UNet(False), UNet(True), Chain()], ids=["mean", "join", "chain"]
)
@pytest.mark.slow
def test_the_bound_is_one(model):
    network = functools.partial(model.apply, jax.jit(model.init)(KEY, IMAGES))
    assert bound(jax.jit(network), IMAGES) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("scale", "activation", "expected"),
    [
        (1, jax.nn.relu, 1),
        (2, jax.nn.relu, 7),
        (1, jnp.abs, 3),
        (1, lambda x: 3 * jnp.tanh(x), 5),
    ],
)
@pytest.mark.slow(keep=["1-relu-1"])
def test_a_steep_block_gets_its_true_bound(scale, activation, expected):
    block = residual(lambda x: scale * x @ ROTATION, activation)
    assert steepest(block, (6,)) == pytest.approx(expected, rel=0.01)
    for network in (block, jax.vmap(block)):
        assert bound(network, INPUTS) == pytest.approx(expected, rel=1e-4)


@jax.custom_vjp
def misleading(x):
    return x


misleading.defvjp(lambda x: (x, None), lambda _, change: (-5 * change,))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (residual(jnp.tanh, jax.nn.relu), "residual block at .*not affine"),
        (residual(lambda x: jnp.abs(x) @ ROTATION, jax.nn.relu), "not affine"),
        (lambda x: residual(lambda y: y + x, jax.nn.relu)(2 * x), "not affine"),
        (residual(jnp.negative, max_min), "not entrywise"),
        (residual(jnp.negative, lambda x: x[:, :2]), "not entrywise"),
        (residual(misleading, jax.nn.relu), "derivative is not"),
        (lambda x: residual(np.eye(6), jax.nn.relu)(x), "linear is a ndarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_such_block_is_refused(network, message):
    with pytest.raises(ValueError, match=message):
        bound(network, INPUTS)
