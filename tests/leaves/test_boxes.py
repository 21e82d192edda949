"""Under Flax's axis names, each device holds its share of the state, as with Adam."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import stiefax
from stiefax import Layout
from tests import oracle
from tests.helpers import assert_close, one_step, stepper

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

# A leaf's shape, its axes' names, its layout, and the names of its matrices' axes.
LEAVES = {
    "heads": (
        (32, 2, 4, 8),
        ("x", None, None, None),
        Layout((2, 3), 1),
        (None, "x", None),
    ),
    "merged": ((4, 2, 6), ("y", "z", None), "conv", (("y", "z"), None)),
    "blocks": ((8, 24), (None, "x"), Layout(blocks=3), (None, None, "x")),
    "columns": ((6, 8), (None, "x"), "unit_columns", ("x", None, None)),
}
OPTIMIZERS = {
    "adam": lambda x: stiefax.constrain(stiefax.cayley_adam(0.1), optax.sgd(1), x),
    "chain": lambda x: stiefax.constrain(
        optax.chain(optax.adam(0.01), stiefax.cayley_retraction()), optax.sgd(1), x
    ),
    "pipeline": lambda x: stiefax.on_manifold(optax.adam(0.01), mask=x),
}


def mesh_for(names, axis_type=AxisType.Auto):
    shape, axes = ((2, 2), ("y", "z")) if "y" in names else ((4,), ("x",))
    return jax.make_mesh(shape, axes, (axis_type,) * len(axes))


def leaf_of(name, dtype="bfloat16"):
    shape, _, layout, _ = LEAVES[name]
    return stiefax.orthonormalize(oracle.normal(shape), layout).astype(dtype)


def check_shares(state, size):
    large = [x for x in jax.tree.leaves(state) if x.size == size]
    assert len(large) >= 2
    assert {x.addressable_shards[0].data.size for x in large} == {size // 4}


@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.slow(keep=["adam-heads"])
def test_linens_names_follow_the_leaf(name, optimizer):
    _, names, layout, expected = LEAVES[name]
    tx, leaf, mesh = OPTIMIZERS[optimizer](layout), leaf_of(name), mesh_for(names)
    params = {"w": nn.Partitioned(leaf, names)}
    gradients = optax.tree.cast(optax.tree.ones_like(params), "float32")
    state = tx.init(params)
    copy = optax.tree.get(nn.get_partition_spec(state), "float32_copy")
    assert copy["w"] == P(*expected)
    shardings = nn.get_sharding((params, state), mesh)
    step = jax.jit(stepper(tx), out_shardings=shardings)
    moved, state = step(*jax.device_put((params, state), shardings), gradients)
    check_shares(state, leaf.size)
    bare, _ = one_step(tx, nn.unbox(params), nn.unbox(gradients))
    assert_close(nn.unbox(moved), bare, 2**-8)


def test_of_logical_names_the_first_stays():
    params = {"w": nn.LogicallyPartitioned(leaf_of("merged"), ("heads", "kv", "embed"))}
    state = jax.eval_shape(OPTIMIZERS["adam"]("conv").init, params)
    specs = nn.get_partition_spec(pickle.loads(pickle.dumps(state)))
    rules = [("heads", "x"), ("kv", None), ("embed", None)]
    assert nn.logical_to_mesh(specs, rules).stiefel[0].mu["w"] == P("x", None)


@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.parametrize("key", ["out_sharding", "optimizer_sharding"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_nnxs_metadata_follow_the_leaf(name, key, axis_type):
    _, names, layout, expected = LEAVES[name]
    leaf, tx = leaf_of(name), OPTIMIZERS["chain"](layout)
    with jax.set_mesh(mesh_for(names, axis_type)):
        model = nnx.Dict(w=nnx.Param(jnp.array(jax.device_get(leaf)), **{key: names}))
        trainer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        check_shares(nnx.state(trainer), leaf.size)
        specs = nnx.get_partition_spec(nnx.state(trainer))
        assert P(*expected) in jax.tree.leaves(specs)
        if key == "out_sharding":
            gradients = optax.tree.ones_like(nnx.state(model, nnx.Param))
            nnx.jit(lambda x, y: y.update(x, gradients))(model, trainer)
            check_shares(nnx.state(trainer), leaf.size)
