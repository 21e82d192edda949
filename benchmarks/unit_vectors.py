"""What does a step of unit vectors cost, beside five lines written by hand?

By hand, the gradient is projected, Adam takes its step, and each vector is divided by
its length. The record is named after JAX's version.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import stiefax
from benchmarks.common import contenders, report, timing

ADAM = optax.adam(1e-3)


def by_hand(axis: int, params: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
    (point,), (gradient,) = params, gradients
    gradient -= point * jnp.sum(point * gradient, axis, keepdims=True)
    steps, state = ADAM.update([gradient], state, params)
    moved = point + jax.tree.leaves(steps)[0]
    return [moved / jnp.linalg.norm(moved, axis=axis, keepdims=True)], state


def measure(layout: str, count: int, length: int, seconds: float) -> list[Any]:
    axis = int(layout == "unit_rows")
    shape = (count, length) if axis else (length, count)
    point, gradient = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    point /= np.linalg.norm(point, axis=axis, keepdims=True)
    ours = {
        "on_manifold(adam)": stiefax.on_manifold(ADAM, mask=layout),
        "cayley_adam": stiefax.constrain(stiefax.cayley_adam(0.03), ADAM, layout),
    }
    steps: dict[str, Any] = {"by hand": (ADAM.init, functools.partial(by_hand, axis))}
    steps |= {name: (tx.init, contenders.stepper(tx)) for name, tx in ours.items()}
    running = {
        name: contenders.JaxContender(init, step, [point])
        for name, (init, step) in steps.items()
    }
    gradients = [jnp.asarray(gradient)]
    times = timing.interleaved(
        {name: functools.partial(x.step, gradients) for name, x in running.items()},
        seconds,
    )
    return [
        {
            "layout": layout,
            "method": name,
            "milliseconds": 1e3 * times[name],
            "over by hand": times[name] / times["by hand"],
            "scratch": each.temporary_bytes / point.nbytes,
        }
        for name, each in running.items()
    ]


def main(argv: Sequence[str] | None = None) -> None:
    arguments = report.parser(__doc__).parse_args(argv)
    sizes = (16, 8, 0.01) if arguments.quick else (8192, 768, 1.0)
    rows = [row for x in ("unit_rows", "unit_columns") for row in measure(x, *sizes)]
    report.print_table(list(rows[0]), (list(row.values()) for row in rows))
    report.record(f"unit_vectors_jax_{jax.__version__}", arguments, rows)


if __name__ == "__main__":
    main()
