"""Do orthogonal experts help? Multi-task PPO on MiniGrid, as MOORE's authors ran it.

It trains one network, a plain mixture of experts, a mixture whose experts are only
normalised, and MOORE. Two statistics judge a run, both averaged over the tasks:

- the final return, over the last tenth of the iterations (91 to 100);
- the area under the curve, which is the mean return over all iterations.

A method's 95% interval is Student's, and that of its difference from MOORE is Welch's.
Each finished run is saved, so an interrupted benchmark goes on from the next one.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.stats
from matplotlib.figure import Figure
from tqdm import tqdm

from benchmarks.common import report
from benchmarks.common.runs import Runs
from benchmarks.minigrid_ppo.environments import RESETS, SUITES, tabulate
from benchmarks.minigrid_ppo.networks import METHODS
from benchmarks.minigrid_ppo.training import Settings, Suite, train

# For each method, each seed's run.
Results = dict[str, list[dict[str, Any]]]


def statistics(run: dict[str, Any]) -> dict[str, float]:
    curve = np.mean(run["returns"], axis=1)
    final = curve[-max(len(curve) // 10, 1) :].mean()
    return {"final": final, "area": curve.mean(), **run["diversity"]}


def difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The first mean less the second, and the half-width of Welch's 95% interval."""
    test = scipy.stats.ttest_ind(first, second, equal_var=False)
    low, high = test.confidence_interval(0.95)
    return float(np.mean(first) - np.mean(second)), float(high - low) / 2


def summarize(results: Results) -> dict[str, Any]:
    """For each method and statistic, its mean and MOORE's lead, with intervals."""
    samples = {
        method: {
            name: [statistics(x)[name] for x in runs] for name in statistics(runs[0])
        }
        for method, runs in results.items()
    }
    summary: dict[str, Any] = {}
    for method, by_name in samples.items():
        summary[method] = {}
        for name, values in by_name.items():
            row = summary[method][name] = {"mean": report.mean_and_interval(values)}
            if method != "moore" and "moore" in samples:
                row["moore_less_this"] = difference(samples["moore"][name], values)
    return summary


def _compact(run: dict[str, Any]) -> dict[str, Any]:
    """With one line of text for each task's returns, so that the record stays short."""
    curves = np.transpose(run["returns"])
    return run | {"returns": [" ".join(f"{x:.3f}" for x in curve) for curve in curves]}


def _print(summary: dict[str, Any]) -> None:
    report.print_table(
        ["method", "statistic", "mean", "MOORE less this"],
        [
            [method, name]
            + [
                "{:.3f} ± {:.3f}".format(*row[key]) if key in row else None
                for key in ("mean", "moore_less_this")
            ]
            for method, rows in summary.items()
            for name, row in rows.items()
        ],
    )


def _draw(results: Results, tasks: Sequence[str]) -> Figure:
    figure = Figure(figsize=(3.2 * (len(tasks) + 1), 3.2), layout="constrained")
    panels = figure.subplots(1, len(tasks) + 1, sharey=True)
    for method, runs in results.items():
        returns = np.array([run["returns"] for run in runs]).T
        curves = [returns.mean(axis=0), *returns]
        for axes, title, curve in zip(
            panels, ["all tasks", *tasks], curves, strict=True
        ):
            mean, interval = np.transpose([report.mean_and_interval(x) for x in curve])
            iterations = np.arange(1, len(mean) + 1)
            axes.plot(iterations, mean, label=method)
            axes.fill_between(iterations, mean - interval, mean + interval, alpha=0.15)
            axes.set(title=title, xlabel="iteration", ylim=(0, 1))
    panels[0].set(ylabel="return, with its 95% interval")
    panels[0].legend()
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--suite", choices=SUITES, default="MT3")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    report.add_counts(
        parser,
        ("--seeds", 12, "the runs of each method, with the seeds from 0 on"),
        ("--iterations", 100, "of PPO"),
        ("--steps", 2000, "for each task and iteration"),
    )
    arguments = parser.parse_args(argv)
    sizes, tasks = (arguments.iterations, arguments.steps), SUITES[arguments.suite]
    seeds, methods, resets = arguments.seeds, arguments.methods, RESETS
    if arguments.quick:
        sizes, seeds, methods, resets = (2, 32), 2, methods[-1:], 1

    runs = Runs.of("moore_minigrid", arguments.quick)
    suite = Suite([runs.once(x, functools.partial(tabulate, x, resets)) for x in tasks])
    results: Results = {method: [] for method in methods}
    for method, seed in tqdm(list(itertools.product(methods, range(seeds)))):
        settings = Settings(arguments.suite, method, seed, *sizes)
        results[method] += [
            runs.once(settings, functools.partial(train, settings, suite))
        ]
    summary = summarize(results)
    _print(summary)
    recorded = {method: list(map(_compact, each)) for method, each in results.items()}
    name = "moore_minigrid" + f"_{arguments.suite}" * (arguments.suite != "MT3")
    report.record(
        name,
        arguments,
        {"summary": summary, "runs": recorded},
        figure=_draw(results, tasks),
        packages=["minigrid"],
    )


if __name__ == "__main__":
    main()
