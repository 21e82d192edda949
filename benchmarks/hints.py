"""Does each hint that hides something from XLA still pay?

Takes steps on the CPU with every hint, and then without each one. It also compiles the
solver for many leaves, with and without the branch that takes them apart. Run it with
the oldest and the newest JAX, and keep only a hint that gains on both. The record is
named after JAX's version.
"""

import contextlib
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import stiefax
from benchmarks import step
from benchmarks.common import report
from stiefax._base import xla

# Each case, with the hints that serve it: a tree, small matrices, and unit vectors.
CASES = {
    "100*1024x32": ["after_branch", "runtime_index"],
    "55x11x11": ["computed_once"],
    "4096x768x1": ["kept_apart"],
}
# What takes the place of each hint.
PLAIN = {
    "after_branch": xla.in_any_order,
    "runtime_index": jnp.int32,
    "computed_once": lambda value: value,
    "kept_apart": lambda value: value,
}


def measure(case: str, without: str | None, seconds: float) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        jax.clear_caches()
        if without is not None:
            stack.enter_context(mock.patch.object(xla, without, PLAIN[without]))
        row = step.measure(case, "sgd", "small", ["stiefax", "pogo_jit"], seconds, 0)
    ours = row["stiefax"]
    return {
        "case": case,
        "without": without,
        "milliseconds": ours["milliseconds"],
        "over_pogo": row["speedups"]["jit"],
        "scratch": ours["temporaries"],
        "compile_seconds": ours["compile_seconds"],
    }


def solver_seconds(leaves: int, with_branch: bool) -> float:
    """Of a first call, which is nearly all compilation."""
    start, targets = np.random.default_rng(0).standard_normal((2, leaves, 8, 3))

    def loss(points: list[Any]) -> Any:
        return sum(((x - y) ** 2).sum() for x, y in zip(points, targets, strict=True))

    with mock.patch.object(xla, "_FEW_SLICES", 0 if with_branch else leaves):
        jax.clear_caches()
        before = time.perf_counter()
        jax.block_until_ready(stiefax.minimize(loss, list(start)))
        return time.perf_counter() - before


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    arguments = parser.parse_args(argv)
    chosen, seconds = CASES, 0.5
    if arguments.quick:
        chosen, seconds = {"2*8x2": ["runtime_index"]}, 0.01
    rows = [measure(x, hint, seconds) for x in chosen for hint in (None, *chosen[x])]
    report.print_table(list(rows[0]), (list(row.values()) for row in rows))
    results: dict[str, Any] = {"step": rows}
    if not arguments.quick:
        results["solver_seconds"] = {x: solver_seconds(32, x) for x in (True, False)}
        print("The solver, with the branch and without:", results["solver_seconds"])
    report.record(f"hints_jax_{jax.__version__}", arguments, results)


if __name__ == "__main__":
    main()
