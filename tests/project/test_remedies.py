"""The code that a message offers works when it is pasted."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import stiefax
from stiefax import lipschitz
from tests import oracle


def offered(call, pattern):
    with pytest.raises(ValueError) as refusal:
        call()
    found = re.findall(pattern, str(refusal.value))
    assert found, refusal.value
    return found


def pasted(code, **names):
    return eval(code, {"stiefax": stiefax, "jax": jax, "jnp": jnp, **names})


@pytest.mark.parametrize("shape", [(5, 3, 3), (2, 4, 3, 3)], ids=str)
def test_a_stack_of_rotations(shape):
    leaf, layout = oracle.normal(shape), stiefax.Layout(determinant=1)
    (code,) = offered(lambda: stiefax.orthonormalize(leaf, layout), r"write (.*)\.")
    found = stiefax.orthonormalize(leaf, pasted(code))
    assert jnp.allclose(jnp.linalg.det(found), 1, atol=1e-5)


def test_a_scanned_attention_kernel():
    params = {"query": oracle.normal((6, 32, 4, 8))}
    tx = stiefax.constrain(stiefax.cayley_sgd(0.1), optax.sgd(0.1), "query")
    codes = offered(lambda: tx.init(params), r'("\w+"|stiefax\.Layout\(.*?\)) for')
    shapes = [(768, 8), (192, 4, 8), (6, 32, 32), (6, 128, 8)]
    for code, shape in zip(codes, shapes, strict=True):
        found = stiefax.orthonormalize(params, {"query": pasted(code)})
        assert oracle.error(found["query"].reshape(shape)) < 1e-5


@pytest.mark.parametrize(
    ("name", "axes"), [("unit_rows", [2, (1, 2)]), ("unit_columns", [1, (0, 1)])]
)
def test_a_stack_of_unit_vectors(name, axes):
    leaf = oracle.normal((3, 5, 4))
    pattern = r"(stiefax\.Layout\(.*?\)\)) for"
    codes = offered(lambda: stiefax.orthonormalize(leaf, name), pattern)
    for code, axis in zip(codes, axes, strict=True):
        found = stiefax.orthonormalize(leaf, pasted(code))
        assert jnp.allclose(jnp.sum(found**2, axis), 1)


def test_a_start_off_the_manifold():
    params, mask = {"w": jnp.ones((4, 2))}, "w"
    tx = stiefax.constrain(stiefax.cayley_sgd(0.1), optax.sgd(0.1), mask)
    with pytest.warns(UserWarning) as warnings:
        tx.init(params)
    (code,) = re.findall(r"use (.*)\.", str(warnings[0].message))
    assert oracle.error(pasted(code, params=params, mask=mask)["w"]) < 1e-5


def test_an_update_without_its_parameters():
    tx, params = stiefax.cayley_sgd(0.1), jnp.eye(3, 2)
    names = {
        "tx": tx,
        "params": params,
        "state": tx.init(params),
        "grads": params[::-1],
    }
    (code,) = offered(lambda: tx.update(params, names["state"]), r"them: (.*)\.")
    assert 0 < jnp.abs(pasted(code, **names)[0]).max() < 0.2


@pytest.mark.slow
def test_a_line_search_without_its_loss():
    tx, params, loss = stiefax.cayley_lbfgs(), jnp.eye(3, 2), jnp.sum
    value, grad = jax.value_and_grad(loss)(params)
    names = {"tx": tx, "params": params, "state": tx.init(params), "loss": loss}
    (code,) = offered(lambda: tx.update(grad, names["state"], params), r"Call (.*\))")
    assert pasted(code, value=value, grad=grad, **names)[1].value < value


@pytest.mark.slow
def test_arguments_that_are_no_tuple():
    start, value = jnp.eye(2, 1), jnp.array([[0.0], [2.0]])
    (code,) = offered(
        lambda: stiefax.minimize(jnp.vdot, start, args=value), r"args=(\(.*?\))"
    )
    found = stiefax.minimize(jnp.vdot, start, args=pasted(code, value=value))
    assert found.value == pytest.approx(-2)


def test_a_mask_that_names_a_layout_and_a_part():
    params = {"conv": oracle.normal((4, 2)), "dense": oracle.normal((4, 2))}
    codes = offered(lambda: stiefax.orthonormalize(params, "conv"), r"\{.*?\}")
    found = [stiefax.orthonormalize(params, pasted(code)) for code in codes]
    assert sorted(
        sum(oracle.error(x) < 1e-5 for x in each.values()) for each in found
    ) == [1, 2]


def test_a_cap_above_one():
    (code,) = offered(lambda: stiefax.cayley_sgd(0.1, max_step=3), r"chain with (.*)\.")
    tx, point = pasted(code), jnp.eye(2, 1)
    updates, _ = tx.update(jnp.array([[0.0], [2.0]]), tx.init(point), point)
    assert jnp.allclose(point + updates, jnp.eye(2, 1, -1), atol=1e-6)


def test_a_leaf_that_is_no_matrix():
    params = {"dense": {"kernel": jnp.eye(3, 2), "bias": jnp.zeros(2)}}
    stiefel, other = stiefax.cayley_sgd(0.1), optax.sgd(0.1)
    (code,) = offered(lambda: stiefel.init(params), r"as in (.*\)), or")
    state = pasted(code, stiefel=stiefel, other=other).init(params)
    assert list(stiefax.step_info(state)) == ["dense/kernel"]


def test_a_second_optimiser_that_is_none():
    first, params = stiefax.cayley_sgd(0.1), {"w": jnp.eye(2), "b": jnp.ones(2)}
    codes = offered(lambda: stiefax.constrain(first, None, "w"), r"optax\.\w+\(.*?\)")
    for code, change in zip(codes, (-1e-3, 0), strict=True):
        tx = stiefax.constrain(first, pasted(code, optax=optax), "w")
        assert tx.update(params, tx.init(params), params)[0]["b"] == pytest.approx(
            change, 1e-4
        )


def test_a_task_for_each_sequence_or_position():
    outputs, weights, task = (
        jnp.ones((2, 2, 1, 1)),
        jnp.array([[1.0], [2.0]]),
        jnp.arange(2),
    )
    codes = offered(lambda: stiefax.experts.mix(outputs, weights, task), r"task\[.*?\]")
    found = [
        stiefax.experts.mix(outputs, weights, pasted(x, task=task)).mixed for x in codes
    ]
    assert [x.ravel().tolist() for x in found] == [[1, 1, 2, 2], [1, 2, 1, 2]]


def test_a_part_without_a_bound():
    inputs, function = jnp.ones((1, 3)), jax.nn.softmax
    (code,) = offered(lambda: lipschitz.bound(function, inputs), r"wrap that in (.*)\.")
    network = pasted(code, function=function, constant=0.5)
    assert lipschitz.bound(network, inputs) == pytest.approx(0.5)
