"""The constraint XᴴBX = I, against SciPy on the problem without its idle features."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import sklearn.datasets

import stiefax
from stiefax.geometry import whitening
from tests import oracle
from tests.helpers import assert_close


def centred(data):
    data = jnp.asarray(data, "float32")
    return data - data.mean(0)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_it_whitens_whatever_the_units(dtype):
    data = oracle.normal((40, 4), dtype) * np.float32([1, 1e-2, 1e2, 3])
    data = np.hstack([data, data[:, :1], 0 * data[:, :1]])
    gram = oracle.adjoint(data) @ data
    for found in (whitening(gram), jax.jit(lambda x: whitening(x, rank=4))(gram)):
        images = oracle.wide(data) @ oracle.wide(found)
        assert_close(oracle.adjoint(images) @ images, np.eye(4), 1e-5)


@pytest.mark.parametrize("added", [0, 0.1])
@pytest.mark.slow
def test_canonical_correlations_of_the_digits_halves(added):
    columns = sklearn.datasets.load_digits().images.mT.reshape(-1, 64)
    halves = np.split(columns + added, 2, axis=1)
    gram = jnp.cov(jnp.asarray(np.hstack(halves), "float32").T)
    first, second = whitening(gram[:32, :32]), whitening(gram[32:, 32:])
    cross, weights = first.T @ gram[:32, 32:] @ second, jnp.array([3.0, 2.0, 1.0])

    def loss(pair):
        correlations = jnp.diag(pair[0].T @ cross @ pair[1])
        return -weights @ correlations, correlations

    found = stiefax.minimize(
        loss, [oracle.normal((x, 3)) for x in cross.shape], has_aux=True
    )
    reduced = (x[:, np.ptp(x, axis=0) > 0] for x in halves)
    angles = scipy.linalg.subspace_angles(*(x - x.mean(0) for x in reduced))
    assert found.converged and found.aux[0] == pytest.approx(0.816, abs=1e-3)
    assert_close(found.aux, np.cos(angles[::-1][:3]), 1e-4)


@pytest.mark.slow
def test_discriminant_analysis_of_raw_data_with_idle_features():
    data, labels = sklearn.datasets.load_breast_cancer(return_X_y=True)
    padded = centred(np.hstack([data, data[:, :2], np.full((len(data), 1), 7.0)]))
    basis = whitening(padded.T @ padded)
    assert basis.shape == (33, 30)
    between = padded[labels == 1].sum(0) @ basis
    found = stiefax.minimize(lambda x: -((between @ x) ** 2), jnp.ones(30), "sphere")
    data = data - data.mean(0)
    sums = data[labels == 1].sum(0)
    expected = scipy.linalg.eigh(np.outer(sums, sums), data.T @ data, eigvals_only=True)
    assert_close(-found.value, expected[-1], 0, 1e-3)


@pytest.mark.parametrize(
    ("gram", "rank", "message"),
    [
        ([[1, 2], [2, 1]], 1, "positive semidefinite"),
        ([[1, 0], [0, -1]], 1, "positive semidefinite"),
        ([[1, 1], [1, 0]], 1, "positive semidefinite"),
        ([[1, 0.5], [0, 1]], 2, "Hermitian"),
        ([[1, 0], [0, np.nan]], 1, "finite"),
        ([[1, 1], [1, 1]], 2, "only 1 directions.*Lower the rank"),
        ([[0, 0], [0, 0]], 1, "only 0 directions"),
    ],
)
def test_what_cannot_be_whitened_is_refused_or_nan(gram, rank, message):
    with pytest.raises(ValueError, match=message):
        whitening(np.float32(gram), rank=rank)
    assert np.isnan(jax.jit(lambda x: whitening(x, rank=rank))(np.float32(gram))).all()


@pytest.mark.slow
def test_indicator_columns_get_no_direction_of_their_own():
    random, outcomes = np.random.default_rng(0), set()
    for shares in random.dirichlet([5, 5, 5], 12):
        labels = random.choice(3, 60_000, p=shares)
        for data in (np.eye(3)[labels], np.eye(3)[np.sort(labels)]):
            gram = jnp.cov(np.float32(data).T)
            assert whitening(np.cov(data.T)).shape == (3, 2)
            images = (data - data.mean(0)) @ whitening(gram, rank=2)
            assert_close(np.cov(images.T), np.eye(2), 5e-3)
            try:
                outcomes.add(whitening(gram).shape[1])
            except ValueError as refusal:
                outcomes.add("rank=" in str(refusal) and "np.cov" in str(refusal))
    assert 2 in outcomes and outcomes <= {2, True}


@pytest.mark.parametrize("error", [-6e-4, 6e-4])
def test_an_eigenvalue_of_the_size_of_a_long_sums_error(error):
    gram = 1.5 * np.eye(3) - 0.5 + error / 3
    if error < 0:
        assert whitening(np.float32(gram)).shape == (3, 2)
        with pytest.raises(ValueError, match="positive semidefinite"):
            whitening(gram)
    else:
        assert whitening(gram).shape == (3, 3)
        with pytest.raises(ValueError, match=r"rank=.*np\.cov"):
            whitening(np.float32(gram))


@pytest.mark.slow
def test_a_weak_true_direction_is_never_dropped():
    data = sklearn.datasets.load_breast_cancer().data
    assert (
        whitening(jnp.cov(data.T)).shape == whitening(np.cov(data.T)).shape == (30, 30)
    )
    three = data[:, [0, 2, 5]].T
    assert whitening(np.cov(three)).shape == (3, 3)
    with pytest.raises(ValueError, match="rank="):
        whitening(jnp.cov(three))


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="Pass rank="):
        jax.jit(whitening)(jnp.eye(2))
    with pytest.raises(ValueError, match="rank=3"):
        whitening(jnp.eye(2), rank=3)
    with pytest.raises(ValueError, match="jax.vmap"):
        whitening(jnp.ones((3, 2, 2)))


@pytest.mark.parametrize("kind", ["equal eigenvalues", "singular", "truncated"])
@pytest.mark.slow
def test_derivatives_against_finite_differences(kind, x64):
    data, change = oracle.normal((2, 12, 4), "complex128")
    rank = {"equal eigenvalues": 4, "singular": 3, "truncated": 2}[kind]
    mixing = oracle.normal((2, 3, 4), "complex128", 1)

    @jax.jit
    def projector(size):
        moved = (
            oracle.polar(data) if kind == "equal eigenvalues" else data
        ) + size * change
        if kind == "singular":
            moved = moved[:, :3] @ (mixing[0] + size * mixing[1])
        images = moved @ whitening(moved.conj().T @ moved, rank=rank)
        return images @ images.conj().T

    below, here, above = map(projector, (-1e-4, 0.0, 1e-4))
    assert_close(jax.jacfwd(projector)(0.0), (above - below) / 2e-4, 1e-5)
    curvature = jax.jacfwd(jax.jacfwd(projector))(0.0)
    assert_close(curvature, (above - 2 * here + below) / 1e-8, 1e-3)


def test_a_cut_through_equal_eigenvalues_has_no_derivative():
    value, change = jax.jvp(
        lambda x: whitening(x, rank=1), (jnp.eye(2),), (jnp.ones((2, 2)),)
    )
    assert np.linalg.norm(value) == pytest.approx(1) and np.isnan(change).all()
