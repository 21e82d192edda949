import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stiefax
from stiefax._solver import noise
from tests import oracle
from tests.helpers import assert_close, is_double, promised_error
from tests.solver import problems


@pytest.mark.parametrize(
    ("create", "dtype"),
    [
        *(
            (problems.eigenvectors, dtype)
            for dtype in ("float32", "float64", "complex128")
        ),
        (problems.stiff_eigenvectors, "float64"),
        (problems.procrustes, "complex64"),
        (problems.procrustes, "float64"),
        (problems.truncated_svd, "float32"),
        (problems.truncated_svd, "float64"),
        (problems.joint_diagonalisation, "float32"),
        (problems.joint_diagonalisation, "float64"),
        (problems.canonical_correlations, "float64"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
@pytest.mark.slow(keep=["eigenvectors-float32"])
def test_known_answers(create, dtype):
    loss, start, compare, mask = create(dtype)
    with jax.enable_x64(is_double(dtype)):
        found = jax.device_get(stiefax.minimize(loss, start, mask))
        assert_close(found.value, loss(found.params), 1e-5)
    assert found.converged
    assert_close(*compare(found.params), 1e-8 if is_double(dtype) else 1e-3)
    assert found.gradient_norm <= 1e-9 or not is_double(dtype)
    selected = [found.params[name] for name in mask] if mask else found.params
    assert max(map(oracle.error, jax.tree.leaves(selected))) <= promised_error(dtype)


@pytest.mark.slow
def test_the_gradient_is_polished_however_the_loss_rounds(x64):
    loss, _, _, _ = problems.stiff_eigenvectors("float64")
    solve = jax.jit(lambda start: stiefax.minimize(loss, start).gradient_norm)
    assert max(map(solve, oracle.normal((60, 20, 3), "float64"))) < 1e-9


@pytest.mark.parametrize("create", [problems.eigenvectors, problems.procrustes])
@pytest.mark.slow
def test_the_default_tolerance_suits_any_scale_and_a_solved_start(create):
    loss, start, compare, _ = create("float32")
    solve = jax.jit(
        lambda start, size: stiefax.minimize(lambda x: size * loss(x), start)
    )
    for size in (1e-25, 1e-8, 1.0, 1e8, 1e25):
        found = solve(start, size)
        assert found.converged
        assert_close(*compare(found.params), 1e-3)
        again = solve(found.params, size)
        assert again.converged and again.steps <= found.steps / 4


@pytest.mark.slow
def test_a_given_tolerance_and_running_out_of_steps(x64):
    loss, start, _, _ = problems.eigenvectors("float64")
    solve = jax.jit(
        lambda tolerance, steps: stiefax.minimize(
            loss, start, tolerance=tolerance, max_steps=steps
        )
    )
    values = []
    for steps in (0, 1, 5, 1000):
        found = solve(1e-3, steps)
        tangent = oracle.project(found.params, jax.grad(loss)(found.params))
        assert_close(found.gradient_norm, np.linalg.norm(tangent), 1e-12)
        assert found.converged == (found.gradient_norm <= 1e-3) == (found.steps < steps)
        values.append(found.value)
    assert found.gradient_norm > 1e-5 and (np.diff(values) < 0).all()
    assert not solve(0.0, 300).converged


@pytest.mark.slow
def test_many_starts_at_once_and_none_ends_on_a_saddle():
    values = np.float32([1, 2, 3, 4, 5, 6])
    # Each lies within 1e-3 of a saddle, or of the maximum.
    starts = np.eye(6, dtype="float32")[:5, :, None] + 1e-3 * oracle.normal((5, 6, 1))
    found = jax.vmap(
        lambda start: stiefax.minimize(lambda x: -values @ x[:, 0] ** 2, start)
    )(starts)
    assert found.converged.all()
    assert_close(found.value, np.full(5, -6), 1e-5)


@pytest.mark.slow
def test_each_point_is_evaluated_once():
    loss, start, _, _ = problems.eigenvectors("float32")
    seen = []

    def watched(point):
        jax.debug.callback(lambda x: seen.append(np.asarray(x).tobytes()), point)
        return loss(point)

    found = stiefax.minimize(watched, start, tolerance=1e-3)
    jax.block_until_ready(found), jax.effects_barrier()
    # A model linearises the gradient once, at a point that a search has evaluated. Each
    # Newton step makes one, and so does the search for a saddle.
    repeats = collections.Counter(seen).values()
    models = sum(count > 1 for count in repeats)
    assert set(repeats) == {1, 2} and models <= 3
    assert len(repeats) - models * noise.SAMPLES < 1.5 * found.steps


@pytest.mark.slow
def test_a_loss_that_turns_nan_gives_the_best_finite_point():
    @jax.jit
    def solve(wall):
        def loss(x):
            return jnp.where(x[1, 0] < wall, -x[1, 0], jnp.nan)

        return stiefax.minimize(loss, jnp.eye(3, 1))

    found = solve(0.5)
    assert found.status == stiefax.Status.STALLED and -0.5 < found.value < -0.499
    assert oracle.error(found.params) <= 5e-6
    found = solve(-1.0)
    assert found.status == stiefax.Status.NOT_FINITE and found.steps == 0
    assert_close(found.params, np.eye(3, 1))


@pytest.mark.slow
def test_a_kink_is_not_taken_for_a_minimum():
    start = oracle.normal((8, 2))
    found = stiefax.minimize(lambda x: jnp.abs(x - 0.1).sum(), start, max_steps=200)
    assert found.gradient_norm > 0.1 and not found.converged
    assert found.value < np.abs(oracle.polar(start) - 0.1).sum()


@pytest.mark.slow
def test_it_recovers_from_a_failed_search_unless_the_curvature_overflows():
    def loss(params):
        # The first steps are far too long for any search to shorten.
        return (1e25 * params["tiny"] - 1) ** 2 + 0 * params["x"].sum()

    with jax.enable_x64():
        found = stiefax.minimize(loss, {"x": jnp.eye(2, 1), "tiny": 0.0}, "x")
        assert found.converged and found.evaluations > 20
        assert_close(1e25 * found.params["tiny"], 1.0, 1e-12)
    found = stiefax.minimize(loss, {"x": jnp.eye(2, 1), "tiny": 0.0}, "x")
    assert found.status == stiefax.Status.STALLED


@pytest.mark.slow
def test_layouts_scales_and_a_start_of_zeros():
    target = {
        "a": oracle.normal((2, 3, 4)),
        "b": oracle.normal((3, 2, 5), "complex64"),
        "c": jnp.ones(2),
    }
    mask = {"a": stiefax.Layout(scale=3.0), "b": "stack"}

    def loss(params):
        differences = jax.tree.leaves(jax.tree.map(jnp.subtract, params, target))
        return sum(jnp.vdot(each, each).real for each in differences)

    found = stiefax.minimize(loss, jax.tree.map(jnp.zeros_like, target), mask)
    nearest = 3 * oracle.polar(target["a"].reshape(6, 4)).reshape(2, 3, 4)
    assert found.converged
    assert_close(
        found.params, target | {"a": nearest, "b": oracle.polar(target["b"])}, 1e-3
    )


@pytest.mark.parametrize(
    ("loss", "start", "options", "message"),
    [
        (lambda x: x, jnp.eye(3), {}, r"real scalar.*shape \(3, 3\)"),
        (lambda x: x.sum(), jnp.eye(3, dtype="complex64"), {}, "complex64.*real"),
        (lambda x: (x.sum(), x), jnp.eye(3), {}, "a tuple"),
        (jnp.sum, jnp.eye(3, dtype="bfloat16"), {}, "bfloat16.*32 bits"),
        (jnp.sum, jnp.eye(3, dtype=int), {}, "int32.*floating"),
        (jnp.sum, {"n": 3}, {"mask": False}, "'n' is a int.*floating"),
        (
            jnp.sum,
            {"b": jnp.array([0, 0]), "x": jnp.eye(2)},
            {"mask": "x"},
            "'b'.*int32",
        ),
        (jnp.sum, {"f": len}, {"mask": False}, "nothing to solve for"),
        (jnp.sum, jnp.eye(3), {"has_aux": True}, "must return a pair"),
        (jnp.vdot, jnp.eye(3), {"args": jnp.eye(3)}, r"args=\(value,\)"),
        (jnp.sum, jnp.eye(3), {"memory_size": 0}, "memory_size=0"),
        (jnp.sum, jnp.eye(3), {"preconditioner": jnp.eye(3)}, "must be a function"),
        (
            jnp.sum,
            jnp.eye(3),
            {"preconditioner": lambda x, g: g[0]},
            r"returned.*\(3,\)",
        ),
        (jnp.sum, jnp.eye(3), {"preconditioner": lambda x, g: [g]}, "returned nothing"),
        (jnp.sum, jnp.eye(3), {"resume": jnp.eye(3)}, "Pass the Solution"),
        (jnp.sum, jnp.ones(3), {}, "two axes"),
        (jnp.sum, jnp.eye(3), {"tolerance": -1}, "tolerance=-1"),
        (jnp.sum, jnp.eye(3), {"max_steps": 1.5}, "max_steps=1.5"),
    ],
)
def test_refusals(loss, start, options, message):
    with pytest.raises(ValueError, match=message):
        stiefax.minimize(loss, start, **options)
