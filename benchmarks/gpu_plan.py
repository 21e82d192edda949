"""What does XLA plan for a whole model's step on 1, 8 and 32 H100s?

It compiles for those cards on a machine without any, and reads the compiled program.
The figures are a compiler's plans, and no timings. On a mesh, every leaf is sharded by
rows. Memory and traffic are in shares: the bytes of the tree over the devices. A pass
is one share that a kernel reads or writes, with each loop run as often as in a short
step. Passes are counted for trees of one shape on one card.

It also counts the products that run in a step of one leaf, and checks that the
compiled program gives them the precision that was counted.
"""

import argparse
import functools
import importlib.util
import math
import os
import re
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import stiefax
from benchmarks import step as step_benchmark
from benchmarks.common import cases, contenders, products, report, traffic
from benchmarks.common.contenders import stepper
from benchmarks.common.runs import Runs

# An H100 SXM, with the figures of XLA's h100_sxm.txtpb.
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "cuda_compute_capability": "{ major: 9 }",
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
}
_TRANSFORMATIONS = {
    "cayley_sgd": stiefax.cayley_sgd(0.01, 0.9),
    "cayley_adam": stiefax.cayley_adam(0.1),
    "cayley_muon": stiefax.cayley_muon(0.02),
    "optax.adam": optax.adam(1e-3),
    "optax_muon": optax.contrib.muon(0.02),
}
# Each one's `init` and step.
OPTIMIZERS = {name: (tx.init, stepper(tx)) for name, tx in _TRANSFORMATIONS.items()}
OPTIMIZERS["pogo_jit"] = contenders.jax_step("pogo_jit", "sgd", 0.01)
THIN, SQUARE, TRANSFORMER = "300*1024x32", "96*1024x1024", cases.transformer(24, 1024)
# Each tree, with the numbers of devices to plan it for.
PLANS = {
    "24*3072x80": [1],
    "24*896x896": [1],
    THIN: [1],
    SQUARE: [1, 8, 32],
    TRANSFORMER: [1, 8, 32],
}
COUNTED_SHAPES = {"square": (288, 288), "n = 4p": (896, 224)}
# The spectral norms of the steps whose products are counted.
COUNTED_LENGTHS = 0.004, 0.05
COUNTED = [
    ("stiefax", "sgd"),
    ("stiefax", "adam"),
    ("stiefax", "muon"),
    ("stiefax_highest", "sgd"),
    ("stiefax_highest", "muon"),
    ("pogo_jit", "sgd"),
    ("optax_muon", "muon"),
]
_DOT = re.compile(
    r"= \w+\[([\d,]*)\]\S* dot\((%[^,]+),.*lhs_contracting_dims=\{(\d+)\}.*"
)
_OPERATION = re.compile(r"^\s*(?:ROOT )?%\S+ = (.*?) ([a-z][a-z-]*)\(", re.MULTILINE)
# The collectives, as they are named once the compiler has made them asynchronous.
_COLLECTIVES = "all-to-all all-gather all-reduce reduce-scatter collective-permute"


def h100s(count: int) -> list[Any]:
    """Devices that can be compiled for, in machines of up to eight."""
    card = " ".join(f"{key}: {value}" for key, value in H100.items())
    description = (
        f'gpu_device_info {{ {card} }} platform_name: "CUDA" '
        'dnn_version_info { major: 9 minor: 10 } device_description_str: "H100"'
    )
    return topologies.get_topology_desc(
        platform="cuda",
        target_config=description,
        topology=f"1x{math.ceil(count / 8)}x{min(count, 8)}",
    ).devices


def read_program(text: str) -> dict[str, int]:
    """Counts in a compiled program. What stands in a loop is counted once.

    A collective's traffic is the size of its result, the device's own part included.
    """
    operations = _OPERATION.findall(text)
    finished = {name + end for name in _COLLECTIVES.split() for end in ("", "-done")}
    return {
        "received": sum(
            traffic.size_of(types) for types, name in operations if name in finished
        ),
        "loops": sum(name in ("while", "conditional") for _, name in operations),
        "kernels": sum(name in ("fusion", "custom-call") for _, name in operations),
    }


def planned_products(text: str) -> list[products.Product]:
    """The products of a compiled program."""
    shapes = dict(re.findall(r"(%\S+) = \w+\[([\d,]*)\]", text))
    return [
        products.Product(
            math.prod(map(int, dot[1].split(",")))
            * int(shapes[dot[2]].split(",")[int(dot[3])]),
            "operand_precision={highest,highest}" in dot[0],
            "while/" in dot[0],
        )
        for dot in _DOT.finditer(text)
    ]


def first_step(init: Any, shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """The arguments of a step of one leaf, along noise of spectral norm 1."""
    random = np.random.default_rng(0)
    params = [step_benchmark.random_point(shape, random)]
    return params, init(params), [step_benchmark.unit_gradient(shape, random)]


def count_products(
    name: str, rule: str, shape: tuple[int, int], length: float
) -> float:
    """The cost of a first step of this spectral norm."""
    if rule == "adam":
        length *= float(np.linalg.norm(first_step(list, shape)[2][0]))
    init, step = contenders.jax_step(name, rule, length)
    arguments = first_step(init, shape)
    counted, _ = products.that_run(step, *arguments)

    card = jax.sharding.SingleDeviceSharding(h100s(1)[0])
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=card), arguments
    )
    text: Any = jax.jit(step).lower(*placed).compile().as_text()
    # A program does not say how often its loops run. So the costs are compared outside
    # them, and inside them the precisions that ran must occur.
    planned = planned_products(text)
    outside = [
        products.cost([x for x in each if not x.is_in_loop], shape)
        for each in (counted, planned)
    ]
    inside = [{x.is_exact for x in each if x.is_in_loop} for each in (counted, planned)]
    if not math.isclose(*outside, rel_tol=0.02) or not inside[0] <= inside[1]:
        raise SystemExit(f"{name} {rule}: the counted and planned costs are {outside}.")
    return products.cost(counted, shape)


def plan(case: str, name: str, count: int, explicit: bool) -> dict[str, Any]:
    axis_type = AxisType.Explicit if explicit else AxisType.Auto
    mesh = Mesh(np.array(h100s(count)), ("rows",), axis_types=(axis_type,))

    def placed(array: Any) -> jax.ShapeDtypeStruct:
        spec = PartitionSpec("rows", None) if array.ndim == 2 else PartitionSpec()
        sharding = NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    init, step = OPTIMIZERS[name]
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in cases.shapes_of(case)]
    params, state = jax.tree.map(placed, (params, jax.eval_shape(init, params)))
    shardings = jax.tree.map(lambda array: array.sharding, (params, state))
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings)
    start = time.perf_counter()
    compiled: Any = jitted.lower(params, state, params).compile()
    share = sum(4 * leaf.size for leaf in params) / count
    text = compiled.as_text()
    counts, passes = read_program(text), None
    if count == 1 and "+" not in case:
        _, trips = products.that_run(step, *first_step(init, params[0].shape))
        passes = sum(size for _, size in traffic.kernels(text, trips)) / share
    return {
        "case": case,
        "devices": count,
        "optimizer": name,
        "scratch": compiled.memory_analysis().temp_size_in_bytes / share,
        "passes": passes,
        **counts,
        "received": counts["received"] / share,
        "compile_seconds": time.perf_counter() - start,
    }


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = report.parser(__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", type=cases.checked, help="such as 96*1024x1024")
    add("--devices", nargs="+", type=int, help="how many H100s")
    add("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    add("--explicit", action="store_true", help="use an explicit mesh, not an auto one")
    add("--resume", action="store_true", help="keep the plans already made")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    if importlib.util.find_spec("jax_cuda12_plugin") is None:
        raise SystemExit("JAX's CUDA plugin is missing. Run: make bench NAME=gpu_plan")
    # The plugin serves as a compiler only, so it need not find a card or CUDA.
    jax.config.update("jax_platforms", "cpu")
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    plans = dict.fromkeys(arguments.cases, [1, 8]) if arguments.cases else PLANS
    shapes, counted = COUNTED_SHAPES, COUNTED
    if arguments.quick:
        shapes, counted = {"square": (256, 256)}, counted[:1]
        plans, arguments.optimizers = {"8*64x64": [8]}, ["cayley_sgd", "optax.adam"]
    runs = Runs.of("gpu_plan", quick=not arguments.resume)

    costs = [
        {"contender": name, "rule": rule, "length": length}
        | {x: count_products(name, rule, shape, length) for x, shape in shapes.items()}
        for name, rule in counted
        for length in COUNTED_LENGTHS
    ]
    report.print_table(list(costs[0]), (list(row.values()) for row in costs))

    rows = []
    for case, counts in plans.items():
        for count in arguments.devices or counts:
            for name in arguments.optimizers:
                print(f"{case} on {count}: {name}", flush=True)
                settings = case, name, count, arguments.explicit
                rows.append(runs.once(settings, functools.partial(plan, *settings)))
    report.print_table(list(rows[0]), (list(row.values()) for row in rows))
    report.record("gpu_plan", arguments, {"products": costs, "plans": rows})


if __name__ == "__main__":
    main()
