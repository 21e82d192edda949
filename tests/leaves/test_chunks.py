"""A tree that is cut into chunks, or dealt out to devices, steps as its leaves do."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stiefax
from stiefax._base import linalg
from tests import oracle
from tests.helpers import assert_close, stepper

RATE = 0.002
TX = stiefax.cayley_sgd(RATE, 0.9)
four_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
both_meshes = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def tree(shapes):
    return (
        [make(shape, seed=first + index) for index, shape in enumerate(shapes)]
        for make, first in ((oracle.point, 100), (oracle.normal, 0))
    )


def check(found, params, gradients):
    moved, state = found
    for index, (point, gradient) in enumerate(zip(params, gradients, strict=True)):
        assert_close(moved[index], oracle.retract(point, -RATE * gradient))
        assert_close(state[1].momentum[index], oracle.project(point, gradient), 1e-5)
        size = oracle.size(point, RATE * gradient)
        assert_close(state[-1].size[index], size, 1e-4)


# Each leaf takes 256 KiB, so these are three chunks.
LARGE = [(64, 64, 16)] * 5 + [(64, 16, 64)]


def test_a_tree_of_several_chunks():
    params, gradients = tree(LARGE)
    traced = jax.jit(stepper(TX)).trace(params, TX.init(params), gradients)
    lowered = traced.lower()
    assert len(re.findall(r"call @_run_chunk", lowered.as_text())) == 3
    check(lowered.compile()(params, TX.init(params), gradients), params, gradients)


def test_small_leaves_of_one_width_share_a_stack():
    shapes = [(40, 6), (6, 40), (6, 9), (7, 6), (6, 6)]
    params, gradients = tree(shapes)
    lowered = jax.jit(stepper(TX)).lower(params, TX.init(params), gradients)
    assert len(re.findall(r"call @_run_chunk", lowered.as_text())) == 2
    check(lowered.compile()(params, TX.init(params), gradients), params, gradients)


@pytest.mark.slow
def test_a_padded_leaf_of_low_rank_gets_no_direction_in_its_padding():
    params = [jnp.zeros(shape) for shape in [(40, 6), (6, 9), (7, 6)]]
    with pytest.warns(UserWarning, match="starts off"):
        state = TX.init(params)
    moved, _ = stepper(TX)(params, state, params)
    for leaf in (*moved, *stiefax.orthonormalize(params)):
        assert oracle.error(leaf) <= 5e-6


@pytest.mark.slow
def test_several_chunks_under_vmap_and_grad():
    params, gradients = tree(LARGE)

    def outcome(rate):
        tx = stiefax.cayley_sgd(rate)
        moved, _ = stepper(tx)(params, tx.init(params), gradients)
        return sum(map(jnp.vdot, moved, gradients))

    slopes = jax.jit(jax.vmap(jax.grad(outcome)))(jnp.zeros(2))
    tangents = map(oracle.project, params, gradients)
    expected = -sum(np.sum(tangent**2) for tangent in tangents)
    assert_close(slopes, np.full(2, expected), 0, 1e-4)


@four_devices
@pytest.mark.slow
def test_several_chunks_under_shard_map():
    params, gradients = tree([(4 * 64, 64, 16)] * 5)
    state = TX.init(params)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    step = jax.shard_map(stepper(TX), mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    check(jax.jit(step)(params, state, gradients), params, gradients)


@four_devices
@both_meshes
@pytest.mark.parametrize(
    ("mesh_shape", "shapes", "spec"),
    [
        ((4, 1), [(16, 16)] * 7, P("x", None)),
        ((2, 2), [(16, 24)] * 5, P("x", "y")),
        ((2, 2), [(3, 16, 16)] * 2, P(None, "y", None)),
        ((4, 1), [(16, 64, 64)] * 5, P(None, "x", None)),
    ],
    ids=["padded", "two_axes", "batched", "two_chunks"],
)
@pytest.mark.slow
def test_devices_own_whole_matrices(axis_type, mesh_shape, shapes, spec):
    mesh = jax.make_mesh(mesh_shape, ("x", "y"), (axis_type,) * 2)
    sharding = NamedSharding(mesh, spec)
    params, gradients = jax.device_put(tuple(tree(shapes)), sharding)
    state = TX.init(params)
    compiled = jax.jit(stepper(TX)).lower(params, state, gradients).compile()
    found = compiled(params, state, gradients)
    check(found, params, gradients)
    for leaf in (*found[0], *found[1][1].momentum):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    if mesh_shape == (4, 1):
        assert "all-to-all" in compiled.as_text()
        # Only the numbers for each matrix are gathered.
        assert not re.search(
            r"\[[\d,]*(16,16|64,64)\]\S* all-gather", compiled.as_text()
        )


@four_devices
@both_meshes
def test_thin_leaves_stay_sharded_along_their_long_axis(axis_type):
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), (axis_type,)), P("x", None))
    params, gradients = jax.device_put(tuple(tree([(64, 8)] * 6)), sharding)
    state = TX.init(params)
    compiled = jax.jit(stepper(TX)).lower(params, state, gradients).compile()
    check(compiled(params, state, gradients), params, gradients)
    assert not re.search("all-gather|all-to-all", compiled.as_text())


def test_idle_devices_do_not_change_a_sum():
    """The blocks of a long sum follow the array's own mesh, not the machine."""

    def blocks(array):
        return jax.eval_shape(lambda x: linalg.in_blocks(x, 50), array).shape

    matrix = jnp.ones((400, 2))
    assert blocks(matrix) == (1, 8, 50, 2)
    if jax.device_count() >= 4:
        mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices()[:2])
        sharded = jax.device_put(matrix, NamedSharding(mesh, P("x", None)))
        assert blocks(sharded) == (2, 4, 50, 2)
