"""What earlier releases saved restores whole, and goes on as it did there."""

import pickle

import chex
import flax.serialization
import jax
import orbax.checkpoint
import pytest

import stiefax
from tests import released
from tests.helpers import ROOT, assert_close

FOLDER = ROOT / "tests" / "released" / "format_1"


@pytest.fixture(scope="module")
def fresh():
    return {name: released.start(name) for name in released.OPTIMIZERS}


def from_msgpack(fresh, name="saved"):
    stored = (FOLDER / f"{name}.msgpack").read_bytes()
    return flax.serialization.from_bytes(fresh, stored)


@pytest.fixture(scope="module", params=["msgpack", "orbax", "pickle"])
def saved(request, fresh):
    if request.param == "orbax":
        return orbax.checkpoint.StandardCheckpointer().restore(FOLDER / "orbax", fresh)
    if request.param == "pickle":
        return pickle.loads((FOLDER / "saved.pickle").read_bytes())
    return from_msgpack(fresh)


def test_nothing_is_lost_or_added(saved, fresh):
    assert jax.tree.structure(saved) == jax.tree.structure(fresh)
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, fresh)
    assert_close(saved, from_msgpack(fresh), 0)


@pytest.mark.parametrize("name", released.OPTIMIZERS)
def test_a_run_goes_on_as_it_did(name, saved, fresh):
    found = released.advance(name, jax.device_get(saved[name]), released.STEPS)
    expected = from_msgpack(fresh, "continued")[name]
    assert_close(found, expected, 2**-7 if name == "half" else 5e-6)


def test_other_pickled_objects_load():
    layout, info, factory, function = pickle.loads(
        (FOLDER / "others.pickle").read_bytes()
    )
    assert layout == stiefax.Layout(columns=0, batch=(1,))
    assert isinstance(info, stiefax.StepInfo) and info.capped == 2
    assert (factory.func, function) == (stiefax.cayley_sgd, stiefax.gram_schmidt)
