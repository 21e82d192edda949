"""Does `minimize` end at the minimum, and whenever pymanopt's trust regions do?

Solves eigenvalue, SVD, Procrustes and joint-diagonalisation problems whose solutions
are known, and others with uncentred data, with stacks of square matrices, or with a
start where the Hessian is zero. The dtype and the start vary, and every solve has the
default arguments. pymanopt gets each factorisation in float64, from the random start
with the solution's determinant.

A result is right if its loss and its distance from the solution are within rounding,
and it is less than half as far from the solution as the problem's planted saddle. One
that fails only the last test is false if the dtype could have told, as it has risen
half-way to a saddle beyond the solver's allowance for rounding. Otherwise the problem
is too stiff for the dtype, and the result is counted apart, as unresolved.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import stiefax
from benchmarks import solver_problems
from benchmarks.common import report
from benchmarks.solver_problems import Leaves, Problem, polar

# The solver allows itself about eight roundings. A result may be wrong by more, since
# the loss is measured afresh.
SOLVERS_ROUNDINGS, ROUNDINGS = 8, 64


def families(seeds: int) -> dict[str, Iterator[tuple[str, Problem]]]:
    def drawn(family: Any) -> Iterator[tuple[str, Problem]]:
        return itertools.chain(*map(family, range(seeds)))

    return {
        "factorisations": itertools.chain(
            drawn(solver_problems.factorisations),
            solver_problems.principal_components(),
        ),
        "spans": solver_problems.spans(),
        "uncentred": drawn(solver_problems.uncentred),
        "stacks": drawn(solver_problems.stacks),
        "flat starts": drawn(solver_problems.flat_starts),
    }


def _feasible(problem: Problem, leaves: Sequence[Any]) -> Leaves:
    pairs = zip(leaves, problem.mask or [True] * len(leaves), strict=True)
    return [polar(x) if layout else np.asarray(x, float) for x, layout in pairs]


def starts(problem: Problem, random: np.random.Generator) -> dict[str, Leaves]:
    shapes = [leaf.shape for leaf in problem.solution]
    layouts = problem.mask or [True] * len(shapes)
    found = {
        "random": _feasible(problem, list(map(random.standard_normal, shapes))),
        "eye": [
            np.zeros(shape) + bool(layout) * np.eye(*shape[-2:])
            for shape, layout in zip(shapes, layouts, strict=True)
        ],
    }
    return found | ({"stationary": problem.stationary} if problem.stationary else {})


def judge(problem: Problem, leaves: Sequence[Any], dtype: str) -> dict[str, Any]:
    """The gap to the optimum and the distance from the solution, in roundings."""
    leaves, epsilon = _feasible(problem, leaves), float(np.finfo(dtype).eps)
    optimum = problem.loss(problem.solution, *problem.data)

    def gap_at(point: Leaves) -> float:
        return (problem.loss(point, *problem.data) - optimum) / (
            epsilon * problem.scale
        )

    gap, distance = (
        gap_at(leaves),
        problem.distance(leaves) / (epsilon * problem.condition),
    )
    is_right, is_unresolved = max(gap, distance) <= ROUNDINGS, False
    saddle = problem.stationary
    if is_right and saddle and problem.distance(leaves) >= problem.distance(saddle) / 2:
        rise = gap_at(saddle)
        is_right, is_unresolved = False, rise <= SOLVERS_ROUNDINGS or gap < rise / 2
    return {
        "gap": gap,
        "distance": distance,
        "right": is_right,
        "unresolved": is_unresolved,
    }


def ours(problem: Problem, start: Leaves, dtype: str) -> dict[str, Any]:
    with jax.enable_x64(dtype == "float64"):
        start, data = jax.tree.map(
            lambda x: jnp.asarray(x, dtype), (start, problem.data)
        )
        mask = False if problem.mask == [False, False] else problem.mask
        found = stiefax.minimize(problem.loss, start, mask, args=data)
    return {
        "status": stiefax.Status(int(found.status)).name,
        **judge(problem, found.params, dtype),
        "steps": int(found.steps),
        "evaluations": int(found.evaluations),
    }


def trust_regions(problem: Problem, start: Leaves) -> dict[str, Any]:
    """pymanopt's, with its default of 1,000 steps, and a tolerance near rounding."""
    if start[0].shape[0] == start[0].shape[1]:
        # pymanopt keeps the sign of a determinant.
        sign = np.linalg.det(start[0].T @ problem.solution[0])
        start = [np.hstack([start[0][:, :-1], np.sign(sign) * start[0][:, -1:]])]
    # Importing it turns on JAX's 64 bits for the whole process.
    with jax.enable_x64():
        import pymanopt

        manifold = pymanopt.manifolds.Stiefel(*start[0].shape, k=len(start))
        shape = np.squeeze(start).shape

        def call(function: Any, *arrays: Any) -> np.ndarray:
            stacks = (np.reshape(x, (-1, *start[0].shape)) for x in arrays)
            return np.asarray(function(problem.loss, problem.data, *stacks))

        wrap = pymanopt.function.numpy(manifold)
        posed = pymanopt.Problem(
            manifold,
            wrap(lambda x: call(_value, x)),
            euclidean_gradient=wrap(lambda x: call(_gradient, x).reshape(shape)),
            euclidean_hessian=wrap(lambda x, v: call(_product, x, v).reshape(shape)),
        )
        tolerance = 1e-13 * problem.scale
        optimizer = pymanopt.optimizers.TrustRegions(
            min_gradient_norm=tolerance, verbosity=0
        )
        found = optimizer.run(posed, initial_point=np.squeeze(start)).point
    return judge(problem, found.reshape(-1, *start[0].shape), "float64")


@jax.jit(static_argnums=0)
def _value(loss: Any, data: Any, point: Any) -> Any:
    return loss(point, *data)


@jax.jit(static_argnums=0)
def _gradient(loss: Any, data: Any, point: Any) -> Any:
    return jax.grad(loss)(point, *data)


@jax.jit(static_argnums=0)
def _product(loss: Any, data: Any, point: Any, vector: Any) -> Any:
    return jax.jvp(lambda x: _gradient(loss, data, x), (point,), (vector,))[1]


def summarize(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row["family"], row["dtype"]].append(row)
    return [
        {
            "family": family,
            "dtype": dtype,
            "solves": len(group),
            "converged": sum(x["status"] == "CONVERGED" for x in group),
            "falsely": sum(
                x["status"] == "CONVERGED" and not (x["right"] or x["unresolved"])
                for x in group
            ),
            "unresolved": sum(x["unresolved"] for x in group),
            "right": sum(x["right"] for x in group),
            "pymanopt's solves": sum("pymanopt" in x for x in group),
            "pymanopt right": sum(
                x["pymanopt"]["right"] for x in group if "pymanopt" in x
            ),
        }
        for (family, dtype), group in groups.items()
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    report.add_counts(parser, ("--seeds", 2, "draws of the grid"))
    parser.add_argument("--families", nargs="+", choices=families(0))
    parser.add_argument("--no-pymanopt", action="store_true", help="run ours alone")
    arguments = parser.parse_args(argv)
    grid = [
        (family, name, problem)
        for family, problems in families(arguments.seeds).items()
        if family in (arguments.families or [family])
        for name, problem in problems
    ]
    rows, random = list[dict[str, Any]](), np.random.default_rng(0)
    for family, name, problem in grid[:1] if arguments.quick else grid:
        cases = itertools.product(
            ("float32", "float64"), starts(problem, random).items()
        )
        for dtype, (kind, start) in cases:
            row = {"family": family, "problem": name, "dtype": dtype, "start": kind}
            rows.append(row | ours(problem, start, dtype))
            has_peer = (family, dtype, kind) == ("factorisations", "float64", "random")
            if has_peer and not arguments.no_pymanopt:
                rows[-1]["pymanopt"] = trust_regions(problem, start)
    failures = [x for x in rows if x["status"] != "CONVERGED" or not x["right"]]
    report.print_table(list(rows[0])[1:11], (list(x.values())[1:11] for x in failures))
    summary = summarize(rows)
    report.print_table(list(summary[0]), (list(row.values()) for row in summary))
    results = {"summary": summary, "failures": failures}
    report.record("solver_grid", arguments, results, packages=["pymanopt"])


if __name__ == "__main__":
    main()
