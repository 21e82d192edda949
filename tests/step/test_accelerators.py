"""What can be checked of GPUs and TPUs without one."""

import re

import jax
import jax.extend
import pytest
from jax.sharding import AxisType

import stiefax
from benchmarks.common import products
from benchmarks.compilation import transformer
from stiefax._base import matrix_units
from tests import oracle
from tests.helpers import stepper


def lowered(tx, platform, shapes):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in shapes]
    export = jax.export.export(jax.jit(stepper(tx)), platforms=[platform])
    return export(params, jax.eval_shape(tx.init, params), params).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("factory", [stiefax.cayley_sgd, stiefax.cayley_adam])
@pytest.mark.slow(keep=["cayley_sgd-cuda"])
def test_the_highest_precision_has_exact_products_only(factory, platform):
    shapes = [
        ((64, 64), "float32"),
        ((512, 128), "bfloat16"),
        ((3, 8, 99), "complex64"),
        ((99, 1), "float32"),
    ]
    program = lowered(factory(0.1, precision="highest"), platform, shapes)
    found = re.findall(r"stablehlo.dot_general.*", program)
    assert len(found) > 20
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in found)
    assert not re.search(
        r"stablehlo.custom_call|callback|stablehlo.(send|outfeed)", program
    )


@pytest.mark.parametrize(
    ("platform", "roundoff"), [("cpu", 0), ("cuda", 2**-10), ("tpu", 2**-8)]
)
def test_the_roundoff_is_that_of_the_platform_lowered_for(platform, roundoff):
    function = jax.jit(lambda: matrix_units.unit_roundoff("float32", "mixed"))
    program = jax.export.export(function, platforms=[platform])().mlir_module()
    (constant,) = re.findall(r"dense<(\S+)> : tensor<f32>", program)
    assert float(constant) == pytest.approx(roundoff)


@pytest.mark.parametrize(
    ("setting", "dtype"),
    [("F16_F16_F32", "float32"), ("BF16_BF16_F32", "complex64"), (None, "float64")],
)
def test_a_setting_that_would_lose_range_or_kind_is_not_followed(setting, dtype):
    with jax.default_matmul_precision(setting), jax.enable_x64(dtype == "float64"):
        program = lowered(stiefax.cayley_sgd(0.1), "cuda", [((40, 8), dtype)])
    found = re.findall(r"stablehlo.dot_general.*", program)
    assert found and all("[HIGHEST, HIGHEST]" in product for product in found)


@pytest.mark.parametrize(
    ("tx", "shape", "fast"),
    [
        (stiefax.cayley_sgd(1e-4, 0.9), (96, 24), 8),
        # One of the eight keeps a square matrix's stored momentum free of rounding.
        (stiefax.cayley_adam(0.01), (24, 24), 8),
        (stiefax.cayley_muon(0.01, steps=8), (24, 24), 33),
    ],
    ids=["sgd", "adam", "muon"],
)
@pytest.mark.slow
def test_a_short_step_has_one_large_exact_product(tx, shape, fast):
    point, gradient = oracle.point(shape), oracle.normal(shape)
    found, _ = products.that_run(stepper(tx), point, tx.init(point), gradient)
    large = [x.is_exact for x in found if x.multiplications >= shape[0] * shape[1] ** 2]
    assert sorted(large) == [False] * fast + [True]


@pytest.mark.skipif(jax.device_count("cpu") < 4, reason="needs four devices")
@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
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
