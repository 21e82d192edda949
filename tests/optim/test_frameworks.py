"""The same masks train a model in Flax linen, Flax NNX and Equinox."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import stiefax
from tests import oracle
from tests.helpers import assert_close

INPUTS = jnp.asarray(oracle.normal((32, 8)))
TARGETS = jnp.tanh(INPUTS @ oracle.point((8, 6))) @ oracle.normal((6, 2))
MASKS = {
    "glob": "hidden/[kw]*",
    "dict": {"*/[kw]*": True, "head/[kw]*": False},
    "function": lambda params: jax.tree.map(
        lambda x: sorted(x.shape) == [6, 8], params
    ),
}


def optimizer(mask):
    return stiefax.constrain(stiefax.cayley_adam(0.1), optax.adam(0.03), mask)


def loss(apply):
    return jnp.mean((apply(INPUTS) - TARGETS) ** 2)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        init = nn.with_partitioning(nn.initializers.lecun_normal(), ("data", None))
        return nn.Dense(2, name="head")(
            nn.tanh(nn.Dense(6, kernel_init=init, name="hidden")(inputs))
        )


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.head = (
            nnx.Linear(8, 6, rngs=rngs),
            nnx.Linear(6, 2, rngs=rngs),
        )

    def __call__(self, inputs):
        return self.head(nnx.tanh(self.hidden(inputs)))


class Equinox(eqx.Module):
    hidden: eqx.nn.Linear
    head: eqx.nn.Linear
    activation: object

    def __call__(self, inputs):
        return jax.vmap(lambda x: self.head(self.activation(self.hidden(x))))(inputs)


def train_state(model, mask, objective, steps):
    params = stiefax.orthonormalize(
        model.init(jax.random.key(0), INPUTS)["params"], mask
    )
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer(mask))
    step = jax.jit(
        lambda state: state.apply_gradients(grads=jax.grad(objective)(state.params))
    )
    for _ in range(steps):
        state = step(state)
    assert objective(state.params) < 0.1 * objective(params)
    return state


def train_linen(mask):
    def objective(params):
        return loss(lambda x: Linen().apply({"params": params}, x))

    state = train_state(Linen(), mask, objective, 150)
    momentum = nn.get_partition_spec(state.opt_state).stiefel[0].mu
    assert momentum["hidden"]["kernel"] == P("data", None)
    return (
        objective(state.params),
        state.params["hidden"]["kernel"].value,
        state.opt_state,
    )


def train_nnx(mask):
    model = Nnx(nnx.Rngs(0))
    nnx.update(model, stiefax.orthonormalize(nnx.state(model, nnx.Param), mask))
    trainer = nnx.Optimizer(model, optimizer(mask), wrt=nnx.Param)
    step = nnx.jit(lambda model, trainer: trainer.update(model, nnx.grad(loss)(model)))
    for _ in range(150):
        step(model, trainer)
    return loss(model), model.hidden.kernel[...], trainer.opt_state


def equinox_model(dtype=jnp.float32):
    first, second = jax.random.split(jax.random.key(0))
    layers = (
        eqx.nn.Linear(8, 6, key=first, dtype=dtype),
        eqx.nn.Linear(6, 2, key=second, dtype=dtype),
    )
    return Equinox(*layers, jnp.tanh)


def train_equinox(mask, dtype=jnp.float32):
    params, static = eqx.partition(equinox_model(dtype), eqx.is_array)
    model, tx = (
        eqx.combine(stiefax.orthonormalize(params, mask), static),
        optimizer(mask),
    )
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        updates, state = tx.update(
            eqx.filter_grad(loss)(model), state, eqx.filter(model, eqx.is_array)
        )
        return eqx.apply_updates(model, updates), state

    for _ in range(150):
        model, state = step(model, state)
    return loss(model), model.hidden.weight, state


@pytest.mark.parametrize("train", [train_linen, train_nnx, train_equinox])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.slow(keep=["glob-train_linen"])
def test_the_same_masks_train_in_every_framework(train, mask):
    final, kernel, state = train(MASKS[mask])
    assert final < 0.05 * loss(lambda _: 0)
    assert oracle.error(kernel) <= 5e-6
    ((path, info),) = stiefax.step_info(state).items()
    assert path in ("hidden/kernel", "hidden/weight")
    assert 0 < info.size < 1


def test_a_mask_that_is_a_callable_equinox_module_in_bfloat16():
    mask = jax.tree.map(lambda _: False, equinox_model())
    mask = eqx.tree_at(lambda model: model.hidden.weight, mask, True)
    final, kernel, _ = train_equinox(mask, jnp.bfloat16)
    assert final < 0.05 * loss(lambda _: 0)
    assert kernel.dtype == jnp.bfloat16
    assert oracle.error(kernel) <= 2**-7


class Block(nn.Module):
    @nn.compact
    def __call__(self, inputs, _):
        return inputs + nn.tanh(nn.Dense(8)(inputs)), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        init = nn.initializers.lecun_normal()
        attention = nn.MultiHeadDotProductAttention(
            2,
            qkv_features=4,
            kernel_init=nn.with_partitioning(init, (None, "model", None)),
            name="attention",
        )
        blocks = nn.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        return nn.Dense(2)(blocks(name="blocks")(inputs + attention(inputs), None)[0])


@pytest.mark.slow
def test_attention_and_scanned_layers():
    mask = {
        "attention/*/kernel": stiefax.Layout(columns=(-2, -1)),
        "attention/out/kernel": "conv",
        "blocks/*/kernel": "stack",
    }

    def objective(params):
        return loss(lambda x: Transformer().apply({"params": params}, x))

    state = train_state(Transformer(), mask, objective, 60)
    params = nn.unbox(state.params)
    for name in ("query", "key", "value"):
        assert oracle.error(params["attention"][name]["kernel"].reshape(8, 4)) <= 5e-6
    assert oracle.error(params["attention"]["out"]["kernel"].reshape(4, 8)) <= 5e-6
    assert oracle.error(params["blocks"]["Dense_0"]["kernel"]) <= 5e-6
    # The heads and their features are merged, and so are their names.
    specs = nn.get_partition_spec(state.opt_state)
    assert specs.stiefel[0].mu["attention"]["query"]["kernel"] == P(None, "model")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_nnx_variables_with_sharding_metadata(axis_type):
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (axis_type,))):
        init = nnx.with_partitioning(
            stiefax.initializers.orthogonal("conv"), (None, None, "model")
        )
        model = nnx.Conv(4, 8, 3, kernel_init=init, rngs=nnx.Rngs(0))
        trainer = nnx.Optimizer(model, optimizer({"kernel": "conv"}), wrt=nnx.Param)
        before = model.kernel[...]
        trainer.update(model, optax.tree.ones_like(nnx.state(model, nnx.Param)))
        assert model.kernel[...].sharding.is_equivalent_to(before.sharding, 3)
    assert oracle.error(oracle.wide(model.kernel[...]).reshape(12, 8)) <= 5e-6
    assert abs(oracle.wide(model.kernel[...]) - before).max() > 1e-3


@pytest.mark.parametrize(
    "transform", [nnx.jit, lambda step: step], ids=["jit", "eager"]
)
@pytest.mark.slow(keep=["jit"])
def test_nnx_optimizer_sharding_is_kept(transform):
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (AxisType.Explicit,))):
        model = nnx.Dict(w=nnx.Param(jnp.eye(8, 2), optimizer_sharding=("model", None)))
        trainer = nnx.Optimizer(model, optimizer("w"), wrt=nnx.Param)
        gradients = optax.tree.ones_like(nnx.state(model, nnx.Param))
        transform(lambda model, trainer: trainer.update(model, gradients))(
            model, trainer
        )
    momentum = trainer.opt_state.stiefel[0].mu["w"][...]
    assert momentum.sharding.shard_shape((8, 2)) == (2, 2)
    assert_close(momentum, 0.1 * oracle.project(np.eye(8, 2), np.ones((8, 2))))
