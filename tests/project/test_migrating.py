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


def compared(theirs, tx, point, gradient):
    """Their step's length over ours, and the cosine between the two."""
    steps = theirs.detach().numpy() - point, one_step(tx, point, gradient)[0] - point
    lengths = list(map(np.linalg.norm, steps))
    return lengths[0] / lengths[1], np.vdot(*steps) / np.prod(lengths)


@pytest.mark.parametrize(
    ("shape", "ratio"), [((32, 32), 2**0.5), ((256, 8), 1)], ids=str
)
@pytest.mark.slow
def test_geoopts_default_adam(shape, ratio, x64):
    geoopt, torch = map(pytest.importorskip, ["geoopt", "torch"])
    point, gradient = oracle.point(shape, "float64"), oracle.normal(shape, "float64")
    parameter = geoopt.ManifoldParameter(torch.tensor(point), manifold=geoopt.Stiefel())
    parameter.grad = torch.tensor(gradient)
    geoopt.optim.RiemannianAdam([parameter], lr=RATE).step()
    tx = optax.chain(
        stiefax.project_to_skew("canonical"),
        stiefax.scale_by_tangent_adam(),
        stiefax.cayley_sgd(RATE, metric="canonical"),
    )
    found, cosine = compared(parameter, tx, point, gradient)
    assert found == pytest.approx(ratio, rel=0.02) and cosine > 0.9999


@pytest.mark.parametrize(
    ("optimizer", "shape", "tx", "tolerance"),
    [
        ("SGD", (32, 32), stiefax.cayley_sgd(1e-4, metric="canonical"), 1e-3),
        ("SGD", (64, 16), stiefax.cayley_sgd(4e-4, metric="canonical"), 1e-3),
        ("Adam", (32, 32), stiefax.on_manifold(optax.adam(1e-4)), 0.15),
        ("Adam", (64, 16), stiefax.on_manifold(optax.adam(2e-4)), 0.15),
    ],
)
@pytest.mark.slow
def test_pytorchs_parametrization(optimizer, shape, tx, tolerance, x64):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(*shape[::-1], bias=False, dtype=torch.float64)
    layer.weight.data = torch.tensor(oracle.point(shape, "float64"))
    torch.nn.utils.parametrizations.orthogonal(layer)
    point, gradient = (
        layer.weight.detach().numpy().copy(),
        oracle.normal(shape, "float64"),
    )
    torch.sum(layer.weight * torch.tensor(gradient)).backward()
    getattr(torch.optim, optimizer)(layer.parameters(), lr=1e-4).step()
    ratio, cosine = compared(layer.weight, tx, point, gradient)
    # Adam scales each entry, and theirs are those of another matrix.
    assert abs(ratio - 1) < tolerance and cosine > (
        0.9999 if optimizer == "SGD" else 0.6
    )
