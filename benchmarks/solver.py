"""How does `minimize` compare with pymanopt's conjugate gradient and trust regions?

All three get the same jitted loss and start, in float64. pymanopt stops at its default
tolerance. We are timed with our default arguments, and with that tolerance. pymanopt's
loops run in Python; ours is called plainly, without `jit`, and its first call, which
compiles, is timed too. It also measures the cost of many leaves, and what a
preconditioner saves.
"""

import functools
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pymanopt
import scipy.linalg
from jax import Array
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

import stiefax
from benchmarks.common import report, timing

MOST_STEPS = 20_000
PEERS = {
    "conjugate gradient": pymanopt.optimizers.ConjugateGradient,
    "trust regions": pymanopt.optimizers.TrustRegions,
}


class Problem(NamedTuple):
    loss: Callable[[Array], Array]
    start: np.ndarray


def problems(quick: bool) -> dict[str, Problem]:
    random = np.random.default_rng(0)

    def orthonormal(*shape: int) -> np.ndarray:
        return np.linalg.qr(random.standard_normal(shape))[0]

    def eigenvectors(values: np.ndarray) -> Problem:
        basis = orthonormal(len(values), len(values))
        matrix, weights = jnp.asarray((basis * values) @ basis.T), jnp.arange(1, 6) / 5
        return Problem(
            lambda x: -jnp.sum(x * (matrix @ x) * weights), orthonormal(len(values), 5)
        )

    left, right = random.standard_normal((120, 60)), random.standard_normal((120, 8))
    found = {
        "Procrustes, 60×8": Problem(
            lambda x: jnp.mean((left @ x - right) ** 2), orthonormal(60, 8)
        )
    }
    if quick:
        return found
    basis = orthonormal(20, 20)
    matrices = (basis * random.standard_normal((10, 1, 20))) @ basis.T
    shared = random.standard_normal((500, 4)) * [2, 1.5, 1, 0.7]
    first, second = (
        np.linalg.qr(shared @ orthonormal(40, 4).T + random.standard_normal((500, 40)))[
            0
        ]
        for _ in range(2)
    )
    cross = first.T @ second
    return found | {
        "joint diagonalisation, 20×20": Problem(
            lambda x: jnp.sum((x.T @ matrices @ x * (1 - np.eye(20))) ** 2) / 10,
            orthonormal(20, 20),
        ),
        "CCA, two of 40×4": Problem(
            lambda x: -jnp.diag(x[0].T @ cross @ x[1]) @ jnp.arange(4.0, 0, -1),
            orthonormal(2, 40, 4),
        ),
        "eigenvectors, 200×5": eigenvectors(np.linspace(0, 1, 200)),
        "spectrum 1 to 1000, 200×5": eigenvectors(-np.geomspace(1, 1000, 200)),
        "eigenvectors, 2000×5": eigenvectors(np.geomspace(1, 1e-3, 2000)),
    }


def ours(
    problem: Problem, tolerance: float
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A call that solves the problem, and a record of one solve."""

    def solve(tolerance: float | None = tolerance, steps: int = MOST_STEPS) -> Any:
        found = stiefax.minimize(*problem, tolerance=tolerance, max_steps=steps)
        return jax.block_until_ready(found)

    # An earlier problem of the same form would have compiled the solver already.
    jax.clear_caches()
    before, found = time.perf_counter(), solve()
    first_call = time.perf_counter() - before
    default = solve(None)
    curve = []
    for steps in np.unique(np.geomspace(1, found.steps, 6).round().astype(int)):
        before = time.perf_counter()
        norm = float(solve(steps=int(steps)).gradient_norm)
        curve.append((time.perf_counter() - before, norm))
    return solve, {
        "first_call": first_call,
        "default_tolerance": {
            "steps": int(default.steps),
            "calls": int(default.evaluations),
            "converged": bool(default.converged),
        },
        "calls": int(found.evaluations),
        "value": float(found.value),
        "gradient_norm": float(found.gradient_norm),
        "curve": curve,
    }


def peer(
    name: str, problem: Problem, tolerance: float
) -> tuple[Callable[[], Any], dict[str, Any]]:
    """Likewise. `calls` counts values, gradients and Hessian products."""
    *batch, rows, columns = problem.start.shape
    manifold = pymanopt.manifolds.Stiefel(rows, columns, k=math.prod(batch))
    gradient = jax.grad(problem.loss)
    functions = {
        "cost": jax.jit(problem.loss),
        "euclidean_gradient": jax.jit(gradient),
        "euclidean_hessian": jax.jit(lambda x, v: jax.jvp(gradient, (x,), (v,))[1]),
    }
    log: list[tuple[str, float, Any]] = []

    def wrap(kind: str) -> Any:
        def call(*arguments: Any) -> np.ndarray:
            result = np.asarray(functions[kind](*arguments))
            log.append((kind, time.perf_counter(), (arguments[0], result)))
            return result

        # pymanopt reads the number of arguments from the signature.
        unary = kind != "euclidean_hessian"
        return pymanopt.function.numpy(manifold)(
            (lambda x: call(x)) if unary else (lambda x, v: call(x, v))
        )

    posed = pymanopt.Problem(manifold, **{kind: wrap(kind) for kind in functions})
    optimizer = PEERS[name](
        min_gradient_norm=tolerance,
        max_iterations=MOST_STEPS,
        max_cost_evaluations=10**9,
        min_step_size=1e-16,
        verbosity=0,
    )

    def solve() -> Any:
        log.clear()
        return optimizer.run(posed, initial_point=problem.start.copy())

    for kind, function in functions.items():
        function(*[problem.start] * (1 + (kind == "euclidean_hessian")))
    before, found = time.perf_counter(), solve()
    seconds = time.perf_counter() - before
    curve = [
        (at - before, np.linalg.norm(manifold.projection(*pair)))
        for kind, at, pair in log
        if kind == "euclidean_gradient"
    ]
    kept = np.unique(np.geomspace(1, len(curve), 30).round().astype(int)) - 1
    return solve, {
        "calls": len(log),
        "seconds": seconds,
        "value": float(found.cost),
        "gradient_norm": float(found.gradient_norm),
        "curve": [curve[index] for index in kept],
    }


def compare(problem: Problem, tolerance: float, seconds: float) -> dict[str, Any]:
    solvers: dict[str, Any] = {"stiefax": ours(problem, tolerance)}
    solvers |= {name: peer(name, problem, tolerance) for name in PEERS}
    # A solve of several seconds is timed well enough by the one run that it has had.
    times = {name: each[1].get("seconds", 0) for name, each in solvers.items()}
    quick = {name: each[0] for name, each in solvers.items() if times[name] < 3}
    quick["default"] = functools.partial(solvers["stiefax"][0], None)
    times |= timing.interleaved(quick, seconds)
    row = {name: each[1] | {"seconds": times[name]} for name, each in solvers.items()}
    return row | {
        "default_seconds": times["default"],
        "speedup_with_defaults": min(times[name] for name in PEERS) / times["default"],
        "speedup": min(times[name] for name in PEERS) / times["stiefax"],
        "speedup_with_compilation": min(times[name] for name in PEERS)
        / row["stiefax"]["first_call"],
        "evaluations_per_call": row["stiefax"]["calls"]
        / row["conjugate gradient"]["calls"],
    }


def laplacian(size: int) -> dict[str, Any]:
    """Evaluations for the four lowest modes, with and without the inverse matrix."""
    matrix = scipy.linalg.toeplitz([2.0, -1.0] + [0.0] * (size - 2))
    inverse, optimum = np.linalg.inv(matrix), np.linalg.eigvalsh(matrix)[:4].sum()
    start = np.random.default_rng(0).standard_normal((size, 4))

    def solve(preconditioner: Any) -> dict[str, Any]:
        found = stiefax.minimize(
            lambda x: jnp.sum(x * (matrix @ x)),
            start,
            max_steps=MOST_STEPS,
            preconditioner=preconditioner,
        )
        return {
            "evaluations": int(found.evaluations),
            "converged": bool(found.converged),
            "relative_gap": float(found.value / optimum - 1),
        }

    return {"plain": solve(None), "preconditioned": solve(lambda _, g: inverse @ g)}


# It runs in a process of its own, whose peak of memory Linux reports.
_MANY_LEAVES = """
import json, pathlib, re, sys, time, numpy as np, stiefax
start, targets = np.random.default_rng(0).standard_normal((2, int(sys.argv[1]), 8, 3))
loss = lambda leaves: sum(((x - y) ** 2).sum() for x, y in zip(leaves, targets))
before = time.perf_counter()
assert stiefax.minimize(loss, list(start)).converged
seconds = time.perf_counter() - before
peak = re.findall(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[0]
print(json.dumps({"seconds": seconds, "gigabytes": int(peak) * 1024 / 1e9}))
"""


def many_leaves(count: int) -> dict[str, Any]:
    """The first call's time and the process's memory, for this many small leaves."""
    command = [sys.executable, "-c", _MANY_LEAVES, str(count)]
    return json.loads(subprocess.check_output(command))


def kernels() -> int:
    """How many kernels a 60×5 eigenproblem compiles, in float32."""

    def solve(start: Array, matrix: Array) -> Any:
        return stiefax.minimize(lambda x: -jnp.sum(x * (matrix @ x)), start)

    shapes = (jax.ShapeDtypeStruct(x, "float32") for x in ((60, 5), (60, 60)))
    with jax.enable_x64(False):
        return str(jax.jit(solve).lower(*shapes).compile().as_text()).count(" fusion(")


def draw(rows: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, (title, row) in zip(
        figure.subplots(2, 3).flat, rows.items(), strict=False
    ):
        for name in ("stiefax", *PEERS):
            axes.loglog(*np.transpose(row[name]["curve"]), marker=".", label=name)
        axes.set(title=title, xlabel="seconds of a second call", ylabel="gradient norm")
    figure.axes[0].legend()
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--tolerance", type=float, default=1e-6)
    arguments = parser.parse_args(argv)
    rows = {}
    # NumPy's idle threads would spin through the jitted calls.
    with jax.enable_x64(), threadpool_limits(1, "blas"):
        for title, problem in problems(arguments.quick).items():
            print(title, flush=True)
            rows[title] = compare(
                problem, arguments.tolerance, 0 if arguments.quick else 1
            )
        extras: dict[str, Any] = (
            {} if arguments.quick else {"laplacian": laplacian(1000)}
        )
    extras |= {} if arguments.quick else {"80 leaves": many_leaves(80)}
    extras["kernels"] = kernels()
    print(extras)
    keys = "calls", "seconds", "first_call", "value", "gradient_norm"
    report.print_table(
        ["problem", "solver", *keys],
        (
            [title, name, *map(row[name].get, keys)]
            for title, row in rows.items()
            for name in ("stiefax", *PEERS)
        ),
    )
    means = {
        key: statistics.geometric_mean(row[key] for row in rows.values())
        for key in (
            "speedup_with_defaults",
            "speedup",
            "speedup_with_compilation",
            "evaluations_per_call",
        )
    }
    report.print_table(list(means), [list(means.values())])
    results = {"means": means, "rows": rows, **extras}
    report.record(
        "solver", arguments, results, figure=draw(rows), packages=["pymanopt"]
    )


if __name__ == "__main__":
    main()
