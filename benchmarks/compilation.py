"""How long does a whole model's update take to compile, beside `optax.adam`'s?

The model is a transformer's attention and MLP matrices, on one CPU device and split by
rows over four. Times include tracing and lowering, from cold caches.
"""

import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import stiefax
from benchmarks.common import report
from benchmarks.common.contenders import stepper

DEVICES = 4
MESHES = {"one device": None, "auto": AxisType.Auto, "explicit": AxisType.Explicit}
OPTIMIZERS = {
    "optax.adam": optax.adam(1e-3),
    "cayley_sgd": stiefax.cayley_sgd(1e-3, momentum=0.9),
    "cayley_adam": stiefax.cayley_adam(1e-3),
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
        ("--repeats", 3, "of which the fastest counts"),
    )
    arguments = parser.parse_args(argv)
    jax.config.update("jax_num_cpu_devices", DEVICES)
    meshes, optimizers = list(MESHES), list(OPTIMIZERS)
    if arguments.quick:
        arguments.layers, arguments.repeats = 1, 1
        meshes, optimizers = meshes[1:2], optimizers[:2]

    results = {}
    for mesh in meshes:
        params = transformer(arguments.layers, arguments.width, MESHES[mesh])
        results[mesh] = {
            name: min(
                seconds(OPTIMIZERS[name], params) for _ in range(arguments.repeats)
            )
            for name in optimizers
        }
    report.print_table(
        ["seconds on", *optimizers],
        ([mesh, *times.values()] for mesh, times in results.items()),
    )
    report.record("compilation", arguments, results)


if __name__ == "__main__":
    main()
