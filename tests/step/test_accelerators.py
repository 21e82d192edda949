"""What can be checked of GPUs and TPUs without one."""

import math
import re

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import partial_eval
from jax.sharding import AxisType

import stiefax
from benchmarks.compilation import transformer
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
    exact = linalg._product

    def rounded(axes, left, right, precision):
        if precision == "mixed":
            left, right = (
                jax.lax.reduce_precision(x, 8, request.param) for x in (left, right)
            )
        return exact(axes, left, right, "highest")

    jax.clear_caches()
    monkeypatch.setattr(linalg, "_product", rounded)
    yield 2.0 ** -(request.param + 1)
    jax.clear_caches()


@pytest.mark.parametrize("shape", [(256, 16), (32, 32)], ids=str)
@pytest.mark.optimized
@pytest.mark.slow
def test_mixed_precision_error_is_bounded_and_does_not_grow(shape, unit_roundoff):
    @jax.jit
    def train(rate):
        tx = stiefax.cayley_sgd(rate, 0.9, precision="mixed")
        return run(tx, oracle.point(shape), noise, 10_000, keep=True)

    largest = 0
    for rate in (1e-4, 1e-2, 1.0):
        path, state = train(rate)
        path = oracle.wide(path)
        errors = np.abs(np.linalg.eigvalsh(path.mT @ path) - 1).max(axis=-1)
        size = stiefax.step_info(state)[""].size
        assert errors.max() <= 4 * unit_roundoff * size + 5e-6
        assert errors[-1000:].mean() <= 1.1 * errors[100:1100].mean()
        largest = max(largest, errors.max())
    assert largest > 5e-6


def usual_products(tx, shape):
    """The products outside the loops, each as its multiplications and its precision."""

    def products(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general":
                (summed, _), _ = equation.params["dimension_numbers"]
                depth = math.prod(equation.invars[0].aval.shape[i] for i in summed)
                work = depth * equation.outvars[0].aval.size
                yield work, equation.params["precision"][0].name
            elif equation.primitive.name != "while":
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from products(inner)

    point = jax.ShapeDtypeStruct(shape, jnp.float32)
    traced = jax.make_jaxpr(stepper(tx))(point, jax.eval_shape(tx.init, point), point)
    outputs = [True] * len(traced.out_avals)
    return list(products(partial_eval.dce_jaxpr(traced.jaxpr, outputs)[0]))


@pytest.mark.parametrize(("shape", "count"), [((256, 32), 5), ((64, 64), 4)], ids=str)
@pytest.mark.parametrize(
    "tx", [stiefax.cayley_sgd(0.1, 0.9), stiefax.cayley_adam(0.1)], ids=["sgd", "adam"]
)
def test_a_short_step_takes_few_large_products(tx, shape, count):
    large = shape[0] * shape[1] ** 2
    assert sum(work >= large for work, _ in usual_products(tx, shape)) == count


def test_mixed_precision_keeps_one_large_product_at_full_precision():
    tx = stiefax.cayley_sgd(0.1, 0.9, precision="mixed")
    large = [
        name for work, name in usual_products(tx, (256, 32)) if work >= 256 * 32**2
    ]
    assert sorted(large) == ["DEFAULT"] * 4 + ["HIGHEST"]


@pytest.mark.skipif(jax.device_count("cpu") < 4, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow(keep=1)
def test_a_gpu_gets_few_loops_however_many_leaves(axis_type):
    tx, params = stiefax.cayley_sgd(0.1, 0.9), transformer(24, 128, axis_type)
    traced = jax.jit(stepper(tx)).trace(params, tx.init(params), params)
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    functions = {operation.sym_name.value: operation for operation in module.body}

    def decisions(operation):
        """Its loops and branches, with calls inlined as XLA inlines them."""
        operation = operation.operation
        if operation.name == "func.call":
            return decisions(functions[operation.attributes["callee"].value])
        decides = operation.name in ("stablehlo.while", "stablehlo.if")
        if operation.name == "stablehlo.case" and len(operation.regions) > 1:
            # A choice of platform has a constant index, and XLA removes it.
            decides = "stablehlo.constant" not in str(operation.operands[0])
        return decides + sum(
            decisions(inner)
            for region in operation.regions
            for block in region
            for inner in block
        )

    assert len(params) == 144
    assert 0 < decisions(functions["main"]) <= 40
