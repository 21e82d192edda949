"""Optimisers follow their formulas, and reach known optima."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, one_step, promised_error, run, stepper

STEPS = 60
PROBLEMS = [((12, 4), "float64"), ((5, 5), "complex128"), ((2, 3, 7), "complex128")]


def follow(tx, shape, dtype):
    start = oracle.point(shape, dtype)
    gradients = oracle.normal((STEPS, *shape), dtype)
    return (
        start,
        gradients,
        run(tx, start, lambda _, i: jnp.asarray(gradients)[i], STEPS, keep=True)[0],
    )


def frobenius(matrices):
    return np.linalg.norm(matrices, axis=(-2, -1), keepdims=True)


@pytest.mark.parametrize(("shape", "dtype"), PROBLEMS, ids=str)
@pytest.mark.parametrize(
    ("decay", "nesterov", "metric"),
    [(None, False, "canonical"), (0.9, False, "euclidean"), (0.8, True, "canonical")],
)
@pytest.mark.slow(
    keep=[
        "None-False-canonical-(12, 4)-float64",
        "0.9-False-euclidean-(5, 5)-complex128",
        "0.8-True-canonical-(2, 3, 7)-complex128",
    ]
)
def test_sgd_follows_its_formula(shape, dtype, decay, nesterov, metric, x64):
    def schedule(count):
        return 0.01 / (1 + jnp.asarray(count, float) / 10)

    tx = stiefax.cayley_sgd(schedule, decay, nesterov, metric=metric)
    point, gradients, path = follow(tx, shape, dtype)
    momentum = 0
    for index, gradient in enumerate(gradients):
        gradient = oracle.project(point, gradient, metric)
        momentum = oracle.project(point, (decay or 0) * momentum + gradient)
        direction = gradient + decay * momentum if nesterov else momentum
        point = oracle.retract(point, -0.01 / (1 + index / 10) * direction)
        assert_close(path[index], point, 1e-12)


def adam_directions(gradients):
    """Is sent each point, and yields Cayley Adam's direction there."""
    mean = second = 0
    point = yield
    for count, gradient in enumerate(gradients, start=1):
        mean = oracle.project(point, 0.8 * mean + 0.2 * gradient)
        second = 0.95 * second + 0.05 * frobenius(gradient) ** 2
        point = (
            yield mean / (1 - 0.8**count) / (np.sqrt(second / (1 - 0.95**count)) + 0.01)
        )


@pytest.mark.parametrize(("shape", "dtype"), PROBLEMS, ids=str)
def test_adam_follows_its_formula(shape, dtype, x64):
    point, gradients, path = follow(
        stiefax.cayley_adam(0.3, 0.8, 0.95, 0.01), shape, dtype
    )
    directions = adam_directions(gradients)
    next(directions)
    for reached in path:
        point = oracle.retract(point, -0.3 * directions.send(point))
        assert_close(reached, point, 1e-12)


@pytest.mark.parametrize("rate", [0.003, 5.0], ids=["free", "limited"])
@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_reference_is_the_papers_algorithm(rule, rate, x64):
    if rule == "sgd":
        tx = stiefax.reference.cayley_sgd(rate, 0.8)
    else:
        tx = stiefax.reference.cayley_adam(rate, 0.8, 0.95, 0.01)
    point, gradients, path = follow(tx, (12, 4), "complex128")
    momentum = second = 0
    for count, gradient in enumerate(gradients, start=1):
        momentum = 0.8 * momentum + (1 if rule == "sgd" else 0.2) * gradient
        second = 0.95 * second + 0.05 * frobenius(gradient) ** 2
        skew = oracle.generator(point, momentum)
        momentum = skew @ point
        if rule == "adam":
            skew /= (1 - 0.8**count) * (np.sqrt(second / (1 - 0.95**count)) + 0.01)
        skew *= -min(rate, 1 / (np.linalg.norm(skew, 1) + 1e-8))
        iterate = point + skew @ point
        for _ in range(2):
            iterate = point + skew @ (point + iterate) / 2
        point = iterate
        assert_close(path[count - 1], point, 1e-12)


@pytest.mark.parametrize(
    "create", [stiefax.reference.cayley_sgd, stiefax.reference.cayley_adam]
)
def test_reference_refuses_a_large_generator(create):
    with pytest.raises(ValueError, match=r"'w'.*\(2, 16385\).*stiefax.cayley_sgd"):
        create(0.1).init({"w": jnp.zeros((2, 16_385))})


def minimise(tx, loss, start, steps=1500):
    return run(
        tx, start, lambda point, _: optax.tree.conj(jax.grad(loss)(point)), steps
    )[0]


def decaying(peak):
    return optax.cosine_decay_schedule(peak, 1500)


OPTIMIZERS = {
    "sgd": stiefax.cayley_sgd(0.02, momentum=0.8),
    "adam": stiefax.cayley_adam(decaying(0.7)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((8, 3), "complex64"), ((5, 5), "complex64"), ((4, 9), "float32")],
    ids=str,
)
@pytest.mark.slow(keep=["(8, 3)-complex64-sgd", "(4, 9)-float32-adam"])
def test_procrustes_reaches_the_polar_factor(name, shape, dtype):
    target = oracle.normal(shape, dtype)
    found = minimise(
        OPTIMIZERS[name],
        lambda x: jnp.sum(jnp.abs(x - target) ** 2),
        oracle.point(shape, dtype),
    )
    assert_close(found, oracle.polar(target), 1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.slow(keep=["float32-sgd"])
def test_pca_reaches_the_leading_eigenvectors(name, dtype):
    basis = oracle.point((20, 20), dtype, 5)
    covariance = (basis * np.linspace(4, 0.1, 20, dtype="float32")) @ oracle.adjoint(
        basis
    )
    leading = np.linalg.eigh(covariance)[1][:, -3:]
    found = minimise(
        OPTIMIZERS[name],
        lambda x: -jnp.vdot(x, covariance @ x).real,
        oracle.point((20, 3), dtype),
    )
    assert_close(found @ oracle.adjoint(found), leading @ oracle.adjoint(leading), 1e-4)


@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(decaying(0.03), weight_decay=0.1),
        optax.lion(decaying(0.01)),
        optax.contrib.muon(decaying(0.03)),
    ],
    ids=["adamw", "lion", "muon"],
)
@pytest.mark.slow(keep=["adamw"])
def test_on_manifold_reaches_the_polar_factor(inner):
    target = oracle.normal((64, 8))
    found = minimise(
        stiefax.on_manifold(inner),
        lambda x: jnp.sum((x - target) ** 2),
        oracle.point((64, 8)),
    )
    assert_close(found, oracle.polar(target), 1e-3)
    assert oracle.error(found) <= promised_error("float32")


def test_momentum_is_stored():
    start, gradient = oracle.point((64, 8)), oracle.normal((64, 8))
    tx = stiefax.cayley_sgd(1e-3, momentum=0.9)
    path, _ = run(tx, start, lambda _, index: gradient * (index == 0), 10, keep=True)
    moves = frobenius(np.diff(path, axis=0)).ravel()
    assert_close(moves[1:] / moves[:-1], np.full(8, 0.9), 1e-3)


def test_the_determinant_cannot_flip():
    target = np.diag(np.float32([-1, 1, 1, 1]))

    def gradient(point, index):
        return point - target + 0.1 * jax.random.normal(jax.random.key(index), (4, 4))

    path, _ = run(
        stiefax.cayley_sgd(0.5, momentum=0.9), jnp.eye(4), gradient, 200, keep=True
    )
    assert_close(np.linalg.det(path), np.ones(200), 1e-5)


@pytest.mark.parametrize("rate", [0.15, 1.5])
def test_a_cap_that_hides_the_learning_rate_shows(rate):
    point, gradient = oracle.point((64, 64)), oracle.normal((64, 64))
    gradient *= 200 / np.linalg.norm(gradient)
    moved, state = one_step(stiefax.cayley_sgd(rate), point, gradient)
    assert stiefax.step_info(state)[""].capped == 1
    assert_close(moved, oracle.retract(point, -gradient / oracle.size(point, gradient)))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: stiefax.cayley_sgd(-0.1), "learning_rate=-0.1"),
        (lambda: stiefax.cayley_sgd("0.1"), "learning_rate='0.1'"),
        (lambda: stiefax.cayley_sgd(0.1, 1.0), "momentum=1.0"),
        (lambda: stiefax.cayley_sgd(0.1, nesterov=True), "needs momentum"),
        (
            lambda: stiefax.cayley_sgd(0.1, 0.9, metric="flat"),
            "'euclidean' or 'canonical'",
        ),
        (lambda: stiefax.cayley_sgd(0.1, precision="high"), "'highest' or 'mixed'"),
        (lambda: stiefax.cayley_sgd(0.1, max_step=2.0), "solve"),
        (lambda: stiefax.cayley_adam(0.1, b2=1.5), "b2=1.5"),
        (lambda: stiefax.cayley_adam(0.1, eps=-1), "eps=-1"),
        (lambda: stiefax.cayley_adam(0.1, b2=jnp.bfloat16(0.999)), "hyperparam_dtype"),
        (lambda: stiefax.cayley_retraction(max_step=None), "solve"),
        (lambda: stiefax.cayley_retraction(max_step=float("nan")), "above 0"),
        (lambda: stiefax.cayley_retraction(iterations=1.5), "whole number"),
        (lambda: stiefax.cayley_retraction(method="qr"), "'iterative' or 'solve'"),
        (lambda: stiefax.cayley_retraction(method="solve", iterations=2), "Drop one"),
        (lambda: stiefax.cayley_muon(0.1, 1.0), "momentum=1.0"),
        (lambda: stiefax.cayley_muon(0.1, steps=0), "steps=0"),
        (lambda: stiefax.cayley_muon(0.1, eps=-1.0), "eps=-1.0"),
        (lambda: stiefax.on_manifold(optax.adam), "Optax transformation"),
    ],
)
def test_bad_options_are_refused(create, message):
    with pytest.raises(ValueError, match=message):
        create()


@pytest.mark.parametrize(
    "factory", [stiefax.cayley_adam, stiefax.reference.cayley_adam]
)
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, "float16"),
        ({"b1": 0.9999, "b2": 0.9999}, "float16"),
        ({"eps": 0.0}, "complex64"),
    ],
    ids=str,
)
@pytest.mark.slow(keep=["{}-float16-cayley_adam0"])
def test_hyperparameters_that_round_away(factory, options, dtype):
    tx = optax.inject_hyperparams(factory)(0.125, **options)
    point = jnp.stack([jnp.eye(2, 5, dtype=dtype)] * 2)
    gradient = jnp.zeros_like(point).at[1, 0, 4].set(3)
    moved, _ = jax.jit(stepper(tx))(point, tx.init(point), gradient)
    assert_close(moved[0], point[0], 0)
    assert_close(moved[1], oracle.retract(point[1], -0.125 * gradient[1] / 3), 1e-3)
