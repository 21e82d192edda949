"""A small wide residual network on Fashion-MNIST, with orthonormal kernels or free.

Every method starts from the same orthonormal kernels and tunes their learning rate on
a validation split. Batch norm and the classifier train with SGD or Adam at a fixed
rate. Free SGD has the usual weight decay, which orthonormal kernels cannot use.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import flax.linen as nn
import optax
from jax import Array
from matplotlib.figure import Figure

import stiefax
from benchmarks.common import curves, data, report, training
from benchmarks.common.runs import Runs
from benchmarks.common.training import Budget, Experiment, Method

Convolution = functools.partial(
    nn.Conv, use_bias=False, kernel_init=stiefax.initializers.orthogonal("conv")
)


class WideResNet(nn.Module):
    """WRN-(6·blocks + 4)-widen of Zagoruyko and Komodakis, with a stem of stride 2."""

    blocks: int
    widen: int

    @nn.compact
    def __call__(self, images: Array, training: bool) -> Array:
        def activate(features: Array) -> Array:
            return nn.relu(nn.BatchNorm(not training, momentum=0.9)(features))

        features = Convolution(16, (3, 3), strides=2)(images)
        for stage in range(3):
            width = 16 * self.widen * 2**stage
            for block in range(self.blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                hidden = activate(features)
                if features.shape[-1] != width:
                    features = Convolution(width, (1, 1), stride)(hidden)
                hidden = activate(Convolution(width, (3, 3), stride)(hidden))
                features = features + Convolution(width, (3, 3))(hidden)
        return nn.Dense(10)(activate(features).mean(axis=(1, 2)))


def _sgd(schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.sgd(lambda count: 0.1 * schedule(count), momentum=0.9)


def _adam(schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.adam(lambda count: 0.01 * schedule(count))


def _sgd_with_decay(schedule: optax.Schedule) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(schedule, 0.9))


_cayley_sgd = functools.partial(stiefax.cayley_sgd, momentum=0.9)
METHODS = {
    "Cayley SGD": Method(_cayley_sgd, _sgd, constrained=True, guess=0.1),
    "free SGD": Method(_sgd_with_decay, _sgd, constrained=False, guess=0.1),
    "Cayley Adam": Method(stiefax.cayley_adam, _adam, constrained=True, guess=0.3),
    "free Adam": Method(optax.adam, _adam, constrained=False, guess=0.003),
}


def _draw(studies: curves.Studies) -> Figure:
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    accuracy, error, tuning = figure.subplots(1, 3)
    curves.draw_curves(accuracy, studies, "accuracy", "validation accuracy, %")
    curves.draw_curves(error, studies, "error", "largest ‖XᵀX − I‖₂")
    curves.draw_tuning(tuning, studies)
    figure.legend(
        *accuracy.get_legend_handles_labels(), loc="outside upper center", ncols=4
    )
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        default=data.FASHION_FOLDER,
        help="the folder of the .gz files",
    )
    report.add_counts(
        parser,
        ("--blocks", 1, "residual blocks in each of the three stages"),
        ("--widen", 1, "the stages have 16, 32 and 64 channels, times this"),
        ("--batch-size", 64, "images in a step"),
        ("--steps", 3000, "steps of a reported run"),
        ("--tuning-steps", 600, "steps of a tuning run"),
        ("--seeds", 3, "reported runs of each method"),
    )
    arguments = parser.parse_args(argv)
    splits = data.fashion_mnist(arguments.data)
    budget = Budget(arguments.steps, arguments.tuning_steps, 2, arguments.seeds)
    methods = METHODS
    if arguments.quick:
        splits = data.Splits(*(part.take(slice(250)) for part in splits))
        budget, methods = Budget(10, 2, 0, 1), dict(list(METHODS.items())[:2])

    model = WideResNet(arguments.blocks, arguments.widen)
    experiment = Experiment(
        f"{arguments.data}, {arguments.blocks} blocks, widened by {arguments.widen}",
        model,
        splits,
        is_kernel=lambda path: path.startswith("Conv_"),
        batch_size=arguments.batch_size,
    )
    runs = Runs.of("cnn", arguments.quick)
    studies = {
        name: training.study(experiment, name, method, budget, runs)
        for name, method in methods.items()
    }
    curves.print_studies("Fashion-MNIST", studies)

    rates = {name: found["rate"] for name, found in studies.items()}
    seconds = training.step_seconds(
        experiment, methods, rates, 0 if arguments.quick else 10
    )
    report.print_table(
        ["method", "ms for a training step", "added by the constraint"],
        (
            [
                name,
                1e3 * time,
                f"{time / seconds[name.replace('Cayley', 'free')] - 1:.1%}",
            ]
            for name, time in seconds.items()
        ),
    )
    results = {"studies": studies, "step_seconds": seconds}
    report.record("cnn", arguments, results, figure=_draw(studies))


if __name__ == "__main__":
    main()
