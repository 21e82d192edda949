"""Does any random program get a Lipschitz bound that it exceeds?

Each program is drawn from its seed, out of the operations that have a rule, with
awkward constants and shapes. The rules bound it or refuse it. A bound is false if an
attack, which only runs the program, finds a larger difference quotient.
"""

import collections
import functools
from collections.abc import Sequence

import numpy as np

from benchmarks.common import report
from benchmarks.common.runs import Runs
from benchmarks.robust import programs

_PART = 500


def _attacks(seeds: range) -> list[programs.Verdict]:
    return list(map(programs.attack, seeds))


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    report.add_counts(parser, ("--programs", 10_000, "how many to draw"))
    arguments = parser.parse_args(argv)
    seeds = range(12 if arguments.quick else arguments.programs)
    runs, verdicts = Runs.of("false_bounds", arguments.quick), []
    for start in seeds[::_PART]:
        part = seeds[start : start + _PART]
        verdicts += runs.once(part, functools.partial(_attacks, part))
        counts = collections.Counter(verdict.outcome for verdict in verdicts)
        print(dict(counts), flush=True)
    false = [seed for seed in seeds if verdicts[seed].outcome == "false"]
    reached = [
        x.steepest / x.bound for x in verdicts if x.outcome == "bounded" and x.bound
    ]
    results = {name: counts[name] for name in ("bounded", "refused", "false")}
    # An attack that never came near a bound could not show that one is false.
    strength = {"share within 1% of the bound": np.mean(np.greater(reached, 0.99))}
    report.record(
        "false_bounds", arguments, results | strength | {"false seeds": false}
    )
    if false:
        raise SystemExit(f"These seeds have a false bound: {false}")


if __name__ == "__main__":
    main()
