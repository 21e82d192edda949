"""Does orthogonalisation help, and does it make the experts learn different things?

Six tasks share scikit-learn's 8×8 handwritten digits. Each picture is two digits side
by side, and each task asks for one thing about them. Every variant gets the same grid
of learning rates, chosen by validation accuracy on two seeds that are not reported.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from tqdm import tqdm

import stiefax
import stiefax.linen
from benchmarks.common import report
from benchmarks.common.diversity import alignment
from benchmarks.common.runs import Runs
from stiefax import experts

NUM_EXPERTS, NUM_TASKS, WIDTH, BATCH_SIZE = 4, 6, 32, 32
RATES = (0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)
TUNING_SEEDS = (1000, 1001)
SIZES = {"small": 150, "large": 3000}
# The experts' first kernels, (k, 128, 32), are read as one 128×128 matrix.
JOINT = {"*/expert/Dense_0/kernel": stiefax.Layout(columns=(0, 2))}
# `cayley_adam` sizes a whole matrix's step, and Adam each of its 128×128 entries'.
CAYLEY_RATE_RATIO = 128


class Variant(NamedTuple):
    orthogonalization: experts.Orthogonalization = None
    penalty: float = 0.0
    joint_weights: bool = False


VARIANTS = {
    "plain": Variant(),
    "normalised": Variant("normalize"),
    **{
        f"penalty {strength}": Variant(penalty=strength)
        for strength in (0.001, 0.01, 0.1)
    },
    "gram_schmidt": Variant("gram_schmidt"),
    "symmetric": Variant("symmetric"),
    "orthonormal weights": Variant(joint_weights=True),
}


class Data(NamedTuple):
    pictures: np.ndarray
    labels: np.ndarray


def labels_of(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each digit, the larger, the smaller, their distance, and which is larger."""
    tasks = left, right, np.maximum(left, right), np.minimum(left, right)
    return np.stack([*tasks, abs(left - right), np.sign(left - right) + 1], axis=-1)


def splits(seed: int, size: int) -> tuple[Data, Data, Data]:
    """Training, validation and held-out pairs, made from disjoint sets of images."""
    digits, random = load_digits(), np.random.default_rng(seed)
    images = (digits.data / 8 - 0.6).astype(np.float32)
    pools = np.split(np.random.default_rng(0).permutation(len(images)), [1100, 1400])
    made = []
    for pool, count in zip(pools, (size, 1000, 1000), strict=True):
        pairs = random.choice(pool, (count, 2))
        made.append(
            Data(images[pairs].reshape(count, -1), labels_of(*digits.target[pairs].T))
        )
    return made[0], made[1], made[2]


class Expert(nn.Module):
    @nn.compact
    def __call__(self, pictures: Array) -> Array:
        hidden = nn.relu(nn.Dense(WIDTH)(pictures))
        # Outputs start near unit length, so that all variants start at one scale.
        kernel_init = nn.initializers.variance_scaling(4 / WIDTH, "fan_in", "normal")
        return nn.Dense(WIDTH, kernel_init=kernel_init)(hidden)


class Network(nn.Module):
    variant: Variant

    @nn.compact
    def __call__(self, pictures: Array) -> tuple[Array, experts.ExpertOutputs]:
        """Logits (batch, task, class), and the experts' outputs."""
        layer = stiefax.linen.OrthogonalExperts(
            Expert(parent=None),
            NUM_EXPERTS,
            NUM_TASKS,
            self.variant.orthogonalization,
        )
        # The experts run and are orthogonalised once; only the mixing is per task.
        outputs = nn.vmap(
            lambda layer, task: layer.outputs(pictures, task),
            variable_axes={"params": None},
            split_rngs={"params": False},
        )(layer, jnp.arange(NUM_TASKS))
        heads = nn.vmap(
            nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True}
        )
        logits = heads(10)(nn.tanh(WIDTH**0.5 / 2 * outputs.mixed))
        return logits.swapaxes(0, 1), jax.tree.map(lambda leaf: leaf[0], outputs)


def predict(variant: Variant, params: Any, pictures: Any) -> Any:
    return Network(variant).apply(params, pictures)


@functools.partial(jax.jit, static_argnums=(0, 1))
def fit(variant: Variant, steps: int, rate: float, seed: int, data: Data) -> Any:
    init_key, batch_key = jax.random.split(jax.random.key(seed))
    params = Network(variant).init(init_key, data.pictures[:1])
    schedule = optax.cosine_decay_schedule(rate, steps)
    tx = optax.adam(schedule)
    if variant.joint_weights:
        params = stiefax.orthonormalize(params, JOINT)
        cayley = stiefax.cayley_adam(lambda count: CAYLEY_RATE_RATIO * schedule(count))
        tx = stiefax.constrain(cayley, tx, JOINT)

    def loss(params: Any, batch: Array) -> Array:
        logits, outputs = predict(variant, params, data.pictures[batch])
        errors = optax.softmax_cross_entropy_with_integer_labels(
            logits, data.labels[batch]
        )
        return (
            errors.mean()
            + variant.penalty * experts.orthogonality_penalty(outputs.raw).mean()
        )

    def step(carry: tuple[Any, Any], batch: Array) -> tuple[tuple[Any, Any], None]:
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    batches = jax.random.randint(batch_key, (steps, BATCH_SIZE), 0, len(data.labels))
    return jax.lax.scan(step, (params, tx.init(params)), batches)[0][0]


@functools.partial(jax.jit, static_argnums=0)
def evaluate(variant: Variant, params: Any, data: Data) -> dict[str, Array]:
    logits, outputs = predict(variant, params, data.pictures)
    scores = {"accuracy": 100 * jnp.mean(logits.argmax(-1) == data.labels)}
    for moment, vectors in (("before", outputs.raw), ("after", outputs.orthogonalized)):
        scores[f"cosine_{moment}"] = experts.pairwise_cosine(vectors).mean()
        scores[f"rank_{moment}"] = experts.effective_rank(vectors).mean()
        scores[f"cka_{moment}"] = alignment(vectors)
    return scores


def run(
    variant: Variant, size: int, steps: int, rate: float, seed: int
) -> dict[str, float]:
    training, validation, held_out = splits(seed, size)
    params = fit(variant, steps, rate, seed, training)
    scores = evaluate(variant, params, held_out)
    scores["held_out"] = scores.pop("accuracy")
    scores["validation"] = evaluate(variant, params, validation)["accuracy"]
    # As many examples as the other splits have, so that nothing is compiled again.
    sample = Data(*(np.resize(part, (1000, part.shape[1])) for part in training))
    scores["training"] = evaluate(variant, params, sample)["accuracy"]
    return {name: float(value) for name, value in scores.items()}


def study(
    variant: Variant,
    size: int,
    steps: int,
    rates: Sequence[float],
    seeds: int,
    runs: Runs,
) -> dict[str, Any]:
    def scores(rate: float, seed: int) -> dict[str, float]:
        settings = variant, size, steps, rate, seed
        return runs.once(settings, lambda: run(*settings))

    tuning = {
        rate: float(
            np.mean([scores(rate, seed)["validation"] for seed in TUNING_SEEDS])
        )
        for rate in rates
    }
    best = max(tuning, key=tuning.__getitem__)
    found = [scores(best, seed) for seed in range(seeds)]
    return {
        "rate": best,
        "tuning": tuning,
        **{key: [s[key] for s in found] for key in found[0]},
    }


def _print(results: dict[str, dict[str, Any]]) -> None:
    diversity = [
        f"{m}_{when}" for m in ("cosine", "rank", "cka") for when in ("before", "after")
    ]
    for size, variants in results.items():
        print(f"The {size} training set; means with 95% intervals\n")
        plain = np.array(variants["plain"]["held_out"])
        report.print_table(
            ["variant", "rate", "training", "held out", "against plain", *diversity],
            (
                [name, found["rate"]]
                + [
                    report.plus_minus(v, 1)
                    for v in (
                        found["training"],
                        found["held_out"],
                        found["held_out"] - plain,
                    )
                ]
                + [report.plus_minus(found[key]) for key in diversity]
                for name, found in variants.items()
            ),
        )


def _draw(results: dict[str, dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    labels = {
        "held_out": "held-out accuracy against plain, points",
        "cosine_before": "|cosine| of raw outputs",
        "cka_before": "CKA of raw outputs",
    }
    for axes, (key, label) in zip(
        figure.subplots(1, 3, sharey=True), labels.items(), strict=True
    ):
        for offset, (size, variants) in enumerate(results.items()):
            baseline = np.array(variants["plain"][key]) * (key == "held_out")
            means, intervals = zip(
                *(
                    report.mean_and_interval(found[key] - baseline)
                    for found in variants.values()
                ),
                strict=True,
            )
            places = np.arange(len(variants)) + 0.25 * offset
            axes.errorbar(
                means, places, xerr=intervals, fmt="o", label=f"{size} training set"
            )
            axes.set(
                xlabel=label, yticks=range(len(variants)), yticklabels=list(variants)
            )
        axes.grid(alpha=0.3)
    figure.axes[0].invert_yaxis()
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2
    )
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args(argv)
    sizes, names, rates = SIZES, list(VARIANTS), list(RATES)
    if arguments.quick:
        sizes, names, rates = {"small": 150}, ["plain", "gram_schmidt"], [0.01]
        arguments.seeds, arguments.steps = 2, 50
    runs = Runs.of("moore_ablation", arguments.quick)
    results = {
        label: {
            name: study(
                VARIANTS[name], size, arguments.steps, rates, arguments.seeds, runs
            )
            for name in tqdm(names, desc=f"{label} training set")
        }
        for label, size in sizes.items()
    }
    _print(results)
    report.record(
        "moore_ablation",
        arguments,
        results,
        figure=_draw(results),
        packages=["scikit-learn"],
    )


if __name__ == "__main__":
    main()
