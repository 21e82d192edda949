"""What does a step cost in a run that does not wait for each one?

A training loop sends steps ahead of the device. But a GPU's host waits at each test of
a loop, which a benchmark that waits after every step anyway cannot show.
"""

import time
from collections.abc import Sequence

import jax
import numpy as np

from benchmarks import step
from benchmarks.common import cases, contenders, report


def milliseconds(name: str, case: str, steps: int) -> dict[str, float]:
    random, shapes = np.random.default_rng(0), cases.shapes_of(case)
    params = jax.device_put([step.random_point(shape, random) for shape in shapes])
    gradients = jax.device_put([step.unit_gradient(shape, random) for shape in shapes])
    # With this momentum, a constant gradient leads to short steps of one length.
    init, advance = contenders.jax_step(name, "sgd", step.REGIMES["small"] / 2, 0.5)
    advance = jax.jit(advance, donate_argnums=(0, 1))
    params, state = jax.block_until_ready(advance(params, init(params), gradients))
    found = {}
    for label, waits in (("waiting", True), ("not waiting", False)):
        start = time.perf_counter()
        for _ in range(steps):
            params, state = advance(params, state, gradients)
            if waits:
                params[-1].block_until_ready()
        jax.block_until_ready(params)
        found[label] = 1e3 * (time.perf_counter() - start) / steps
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--case", type=cases.checked, default="24*1024x1024")
    report.add_counts(parser, ("--steps", 100, "of each run"))
    arguments = parser.parse_args(argv)
    case = "2*8x4" if arguments.quick else arguments.case
    rows = {
        name: milliseconds(name, case, arguments.steps)
        for name in ("stiefax", "pogo_jit")
    }
    report.print_table(
        ["milliseconds", "waiting", "not waiting"],
        ([name, *row.values()] for name, row in rows.items()),
    )
    report.record("unblocked", arguments, rows)


if __name__ == "__main__":
    main()
