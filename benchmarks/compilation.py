"""How long does a whole model's update take to trace and compile, beside Optax's?

One model is a transformer's attention and MLP matrices, on one CPU device and split by
rows over four. The others have many shapes, and each of their kernels is read as a
matrix, by Optax's Muon too. Times are from cold caches, and the optimisers take turns.
The record is named after JAX's version.
"""

import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import stiefax
from benchmarks.common import cases, report
from benchmarks.common.contenders import stepper

DEVICES = 4
MESHES = {"one device": None, "auto": AxisType.Auto, "explicit": AxisType.Explicit}


def _as_matrices(params: Any) -> Any:
    numbers = optax.contrib.MuonDimensionNumbers
    return jax.tree.map(lambda x: numbers(tuple(range(x.ndim - 1)), -1), params)


OPTIMIZERS = {
    "optax.adam": optax.adam(1e-3),
    "optax_muon": optax.contrib.muon(1e-3, muon_weight_dimension_numbers=_as_matrices),
    "cayley_adam": stiefax.constrain(
        stiefax.cayley_adam(1e-3), optax.identity(), {"*": "conv"}
    ),
}
MANY_SHAPES = {
    "ResNet-50": cases.resnet50(),
    "Llama": cases.shapes_of(cases.LLAMA) * 15,
}


def transformer(layers: int, width: int, axis_type: AxisType | None) -> list[Any]:
    """Each layer's four square matrices, and its two of the MLP."""
    devices = jax.devices("cpu")[:DEVICES]
    placement: Any = devices[0]
    if axis_type is not None:
        mesh = jax.make_mesh((DEVICES,), ("rows",), (axis_type,), devices=devices)
        placement = NamedSharding(mesh, PartitionSpec("rows", None))
    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    return [jax.device_put(jnp.eye(*shape), placement) for shape in shapes] * layers


def seconds(tx: optax.GradientTransformation, params: Any) -> float:
    state = jax.eval_shape(tx.init, params)
    if isinstance(params[0], jax.Array):
        state = tx.init(params)
    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(stepper(tx)).lower(params, state, params).compile()
    return time.perf_counter() - start


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    report.add_counts(
        parser,
        ("--layers", 24, "of six matrices each"),
        ("--width", 256, "a multiple of four"),
        ("--repeats", 1, "of which the fastest counts"),
    )
    arguments = parser.parse_args(argv)
    jax.config.update("jax_num_cpu_devices", DEVICES)
    layers, repeats = (
        (1, 1) if arguments.quick else (arguments.layers, arguments.repeats)
    )
    models = {
        f"transformer, {name}": transformer(layers, arguments.width, axis_type)
        for name, axis_type in MESHES.items()
    } | {
        name: [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
        for name, shapes in MANY_SHAPES.items()
    }
    results = {}
    for name in ["transformer, auto"] if arguments.quick else models:
        # Optax's Muon does not run on an explicit mesh.
        names = [x for x in OPTIMIZERS if x != "optax_muon" or "explicit" not in name]
        rounds = [
            [seconds(OPTIMIZERS[x], models[name]) for x in names]
            for _ in range(repeats)
        ]
        results[name] = dict(zip(names, np.min(rounds, 0).tolist(), strict=True))
    report.print_table(
        ["seconds for", *OPTIMIZERS],
        ([name, *map(times.get, OPTIMIZERS)] for name, times in results.items()),
    )
    report.record(f"compilation_jax_{jax.__version__}", arguments, results)


if __name__ == "__main__":
    main()
