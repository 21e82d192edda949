"""What earlier releases saved restores whole, and goes on as it did there."""

import dataclasses
import functools
import pickle

import chex
import flax.serialization
import jax
import orbax.checkpoint
import pytest
from flax import nnx

import stiefax
import stiefax.linen
from tests import released
from tests.helpers import ROOT, assert_close
from tests.released import layers, solutions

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
        # This is the changelog's migration, which changes only a state with boxes.
        bare = stiefax.linen.unbox_matrices(target)
        old = checkpointer.restore(SAVED / folder / "orbax", bare)
        return jax.tree.unflatten(jax.tree.structure(target), jax.tree.leaves(old))
    stored = (SAVED / folder / f"{name}.{storage}").read_bytes()
    if storage == "pickle":
        return pickle.loads(stored)
    return flax.serialization.from_bytes(fresh(folder), stored)


@pytest.mark.parametrize("storage", ["msgpack", "orbax", "pickle"])
@pytest.mark.parametrize("folder", released.FOLDERS)
@pytest.mark.slow(
    keep=["format_1-msgpack", "format_1_boxes-orbax", "format_1_stages-pickle"]
)
def test_nothing_is_lost_or_added(folder, storage):
    saved = restore(folder, storage)
    expected, other = fresh(folder), restore(folder, "msgpack")
    if storage == "pickle":
        # A pickle has its own structure, in which a reshaped leaf's state has no box.
        expected, other = stiefax.linen.unbox_matrices((expected, other))
    assert jax.tree.structure(saved) == jax.tree.structure(expected)
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, expected)
    assert_close(saved, other, 0)


@pytest.mark.parametrize(
    ("folder", "name"),
    [(folder, name) for folder, names in released.FOLDERS.items() for name in names],
)
@pytest.mark.slow(keep=["format_1-sgd", "format_1_boxes-boxed"])
def test_a_run_goes_on_as_it_did(folder, name):
    expected = restore(folder, "msgpack", "continued")[name]
    for storage in ("msgpack", "orbax", "pickle"):
        saved = jax.device_get(restore(folder, storage)[name])
        found = released.advance(name, saved, released.STEPS)
        tolerance = 2**-7 if "half" in name else 5e-6
        if "muon" in name:
            # Its iteration has changed since, so the momentum is all that carries over.
            assert_close(found["params"], released.muon_by_oracle(name, saved), 2e-5)
        elif "lbfgs" in name:
            # The steps depend on the whole memory, whose unit is the solver's own.
            assert_close(found["params"], expected["params"], tolerance)
            assert_close(
                found["state"][:2], expected["state"][:2], tolerance, tolerance
            )
        else:
            assert_close(*stiefax.linen.unbox_matrices((found, expected)), tolerance)


@pytest.mark.parametrize("folder", released.FOLDERS)
def test_other_pickled_objects_load(folder):
    layout, info, factory, function, *_ = restore(folder, "pickle", "others")
    assert layout == stiefax.Layout(columns=0, batch=(1,))
    assert isinstance(info, stiefax.StepInfo) and info.capped == 2
    assert (factory.func, function) == (stiefax.cayley_sgd, stiefax.gram_schmidt)


def test_a_pickled_solution_and_the_later_functions_load():
    solution, muon, *functions = restore("format_1_additions", "pickle", "others")[4:]
    assert isinstance(solution, stiefax.Solution)
    assert_close((solution.params, solution.value), (jax.numpy.eye(2, 1, -1), -1), 1e-5)
    assert solution.converged
    assert [muon.func, *functions] == [
        stiefax.cayley_muon,
        stiefax.minimize,
        stiefax.cayley_lbfgs,
        stiefax.on_manifold,
        stiefax.tangent_momentum,
    ]


@pytest.mark.parametrize(
    ("folder", "name"),
    [(folder, name) for folder, names in layers.FOLDERS.items() for name in names],
)
@pytest.mark.slow(keep=["format_1_layers-dense", "format_1_stages-transposed_grouped"])
def test_a_layer_computes_what_it_did(folder, name):
    stored = (SAVED / folder / "layers.msgpack").read_bytes()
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


@pytest.mark.slow
def test_a_solution_opens_whole_from_every_storage(tmp_path):
    folder, today = SAVED / "format_1_layers", solutions.cut_short()
    old = pickle.loads((folder / "solution.pickle").read_bytes())
    assert old.status == stiefax.Status.MAX_STEPS and old.steps == solutions.STEPS
    chex.assert_trees_all_equal_shapes_and_dtypes(old, today)
    assert_close((old.value, old.aux), solutions.loss(old.params), 1e-5)
    assert_close(solutions.solve(old.params, resume=old).value, solutions.OPTIMUM, 1e-5)

    checkpointer = orbax.checkpoint.StandardCheckpointer()
    assert_close(checkpointer.restore(folder / "solution_orbax", today), old, 0)
    # Flax was given six fields, and the others are not made up from the target's.
    six = flax.serialization.from_bytes(
        today, (folder / "solution.msgpack").read_bytes()
    )
    missing = dict.fromkeys(["status", "aux", "history", "_memory"])
    assert_close(six, dataclasses.replace(old, **missing), 0)

    blank = jax.tree.map(jax.numpy.zeros_like, today)
    checkpointer.save(tmp_path / "saved", today)
    checkpointer.wait_until_finished()
    for copy in (
        checkpointer.restore(tmp_path / "saved", blank),
        flax.serialization.from_bytes(blank, flax.serialization.to_bytes(today)),
        pickle.loads(pickle.dumps(today)),
    ):
        assert_close(copy, today, 0)


def assert_solutions_open_whole(folder, old, blank):
    chex.assert_trees_all_equal_shapes_and_dtypes(old, blank)
    for copy in (
        flax.serialization.from_bytes(
            blank, (folder / "solution.msgpack").read_bytes()
        ),
        orbax.checkpoint.StandardCheckpointer().restore(
            folder / "solution_orbax", blank
        ),
    ):
        chex.assert_trees_all_equal(jax.device_get(copy), old)


@pytest.mark.slow
def test_solutions_in_mid_solve_open_whole_and_resume():
    folder = SAVED / "format_1_rotations"
    blank = jax.tree.map(jax.numpy.zeros_like, solutions.in_mid_solve())
    old = pickle.loads((folder / "solution.pickle").read_bytes())
    assert_solutions_open_whole(folder, old, blank)
    for name, solution in old.items():
        assert solution.status == stiefax.Status.MAX_STEPS
        assert solution.steps == solutions.MID_SOLVE[name]
        assert_close(
            (solution.value, solution.aux), solutions.mixed_loss(solution.params), 1e-5
        )
        resumed = solutions.solve_mixed(solution.params, resume=solution)
        assert resumed.converged
        assert_close(resumed.value, solutions.MIXED_OPTIMUM, 1e-5)
        assert_close(resumed.params["turn"], solutions.TURN, 1e-3)


@pytest.mark.slow
def test_solutions_in_each_stage_open_whole_and_resume():
    folder = SAVED / "format_1_stages"
    old = pickle.loads((folder / "solution.pickle").read_bytes())
    assert sorted(old) == [f"stage_{number}" for number in range(5)]
    blank = dict.fromkeys(old, solutions.solve_stiff(max_steps=0))
    assert_solutions_open_whole(folder, old, blank)
    resumed = [solutions.solve_stiff(x.params, resume=x) for x in old.values()]
    for solution in resumed:
        assert_close(solution.value, solutions.STIFF_OPTIMUM, 1e-4)
    # At this condition number, float32 sometimes cannot confirm the loss's symmetry.
    statuses = {stiefax.Status(int(solution.status)).name for solution in resumed}
    assert {"CONVERGED"} <= statuses <= {"CONVERGED", "STALLED"}
