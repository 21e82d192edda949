"""Loss and orthogonality error against wall time, on PCA and Procrustes.

Every method gets its best learning rate and momentum from the same grid. Gradients
come from NumPy and are not timed, so the clock shows the updates alone. The JAX
methods are compiled, and the PyTorch ones run eagerly.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from benchmarks.common import contenders, report
from benchmarks.common.errors import spectral_error

RATES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
MOMENTA = (0.9, 0.7, 0.5, 0.0)
GRID = list(itertools.product(RATES, MOMENTA))
# The share of the starting gap at which a run counts as converged.
GOAL = 1e-5
STEPS_BETWEEN_READINGS = 2


class Problem(NamedTuple):
    start: np.ndarray
    gradient: Callable[[np.ndarray], np.ndarray]
    gap: Callable[[np.ndarray], float]


def _orthonormal(shape: tuple[int, int], random: np.random.Generator) -> np.ndarray:
    return np.linalg.qr(random.standard_normal(shape))[0]


def pca(size: int, random: np.random.Generator) -> Problem:
    """Maximises tr(XᵀCX)/2; the optimum is the leading eigenvalues' half-sum."""
    columns, basis = size // 8, _orthonormal((size, size), random)
    values = np.geomspace(1, 1e-3, size)
    covariance = (basis * values) @ basis.T
    single = covariance.astype(np.float32)
    return Problem(
        _orthonormal((size, columns), random),
        lambda point: -single @ point,
        lambda point: (values[:columns].sum() - np.vdot(point, covariance @ point)) / 2,
    )


def procrustes(size: int, random: np.random.Generator) -> Problem:
    """Maximises tr(AᵀX); the optimum is the sum of A's singular values."""
    values = np.linspace(1, 0.05, size)
    left, right, start = (_orthonormal((size, size), random) for _ in range(3))
    # No continuous method can change the sign of the determinant.
    start[:, 0] *= np.linalg.det(start) * np.linalg.det(left @ right)
    target = (left * values) @ right
    return Problem(
        start,
        lambda _: -target.astype(np.float32),
        lambda point: values.sum() - np.vdot(target, point),
    )


def descend(
    problem: Problem, name: str, rate: float, momentum: float, steps: int
) -> dict[str, Any]:
    """One run, until it reaches the goal.

    The gap is that of the nearest orthonormal point, so leaving the manifold gains
    nothing.
    """
    start = [problem.start.astype(np.float32)]
    contender = contenders.create(name, "sgd", rate, start, momentum)
    curve: dict[str, Any] = {
        "rate": rate,
        "momentum": momentum,
        "seconds": [],
        "gap": [],
        "error": [],
    }
    durations = []
    for step in range(1, steps + 1):
        gradient = contender.native([problem.gradient(contender.points()[0])])
        before = time.perf_counter()
        contender.step(gradient)
        durations.append(time.perf_counter() - before)
        if step % STEPS_BETWEEN_READINGS == 0:
            error = spectral_error(contender.points())
            if not error < 0.5:
                break
            left, _, right = np.linalg.svd(contender.points()[0].astype(float), False)
            curve["gap"].append(problem.gap(left @ right) / problem.gap(problem.start))
            curve["error"].append(error)
            curve["seconds"].append(step)
            if curve["gap"][-1] <= GOAL:
                break
    # The median leaves out the first call and the machine's hiccups.
    curve["seconds"] = np.median(durations) * np.array(curve["seconds"])
    reached = bool(curve["gap"]) and curve["gap"][-1] <= GOAL
    curve["steps_to_goal"] = len(durations) if reached else None
    curve["seconds_to_goal"] = float(curve["seconds"][-1]) if reached else None
    curve["error_at_goal"] = curve["error"][-1] if reached else None
    return curve


def best_run(
    problem: Problem, name: str, grid: Sequence[tuple[float, float]], steps: int
) -> dict[str, Any]:
    """The run that reaches the goal soonest, over a grid of rates and momenta."""
    curves = []
    # NumPy's idle threads would spin through the timed updates.
    with threadpool_limits({"libscipy_openblas": 1, "libopenblas": 1}):
        for rate, momentum in grid:
            curves.append(descend(problem, name, rate, momentum, steps))
            # A later run can win only by being shorter.
            steps = curves[-1]["steps_to_goal"] or steps
    return min(curves, key=_rank)


def problems_of(size: int) -> dict[str, Problem]:
    random = np.random.default_rng(0)
    return {
        f"PCA, {size}×{size // 8}": pca(size, random),
        f"Procrustes, {size // 2}×{size // 2}": procrustes(size // 2, random),
    }


def _rank(curve: dict[str, Any]) -> tuple[float, float]:
    last_gap = curve["gap"][-1] if curve["gap"] else np.inf
    return curve["steps_to_goal"] or np.inf, last_gap


def _draw(results: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 6), layout="constrained")
    labels = {"gap": "share of the starting gap", "error": "‖XᵀX − I‖₂"}
    for column, (title, curves) in zip(
        figure.subplots(2, 2).T, results.items(), strict=True
    ):
        for axes, (key, label) in zip(column, labels.items(), strict=True):
            for name, curve in curves.items():
                axes.loglog(curve["seconds"], np.maximum(curve[key], 1e-12), label=name)
            axes.set(title=title, xlabel="seconds in updates", ylabel=label)
            axes.tick_params("x", which="minor", labelbottom=False)
    figure.axes[0].legend()
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument(
        "--size", type=int, default=256, help="PCA's rows; twice Procrustes's"
    )
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args(argv)
    size, steps = (32, 30) if arguments.quick else (arguments.size, arguments.steps)
    problems, peers = problems_of(size), contenders.available_peers()
    grid = [(0.1, 0.9)] if arguments.quick else GRID
    results: dict[str, dict[str, Any]] = {title: {} for title in problems}
    for title, problem in problems.items():
        for name in ["stiefax", "pogo_jit", *peers, "reference"]:
            print(f"{title}: {name}", flush=True)
            results[title][name] = best_run(problem, name, grid, steps)
    keys = "rate", "momentum", "steps_to_goal", "seconds_to_goal", "error_at_goal"
    report.print_table(
        ["problem", "method", *keys, "largest error on the way"],
        (
            [
                title,
                name,
                *(curve[key] for key in keys),
                max(curve["error"], default=None),
            ]
            for title, curves in results.items()
            for name, curve in curves.items()
        ),
    )
    packages = contenders.peer_packages(peers)
    report.record(
        "convergence", arguments, results, figure=_draw(results), packages=packages
    )


if __name__ == "__main__":
    main()
