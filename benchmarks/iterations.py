"""How many iterations of the Cayley retraction are enough?

A float32 matrix takes random steps of one size. Each number of iterations, with and
without repair, is compared with the default, and with the closed form in float64.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from tqdm import tqdm

import stiefax
from benchmarks.common import report
from benchmarks.common.contenders import spectral_error
from benchmarks.common.runs import Runs

SHAPE = (256, 16)
ITERATIONS = (0, 1, 2, 3, 4, 5, None)
SIZES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
# Errors are drawn up to here; without repair some runs overflow.
_LOST = 10.0
Row = dict[str, Any]


def _noise(index: Any) -> Array:
    return jax.random.normal(jax.random.fold_in(jax.random.key(1), index), SHAPE)


@functools.partial(jax.jit, static_argnames="repair")
def walk(
    point: Array, first: int, last: int, size: float, iterations: Any, repair: bool
) -> Array:
    """Takes the steps `first` to `last`. They are long, so the cap sets their size."""
    tx = optax.chain(
        stiefax.project_to_skew(),
        stiefax.cayley_retraction(max_step=size, iterations=iterations, repair=repair),
    )

    def step(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        point, state = carry
        updates, state = tx.update(_noise(index), state, point)
        return optax.apply_updates(point, updates), state

    return jax.lax.fori_loop(first, last, step, (point, tx.init(point)))[0]


def measure(
    size: float, iterations: int | None, repair: bool, lengths: Sequence[int]
) -> Row:
    """The first step's distance from the closed form, and the error at each length."""
    start = point = stiefax.initializers.orthogonal()(jax.random.key(0), SHAPE)
    errors = []
    for first, last in itertools.pairwise([0, *lengths]):
        point = walk(point, first, last, size, iterations, repair)
        errors.append(spectral_error([np.asarray(point)]))

    noise, moved = np.float64(_noise(0)), walk(start, 0, 1, size, iterations, repair)
    with jax.enable_x64():
        exact_start = np.asarray(start, np.float64)
        tangent = np.asarray(stiefax.geometry.project_tangent(exact_start, noise))
        step = size * tangent / np.linalg.norm(tangent.T @ tangent) ** 0.5
        exact = np.asarray(stiefax.geometry.retract(exact_start, step))
    return {
        "size": size,
        "iterations": "default" if iterations is None else iterations,
        "repair": repair,
        "distance": float(np.linalg.norm(np.asarray(moved) - exact, 2)),
        "errors": errors,
    }


def _grouped(rows: list[Row], repair: bool) -> dict[Any, list[Row]]:
    chosen = (row for row in rows if row["repair"] == repair)
    groups = itertools.groupby(chosen, lambda row: row["iterations"])
    return {iterations: list(group) for iterations, group in groups}


def _draw(rows: list[Row], lengths: Sequence[int]) -> Figure:
    figure = Figure(figsize=(9, 7), layout="constrained")
    distance, growth, bare, repaired = figure.subplots(2, 2).ravel()
    for repair, axes in ((False, bare), (True, repaired)):
        for iterations, group in _grouped(rows, repair).items():
            style: dict[str, Any] = {"marker": "."}
            if iterations == "default":
                style["color"] = "black"
            elif iterations in (2, 4):
                # These lie on the curve of one iteration fewer.
                style["linestyle"] = (0, (3, 3))
            sizes = [row["size"] for row in group]
            errors = np.minimum([row["errors"] for row in group], _LOST)
            axes.loglog(sizes, errors[:, -1], label=str(iterations), **style)
            if not repair:
                distance.loglog(sizes, [row["distance"] for row in group], **style)
                growth.loglog(lengths, errors[len(sizes) // 2], **style)
        title = f"After {lengths[-1]:,} steps, {'with' if repair else 'without'} repair"
        axes.set(
            title=title, xlabel="step size", ylabel="‖XᵀX − I‖₂", ylim=(1e-7, 2 * _LOST)
        )
    distance.set(
        title="One step", xlabel="step size", ylabel="distance from the closed form"
    )
    title = f"Steps of size {sizes[len(sizes) // 2]}, without repair"
    growth.set(title=title, xlabel="steps", ylabel="‖XᵀX − I‖₂")
    figure.legend(
        *bare.get_legend_handles_labels(),
        title="iterations",
        loc="outside upper center",
        ncols=7,
    )
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument(
        "--decades", type=int, choices=range(8), default=4, help="runs take 10^N steps"
    )
    arguments = parser.parse_args(argv)
    lengths = [
        10**power for power in range(2 if arguments.quick else arguments.decades + 1)
    ]
    runs, rows = Runs.of("iterations", arguments.quick), []
    for repair, iterations, size in tqdm(
        list(itertools.product((False, True), ITERATIONS, SIZES))
    ):
        settings = size, iterations, repair, lengths
        rows.append(runs.once(settings, functools.partial(measure, *settings)))

    for repair in (False, True):
        print(f"Error after {lengths[-1]:,} steps of each size, with repair={repair}\n")
        report.print_table(
            ["iterations", *map(str, SIZES)],
            (
                [iterations, *(f"{row['errors'][-1]:.0e}" for row in group)]
                for iterations, group in _grouped(rows, repair).items()
            ),
        )
    results = {"lengths": lengths, "rows": rows}
    report.record("iterations", arguments, results, figure=_draw(rows, lengths))


if __name__ == "__main__":
    main()
