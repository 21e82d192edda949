"""Who certifies most of Fashion-MNIST in a given time, and how much can we certify?

The part `race` trains one recipe in stiefax, deel-torchlip and orthogonium, for the
same wall time with compilation counted. Each gets the same search over rates, on
validation images. The part `best` trains our best recipe, and attacks it. The part
`variants` tries changes of that recipe on validation images. The part `costs` times
`bound` and `certified_radius`. Radii are Euclidean, for pixels from 0 to 1. Each part
leaves its own record.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.common import data, report, tuning
from benchmarks.common.runs import Runs
from benchmarks.robust import attack, learners, race
from benchmarks.robust.networks import BEST, BEST_EPOCHS, VARIANTS, Recipe
from stiefax import lipschitz

RADII = 0.25, 0.5, 1.0
CURVE = np.linspace(0, 2, 41)
# Each contender's recipe, with the rate that its search starts from.
CONTENDERS = {
    "stiefax, Muon": Recipe(rate=0.1),
    "stiefax, Adam": Recipe(rate=1.0, muon_steps=0),
    "deel-torchlip": Recipe(rate=0.003),
    "orthogonium": Recipe(rate=0.003),
}
ATTACKED = 500
PARTS = "race", "best", "variants", "costs"


def _curve(radii: np.ndarray) -> np.ndarray:
    return 100 * np.mean(radii[:, None] > CURVE, axis=0)


def _summary(seeds: list[dict[str, Any]]) -> dict[str, Any]:
    curves = [each["curve"] for each in seeds]
    return {
        "accuracy": {x: [np.interp(x, CURVE, y) for y in curves] for x in (0, *RADII)},
        "curve": np.mean(curves, axis=0).tolist(),
        **{
            key: [float(each[key]) for each in seeds]
            for key in seeds[0].keys() - {"curve"}
        },
    }


def contest(
    splits: data.Splits, library: str, arguments: argparse.Namespace, runs: Runs
) -> dict[str, Any]:
    def run(rate: float, seconds: int, seed: int) -> dict[str, Any]:
        """Seed 0 tunes, and is scored on validation images."""
        print(library, rate, seconds, seed, flush=True)
        recipe = dataclasses.replace(CONTENDERS[library], rate=rate)
        learner, steps = race.train(library, recipe, seed, splits.training, seconds)
        examples = splits.test if seed else splits.validation
        return {"curve": _curve(learner.radii(examples)), "steps": steps}

    def saved(*settings: Any) -> dict[str, Any]:
        return runs.once((library, *settings), functools.partial(run, *settings))

    def error(rate: float) -> float:
        curve = saved(rate, arguments.tuning_seconds, 0)["curve"]
        return 100 - float(np.interp(RADII[1], CURVE, curve))

    rate, errors = tuning.search(
        error, CONTENDERS[library].rate, int(not arguments.quick)
    )
    seeds = [saved(rate, arguments.seconds, 1 + i) for i in range(arguments.seeds)]
    return {"rate": rate, "validation_error_by_rate": errors, **_summary(seeds)}


def best(splits: data.Splits, epochs: int, seed: int) -> dict[str, Any]:
    start = time.perf_counter()
    learner, _ = race.train("stiefax", BEST, seed, splits.training, epochs=epochs)
    minutes, radii = (time.perf_counter() - start) / 60, learner.radii(splits.test)
    rows = np.flatnonzero(radii > 0)[:ATTACKED]
    found = {"curve": _curve(radii), "minutes": minutes}
    for factor in (0.99, 1.5):
        broken = attack.breaks(
            learner.network, *splits.test.take(rows), factor * radii[rows]
        )
        found[f"broken_at_{factor}"] = broken.mean()
    return found


def variant(splits: data.Splits, recipe: Recipe, epochs: int) -> dict[str, Any]:
    learner, _ = race.train("stiefax", recipe, 0, splits.training, epochs=epochs)
    return _summary([{"curve": _curve(learner.radii(splits.validation))}])


def _costs_of(depths: int, test: data.Examples, with_radii: bool) -> dict[str, float]:
    """For the best recipe, this many times as deep. Linux reports the memory."""
    recipe = dataclasses.replace(
        BEST,
        convolutions=BEST.convolutions + ((16, 3, 1),) * 2 * (depths - 1),
        widths=BEST.widths * depths,
        blocks=BEST.blocks * depths,
    )
    learner = learners.Ours(recipe, 0, test.inputs)
    features = functools.partial(learner.network, with_head=False)
    jax.block_until_ready(features(test.inputs[:1]))
    start = time.perf_counter()
    found = {"bound": lipschitz.bound(features, test.inputs)}
    found["bound_seconds"], start = time.perf_counter() - start, time.perf_counter()
    if with_radii:
        learner.radii(test)
        found["radius_seconds"] = time.perf_counter() - start
        status = Path("/proc/self/status").read_text()
        found["gigabytes"] = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e9
    return found


def costs(test: data.Examples, depths: Sequence[int]) -> dict[str, Any]:
    """Each network has a process of its own, in which nothing is compiled yet."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        found = {x: pool.apply(_costs_of, (x, test, x == 1)) for x in depths}
    return found[1] | {"by_depth": {x: found[x]["bound_seconds"] for x in depths}}


def _rows(
    part: str, splits: data.Splits, arguments: argparse.Namespace, runs: Runs
) -> dict[str, Any]:
    def once(function: Any, *settings: Any) -> Any:
        return runs.once(
            (part, *settings), functools.partial(function, splits, *settings)
        )

    if part == "race":
        return {name: contest(splits, name, arguments, runs) for name in CONTENDERS}
    if part == "variants":
        return {
            name: once(variant, x, arguments.epochs) for name, x in VARIANTS.items()
        }
    seeds = [once(best, arguments.epochs, 1 + i) for i in range(arguments.seeds)]
    return {"our best recipe": _summary(seeds)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--data", type=Path, default=data.FASHION_FOLDER)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    report.add_counts(
        parser,
        ("--seconds", 60, "of a reported run in the race"),
        ("--tuning-seconds", 30, "of a tuning run"),
        ("--epochs", BEST_EPOCHS, "of the best recipe"),
        ("--seeds", 3, "for the reported figures"),
    )
    arguments = parser.parse_args(argv)
    if arguments.quick:
        vars(arguments).update(seconds=20, tuning_seconds=20, epochs=20, seeds=1)
    splits = data.fashion_mnist(arguments.data, standardize=False)
    runs = Runs.of("certified", arguments.quick)
    for part in arguments.parts:
        if part == "costs":
            found = costs(splits.test, [1] if arguments.quick else [1, 5, 10])
            print(found)
            report.record("certified_costs", arguments, found)
            continue
        rows = _rows(part, splits, arguments, runs)
        report.print_table(
            ["", "clean", *(f"radius {radius}" for radius in RADII)],
            (
                [name, *(report.plus_minus(x, 1) for x in row["accuracy"].values())]
                for name, row in rows.items()
            ),
        )
        packages = ["torch", *learners.PEERS] * (part == "race")
        report.record(f"certified_{part}", arguments, rows, packages=packages)


if __name__ == "__main__":
    main()
