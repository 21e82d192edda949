"""Four devices give what one gives, keep their sharding, and gather no leaf."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stiefax
from tests import oracle
from tests.helpers import assert_close, stepper

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
both_meshes = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)

# Shape, layout, sharding and dtype.
LEAVES = {
    "thin": ((512, 4), True, P("x", None), "float32"),
    "tall": ((1024, 66), True, P("x", None), "float32"),
    "wide": ((4, 512), True, P(None, "x"), "complex64"),
    "column": ((512, 1), True, P("x", None), "float32"),
    "half": ((512, 4), True, P("x", None), "bfloat16"),
    "batch": ((8, 20, 20), "stack", P("x", None, None), "float32"),
    "batch_rows": ((2, 256, 4), "stack", P(None, "x", None), "float32"),
    "heads": ((8, 64, 4), "conv", P("x", None, None), "float32"),
    "outputs_first": (
        (4, 64, 3, 3),
        stiefax.Layout(columns=0),
        P(None, "x", None, None),
        "float32",
    ),
}


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("x",), (axis_type,))


def problem(shape, layout, dtype):
    tx = stiefax.constrain(stiefax.cayley_adam(0.2), optax.sgd(0.1), {"w": layout})
    params = stiefax.orthonormalize({"w": oracle.normal(shape, dtype)}, {"w": layout})
    return tx, params, {"w": oracle.normal(shape, dtype, 1)}


def three_steps(step, params, state, gradients):
    for _ in range(3):
        params, state = step(params, state, gradients)
    return params, state


def check_against_one_device(axis_type, shape, layout, spec, dtype):
    tx, params, gradients = problem(shape, layout, dtype)
    expected = three_steps(stepper(tx), params, tx.init(params), gradients)
    sharding = NamedSharding(mesh_of(axis_type), spec)
    params, gradients = jax.device_put((params, gradients), sharding)
    state = tx.init(params)
    compiled = jax.jit(stepper(tx)).lower(params, state, gradients).compile()
    # A compiled function refuses arguments whose sharding has changed.
    found = three_steps(compiled, params, state, gradients)
    assert_close(found, expected, 2**-9 if dtype == "bfloat16" else 1e-5)
    assert found[0]["w"].sharding.is_equivalent_to(sharding, len(shape))
    return compiled.as_text()


@both_meshes
@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.slow(keep=["thin-auto"])
def test_long_and_batch_axes_are_never_gathered(name, axis_type):
    program = check_against_one_device(axis_type, *LEAVES[name])
    assert not re.search("all-gather|all-to-all|collective-permute", program)
    reduced = re.findall(
        r"\[([\d,]*)\]", "".join(re.findall(r"= (.*) all-reduce\(", program))
    )
    entries = [math.prod(map(int, filter(None, each.split(",")))) for each in reduced]
    assert entries or name == "batch"
    assert max(entries, default=0) < math.prod(LEAVES[name][0]) / 4


@both_meshes
@pytest.mark.parametrize(
    ("shape", "layout", "spec"),
    [
        ((64, 8), True, P(None, "x")),
        ((24, 24), True, P("x", None)),
        ((3, 3, 8, 4), "conv", P(None, None, "x", None)),
    ],
    ids=["columns", "square", "input_channels"],
)
@pytest.mark.slow(keep=["columns-auto"])
def test_other_shardings_give_the_same_result(shape, layout, spec, axis_type):
    check_against_one_device(axis_type, shape, layout, spec, "float32")


@both_meshes
@pytest.mark.slow(keep=["auto"])
def test_the_other_functions_on_a_mesh(axis_type):
    raw, mask = oracle.normal((8, 6, 4)), {"*": "conv"}
    mesh = mesh_of(axis_type)
    with jax.set_mesh(mesh):
        params = stiefax.orthonormalize([jax.device_put(raw, P("x"))] * 4, mask)
        assert params[0].sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 3)
        assert_close(params[0], oracle.polar(raw.reshape(48, 4)).reshape(raw.shape))
        assert stiefax.orthogonality_error(params, mask) < 1e-6
        assert "48x4" in str(stiefax.summary(params, mask))
        tx = stiefax.constrain(stiefax.cayley_sgd(0.1, 0.9), optax.sgd(0.1), mask)
        off = optax.tree.scale(3, params)
        moved, _ = jax.jit(stepper(tx))(
            off, jax.jit(tx.init)(off), optax.tree.zeros_like(off)
        )
        assert_close(moved, params)


@pytest.mark.parametrize("shape", [(8, 12, 4), (8, 20, 20)], ids=str)
@pytest.mark.parametrize("leaves", [1, 4])
@pytest.mark.slow(keep=["1-(8, 12, 4)"])
def test_shard_map_over_the_batch(shape, leaves):
    tx = stiefax.cayley_adam(0.2)
    params = [oracle.point(shape, seed=seed) for seed in range(leaves)]
    gradients = [oracle.normal(shape, seed=9)] * leaves
    state = tx.init(params)
    expected = three_steps(stepper(tx), params, state, gradients)
    specs = jax.tree.map(lambda x: P("x") if x.ndim else P(), (params, state))
    step = jax.shard_map(
        stepper(tx),
        mesh=mesh_of(AxisType.Auto),
        in_specs=(*specs, P("x")),
        out_specs=specs,
    )
    assert_close(three_steps(jax.jit(step), params, state, gradients), expected, 1e-5)


@pytest.mark.parametrize(
    ("shape", "spec"),
    [((64, 4), P("x")), ((64, 4), P(None, "x")), ((2, 64, 4), P(None, "x"))],
)
@pytest.mark.parametrize("constrained", [False, True])
def test_shard_map_within_a_matrix_is_refused(shape, spec, constrained):
    tx, params = stiefax.cayley_sgd(0.1), {"w": oracle.point(shape)}
    tx = stiefax.constrain(tx, optax.sgd(0.1), {"w": "stack"}) if constrained else tx
    step = jax.shard_map(
        stepper(tx),
        mesh=mesh_of(AxisType.Auto),
        in_specs=(spec, P(), spec),
        out_specs=(spec, P()),
    )
    with pytest.raises(ValueError, match="'w'.*outside shard_map"):
        step(params, tx.init(params), params)


@pytest.mark.parametrize("shape", [(16, 4), (20, 20)], ids=str)
@pytest.mark.slow(keep=["(16, 4)"])
def test_replicas_agree_after_200_data_parallel_steps(shape):
    tx, start = stiefax.cayley_sgd(0.01, 0.9), oracle.point(shape)
    data = oracle.normal((8, *shape))

    def train(data, average):
        def body(carry, _):
            return stepper(tx)(*carry, average(jnp.mean(carry[0] - data, axis=0))), None

        return jax.lax.scan(body, (start, tx.init(start)), length=200)[0][0][None]

    replicas = jax.shard_map(
        lambda data: train(data, lambda x: jax.lax.pmean(x, "x")),
        mesh=mesh_of(AxisType.Auto),
        in_specs=P("x"),
        out_specs=P("x"),
    )
    found = np.asarray(jax.jit(replicas)(data))
    assert found.shape[0] == 4
    assert (found == found[0]).all()
    assert_close(found[:1], train(data, lambda x: x), 1e-5)


@both_meshes
@pytest.mark.slow
def test_leaves_of_one_shape_keep_their_own_shardings(axis_type):
    # An auto mesh takes a replicated leaf as leave to shard it like the others.
    third = P() if axis_type == AxisType.Explicit else P(None, "x")
    specs = [P("x", None), P(None, "x"), third, P("x", None)]
    shardings = [NamedSharding(mesh_of(axis_type), spec) for spec in specs]
    params = [oracle.point((16, 8), seed=seed) for seed in range(4)]
    gradients, tx = [oracle.normal((16, 8))] * 4, stiefax.cayley_sgd(0.01, 0.9)
    expected = three_steps(stepper(tx), params, tx.init(params), gradients)
    params, gradients = jax.device_put((params, gradients), (shardings, shardings))
    state = tx.init(params)
    compiled = jax.jit(stepper(tx)).lower(params, state, gradients).compile()
    assert_close(three_steps(compiled, params, state, gradients), expected, 1e-5)


@both_meshes
@pytest.mark.slow
def test_eager_use_returns_and_compiles_once(axis_type, caplog):
    sharding = NamedSharding(mesh_of(axis_type), P("x", None))
    params = [jax.device_put(oracle.point((64, 32)), sharding) for _ in range(50)]
    gradients = jax.device_put([oracle.normal((64, 32))] * 50, sharding)
    tx = stiefax.constrain(stiefax.cayley_sgd(0.01, 0.9), optax.sgd(0.1), "conv")
    moved, state = stepper(tx)(params, tx.init(params), gradients)
    assert_close(moved[49], oracle.retract(params[49], -0.01 * gradients[49]))
    with jax.log_compiles():
        jax.block_until_ready(stepper(tx)(moved, state, gradients))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    "stiefel",
    [
        stiefax.cayley_sgd(lambda _: 0.1, 0.9),
        stiefax.cayley_adam(0.1),
        stiefax.on_manifold(optax.adam(0.1)),
        stiefax.reference.cayley_adam(0.1),
    ],
    ids=["sgd", "adam", "on_manifold", "reference"],
)
def test_trainers_can_shard_the_state_by_the_parameters_specs(stiefel):
    tx = stiefax.constrain(stiefel, optax.adam(0.1), {"[wh]*": "stack"})
    params = {
        "w": jnp.eye(8, 2),
        "half": jnp.eye(2, 8, dtype="bfloat16"),
        "bias": jnp.ones(4),
    }
    specs = {"w": P("x", None), "half": P(None, "x"), "bias": P("x")}
    state_specs = optax.tree_map_params(
        tx,
        lambda leaf, spec: leaf if isinstance(leaf, optax.MaskedNode) else spec,
        jax.eval_shape(tx.init, params),
        specs,
        transform_non_params=lambda _: P(),
        is_leaf=lambda node: isinstance(node, optax.MaskedNode),
    )
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        state = jax.jit(tx.init, out_shardings=state_specs)(params)
    found = {(x.shape, x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(state)}
    assert found >= {((), ()), ((8, 2), (2, 2)), ((2, 8), (2, 2)), ((4,), (1,))}
    assert ((8, 2), (8, 2)) not in found


@both_meshes
@pytest.mark.parametrize("name", ["muon", "pipeline"])
@pytest.mark.slow
def test_scaled_leaves_with_muon_and_with_a_pipeline(name, axis_type):
    mask = {"[wh]*": stiefax.Layout(scale=0.3)}
    tx = stiefax.constrain(stiefax.cayley_muon(0.1), optax.sgd(0.1), mask)
    if name == "pipeline":
        pipeline = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9))
        tx = stiefax.on_manifold(pipeline, mask=mask)

    def tree(seed):
        half = oracle.normal((64, 4), "bfloat16", seed)
        return {
            "w": oracle.normal((8, 16, 4), seed=seed),
            "half": half,
            "bias": np.ones(8, "float32"),
        }

    params, gradients = stiefax.orthonormalize(tree(0), mask), tree(1)
    expected, _ = three_steps(jax.jit(stepper(tx)), params, tx.init(params), gradients)
    sharding = NamedSharding(mesh_of(axis_type), P("x"))
    params, gradients = jax.device_put((params, gradients), sharding)
    state = tx.init(params)
    compiled = jax.jit(stepper(tx)).lower(params, state, gradients).compile()
    found, _ = three_steps(compiled, params, state, gradients)
    assert "all-gather" not in compiled.as_text()
    assert_close(found.pop("half"), expected.pop("half"), 2**-9)
    assert_close(found, expected, 1e-5)
