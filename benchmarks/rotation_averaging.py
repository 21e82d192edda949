"""What does a sparse preconditioner save in averaging rotations on a graph?

The graph is a robot's path through the rows of a square grid, with a measurement from
each pose to the next, and to a tenth of the poses in the row before. The start chains
the path's noisy measurements. The preconditioner solves with the graph's Laplacian, as
in SE-Sync (Rosen and others, arXiv 1612.07386). Times are of a second call, in float64.
"""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from scipy.spatial.transform import Rotation

import stiefax
from benchmarks.common import report

# The deviation of each measured angle, in radians.
NOISE = 0.01


def compare(side: int) -> dict[str, Any]:
    random, count = np.random.default_rng(0), side**2
    poses = np.arange(count)
    # The path turns round at the end of each row.
    closing = random.permutation(poses[side:])[: count // 10]
    first = np.concatenate([poses[:-1], 2 * side * (closing // side) - 1 - closing])
    second = np.concatenate([poses[1:], closing])
    truth = Rotation.random(count, random).as_matrix()
    noise = Rotation.from_rotvec(NOISE * random.standard_normal((len(first), 3)))
    measured = truth[first].mT @ truth[second] @ noise.as_matrix()
    start = np.stack(
        list(itertools.accumulate(measured[: count - 1], np.matmul, initial=truth[0]))
    )

    graph = scipy.sparse.coo_array(
        (np.ones(len(first)), (first, second)), (count, count)
    )
    laplacian = scipy.sparse.csgraph.laplacian(graph + graph.T)
    factors = scipy.sparse.linalg.splu(
        (laplacian + scipy.sparse.eye(count) / count).tocsc()
    )

    def by_laplacian(turns: Any) -> np.ndarray:
        return factors.solve(np.asarray(turns).reshape(count, 9)).reshape(turns.shape)

    def preconditioner(rotations: Array, gradient: Array) -> Array:
        turns = gradient @ rotations.mT
        return jax.pure_callback(by_laplacian, turns, turns) @ rotations

    def solve(preconditioner: Any) -> dict[str, Any]:
        for steps in (0, 20_000):
            before = time.perf_counter()
            found = stiefax.minimize(
                lambda x: jnp.sum((x[first] @ measured - x[second]) ** 2),
                start,
                stiefax.Layout(batch=0, determinant=1),
                preconditioner=preconditioner,
                max_steps=steps,
            )
            jax.block_until_ready(found)
        return {
            "seconds": time.perf_counter() - before,
            "status": stiefax.Status(int(found.status)).name,
            "loss": float(found.value),
            "evaluations": int(found.evaluations),
        }

    return {"plain": solve(None), "preconditioned": solve(preconditioner)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    report.add_counts(parser, ("--side", 50, "the grid has its square of rotations"))
    arguments = parser.parse_args(argv)
    # A callback runs on another thread, which a context manager would not reach.
    jax.config.update("jax_enable_x64", True)
    rows = compare(4 if arguments.quick else arguments.side)
    report.print_table(
        ["", *rows["plain"]], ([name, *row.values()] for name, row in rows.items())
    )
    report.record("rotation_averaging", arguments, rows)


if __name__ == "__main__":
    main()
