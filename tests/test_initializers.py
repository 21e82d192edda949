import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from stiefax import Layout, initializers
from tests import oracle
from tests.helpers import assert_close

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "create",
    [
        initializers.orthogonal,
        initializers.identity,
        initializers.hadamard,
    ],
)
@pytest.mark.parametrize(
    ("shape", "layout", "matrices", "dtype"),
    [
        ((64, 8), True, (64, 8), "bfloat16"),
        ((3, 3, 4, 8), "conv", (36, 8), "float32"),
        ((3, 7, 13), "stack", (3, 7, 13), "complex64"),
        ((8, 4, 3, 3), Layout(columns=0), (8, 36), "float32"),
    ],
)
def test_leaves_start_on_the_manifold(create, shape, layout, matrices, dtype):
    leaf = create(layout)(KEY, shape, dtype)
    assert (leaf.shape, leaf.dtype) == (shape, dtype)
    assert oracle.error(leaf.reshape(matrices)) <= (
        2**-8 if dtype == "bfloat16" else 1e-6
    )


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_orthogonal_has_the_moments_of_haar_measure(dtype):
    draws = np.asarray(initializers.orthogonal("stack")(KEY, (20_000, 3, 3), dtype))
    traces = np.trace(draws, axis1=1, axis2=2)
    assert_close(draws.mean(axis=0), np.zeros((3, 3)), 0.02)
    assert_close(np.mean(np.abs(traces) ** 2), 1.0, 0.04)
    assert_close(np.mean(traces**2), float(dtype == "float32"), 0.04)


def test_hadamard_is_sylvesters_with_random_signs():
    sylvester = scipy.linalg.hadamard(16) / 4
    found = initializers.hadamard()(KEY, (16, 16))
    signs = np.diag(found @ sylvester.T).round()
    assert set(signs) == {-1, 1}
    assert_close(found, signs[:, None] * sylvester)


def test_identity():
    assert_close(initializers.identity()(KEY, (2, 5)), np.eye(2, 5), 0)


@pytest.mark.parametrize(("size", "features"), [((3, 3), 4), ((2, 5), 6), ((3,), 20)])
def test_an_identity_kernel_leaves_the_image_where_it_is(size, features):
    layer = nn.Conv(features, size, kernel_init=initializers.identity("conv"))
    images = oracle.normal((1, 5, 6, 4))
    outputs, params = layer.init_with_output(KEY, images)
    assert_close(outputs[..., :4], images)
    assert oracle.error(params["params"]["kernel"].reshape(-1, features)) == 0


@pytest.mark.parametrize("name", ["orthogonal", "identity", "hadamard"])
def test_more_than_two_axes_need_a_layout(name):
    with pytest.raises(ValueError, match=r'\(4, 16, 16\).*"conv".*"stack"'):
        getattr(initializers, name)()(KEY, (4, 16, 16))


def test_refusals():
    with pytest.raises(ValueError, match="not a layout"):
        initializers.orthogonal(1.0)
    with pytest.raises(ValueError, match=r"\(5,\).*two axes"):
        initializers.orthogonal()(KEY, (5,), jnp.float32)


# Paley's first and second constructions over prime fields, and over those of 25, 27,
# 49 and 243 elements; a product of two; and models' widths.
@pytest.mark.parametrize(
    "size", [1, 12, 20, 36, 52, 28, 100, 244, 1904, 576, 896, 1536]
)
@pytest.mark.slow(keep=["1", "36", "244", "1536"])
def test_a_dense_hadamard_matrix(size):
    found = oracle.wide(initializers.hadamard()(KEY, (size, size)))
    assert_close(np.abs(found) * size**0.5, np.ones_like(found))
    assert_close(found.T @ found, np.eye(size))


@pytest.mark.parametrize("shape", [(3, 3), (92, 92), (5, 50_257)], ids=str)
def test_other_sizes_get_the_hartley_matrix(shape, x64):
    found = initializers.hadamard()(KEY, shape, "float64")
    found = found if shape[0] == shape[1] else found.T
    transform = np.fft.fft(np.eye(*found.shape), axis=0, norm="ortho")
    assert_close(found * np.sign(found[:, :1]), transform.real - transform.imag, 1e-14)
    assert np.abs(found).max() <= (2 / max(shape)) ** 0.5
