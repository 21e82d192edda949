"""The manual's recipes for geoopt's users take geoopt's steps."""

import numpy as np
import optax
import pytest

import stiefax
from tests import oracle
from tests.helpers import one_step

RATE = 0.003
TWICE = optax.chain(
    stiefax.project_to_skew("canonical"), stiefax.cayley_sgd(RATE, metric="canonical")
)
ADAM = optax.chain(stiefax.project_to_skew(), stiefax.cayley_adam(RATE))


@pytest.mark.parametrize(
    ("optimizer", "canonical", "columns", "tx", "tolerance"),
    [
        ("RiemannianSGD", True, 3, TWICE, 1e-10),
        ("RiemannianSGD", True, 6, stiefax.cayley_sgd(4 * RATE), 1e-10),
        # QR and Cayley differ at second order, by about the step's length.
        ("RiemannianSGD", False, 3, stiefax.cayley_sgd(RATE), 3 * RATE),
        ("RiemannianAdam", False, 3, ADAM, RATE),
    ],
)
@pytest.mark.slow
def test_a_recipe_takes_geoopts_step(optimizer, canonical, columns, tx, tolerance, x64):
    geoopt, torch = map(pytest.importorskip, ["geoopt", "torch"])
    point = oracle.point((6, columns), "float64")
    gradient = oracle.normal(point.shape, "float64")
    manifold = geoopt.CanonicalStiefel() if canonical else geoopt.EuclideanStiefel()
    parameter = geoopt.ManifoldParameter(torch.tensor(point), manifold=manifold)
    parameter.grad = torch.tensor(gradient)
    getattr(geoopt.optim, optimizer)([parameter], lr=RATE).step()
    theirs, ours = parameter.detach().numpy(), one_step(tx, point, gradient)[0]
    assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs - point)
