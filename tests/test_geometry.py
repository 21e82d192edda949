"""Geometric identities, over shapes and seeds."""

import jax
import numpy as np
import pytest

from stiefax import geometry
from tests import oracle
from tests.helpers import assert_close
from tests.oracle import adjoint

pytestmark = pytest.mark.usefixtures("x64")
TOLERANCE = 1e-12


@pytest.fixture(
    params=[((5, 5), "float64"), ((9, 4), "complex128"), ((2, 6, 1), "float64")],
    ids=str,
)
def samples(request):
    shape, dtype = request.param
    return [
        (oracle.point(shape, dtype, seed), oracle.normal(shape, dtype, 10 + seed))
        for seed in range(5)
    ]


def test_sym_and_skew_split_a_matrix():
    matrix = oracle.normal((3, 4, 4), "complex128")
    sym, skew = geometry.sym(matrix), geometry.skew(matrix)
    assert_close(
        (sym + skew, sym, skew), (matrix, adjoint(sym), -adjoint(skew)), TOLERANCE
    )


def test_projection_is_orthogonal_onto_the_tangent_space(samples):
    for point, direction in samples:
        tangent = np.asarray(geometry.project_tangent(point, direction))
        assert_close(adjoint(point) @ tangent, -adjoint(tangent) @ point, TOLERANCE)
        assert_close(geometry.project_tangent(point, tangent), tangent, TOLERANCE)
        assert abs(np.vdot(tangent, direction - tangent).real) < TOLERANCE
        assert_close(tangent, oracle.project(point, direction), TOLERANCE)


@pytest.mark.parametrize("metric", ["euclidean", "canonical"])
def test_the_tangent_vector_gives_its_generator_back(samples, metric):
    for point, direction in samples:
        skew = geometry.skew_generator(point, direction, metric)
        assert_close(skew, oracle.generator(point, direction, metric), TOLERANCE)
        assert_close(geometry.skew_generator(point, skew @ point), skew, TOLERANCE)


def test_cayley_is_unitary_and_has_an_inverse():
    for seed in range(5):
        skew = geometry.skew(oracle.normal((2, 5, 5), "complex128", seed))
        unitary = geometry.cayley(skew)
        assert oracle.error(unitary) < TOLERANCE
        assert_close(geometry.inverse_cayley(unitary), skew, TOLERANCE)


@pytest.mark.parametrize("iterations", [None, 3])
def test_retract_is_the_dense_formula_uncapped(samples, iterations):
    for point, step in samples:
        expected = oracle.retract(point, step, iterations)
        assert_close(
            geometry.retract(point, step, iterations=iterations), expected, 1e-11
        )


def test_retraction_agrees_with_the_step_to_first_order(samples):
    for point, step in samples:
        moved, velocity = jax.jvp(
            geometry.retract, (point, 0 * step), (0 * point, step)
        )
        assert_close((moved, velocity), (point, oracle.project(point, step)), TOLERANCE)


def test_wide_points_are_their_adjoints():
    point, step = (
        oracle.point((3, 7), "complex128"),
        oracle.normal((3, 7), "complex128"),
    )
    assert_close(geometry.retract(point, step), oracle.retract(point, step), TOLERANCE)
    skew = geometry.skew_generator(point, step)
    assert_close(adjoint(skew @ adjoint(point)), oracle.project(point, step), TOLERANCE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: geometry.skew_generator(*np.zeros((2, 16_385, 1))),
            "16384.*cayley_sgd",
        ),
        (lambda: geometry.cayley(np.zeros((3, 2))), r"\(3, 2\).*square"),
        (lambda: geometry.retract(np.eye(3), np.eye(2)), "same shape"),
        (lambda: geometry.retract(np.eye(3), np.eye(3), iterations=-1), "iterations"),
        (lambda: geometry.project_tangent(np.ones(3), np.ones(3)), "two axes"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
