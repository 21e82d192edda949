"""Does training on the manifold give more certified accuracy, on Fashion-MNIST?

One small network is kept 1-Lipschitz by our optimisers, by spectral normalisation, by a
penalty, or by orthogonalising inside the forward pass. Each method gets the same search
over rates, on shorter runs, scored by certified accuracy on validation images. The
penalty then searches its weight too. Every certificate is divided by a sound bound on
the trained network's Lipschitz constant. Radii are Euclidean, for pixels from 0 to 1.
"""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

from benchmarks.common import data, report, timing, tuning
from benchmarks.common.runs import Runs
from benchmarks.robust.methods import Method
from stiefax import lipschitz

BATCH = 64
RADII = 0.25, 0.5, 1.0
CURVE = np.linspace(0, 2, 41)
# Each method, with the rate that its search starts from.
GUESSES = {
    "cayley_adam": 0.3,
    "cayley_muon": 0.03,
    "on_manifold(adam)": 0.003,
    "spectral normalisation": 0.003,
    "penalty": 0.003,
    "reparametrised": 0.01,
}
PENALTY = 0.3


@functools.partial(jax.jit, static_argnums=0)
def _start(kind: str, seed: int, images: Any) -> Any:
    params, vectors = Method(kind).start(jax.random.key(seed), images)
    return params, vectors, Method(kind).optimizer(1.0, 1).init(params)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def _step(
    kind: str, penalty: float, rate: float, steps: int, carry: Any, batch: Any
) -> Any:
    method, (params, vectors, state) = Method(kind, penalty), carry

    def loss(params: Any) -> Any:
        used, new_vectors = method.used(params, vectors)
        logits: Any = method.network.apply({"params": used}, batch.inputs)[0]
        losses = lipschitz.margin_loss(logits, batch.labels)
        return losses.mean() + method.regularizer(params), new_vectors

    gradients, vectors = jax.grad(loss, has_aux=True)(params)
    updates, state = method.optimizer(rate, steps).update(gradients, state, params)
    return optax.apply_updates(params, updates), vectors, state


@functools.partial(jax.jit, static_argnums=0)
def _radii(kind: str, params: Any, vectors: Any, examples: data.Examples) -> Any:
    used, _ = Method(kind).used(params, vectors)
    logits, head = Method(kind).network.apply({"params": used}, examples.inputs)
    return lipschitz.certified_radius(logits, examples.labels, head), used  # type: ignore[arg-type]


def train(
    splits: data.Splits, method: Method, rate: float, steps: int, seed: int
) -> dict[str, Any]:
    """Seed 0 tunes, and is scored on validation images. The others get the test set."""
    random, training = np.random.default_rng(seed), splits.training
    carry = _start(method.kind, seed, training.inputs[:1])
    for _ in range(steps):
        batch = training.take(random.integers(len(training.labels), size=BATCH))
        carry = _step(*method, rate, steps, carry, batch)
    examples = splits.test if seed else splits.validation
    radii, used = _radii(method.kind, *carry[:2], examples)
    bound = method.bound(used, carry[1])
    shares = [100 * np.mean(np.asarray(radii) / bound > radius) for radius in CURVE]
    return {"curve": np.array(shares), "bound": bound}


def _at(run: dict[str, Any], radius: float) -> float:
    return float(np.interp(radius, CURVE, run["curve"]))


def contest(
    splits: data.Splits, kind: str, arguments: argparse.Namespace
) -> dict[str, Any]:
    runs, reach = Runs.of("certified", arguments.quick), int(not arguments.quick)

    def run(penalty: float, *settings: Any) -> dict[str, Any]:
        method = Method(kind, penalty)
        print(kind, penalty, *settings, flush=True)
        return runs.once(
            (method, *settings), functools.partial(train, splits, method, *settings)
        )

    def error(penalty: float, rate: float) -> float:
        return 100 - _at(run(penalty, rate, arguments.tuning_steps, 0), RADII[1])

    penalty = PENALTY * (kind == "penalty")
    rate, rates = tuning.search(lambda rate: error(penalty, rate), GUESSES[kind], reach)
    penalties: dict[float, float] = {}
    if kind == "penalty":
        penalty, penalties = tuning.search(
            lambda each: error(each, rate), PENALTY, reach
        )
    seeds = [run(penalty, rate, arguments.steps, 1 + i) for i in range(arguments.seeds)]
    return {
        "rate": rate,
        "penalty": penalty,
        "validation_error_by_rate": rates,
        "validation_error_by_penalty": penalties,
        "accuracy": {
            radius: [_at(each, radius) for each in seeds] for radius in (0, *RADII)
        },
        "curve": np.mean([each["curve"] for each in seeds], axis=0).tolist(),
        "bound": max(each["bound"] for each in seeds),
    }


def add_costs(splits: data.Splits, results: dict[str, Any], seconds: float) -> None:
    """A step's time, and the memory that its compiled program needs at its peak.

    A longer step costs our optimisers more, so the rate is the schedule's mean.
    """
    batch = jax.device_put(splits.training.take(np.arange(BATCH)))
    carries = {kind: _start(kind, 0, batch.inputs[:1]) for kind in results}

    def arguments(kind: str) -> tuple[Any, ...]:
        row = results[kind]
        return kind, row["penalty"], row["rate"] / 2, 10**6, carries[kind], batch

    def advance(kind: str) -> None:
        carries[kind] = jax.block_until_ready(_step(*arguments(kind)))

    times = timing.interleaved(
        {x: functools.partial(advance, x) for x in results}, seconds
    )
    for kind, row in results.items():
        memory: Any = _step.lower(*arguments(kind)).compile().memory_analysis()
        held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        made = memory.output_size_in_bytes - memory.alias_size_in_bytes
        row |= {"milliseconds": 1e3 * times[kind], "megabytes": (held + made) / 1e6}


def _draw(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for kind, row in results.items():
        axes.plot(CURVE, row["curve"], label=kind)
    axes.set(xlabel="radius", ylabel="certified test accuracy, %")
    axes.legend()
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--data", type=Path, default=data.FASHION_FOLDER)
    report.add_counts(
        parser,
        ("--steps", 1200, "of a reported run"),
        ("--tuning-steps", 400, "of a tuning run"),
        ("--seeds", 3, "for the reported figures"),
    )
    arguments = parser.parse_args(argv)
    kinds = list(GUESSES)
    if arguments.quick:
        vars(arguments).update(steps=20, tuning_steps=20, seeds=1)
        kinds = kinds[:1] + kinds[3:]
    splits = data.fashion_mnist(arguments.data, standardize=False)
    results = {kind: contest(splits, kind, arguments) for kind in kinds}
    add_costs(splits, results, 0 if arguments.quick else 1)
    keys = "bound", "milliseconds", "megabytes"
    report.print_table(
        ["method", "rate", "clean", *(f"radius {radius}" for radius in RADII), *keys],
        (
            [
                kind,
                row["rate"],
                *(report.plus_minus(x, 1) for x in row["accuracy"].values()),
            ]
            + [row[key] for key in keys]
            for kind, row in results.items()
        ),
    )
    report.record("certified", arguments, results, figure=_draw(results))


if __name__ == "__main__":
    main()
