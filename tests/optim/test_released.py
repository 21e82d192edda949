"""What earlier releases saved restores whole, and goes on as it did there."""

import functools
import pickle

import chex
import flax.serialization
import jax
import orbax.checkpoint
import pytest
from flax import nnx

import stiefax
from tests import released
from tests.helpers import ROOT, assert_close
from tests.released import layers

SAVED = ROOT / "tests" / "released"


@functools.cache
def fresh(folder):
    return {
        name: jax.eval_shape(functools.partial(released.start, name))
        for name in released.FOLDERS[folder]
    }


@functools.cache
def restore(folder, storage, name="saved"):
    if storage == "orbax":
        target = jax.tree.map(jax.numpy.zeros_like, fresh(folder))
        checkpointer = orbax.checkpoint.StandardCheckpointer()
        return checkpointer.restore(SAVED / folder / "orbax", target)
    stored = (SAVED / folder / f"{name}.{storage}").read_bytes()
    if storage == "pickle":
        return pickle.loads(stored)
    return flax.serialization.from_bytes(fresh(folder), stored)


@pytest.mark.parametrize("storage", ["msgpack", "orbax", "pickle"])
@pytest.mark.parametrize("folder", released.FOLDERS)
def test_nothing_is_lost_or_added(folder, storage):
    saved = restore(folder, storage)
    assert jax.tree.structure(saved) == jax.tree.structure(fresh(folder))
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, fresh(folder))
    assert_close(saved, restore(folder, "msgpack"), 0)


@pytest.mark.parametrize(
    ("folder", "name"),
    [(folder, name) for folder, names in released.FOLDERS.items() for name in names],
)
@pytest.mark.slow(keep=4)
def test_a_run_goes_on_as_it_did(folder, name):
    expected = restore(folder, "msgpack", "continued")[name]
    for storage in ("msgpack", "orbax", "pickle"):
        saved = jax.device_get(restore(folder, storage)[name])
        found = released.advance(name, saved, released.STEPS)
        tolerance = 2**-7 if "half" in name else 5e-6
        # The solver's state holds reciprocals of curvatures, which are far above 1.
        relative = tolerance * (name == "lbfgs")
        assert_close(found, expected, tolerance, relative)


@pytest.mark.parametrize("folder", released.FOLDERS)
def test_other_pickled_objects_load(folder):
    layout, info, factory, function, *_ = restore(folder, "pickle", "others")
    assert layout == stiefax.Layout(columns=0, batch=(1,))
    assert isinstance(info, stiefax.StepInfo) and info.capped == 2
    assert (factory.func, function) == (stiefax.cayley_sgd, stiefax.gram_schmidt)


def test_a_pickled_solution_and_the_later_functions_load():
    solution, muon, *functions = restore("format_1_additions", "pickle", "others")[4:]
    assert isinstance(solution, stiefax.Solution)
    params, value, _, _, _, converged = solution
    assert_close((params, value), (jax.numpy.eye(2, 1, -1), -1), 1e-5)
    assert converged
    assert [muon.func, *functions] == [
        stiefax.cayley_muon,
        stiefax.minimize,
        stiefax.cayley_lbfgs,
        stiefax.on_manifold,
        stiefax.tangent_momentum,
    ]


@pytest.mark.parametrize("name", layers.LAYERS)
@pytest.mark.slow(keep=2)
def test_a_layer_computes_what_it_did(name):
    stored = (SAVED / "format_1_layers" / "layers.msgpack").read_bytes()
    saved, inputs = (
        flax.serialization.msgpack_restore(stored)[name],
        layers.inputs(name),
    )
    layer = layers.linen_layer(name)
    made = jax.eval_shape(layer.init, jax.random.key(0), inputs)
    chex.assert_trees_all_equal_shapes_and_dtypes(saved["linen"], made)
    assert_close(layer.apply(saved["linen"], inputs), saved["linen_outputs"], 2e-6)

    module = layers.nnx_layer(name, seed=2)
    state = nnx.state(module)
    chex.assert_trees_all_equal_shapes(saved["nnx"], nnx.to_pure_dict(state))
    nnx.replace_by_pure_dict(state, saved["nnx"])
    nnx.update(module, state)
    assert_close(module(inputs), saved["nnx_outputs"], 2e-6)
