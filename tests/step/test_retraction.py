"""The retraction against the dense formulas."""

import jax
import numpy as np
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, one_step, promised_error, rounding

SHAPES = [(1, 1), (7, 1), (1, 7), (3, 3), (40, 40), (9, 8), (64, 8), (5, 20), (90, 70)]
SHAPES += [(3, 12, 4), (2, 2, 4, 6), (3, 20, 20)]
KINDS = [(24, 24), (40, 6), (6, 40), (80, 66)]


def check_closed_form(shape, dtype, lengths=(1e-4, 0.01, 0.03, 0.2, 0.9), **options):
    point = oracle.point(shape, dtype)
    for length in lengths:
        for tangent in (False, True):
            step = oracle.step(point, length, tangent=tangent)
            moved, state = one_step(stiefax.cayley_retraction(**options), point, step)
            assert moved.dtype == dtype
            expected = oracle.retract(point, step, options.get("iterations"))
            assert_close(moved, expected, rounding(dtype))
            assert not stiefax.step_info(state)[""].capped.any()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.slow(keep=["(1, 1)", "(9, 8)", "(3, 20, 20)"])
def test_default_is_the_closed_form(shape):
    check_closed_form(shape, "float32")


@pytest.mark.parametrize("shape", KINDS, ids=str)
@pytest.mark.slow(keep=["float32-(24, 24)", "complex128-(80, 66)"])
def test_closed_form_in_every_dtype(shape, dtype):
    check_closed_form(shape, dtype)


@pytest.mark.parametrize("shape", KINDS[:3], ids=str)
@pytest.mark.parametrize("iterations", [0, 1, 2, 5])
@pytest.mark.slow(keep=["0-(24, 24)", "1-(6, 40)", "5-(6, 40)"])
def test_iterations_give_the_dense_iterate(shape, iterations):
    check_closed_form(
        shape, "complex64" if iterations == 2 else "float32", iterations=iterations
    )


@pytest.mark.parametrize("shape", KINDS[:3], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"method": "solve"}, {"repair": False}, {"precision": "highest"}],
    ids=str,
)
@pytest.mark.slow(
    keep=[
        "{'method': 'solve'}-(24, 24)",
        "{'repair': False}-(40, 6)",
        "{'precision': 'highest'}-(6, 40)",
    ]
)
def test_other_modes_give_the_closed_form(shape, options):
    check_closed_form(shape, "float32", **options)


@pytest.mark.parametrize("shape", KINDS[:2], ids=str)
def test_solve_takes_steps_of_any_length(shape, x64):
    point = oracle.point(shape, "float64")
    tx = stiefax.cayley_retraction(method="solve", max_step=None)
    step = oracle.step(point, 30.0)
    assert_close(one_step(tx, point, step)[0], oracle.retract(point, step), 1e-12)
    assert oracle.error(one_step(tx, point, 1e6 * step)[0]) <= 1e-13


@pytest.mark.parametrize("shape", [(3, 24, 24), (3, 40, 6), (3, 80, 66)], ids=str)
@pytest.mark.parametrize("max_step", [1.0, 0.05])
@pytest.mark.parametrize("huge", [7.0, 1e12, 1e36])
@pytest.mark.slow(
    keep=[
        "7.0-1.0-(3, 24, 24)",
        "1000000000000.0-1.0-(3, 80, 66)",
        "1e+36-0.05-(3, 80, 66)",
    ]
)
def test_cap_shortens_and_counts_each_matrix_alone(shape, max_step, huge):
    point = oracle.point(shape)
    unit = oracle.step(point, max_step, tangent=True)
    lengths = np.float32([0.5, 1.5, huge])[:, None, None]
    tx = stiefax.cayley_retraction(max_step=max_step)
    moved, state = one_step(tx, point, lengths * unit)
    assert_close(moved, oracle.retract(point, np.minimum(lengths, 1) * unit))
    info = stiefax.step_info(state)[""]
    assert info.capped.tolist() == [0, 1, 1]
    assert_close(info.size, max_step * np.array([0.5, 1, 1]), 1e-5)


def test_a_traced_cap_above_one_is_one():
    point = oracle.point((12, 3))
    unit = oracle.step(point, 1.0, tangent=True)
    step = jax.jit(
        lambda cap: one_step(stiefax.cayley_retraction(max_step=cap), point, 9 * unit)
    )
    assert_close(step(50.0)[0], oracle.retract(point, unit))


@pytest.mark.parametrize("shape", [(6, 4), (64, 8), (80, 66)], ids=str)
def test_a_large_normal_part_costs_no_accuracy(shape):
    point = oracle.point(shape)
    for seed in range(10):
        column = oracle.point((shape[1], 1), seed=seed)
        step = (
            oracle.step(point, 0.3, seed, tangent=True)
            + 1.6 * point @ column @ column.T
        )
        moved, _ = one_step(stiefax.cayley_retraction(), point, step)
        assert_close(moved, oracle.retract(point, step))
        assert oracle.error(moved) <= 1.5e-6


def test_a_mostly_normal_step_is_shortened_and_counted():
    point = oracle.point((40, 6))
    moved, state = one_step(stiefax.cayley_retraction(), point, 1e3 * point)
    assert_close(moved, point, 2e-6)
    assert stiefax.step_info(state)[""].capped == 1


@pytest.mark.parametrize("shape", KINDS, ids=str)
@pytest.mark.slow(keep=["float32-(24, 24)", "complex128-(80, 66)"])
def test_one_step_repairs_drift_of_any_size_and_rank(shape, dtype):
    point = oracle.point(shape, dtype)
    full = oracle.normal(shape, dtype, 2)
    for direction in (full, full[:, :1] * full[:1]):
        for drift in (1e-10, 1e-7, 1e-5, 1e-4, 1e-3, 0.1, 0.9):
            start = (point + drift * direction / np.linalg.norm(direction)).astype(
                dtype
            )
            for length in (0.0, 0.02, 0.3, 0.95):
                step = oracle.step(point, length, tangent=True)
                tx = stiefax.cayley_retraction()
                updates, _ = tx.update(step, tx.init(point), start)
                assert oracle.error(start + updates) <= promised_error(dtype)
                expected = oracle.retract(oracle.polar(start), step)
                assert_close(start + updates, expected, promised_error(dtype))


@pytest.mark.parametrize("shape", KINDS[:2], ids=str)
def test_drift_is_reported_and_kept_without_repair(shape):
    point, columns = oracle.point(shape), min(shape)
    for repair in (True, False):
        tx = stiefax.cayley_retraction(repair=repair)
        updates, state = tx.update(0 * point, tx.init(point), 1.01 * point)
        assert_close(stiefax.step_info(state)[""].drift, 0.0201 * columns**0.5, 1e-5)
        assert_close(1.01 * point + updates, point if repair else 1.01 * point)
