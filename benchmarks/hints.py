"""Does each hint that hides something from XLA still pay?

Steps a tree on the CPU with every hint, and then without each one. Run it with the
oldest and the newest JAX, and remove a hint that gains on neither. The record is named
after JAX's version.
"""

import contextlib
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks import step
from benchmarks.common import cases, report
from stiefax._base import xla

# What takes the place of each hint.
PLAIN = {
    "after_branch": xla.in_any_order,
    "runtime_index": jnp.int32,
    "computed_once": lambda value: value,
}


def measure(case: str, without: str | None, seconds: float) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        jax.clear_caches()
        if without is not None:
            stack.enter_context(mock.patch.object(xla, without, PLAIN[without]))
        row = step.measure(case, "sgd", "small", ["stiefax", "pogo_jit"], seconds, 0)
    ours = row["stiefax"]
    return {
        "without": without,
        "over_pogo": row["speedups"]["jit"],
        "scratch": ours["temporaries"],
        "compile_seconds": ours["compile_seconds"],
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--case", type=cases.checked, default="100*1024x32")
    arguments = parser.parse_args(argv)
    case, seconds = ("2*8x2", 0.01) if arguments.quick else (arguments.case, 1.0)
    rows = [measure(case, hint, seconds) for hint in (None, *PLAIN)]
    report.print_table(list(rows[0]), (list(row.values()) for row in rows))
    report.record(f"hints_jax_{jax.__version__}", arguments, rows)


if __name__ == "__main__":
    main()
