"""How much longer is a whole training step with stiefax than with `optax.adam`?

The models are those of the `cnn` and `transformer` benchmarks, with every convolution
or hidden matrix constrained. A step is the gradient on one batch and the update, under
one `jit`. The batch is random, since its values do not change the time. Each optimiser
runs at the rate from which those benchmarks start their search.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import optax
from jax import Array

import stiefax
from benchmarks.characters.model import CONTEXT, Transformer
from benchmarks.cnn import WideResNet
from benchmarks.common import report, timing
from benchmarks.common.contenders import stepper

CONSTRAINED = {
    "cayley_sgd": stiefax.cayley_sgd(0.1, 0.9),
    "cayley_adam": stiefax.cayley_adam(0.3),
    "cayley_muon": stiefax.cayley_muon(0.05),
}


class Model(NamedTuple):
    params: Any
    mask: dict[str, Any]
    # Of the parameters, and a key that draws the batch.
    loss: Callable[[Any, Array], Array]


def _cross_entropy(logits: Any, key: Array) -> Array:
    labels = jax.random.randint(key, logits.shape[:-1], 0, logits.shape[-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def cnn(batch: int, widen: int) -> Model:
    network, key = WideResNet(1, widen), jax.random.key(0)
    images = jax.random.normal(key, (batch, 28, 28, 1))
    variables = jax.jit(network.init, static_argnums=2)(key, images, False)

    def loss(params: Any, key: Array) -> Array:
        logits, _ = network.apply(
            {**variables, "params": params}, images, True, mutable=["batch_stats"]
        )
        return _cross_entropy(logits, key)

    return Model(variables["params"], {"Conv_*/kernel": "conv"}, loss)


def transformer(batch: int, width: int) -> Model:
    network, key = Transformer(width), jax.random.key(0)
    tokens = jax.random.randint(key, (batch, CONTEXT), 0, 26)

    def loss(params: Any, key: Array) -> Array:
        return _cross_entropy(network.apply({"params": params}, tokens), key)

    params = jax.jit(network.init)(key, tokens)["params"]
    return Model(params, {"layer_*/kernel": True}, loss)


def _training(model: Model, tx: optax.GradientTransformation) -> Callable[[], None]:
    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry: Any) -> Any:
        params, state, key = carry
        key, batch = jax.random.split(key)
        return *stepper(tx)(params, state, jax.grad(model.loss)(params, batch)), key

    params = jax.tree.map(
        jax.numpy.copy, stiefax.orthonormalize(model.params, model.mask)
    )
    carry = params, tx.init(params), jax.random.key(1)

    def call() -> None:
        nonlocal carry
        carry = jax.block_until_ready(step(carry))

    return call


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    report.add_counts(
        parser,
        ("--images", 128, "in a batch of the CNN"),
        ("--widen", 1, "the CNN's widening factor"),
        ("--windows", 64, "in a batch of the transformer"),
        ("--width", 64, "of the transformer"),
        ("--seconds", 5, "to time each optimiser"),
    )
    arguments = parser.parse_args(argv)
    builders = {
        "transformer": functools.partial(
            transformer, arguments.windows, arguments.width
        ),
        "cnn": functools.partial(cnn, arguments.images, arguments.widen),
    }
    names = list(CONSTRAINED)
    if arguments.quick:
        builders = {"transformer": functools.partial(transformer, 2, 16)}
        names, arguments.seconds = names[:1], 0.01

    rows = []
    for label, build in builders.items():
        model, adam = build(), optax.adam(1e-3)
        calls = {"optax.adam": _training(model, adam)}
        for name in names:
            tx = stiefax.constrain(CONSTRAINED[name], adam, model.mask)
            calls[name] = _training(model, tx)
        times = timing.interleaved(calls, arguments.seconds)
        added = {
            f"{name} adds": times[name] / times["optax.adam"] - 1 for name in names
        }
        rows.append(
            {"model": label, "optax.adam, ms": 1e3 * times["optax.adam"], **added}
        )
    report.print_table(list(rows[0]), (list(row.values()) for row in rows))
    report.record("overhead", arguments, rows)


if __name__ == "__main__":
    main()
