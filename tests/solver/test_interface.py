"""The arguments of `minimize`, and what a `Solution` holds."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from flax import nnx

import stiefax
import stiefax.plot
from stiefax import Status
from tests import oracle
from tests.helpers import assert_close
from tests.solver import problems

START, TARGET = oracle.normal((6, 2)), oracle.normal((6, 2), seed=1)


def distance(x, target):
    return jnp.sum((x - target) ** 2)


@pytest.mark.slow
def test_a_second_call_reuses_the_program_and_sees_new_values(caplog):
    settings = {"sign": 1.0, "target": TARGET}

    def solve():
        def loss(x):
            return jax.nn.softplus(
                distance(x, settings["sign"] * jnp.asarray(settings["target"]))
            )

        return stiefax.minimize(loss, START).params

    assert_close(solve(), oracle.polar(TARGET), 1e-4)
    settings["target"] = oracle.normal((6, 2), seed=2)
    with jax.log_compiles():
        assert_close(solve(), oracle.polar(settings["target"]), 1e-4)
        assert "XLA compilation" not in caplog.text
        settings["sign"] = -1.0
        assert_close(solve(), -oracle.polar(settings["target"]), 1e-4)
        assert "XLA compilation" in caplog.text


@pytest.mark.slow
def test_a_jitted_closure_and_any_name_reuse_the_program(caplog):
    def solve(target):
        @jax.jit
        def callback(x):
            return distance(x, target)

        return stiefax.minimize(callback, START).params

    solve(jnp.asarray(TARGET))
    other = jnp.asarray(oracle.normal((6, 2), seed=2))
    with jax.log_compiles():
        assert_close(solve(other), oracle.polar(other), 1e-4)
    assert "XLA compilation" not in caplog.text


@pytest.mark.slow
def test_losses_that_differ_deep_inside_are_told_apart():
    def with_constant(target):
        inner = jax.jit(lambda x: distance(x, target))
        return lambda x: inner(x)

    def with_rule(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvps(lambda change, *_: slope * change)
        return lambda x: distance(identity(x), TARGET)

    for target in (TARGET, -TARGET):
        found = stiefax.minimize(with_constant(jnp.asarray(target)), START)
        assert_close(found.params, oracle.polar(target), 1e-4)
    norms = [
        stiefax.minimize(with_rule(x), START, max_steps=0).gradient_norm for x in (1, 3)
    ]
    assert_close(norms[1], 3 * norms[0], 1e-4)


@pytest.mark.slow
def test_a_loss_that_jax_cannot_differentiate_twice():
    def create(target):
        def call(function, x, shape):
            return jax.pure_callback(function, jax.ShapeDtypeStruct(shape, x.dtype), x)

        @jax.custom_vjp
        def loss(x):
            return call(lambda x: np.sum((np.asarray(x) - target) ** 2), x, ())

        def backward(x, weight):
            return (weight * call(lambda x: 2 * (np.asarray(x) - target), x, x.shape),)

        loss.defvjp(lambda x: (loss(x), x), backward)
        return loss

    # The two programs differ only in the Python functions that they call.
    for target in (TARGET, -TARGET):
        found = stiefax.minimize(create(target), START)
        assert found.converged
        assert_close(found.params, oracle.polar(target), 1e-4)


@pytest.mark.slow
def test_many_problems_with_auxiliary_outputs_and_their_statuses():
    def loss(x, target, name):
        return distance(x, target), {name: x.T @ target}

    def solve(target, steps):
        options = {"args": (target, "overlap"), "has_aux": True, "max_steps": steps}
        return stiefax.minimize(loss, START, **options)

    targets = np.stack([TARGET, TARGET, np.nan * TARGET])
    found = jax.jit(jax.vmap(solve))(targets, np.array([100, 1, 100]))
    expected = [Status.CONVERGED, Status.MAX_STEPS, Status.NOT_FINITE]
    assert found.status.tolist() == expected
    assert "status=['CONVERGED' 'MAX_STEPS' 'NOT_FINITE']" in str(found)
    assert_close(found.aux["overlap"][0], oracle.polar(TARGET).T @ TARGET, 1e-4)

    assert found.converged.tolist() == [True, False, False]
    assert found.steps.tolist()[1:] == [1, 0]


@pytest.mark.slow
def test_a_resumed_solve_goes_on_as_the_unbroken_one_did(x64):
    loss, start, _, _ = problems.stiff_eigenvectors("float64")
    options = {"history": True, "max_steps": 8, "memory_size": 4, "tolerance": 0.0}
    first = stiefax.minimize(loss, start, **options)
    resumed = stiefax.minimize(loss, first.params, resume=first, **options)
    restarted = stiefax.minimize(loss, first.params, **options)
    whole = stiefax.minimize(loss, start, **options | {"max_steps": 16})
    assert_close(
        jax.tree.map(np.append, first.history, resumed.history), whole.history, 1e-8
    )
    assert np.abs(restarted.params - whole.params).max() > 1e-3
    with pytest.raises(ValueError, match=r"another problem.*\(20, 3\).*\(20, 2\)"):
        stiefax.minimize(loss, start[:, :2], resume=first, **options)
    with pytest.raises(ValueError, match="memory_size=10"):
        stiefax.minimize(loss, start, resume=first)


@pytest.mark.slow
def test_the_history_has_an_entry_for_each_step_and_is_drawn():
    found = stiefax.minimize(distance, START, args=(TARGET,), history=True)
    values, norms = np.array(found.history)
    assert (
        np.isnan(values[found.steps :]).all() and np.isnan(norms[found.steps :]).all()
    )
    assert (values[found.steps - 1], norms[found.steps - 1]) == (
        found.value,
        found.gradient_norm,
    )
    assert (np.diff(values[: found.steps]) <= 1e-5).all()
    ax = stiefax.plot.solution(found)
    assert_close(ax.lines[0].get_ydata(), norms[: found.steps], 0)
    with pytest.raises(ValueError, match="history=True"):
        stiefax.plot.solution(dataclasses.replace(found, history=None))


@pytest.mark.slow
def test_a_gradient_that_is_noisier_than_its_loss_is_not_polished_for_ever(x64):
    matrix = scipy.linalg.toeplitz([2.0, -1.0] + [0.0] * 298)
    start = oracle.normal((300, 4), "float64")
    found = stiefax.minimize(lambda x: jnp.sum(x * (matrix @ x)), start)
    # A solve by conjugate gradients takes about 700 products here.
    assert found.converged and found.evaluations < 10 * 700
    assert_close(found.value, np.linalg.eigvalsh(matrix)[:4].sum(), 1e-14)


@pytest.mark.slow
def test_a_preconditioner_finds_a_laplacians_lowest_modes_in_few_steps(x64):
    size = 300
    matrix = scipy.linalg.toeplitz([2.0, -1.0] + [0.0] * (size - 2))
    inverse = np.linalg.inv(matrix)
    found = stiefax.minimize(
        lambda x: jnp.sum(x * (matrix @ x)) / 4,
        oracle.normal((size, 3), "float64"),
        stiefax.Layout(scale=2.0),
        preconditioner=lambda _, gradient: inverse @ gradient,
    )
    # Without it they take thousands. About half of these look for a saddle.
    assert found.converged and found.steps <= 40 and found.evaluations <= 200
    exact = 2 - 2 * np.cos(np.arange(1, 4) * np.pi / (size + 1))
    assert_close(found.value, exact.sum(), 1e-14)


@pytest.mark.parametrize("library", ["equinox", "nnx"])
@pytest.mark.slow
def test_leaves_that_are_not_unknowns_are_carried_along(library):
    inputs = oracle.normal((20, 3))
    if library == "equinox":
        model = eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0))
        mask, apply = "layers/0/weight", lambda model: jax.vmap(model)(inputs)
    else:
        rngs = nnx.Rngs(0)
        dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), dropout)
        mask, apply = "*/kernel", lambda model: model(inputs)

    def loss(model):
        return jnp.mean((apply(model) - inputs[:, :2]) ** 2)

    found = stiefax.minimize(loss, model, mask, tolerance=1e-3)
    assert found.converged and loss(found.params) < 1e-2
    assert stiefax.orthogonality_error(found.params, mask) < 1e-6
    pairs = zip(*map(jax.tree.leaves, (model, found.params)), strict=True)
    carried = [new is old for old, new in pairs if not eqx.is_inexact_array(old)]
    assert carried and all(carried)


def test_the_loss_is_traced_at_the_highest_precision():
    with jax.default_matmul_precision("bfloat16"):
        solve = jax.jit(lambda x: stiefax.minimize(lambda x: (x.T @ TARGET).sum(), x))
        lines = solve.lower(START).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
