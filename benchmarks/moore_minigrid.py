"""Multi-task PPO on MiniGrid: one network, a plain mixture of experts, and MOORE.

With no flags it makes the recorded runs: three seeds of each method on MT3, and one
of MOORE on MT5 and on MT7. An interrupted run goes on from its last save.
"""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import report
from benchmarks.common.runs import Runs
from benchmarks.minigrid_ppo.environments import SUITES
from benchmarks.minigrid_ppo.networks import METHODS
from benchmarks.minigrid_ppo.training import COPIES, Settings, final_alignment, train

_DIVERSITY = [
    f"{measure}_{moment}"
    for measure in ("pairwise_cosine", "effective_rank", "cka")
    for moment in ("before", "after")
]
# For each suite and method, each seed's evaluations.
Results = dict[str, dict[str, list[list[dict[str, Any]]]]]


def _plan(arguments: argparse.Namespace) -> list[Settings]:
    shared = {
        key: getattr(arguments, key) for key in ("shared_head", "iterations", "steps")
    }
    if arguments.quick:
        shared |= {"iterations": 2, "steps": 32, "episodes": 1}
    plan = []
    for suite in arguments.suites or (["MT3"] if arguments.quick else SUITES):
        compared = suite == "MT3" and not arguments.quick
        methods = arguments.methods or (METHODS if compared else ["moore"])
        seeds = arguments.seeds or range(3 if compared else 1)
        plan += [
            Settings(suite, *run, **shared) for run in itertools.product(methods, seeds)
        ]
    return plan


def _print(results: Results) -> None:
    rows = []
    for suite, methods in results.items():
        for method, seeds in methods.items():
            last = [evaluations[-1] for evaluations in seeds]
            returns = np.array([evaluation["returns"] for evaluation in last])
            rows.append(
                [suite, method, report.plus_minus(returns.mean(axis=1))]
                + [str(returns.mean(axis=axis).round(2)) for axis in (1, 0)]
                + [
                    float(np.mean([e[key] for e in last])) if key in last[0] else None
                    for key in _DIVERSITY
                ]
            )
    report.print_table(
        ["suite", "method", "return", "by seed", "by task", *_DIVERSITY], rows
    )


def _draw(results: Results) -> Figure:
    tasks = SUITES[max(results)]
    figure = Figure(figsize=(12, 3 * (len(tasks) // 4 + 1)), layout="constrained")
    panels = figure.subplots(len(tasks) // 4 + 1, 4).ravel()
    lines = {}
    groups = [(suite, *group) for suite in results for group in results[suite].items()]
    for colour, (suite, method, seeds) in enumerate(groups):
        steps = [evaluation["steps"] / 1000 for evaluation in seeds[0]]
        returns = np.array(
            [[evaluation["returns"] for evaluation in run] for run in seeds]
        )
        for axes, task, values in zip(
            panels, SUITES[suite], returns.transpose(2, 0, 1), strict=False
        ):
            label = f"{suite} {method}, {len(seeds)} seed{'s' * (len(seeds) > 1)}"
            (lines[label],) = axes.plot(steps, values.mean(0), color=f"C{colour}")
            axes.fill_between(
                steps, values.min(0), values.max(0), color=f"C{colour}", alpha=0.15
            )
            axes.set(
                title=task,
                xlabel="thousand steps per task",
                ylabel="return",
                ylim=(0, 1),
            )
    for axes in panels[len(tasks) :]:
        axes.set_axis_off()
    panels[-1].legend(lines.values(), lines, loc="center", title="mean and range")
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES)
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument(
        "--shared-head", action="store_true", help="not one for each task"
    )
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument(
        "--steps", type=int, default=2000, help="per task and iteration"
    )
    arguments = parser.parse_args(argv)
    if arguments.iterations < 1 or arguments.steps < 1 or arguments.steps % COPIES:
        parser.error(
            "--iterations must be positive, and --steps a "
            f"positive multiple of {COPIES}"
        )

    runs = Runs.of("moore_minigrid", arguments.quick)
    results: Results = {}
    for settings in _plan(arguments):
        seeds = results.setdefault(settings.suite, {}).setdefault(settings.method, [])
        agent, _, evaluations = train(settings, runs)
        evaluations[-1] |= final_alignment(settings, agent)
        seeds.append(evaluations)
    _print(results)
    report.record(
        "moore_minigrid",
        arguments,
        results,
        figure=_draw(results),
        packages=["minigrid"],
    )


if __name__ == "__main__":
    main()
