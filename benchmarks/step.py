"""What does one update cost, beside POGO, geoopt and the dense reference?

Times a whole float32 update for SGD with momentum and for Adam, at small steps and
at capped ones: on listed shapes, on batches of tiny matrices, on shapes drawn from
--seed, and on whole trees. The PyTorch peers run eagerly, so POGO's formula is also
timed under `jit`. Muon is timed at small steps, beside Optax's under `jit`, each with
its default iterations. Trees, listed and drawn, are timed with SGD at small steps, and
the layers of a small Llama with Muon.
"""

import argparse
import collections
import functools
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import cases, contenders, report, timing
from benchmarks.common.cases import shapes_of
from benchmarks.common.contenders import MOMENTUM, Contender, JaxContender
from benchmarks.common.errors import spectral_error
from benchmarks.common.runs import Runs

LISTED = [
    "64x64",
    "512x512",
    "2048x2048",
    "1024x64",
    "4096x16",
    "4096x256",
    "2304x256",
    "32x128x128",
    "64x1024x16",
]
TINY = ["3000x2x2", "4096x3x3", "2000x4x4", "2000x5x5", "1500x6x6", "1024x8x8"]
QUICK = ["64x64", "1024x64", "4096x16"]
RULES = ("sgd", "adam", "muon")
# The spectral norm of a step.
REGIMES = {"small": 0.01, "capped": 1.0}
DENSE = ("geoopt_cayley", "reference")
# Each comparison is with the faster of these.
RIVALS = {"eager": ("pogo", "geoopt_qr"), "jit": ("pogo_jit", "optax_muon")}
Row = dict[str, Any]


def drawn(seed: int, count: int) -> list[str]:
    """Square, tall, wide, batched square and batched tall shapes in turn."""
    random = np.random.default_rng(seed)

    def size(least: float, most: float) -> int:
        return round(math.exp(random.uniform(math.log(least), math.log(most))))

    shapes = []
    for kind in itertools.islice(itertools.cycle(range(5)), count):
        short = size(32, 1024) if kind == 0 else size(8, 512 if kind < 3 else 96)
        long = (
            short if kind in (0, 3) else size(1.25 * short, 8192 if kind < 3 else 1024)
        )
        batch = [size(4, 2e6 / (long * short) if kind == 4 else 200)] * (kind >= 3)
        shapes.append([*batch, short, long] if kind == 2 else [*batch, long, short])
    return ["x".join(map(str, shape)) for shape in shapes]


def drawn_trees(seed: int, count: int) -> list[str]:
    """Thin, tall and square trees in turn, of 20 to 300 leaves and 8 to 32 MB."""
    random = np.random.default_rng(seed)
    trees = []
    for aspect in itertools.islice(itertools.cycle((48, 4, 1)), count):
        leaves = round(20 * 15 ** random.uniform())
        short = round((random.uniform(2e6, 8e6) / leaves / aspect) ** 0.5)
        trees.append(f"{leaves}*{aspect * short}x{short}")
    return trees


def random_point(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    tall = random.standard_normal((*shape[:-2], *sorted(shape[-2:], reverse=True)))
    point = np.linalg.qr(tall)[0].astype(np.float32)
    return np.ascontiguousarray(point if point.shape == shape else point.mT)


def unit_gradient(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Noise whose tangent part has a spectral norm of about 1."""
    rows, columns = shape[-2:]
    spectral = (2 * rows) ** 0.5 if rows == columns else rows**0.5 + columns**0.5
    return random.standard_normal(shape, np.float32) / np.float32(spectral)


def _gradients(contender: Contender, first: Any, second: Any) -> Iterator[Any]:
    """A cycle without a mean, so that the steps keep one size however long it runs."""
    # The first gradient is the momentum that the cycle settles to.
    settled = [
        (-b - MOMENTUM * a) / (1 + MOMENTUM**2)
        for a, b in zip(first, second, strict=True)
    ]
    cycle = first, second, [-a for a in first], [-b for b in second]
    return itertools.chain(
        [contender.native(settled)], itertools.cycle(map(contender.native, cycle))
    )


def measure(
    case: str,
    rule: str,
    regime: str,
    names: Sequence[str],
    seconds: float,
    steps: int,
    run_seconds: float = 0,
) -> Row:
    """Times the contenders, then runs each on for `steps` steps or `run_seconds`."""
    random = np.random.default_rng(0)
    shapes = shapes_of(case)
    points = [random_point(shape, random) for shape in shapes]
    first, second = (
        [unit_gradient(shape, random) for shape in shapes] for _ in range(2)
    )
    rate = REGIMES[regime] * (1 + MOMENTUM**2) ** 0.5
    if rule == "muon":
        rate = REGIMES[regime]
    if rule == "adam":
        rate *= float(np.linalg.norm(first[0], axis=(-2, -1)).mean()) / (1 - MOMENTUM)

    running = {name: contenders.create(name, rule, rate, points) for name in names}
    streams = {name: _gradients(running[name], first, second) for name in names}
    taken = dict.fromkeys(names, 0)

    def advance(name: str) -> None:
        running[name].step(next(streams[name]))
        taken[name] += 1

    factors = jax.device_put(
        [(x, x.mT @ x) if x.shape[-2] >= x.shape[-1] else (x @ x.mT, x) for x in points]
    )
    product = jax.jit(
        lambda pairs: [jax.numpy.matmul(*pair, precision="highest") for pair in pairs]
    )
    calls: dict[str, Any] = {name: lambda name=name: advance(name) for name in names}
    calls["product"] = lambda: jax.block_until_ready(product(factors))
    times = timing.interleaved(calls, seconds)

    methods = {}
    for name, contender in running.items():
        for _ in range(min(steps - taken[name], int(run_seconds / times[name]))):
            advance(name)
        methods[name] = {
            "milliseconds": 1e3 * times[name],
            "products": times[name] / times["product"],
            "steps": taken[name],
            "error": spectral_error(contender.points()),
        }
        if isinstance(contender, JaxContender):
            leaf_bytes = sum(point.nbytes for point in points)
            methods[name]["compile_seconds"] = contender.compile_seconds
            methods[name]["temporaries"] = contender.temporary_bytes / leaf_bytes
    speedups = {
        label: min(times[name] for name in found) / times["stiefax"]
        for label, rivals in RIVALS.items()
        if (found := [name for name in rivals if name in times])
    }
    return {
        "case": case,
        "rule": rule,
        "regime": regime,
        "speedups": speedups,
        **methods,
    }


def summarize(rows: list[Row]) -> list[Row]:
    """Statistics of the speedups, for single leaves and for trees."""
    ratios = collections.defaultdict[Any, dict[str, float]](dict)
    for row in rows:
        kind = "single leaves" if len(shapes_of(row["case"])) == 1 else "trees"
        for rival, ratio in row["speedups"].items():
            ratios[kind, row["rule"], row["regime"], rival][row["case"]] = ratio
    return [
        {
            **dict(zip(("cases", "rule", "regime", "against"), key, strict=True)),
            "mean": statistics.geometric_mean(found.values()),
            "median": statistics.median(found.values()),
            "wins": f"{sum(ratio > 1 for ratio in found.values())} of {len(found)}",
            "worst": min(found.values()),
            "worst_case": min(found, key=found.__getitem__),
        }
        for key, found in ratios.items()
    ]


def _print(rows: list[Row], names: Sequence[str]) -> None:
    for (rule, regime), found in itertools.groupby(
        rows, lambda r: (r["rule"], r["regime"])
    ):
        print(f"{rule}, {regime} steps: milliseconds, speedups, and our own figures\n")
        group = list(found)
        shown = [name for name in names if any(name in row for row in group)]
        ours = "products", "compile_seconds", "temporaries", "error", "steps"
        report.print_table(
            ["case", *shown, *RIVALS, *ours],
            (
                [row["case"]]
                + [row.get(name, {}).get("milliseconds") for name in shown]
                + [row["speedups"].get(rival) for rival in RIVALS]
                + [row["stiefax"][key] for key in ours]
                for row in group
            ),
        )
    if summary := summarize(rows):
        report.print_table(list(summary[0]), ([*row.values()] for row in summary))


def draw(rows: list[Row], names: Sequence[str]) -> Figure:
    rows = [
        row
        for row in rows
        if (row["rule"], row["regime"]) == (rows[0]["rule"], rows[0]["regime"])
    ]
    figure = Figure(figsize=(8, 1.5 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(names[1:], itertools.cycle("os^xdv")):
        ratios = [
            row.get(name, {}).get("milliseconds", math.nan)
            / row["stiefax"]["milliseconds"]
            for row in rows
        ]
        axes.plot(ratios, [row["case"] for row in rows], marker, label=name)
    axes.axvline(1, color="black", label="stiefax")
    axes.set(
        xscale="log",
        xlabel="time of one update, in units of stiefax's",
        ylabel="matrices",
        title=(
            f"{rows[0]['rule']}, {rows[0]['regime']} steps: right of the line is slower"
        ),
    )
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = report.parser(__doc__)
    parser.add_argument(
        "--cases", nargs="+", type=cases.checked, help="such as 32x128x128 or 8*64x4"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="draws further shapes and trees"
    )
    report.add_counts(
        parser,
        ("--drawn", 10, "how many shapes to draw"),
        ("--drawn-trees", 3, "and how many trees"),
    )
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--regimes", nargs="+", choices=REGIMES, default=list(REGIMES))
    parser.add_argument(
        "--seconds", type=float, default=0.6, help="to time each method"
    )
    parser.add_argument(
        "--steps",
        type=int,
        default=1000,
        help="before the error is read, as far as --run-seconds allows",
    )
    parser.add_argument(
        "--run-seconds", type=float, default=0.5, help="for each method's long run"
    )
    parser.add_argument(
        "--highest", action="store_true", help="also time our exact products"
    )
    parser.add_argument(
        "--no-dense", action="store_true", help="skip the slow n×n methods"
    )
    parser.add_argument(
        "--resume", action="store_true", help="keep the cases already timed"
    )
    parser.add_argument("--name", default="step", help="of the record")
    return parser.parse_args(argv)


def run(arguments: argparse.Namespace) -> tuple[list[Row], list[str]]:
    """Measures and prints every case. Gives the rows, and the contenders' names."""
    exact = ["stiefax_highest"] * arguments.highest
    names = ["stiefax", *exact, "pogo_jit", *contenders.available_peers(), "reference"]
    trees = cases.TREES + drawn_trees(arguments.seed, arguments.drawn_trees)
    listed = (
        LISTED + TINY + drawn(arguments.seed, arguments.drawn) + trees + [cases.LLAMA]
    )
    plan = list(itertools.product(arguments.rules, arguments.regimes))
    plan = [each for each in plan if each != ("muon", "capped")]
    seconds = arguments.seconds
    if arguments.quick:
        listed, plan, seconds = QUICK, plan[:1], min(seconds, 0.3)
    runs = Runs.of("step", quick=not arguments.resume)

    rows = []
    for (rule, regime), case in itertools.product(plan, arguments.cases or listed):
        is_other = case in trees and (rule, regime) != plan[0]
        if (
            is_other or (case == cases.LLAMA and rule != "muon")
        ) and not arguments.cases:
            continue
        print(f"{rule}, {regime}: {case}", flush=True)
        # The dense methods cost the same at any step size, and seconds on long leaves.
        dense = (rule, regime) == plan[0] and case in LISTED and not arguments.no_dense
        left_out = [*DENSE * (not dense), *["pogo_jit"] * (rule != "sgd")]
        chosen = [name for name in names if name not in left_out]
        if rule == "muon":
            chosen = ["stiefax", *exact, "optax_muon"]
        settings = (
            case,
            rule,
            regime,
            chosen,
            seconds,
            arguments.steps,
            arguments.run_seconds,
        )
        rows.append(runs.once(settings, functools.partial(measure, *settings)))
    print()
    _print(rows, [*names, "optax_muon"])
    return rows, names


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    rows, names = run(arguments)
    report.record(
        arguments.name,
        arguments,
        {"summary": summarize(rows), "rows": rows},
        figure=draw(rows, names),
        packages=contenders.peer_packages(names),
    )


if __name__ == "__main__":
    main()
