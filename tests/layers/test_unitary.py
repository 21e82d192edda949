"""The unitary cell, in linen and NNX, against plain complex NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import stiefax
import stiefax.linen
import stiefax.nnx
from tests import oracle
from tests.helpers import assert_close, rounding, run


def parameters(bias, dtype="complex64"):
    return {
        "recurrent_kernel": oracle.point((4, 4), dtype),
        "input_kernel": oracle.normal((3, 4), dtype) / 3,
        "bias": np.full(4, bias, np.finfo(dtype).dtype),
    }


def expected(params, inputs):
    hidden, outputs = np.zeros((len(inputs), 4)), []
    for step in oracle.wide(inputs).swapaxes(0, 1):
        summed = hidden @ params["recurrent_kernel"] + step @ params["input_kernel"]
        length = np.maximum(abs(summed) + params["bias"], 0)
        hidden = length * np.exp(1j * np.angle(summed))
        outputs.append(np.concatenate([hidden.real, hidden.imag], -1))
    return np.stack(outputs, 1)


def with_linen(params, inputs, **options):
    cell = stiefax.linen.UnitaryCell(4, param_dtype=params["input_kernel"].dtype)
    return nn.RNN(cell).apply({"params": {"cell": params}}, inputs, **options)


def with_nnx(params, inputs, **options):
    dtype = params["input_kernel"].dtype
    cell = stiefax.nnx.UnitaryCell(3, 4, param_dtype=dtype, rngs=nnx.Rngs(0))
    nnx.update(cell, jax.tree.map(jnp.asarray, params))
    return nnx.RNN(cell)(jnp.asarray(inputs), **options)


both = pytest.mark.parametrize("apply", [with_linen, with_nnx])


@both
@pytest.mark.slow(keep=["float32-with_linen", "complex128-with_nnx"])
def test_it_is_the_complex_recurrence(apply, dtype):
    """The inputs are real or complex, in single or double precision."""
    params = parameters([-0.8, -0.1, 0, 0.2], np.result_type(dtype, np.complex64))
    inputs = oracle.normal((2, 6, 3), dtype)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        outputs = apply(params, inputs)
    assert outputs.dtype == np.finfo(dtype).dtype
    assert (outputs == 0).any()
    assert_close(outputs, expected(params, inputs), 10 * rounding(dtype))


@both
@pytest.mark.slow
def test_flax_returns_the_state_at_each_sequences_length(apply):
    params, inputs = parameters(-0.1), oracle.normal((2, 6, 3))
    carry, _ = apply(params, inputs, seq_lengths=jnp.array([2, 5]), return_carry=True)
    real, imaginary = np.split(expected(params, inputs)[[0, 1], [1, 4]], 2, -1)
    assert_close(carry, real + 1j * imaginary, 1e-5)


@pytest.mark.slow
def test_the_gradient_is_that_of_finite_differences(x64):
    params, inputs = parameters(-0.1, "complex128"), oracle.normal((2, 6, 3), "float64")
    direction = jax.tree.map(lambda x: oracle.normal(x.shape, x.dtype, 5), params)
    gradient = jax.grad(lambda params: with_linen(params, inputs).sum())(params)
    ahead, behind = (
        expected(optax.tree.add_scale(params, length, direction), inputs).sum()
        for length in (1e-6, -1e-6)
    )
    slope = optax.tree.vdot(optax.tree.conj(gradient), direction).real
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("blank", [0.0, 1e-30, 1e-20])
@pytest.mark.parametrize("bias", [-0.1, 0.0, 0.1])
@pytest.mark.slow
def test_a_long_blank_start_leaves_the_gradient_finite(bias, blank):
    inputs = np.full((1, 500, 3), blank, np.float32)
    inputs[:, -1] = 1
    gradient = jax.grad(lambda params, inputs: with_linen(params, inputs)[:, -1].sum())
    params = parameters(bias)
    assert_close(gradient(params, inputs), gradient(params, inputs[:, -1:]), 1e-5)


@pytest.mark.slow
def test_a_new_cell_keeps_the_length_of_its_state():
    inputs = jnp.zeros((1, 1000, 3)).at[:, 0].set(1)
    layer = nn.RNN(stiefax.linen.UnitaryCell(16))
    for outputs in (
        layer.init_with_output(jax.random.key(0), inputs)[0],
        nnx.RNN(stiefax.nnx.UnitaryCell(3, 16, rngs=nnx.Rngs(0)))(inputs),
    ):
        lengths = np.linalg.norm(outputs[0], axis=-1)
        assert lengths[-1] / lengths[0] == pytest.approx(1, abs=1e-3)


def test_training_recovers_a_hidden_matrix():
    teacher, inputs = parameters(0.0), oracle.normal((16, 3, 3))
    targets, kernel = expected(teacher, inputs), teacher["recurrent_kernel"]
    start = oracle.retract(kernel, oracle.step(kernel, 0.7)).astype(kernel.dtype)

    def loss(params):
        return jnp.mean((with_linen(params, inputs) - targets) ** 2)

    cayley = stiefax.cayley_sgd(0.2, momentum=0.8)
    tx = stiefax.constrain(cayley, optax.set_to_zero(), "recurrent_kernel")
    params = teacher | {"recurrent_kernel": start}
    found, _ = run(tx, params, lambda p, _: optax.tree.conj(jax.grad(loss)(p)), 200)
    assert_close(found, teacher, 1e-4)


def test_nnx_draws_a_state_from_carry_init():
    cell = stiefax.nnx.UnitaryCell(3, 4, rngs=nnx.Rngs(0))
    for rngs in (nnx.Rngs(0), nnx.Rngs(0).carry):
        carry = cell.initialize_carry((2, 3), rngs, nnx.initializers.ones)
        assert_close(carry, np.ones((2, 4)))
    with pytest.raises(ValueError, match="Pass rngs"):
        cell.initialize_carry((2, 3), carry_init=nnx.initializers.ones)


@both
def test_a_real_dtype_is_refused(apply):
    with pytest.raises(ValueError, match="float32 is not complex.*jnp.complex64"):
        apply(parameters(0.0, "float32"), np.ones((1, 2, 3), np.float32))
