"""What can be checked of GPUs and TPUs without one."""

import re

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import stiefax
from stiefax._base import linalg
from tests import oracle
from tests.helpers import noise, run, stepper


def lowered(tx, platform, shapes):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in shapes]
    export = jax.export.export(jax.jit(stepper(tx)), platforms=[platform])
    return export(params, jax.eval_shape(tx.init, params), params).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "tx", [stiefax.cayley_sgd(0.1, 0.9), stiefax.cayley_adam(0.1)], ids=["sgd", "adam"]
)
def test_the_default_is_full_precision_products_only(tx, platform):
    shapes = [
        ((64, 64), "float32"),
        ((512, 128), "bfloat16"),
        ((3, 8, 99), "complex64"),
        ((99, 1), "float32"),
    ]
    program = lowered(tx, platform, shapes)
    products = re.findall(r"stablehlo.dot_general.*", program)
    assert len(products) > 20
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
    assert not re.search(
        r"stablehlo.custom_call|callback|stablehlo.(send|outfeed)", program
    )


@pytest.fixture(params=[10, 7], ids=["tf32", "bfloat16"])
def unit_roundoff(request, monkeypatch):
    """Rounds the operands of every product that does not ask for full precision."""
    exact = linalg._dot

    def rounded(left, right, precision):
        if precision == "mixed":
            left, right = (
                jax.lax.reduce_precision(x, 8, request.param) for x in (left, right)
            )
        return exact(left, right, "highest")

    jax.clear_caches()
    monkeypatch.setattr(linalg, "_dot", rounded)
    yield 2.0 ** -(request.param + 1)
    jax.clear_caches()


@pytest.mark.parametrize("shape", [(256, 16), (32, 32)], ids=str)
def test_mixed_precision_error_is_bounded_and_does_not_grow(shape, unit_roundoff):
    @jax.jit
    def train(rate):
        tx = stiefax.cayley_sgd(rate, 0.9, precision="mixed")
        return run(tx, oracle.point(shape), noise, 10_000, keep=True)

    for rate in (1e-4, 3e-3, 1.0):
        path, state = train(rate)
        path = oracle.wide(path)
        errors = np.abs(np.linalg.eigvalsh(path.mT @ path) - 1).max(axis=-1)
        size = stiefax.step_info(state)[""].size
        assert errors.max() <= 4 * unit_roundoff * size + 5e-6
        assert errors[-1000:].mean() <= 1.1 * errors[100:1100].mean()
    assert errors.max() > 5e-6


def test_mixed_precision_keeps_only_the_repair_at_full_precision():
    tx = stiefax.cayley_sgd(0.1, 0.9, precision="mixed")
    point = jax.ShapeDtypeStruct((256, 16), jnp.float32)

    def usual_products(jaxpr):
        """Those outside the branch that rescues a point far off the manifold."""
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                yield equation
            elif equation.primitive.name != "cond":
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from usual_products(inner)

    traced = jax.make_jaxpr(stepper(tx))(point, jax.eval_shape(tx.init, point), point)
    precisions = [
        equation.params["precision"][0].name
        for equation in usual_products(traced.jaxpr)
    ]
    assert precisions.count("HIGHEST") == 1
    assert precisions.count("DEFAULT") == len(precisions) - 1 > 6
