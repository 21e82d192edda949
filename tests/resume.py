"""A run that is saved in one process and finished in another."""

import sys
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint

import stiefax
from tests import oracle
from tests.helpers import stepper

MASK = {"conv/kernel": "conv", "half": True}
TX = stiefax.constrain(
    stiefax.cayley_sgd(optax.cosine_decay_schedule(0.1, 20), momentum=0.9),
    stiefax.constrain(stiefax.cayley_adam(0.1), optax.adam(0.01), {"unitary": "stack"}),
    MASK,
)


def start():
    params = {
        "conv": {
            "kernel": oracle.point((12, 4)).reshape(2, 2, 3, 4),
            "bias": jnp.ones(4),
        },
        "half": oracle.point((4, 9)).astype(jnp.bfloat16),
        "unitary": oracle.point((2, 3, 3), "complex64"),
    }
    params = jax.tree.map(jnp.asarray, params)
    return {"params": params, "state": TX.init(params)}


@jax.jit
def _step(run):
    gradients = jax.tree.map(lambda x: jnp.sin(7 * x + 1), run["params"])
    return dict(
        zip(
            ("params", "state"),
            stepper(TX)(run["params"], run["state"], gradients),
            strict=True,
        )
    )


def advance(run, steps):
    for _ in range(steps):
        run = _step(run)
    return run


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    restored = {
        "flax": flax.serialization.from_bytes(start(), (folder / "flax").read_bytes()),
        "orbax": orbax.checkpoint.StandardCheckpointer().restore(
            folder / "orbax", start()
        ),
    }
    for name, run in restored.items():
        (folder / f"{name}.end").write_bytes(
            flax.serialization.to_bytes(advance(run, 6))
        )
