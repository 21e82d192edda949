import chex
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stiefax
from tests import oracle
from tests.helpers import assert_close, promised_error
from tests.solver import problems


def stepper(tx, loss, **extra):
    """The loop of Optax's own manual."""

    @jax.jit
    def step(params, state):
        value, grad = optax.value_and_grad_from_state(loss)(
            params, state=state, **extra
        )
        grad = optax.tree.conj(grad)
        updates, state = tx.update(
            grad,
            state,
            params,
            value=value,
            grad=grad,
            value_fn=loss,
            **extra,
        )
        return optax.apply_updates(params, updates), state

    return step


@pytest.mark.parametrize("dtype", ["complex64", "float64"])
@pytest.mark.slow
def test_it_is_called_as_optax_lbfgs_is(dtype, x64):
    layout, target = stiefax.Layout(scale=2.0), oracle.normal((2, 4, 3), dtype)
    params = {
        "w": 2 * oracle.point((8, 3), dtype).reshape(2, 4, 3),
        "b": np.zeros(2, dtype),
    }

    def loss(params, wanted):
        w, b = params["w"] - target, params["b"] - wanted
        return (jnp.vdot(w, w) + 9 * jnp.vdot(b, b)).real

    tx = stiefax.cayley_lbfgs({"w": layout}, memory_size=4)
    step, state = stepper(tx, loss, wanted=3.0), tx.init(params)
    for _ in range(60):
        params, state = step(params, state)
        assert oracle.error(params["w"].reshape(8, 3) / 2) <= promised_error(dtype)
        expected = jax.value_and_grad(loss)(params, 3.0)
        assert_close((state.value, state.grad), expected, 20 * promised_error(dtype))
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    nearest = 2 * oracle.polar(target.reshape(8, 3)).reshape(2, 4, 3)
    assert_close(params, {"w": nearest, "b": np.full(2, 3)}, 1e-5)


@pytest.mark.slow
def test_a_start_off_the_manifold_a_checkpoint_and_a_nan():
    loss, raw, _, _ = problems.eigenvectors("float32")
    tx, polar = stiefax.cayley_lbfgs(), np.float32(oracle.polar(raw))
    step = stepper(tx, loss)
    with pytest.warns(UserWarning, match="off the manifold"):
        state = tx.init(raw)
    moved, state = step(raw, state)
    assert_close(moved, polar, 2e-6)
    moved, state = step(*step(moved, state))
    assert_close(moved, step(*step(polar, tx.init(polar)))[0], 1e-4)

    stored = flax.serialization.to_bytes(state)
    restored = flax.serialization.from_bytes(tx.init(polar), stored)
    assert_close(step(moved, restored), step(moved, state), 0)
    assert np.isnan(step(moved, state._replace(grad=state.grad * np.nan))[0]).all()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_sharded_leaf(axis_type):
    target = oracle.normal((32, 3))
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("x",), (axis_type,))):
        start = jax.device_put(oracle.point((32, 3)), NamedSharding(mesh, P("x")))
        found = stiefax.minimize(lambda x: jnp.sum((x - target) ** 2), start)
    assert found.converged
    assert_close(found.params, oracle.polar(target), 1e-4)


def test_refusals():
    tx, params = stiefax.cayley_lbfgs("a"), {"a": jnp.eye(3), "b": jnp.eye(3)}
    with pytest.raises(ValueError, match="value_fn=loss"):
        tx.update(params, tx.init(params), params)
    with pytest.raises(ValueError, match="'b' had no constraint"):
        stiefax.cayley_lbfgs().update(
            params, tx.init(params), params, value=0.0, value_fn=optax.tree.sum
        )
    with pytest.raises(ValueError, match="memory_size=0"):
        stiefax.cayley_lbfgs(memory_size=0)


@pytest.mark.slow
def test_extra_arguments_reach_a_loss_that_takes_any_and_a_misspelt_one_is_refused():
    tx, point, target = stiefax.cayley_lbfgs(), jnp.eye(4, 2), oracle.normal((4, 2))

    def loss(x, **kwargs):
        return jnp.sum((x - kwargs.get("data", 0)) ** 2)

    step, state, steps = stepper(tx, loss, data=target), tx.init(point), 0
    while not state.converged and steps < 30:
        (point, state), steps = step(point, state), steps + 1
    assert state.converged
    assert_close(point, oracle.polar(target), 1e-4)
    assert_close(step(point, state)[0], point, 0)

    def with_default(x, data=0):
        return loss(x, data=data)

    with pytest.raises(TypeError, match="'dta'"):
        tx.update(point, state, point, value=0.0, value_fn=with_default, dta=target)
