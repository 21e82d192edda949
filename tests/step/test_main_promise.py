"""The main promise for each optimiser and kind of leaf, exact and rounded."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from benchmarks.common import imitation
from tests import oracle
from tests.helpers import noise, run

MASK = {"*": True, "vectors": "unit_rows"}
# The tall leaf has enough rows for its Gram matrix to be dithered.
START = {
    "square": oracle.point((12, 12)),
    "tall": oracle.hadamard((64, 4)),
    "wide": oracle.point((4, 64)),
    "vectors": oracle.point((5, 40, 1))[..., 0],
}
OPTIMIZERS = {
    "sgd": lambda x: stiefax.constrain(stiefax.cayley_sgd(x, 0.9), optax.sgd(1), MASK),
    "adam": lambda x: stiefax.constrain(stiefax.cayley_adam(x), optax.sgd(1), MASK),
    "muon": lambda x: stiefax.constrain(stiefax.cayley_muon(x), optax.sgd(1), MASK),
    "on_manifold": lambda x: stiefax.on_manifold(optax.adam(x), mask=MASK),
    "keep_orthonormal": lambda x: optax.chain(
        optax.adam(x), stiefax.keep_orthonormal(MASK)
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("products", ["exact", "rounded"])
def test_every_step_is_on_the_manifold(products, name):
    @jax.jit
    def path(rate, drawn, equal, normal):
        def gradient(params, index):
            def of_leaf(leaf):
                return drawn * noise(leaf, index) + equal + normal * leaf

            return jax.tree.map(of_leaf, params)

        return run(OPTIMIZERS[name](rate), START, gradient, 20, keep=True)[0]

    rounds = products == "rounded"
    with imitation.accelerator("bfloat16") if rounds else contextlib.nullcontext():
        for rate in (*np.geomspace(1e-4, 3, 12), 1e9):
            for kind in ((1, 0, 0), (0, 0.1, 0), (0.1, 0, 30), (1e15, 0, 0)):
                found = path(*jnp.float32([rate, *kind]))
                found["vectors"] = found["vectors"][..., None]
                assert max(map(oracle.error, found.values())) <= 5e-6, (rate, kind)
    assert all(np.ptp(leaf, axis=0).max() > 0.1 for leaf in found.values())
