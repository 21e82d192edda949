"""Is the Cayley transform the cheapest retraction, within one framework?

Times `chain(sgd, retraction(kind))` for each kind, at short steps and at the cap. The
kinds share the projection, the cap and the repair, so only the retraction differs. Each
then solves the problems of `benchmarks.convergence` with its best rate and momentum.
"""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks import convergence, step
from benchmarks.common import cases, contenders, report, timing
from benchmarks.common.contenders import RETRACTIONS

CASES = ["64x64", "512x512", "1024x64", "4096x16", "4096x256", "32x128x128"]


def milliseconds(case: str, length: float, seconds: float) -> dict[str, float]:
    """One update's time for each kind, at steps of this spectral norm."""
    random, shapes = np.random.default_rng(0), cases.shapes_of(case)
    points = [step.random_point(shape, random) for shape in shapes]
    gradients = [step.unit_gradient(shape, random) for shape in shapes]

    def stepping(kind: str) -> Any:
        contender = contenders.create(kind, "sgd", length, points, momentum=0)
        # Steps back and forth keep the size of the gradient's tangent part.
        both = gradients, [-gradient for gradient in gradients]
        stream = itertools.cycle(map(contender.native, both))
        return lambda: contender.step(next(stream))

    times = timing.interleaved({kind: stepping(kind) for kind in RETRACTIONS}, seconds)
    return {kind: 1e3 * time for kind, time in times.items()}


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--cases", nargs="+", type=cases.checked, default=CASES)
    parser.add_argument("--seconds", type=float, default=0.6, help="for each timing")
    parser.add_argument("--times-only", action="store_true", help="skip convergence")
    arguments = parser.parse_args(argv)
    if arguments.quick:
        arguments.cases, arguments.seconds, arguments.times_only = ["8x4"], 0.01, True

    results: dict[str, Any] = {"milliseconds": {}, "over_cayley": {}, "convergence": {}}
    for regime, length in step.REGIMES.items():
        times = results["milliseconds"][regime] = {
            case: milliseconds(case, length, arguments.seconds)
            for case in arguments.cases
        }
        results["over_cayley"][regime] = means = {
            kind: statistics.geometric_mean(
                row[kind] / row["cayley"] for row in times.values()
            )
            for kind in RETRACTIONS
        }
        rows = times | {"geometric mean, over Cayley": means}
        report.print_table(
            [f"ms at {regime} steps", *RETRACTIONS],
            ([name, *row.values()] for name, row in rows.items()),
        )

    keys = "rate", "momentum", "steps_to_goal", "seconds_to_goal", "error_at_goal"
    problems = {} if arguments.times_only else convergence.problems_of(256)
    for title, problem in problems.items():
        found = results["convergence"][title] = {}
        for kind in RETRACTIONS:
            curve = convergence.best_run(problem, kind, convergence.GRID, 400)
            found[kind] = {key: curve[key] for key in keys}
        report.print_table(
            [title, *keys], ([kind, *row.values()] for kind, row in found.items())
        )
    report.record("retractions", arguments, results)


if __name__ == "__main__":
    main()
