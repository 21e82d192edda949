"""The state is a stored format."""

import flax.serialization
import flax.traverse_util
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint
import pytest
from flax import nnx

import stiefax
from tests import resume
from tests.helpers import assert_close, one_step, python, stepper


def save(path, tree):
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


@pytest.mark.slow
def test_a_new_process_finishes_bit_for_bit(tmp_path):
    halfway = resume.advance(resume.start(), 6)
    (tmp_path / "flax").write_bytes(flax.serialization.to_bytes(halfway))
    save(tmp_path / "orbax", halfway)
    python("-m", "tests.resume", tmp_path)
    unbroken = flax.serialization.to_bytes(resume.advance(halfway, 6))
    assert unbroken != (tmp_path / "flax").read_bytes()
    assert (tmp_path / "flax.end").read_bytes() == unbroken
    assert (tmp_path / "orbax.end").read_bytes() == unbroken


def test_the_state_of_a_bare_array_is_saved_too(tmp_path):
    tx, point = (
        stiefax.constrain(stiefax.cayley_adam(0.1), optax.sgd(0.1), True),
        jnp.eye(4, 2),
    )
    _, state = one_step(tx, point, jnp.ones((4, 2)))
    save(tmp_path / "state", state)
    restored = orbax.checkpoint.StandardCheckpointer().restore(
        tmp_path / "state", tx.init(point)
    )
    assert_close(
        stepper(tx)(point, restored, point), stepper(tx)(point, state, point), 0
    )


RETRACTION = {
    "size": "float32()",
    "drift": "float32()",
    "capped": "int32()",
    "float32_copy": "float32(6, 2)",
}


@pytest.mark.parametrize(
    ("tx", "place", "fields"),
    [
        (stiefax.cayley_sgd(0.1), 3, {}),
        (
            stiefax.cayley_sgd(lambda _: 0.1, 0.9),
            3,
            {"1/momentum/w": "float32(6, 2)", "2/count": "int32()"},
        ),
        (
            stiefax.cayley_adam(0.1),
            2,
            {"0/count": "int32()", "0/mu/w": "float32(6, 2)", "0/nu/w": "float32()"},
        ),
        (stiefax.on_manifold(optax.trace(0.9)), 2, {"1/trace/w": "float32(6, 2)"}),
    ],
)
def test_the_stored_layout(tx, place, fields):
    """Users' checkpoints hold these keys. Changing one needs a migration."""
    params = {"w": jnp.eye(6, 2, dtype=jnp.bfloat16).reshape(2, 3, 2)}
    state = stiefax.constrain(tx, optax.sgd(0.1), {"w": "conv"}).init(params)
    stored = flax.traverse_util.flatten_dict(
        flax.serialization.to_state_dict(state), sep="/"
    )
    found = {
        key: None if x is None else f"{x.dtype}{x.shape}" for key, x in stored.items()
    }
    fields = fields | {f"{place}/{name}/w": kind for name, kind in RETRACTION.items()}
    expected = {f"stiefel/{key}": kind for key, kind in fields.items()}
    assert found == expected | {"selection/w/batch= rows=0,1 columns=2": None}


def test_a_checkpoint_of_another_layout_is_refused():
    params = {"w": jnp.eye(4)}
    saved, target = (
        stiefax.constrain(
            stiefax.cayley_sgd(0.1, 0.9), optax.sgd(0.1), {"w": layout}
        ).init(params)
        for layout in (True, stiefax.Layout(columns=0))
    )
    with pytest.raises(ValueError, match="rows=1 columns=0"):
        flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved))


def test_nnx_does_not_store_the_layout_but_the_error_shows_it(tmp_path):
    saved, other = {"w": "conv"}, {"w": stiefax.Layout(columns=2)}
    start = stiefax.initializers.orthogonal("conv")(jax.random.key(0), (2, 2, 4, 4))

    def state(mask):
        model = nnx.Dict(w=nnx.Param(stiefax.orthonormalize(start, mask["w"])))
        tx = stiefax.constrain(stiefax.cayley_adam(0.1), optax.sgd(0.1), mask)
        return nnx.state((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    save(tmp_path / "state", state(saved))
    params = orbax.checkpoint.StandardCheckpointer().restore(
        tmp_path / "state", state(other)
    )[0]
    assert stiefax.orthogonality_error(params, saved) < 1e-5
    assert stiefax.orthogonality_error(params, other) > 0.1
