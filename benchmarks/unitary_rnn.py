"""A unitary recurrent network on the copying task and on pixel-by-pixel MNIST.

The cell is `stiefax.linen.UnitaryCell`. Every method starts from the same unitary
hidden matrix and tunes its learning rate on a validation split; the free ones let it
leave the manifold, and a control never moves it. The other leaves train with Adam, and
all gradients are clipped.
"""

import argparse
import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure

import stiefax
import stiefax.linen
from benchmarks.common import curves, data, report, timing, training
from benchmarks.common.runs import Runs
from benchmarks.common.training import Budget, Experiment, Method


class Copier(nn.Module):
    """Names a symbol at every step."""

    features: int

    @nn.compact
    def __call__(self, symbols: Array, training: bool) -> Array:
        # A blank is no input, so the state does not grow while it waits.
        inputs = nn.one_hot(symbols - 1, data.SYMBOLS + 1)
        outputs = nn.RNN(stiefax.linen.UnitaryCell(self.features))(inputs)
        return nn.Dense(data.SYMBOLS + 1)(outputs)


class Reader(nn.Module):
    """Names the digit after its last pixel."""

    features: int

    @nn.compact
    def __call__(self, pixels: Array, training: bool) -> Array:
        outputs: Any = nn.RNN(stiefax.linen.UnitaryCell(self.features))(pixels)
        return nn.Dense(10)(outputs[:, -1])


def _adam(schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.adam(lambda count: 0.003 * schedule(count))


def _adam_with_slow_bias(schedule: optax.Schedule) -> optax.GradientTransformation:
    """modReLU's bias acts at each of 784 pixels, so a fast one zeroes the state."""

    def label(path: Any, _: Any) -> str:
        return "slow" if path[-1].key == "bias" and "Cell" in path[0].key else "common"

    slow = optax.adam(lambda count: 0.0001 * schedule(count))
    return optax.partition(
        {"slow": slow, "common": _adam(schedule)},
        functools.partial(jax.tree.map_with_path, label),
    )


def _solved_sgd(schedule: optax.Schedule) -> optax.GradientTransformation:
    """Cayley SGD, with a linear solve in place of the iteration."""
    return optax.chain(
        stiefax.tangent_momentum(0.9),
        optax.scale_by_learning_rate(schedule),
        stiefax.cayley_retraction(method="solve"),
    )


_cayley_sgd = functools.partial(stiefax.cayley_sgd, momentum=0.9)
_sgd = functools.partial(optax.sgd, momentum=0.9)
METHODS = {
    "Cayley SGD": Method(_cayley_sgd, _adam, constrained=True, guess=0.001),
    "free SGD": Method(_sgd, _adam, constrained=False, guess=0.001),
    "Cayley Adam": Method(stiefax.cayley_adam, _adam, constrained=True, guess=0.003),
    "free Adam": Method(optax.adam, _adam, constrained=False, guess=1e-5),
    "frozen": Method(optax.sgd, _adam, constrained=False, guess=0.0),
}
Task = tuple[Experiment, Budget, dict[str, Method]]


def _experiment(name: str, model: nn.Module, splits: data.Splits) -> Experiment:
    def is_kernel(path: str) -> bool:
        return path.endswith("recurrent_kernel")

    return Experiment(name, model, splits, is_kernel, batch_size=32, clip=1.0)


def _copying(arguments: argparse.Namespace) -> Task:
    delay, units, steps = arguments.delay, arguments.copying_units, arguments.steps
    splits = data.copying(delay, 32 * steps, held_out=500)
    name = f"copying, delay {delay}, {units} units, {steps} batches"
    budget = Budget(steps, max(steps // 3, 1), 1, arguments.seeds)
    return _experiment(name, Copier(units), splits), budget, METHODS


def _pixels(arguments: argparse.Namespace) -> Task:
    units, steps = arguments.pixel_units, arguments.pixel_steps
    # Shorter tuning runs favour rates at which the hidden matrix does not move.
    budget = Budget(steps, max(steps // 2, 1), 1, arguments.pixel_seeds)
    experiment = _experiment(
        f"pixels, {units} units", Reader(units), data.pixel_mnist()
    )
    methods = {
        name: method._replace(others=_adam_with_slow_bias, guess=method.guess / 10)
        for name, method in METHODS.items()
    }
    return experiment, budget, methods


def against_solve(
    experiment: Experiment,
    iterated: Method,
    budget: Budget,
    rate: float,
    runs: Runs,
    seconds: float,
) -> dict[str, training.Scores]:
    """Cayley SGD by iteration and by a solve: a short run, and its timings."""
    methods = {"Cayley SGD": iterated, "solve": iterated._replace(kernels=_solved_sgd)}
    found, updates = {}, {}
    for name, method in methods.items():
        learner, curve = training.train(
            experiment,
            name,
            method,
            rate=rate,
            steps=budget.tuning_steps,
            seed=training.TUNING_SEED,
            evaluations=1,
            runs=runs,
        )
        found[name] = curve[-1]
        kernel = learner.params["UnitaryCell_0"]["recurrent_kernel"]
        updates[name] = _update_alone(method.kernels(lambda _: rate), kernel)
    rates = dict.fromkeys(methods, rate)
    whole = training.step_seconds(experiment, methods, rates, seconds)
    alone = timing.interleaved(updates, seconds)
    return {
        name: {**scores, "step_seconds": whole[name], "update_seconds": alone[name]}
        for name, scores in found.items()
    }


def _update_alone(tx: optax.GradientTransformation, kernel: Array) -> Any:
    """A call that updates the hidden matrix for a gradient at the clipping norm."""
    gradient = jax.random.normal(jax.random.key(0), kernel.shape, kernel.dtype)
    inputs = gradient / np.linalg.norm(gradient), tx.init(kernel), kernel
    update = jax.jit(tx.update)
    return lambda: jax.block_until_ready(update(*inputs))


def _draw(results: dict[str, Any], delay: int) -> Figure:
    figure = Figure(figsize=(11, 0.4 + 3.1 * len(results)), layout="constrained")
    grid = figure.subplots(len(results), 3, squeeze=False)
    for (task, found), (score, error, tuning) in zip(
        results.items(), grid, strict=True
    ):
        studies = found["studies"]
        if task == "copying":
            curves.draw_curves(score, studies, "loss", "validation loss")
            baseline = data.memoryless_loss(delay)
            score.axhline(baseline, color="black", linestyle=":", label="no memory")
            tuning.set_yscale("log")
        else:
            curves.draw_curves(score, studies, "accuracy", "validation accuracy, %")
        curves.draw_curves(error, studies, "error", "‖XᴴX − I‖₂")
        curves.draw_tuning(tuning, studies)
        score.set_title(task, loc="left")
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6
    )
    return figure


TASKS = {"copying": _copying, "pixels": _pixels}


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    report.add_counts(
        parser,
        ("--delay", 200, "steps to wait in the copying task"),
        ("--copying-units", 64, "its complex hidden units"),
        ("--steps", 1200, "its training steps; tuning takes a third as many"),
        ("--seeds", 3, "its reported runs of each method"),
        ("--pixel-units", 64, "complex hidden units for MNIST"),
        ("--pixel-steps", 600, "its training steps; tuning takes half as many"),
        ("--pixel-seeds", 1, "its reported runs of each method"),
    )
    arguments = parser.parse_args(argv)
    if arguments.quick:
        arguments.delay = arguments.copying_units = arguments.pixel_units = 4
    runs, results = Runs.of("unitary_rnn", arguments.quick), {}
    for task in arguments.tasks:
        experiment, budget, methods = TASKS[task](arguments)
        if arguments.quick:
            budget, methods = Budget(10, 2, 0, 1), dict(list(methods.items())[:2])
        studies = {
            name: training.study(experiment, name, method, budget, runs)
            for name, method in methods.items()
        }
        rate, seconds = studies["Cayley SGD"]["rate"], 0 if arguments.quick else 3
        solvers = against_solve(
            experiment, methods["Cayley SGD"], budget, rate, runs, seconds
        )
        results[task] = {"studies": studies, "against_solve": solvers}

        curves.print_studies(experiment.name, studies)
        if task == "copying":
            print(f"Loss with no memory: {data.memoryless_loss(arguments.delay):.3g}\n")
        report.print_table(
            ["short run", "loss", "error", "ms for a step", "ms for the update"],
            (
                [name, scores["loss"], scores["error"]]
                + [1e3 * scores[key] for key in ("step_seconds", "update_seconds")]
                for name, scores in solvers.items()
            ),
        )
    figure = _draw(results, arguments.delay)
    report.record("unitary_rnn", arguments, results, figure=figure)


if __name__ == "__main__":
    main()
