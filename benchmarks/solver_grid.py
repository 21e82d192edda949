"""Does `minimize` end at the minimum, and whenever pymanopt's trust regions do?

Solves eigenvalue, SVD, Procrustes and joint-diagonalisation problems whose optima
NumPy's factorisations know. The spectrum, the dtype and the start vary. Every solve has
the default arguments. pymanopt gets each float64 problem from the random start.
"""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import sklearn.datasets

import stiefax
from benchmarks.common import report

SIZE, RANK = 30, 4
DATA_SETS = "iris", "wine", "breast_cancer", "diabetes", "digits"
# A solve is at the minimum if its gap is within this many roundings of the loss's
# largest term. The solver allows itself about eight, and the gap is measured afresh.
ROUNDINGS = 64


class Problem(NamedTuple):
    """`stationary` is a point without gradient that is no minimum."""

    loss: Callable[..., Any]
    data: tuple[np.ndarray, ...]
    optimum: float
    scale: float
    stationary: list[np.ndarray]


def spectra(size: int) -> dict[str, np.ndarray]:
    """Each is in falling order."""
    even = np.linspace(2, 1, size)
    found = {"even": even, "clusters": np.round(3 * even) + 1e-3 * even}
    for large in (1e2, 1e4, 1e6):
        found[f"outlier {large:.0e}"] = np.array([large, *even[1:]])
        found[f"condition {large:.0e}"] = np.geomspace(large, 1, size)
    return found


def trace(leaves: Any, matrix: Any) -> Any:
    return (leaves[0] * (matrix @ leaves[0])).sum()


def bilinear(leaves: Any, matrix: Any) -> Any:
    return -(leaves[0] * (matrix @ leaves[1])).sum()


def distance(leaves: Any, left: Any, right: Any) -> Any:
    return ((left @ leaves[0] - right) ** 2).sum()


def off_diagonal(leaves: Any, matrices: Any) -> Any:
    mask = 1 - np.eye(matrices.shape[-1], dtype=matrices.dtype)
    return ((leaves[0].T @ matrices @ leaves[0] * mask) ** 2).sum()


def polar(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(np.asarray(matrix, float), full_matrices=False)
    return left @ right


def eigenvalues(matrix: np.ndarray, rank: int) -> Problem:
    values, vectors = np.linalg.eigh(matrix)
    saddle = vectors[:, [*range(rank - 1), rank]]
    return Problem(trace, (matrix,), values[:rank].sum(), abs(values).max(), [saddle])


def problems(seed: int) -> Iterator[tuple[str, Problem]]:
    random = np.random.default_rng(seed)

    def basis(size: int) -> np.ndarray:
        return polar(random.standard_normal((size, size)))

    for name, values in spectra(SIZE).items():
        left, right = basis(SIZE), basis(SIZE)
        matrix = (left * values) @ left.T
        yield f"largest eigenvalues, {name}", eigenvalues(-matrix, RANK)
        yield f"least eigenvalues, {name}", eigenvalues(matrix, RANK)
        yield f"diagonal matrix, {name}", eigenvalues(np.diag(values), RANK)
        saddle = [each[:, 1 : RANK + 1] for each in (left, right)]
        data = ((left * values) @ right.T,)
        yield (
            f"SVD, {name}",
            Problem(bilinear, data, -values[:RANK].sum(), values[0], saddle),
        )
    for name, values in spectra(6).items():
        points, target = basis(6) * values**0.5, random.standard_normal((6, 6))
        best = polar(points.T @ target)
        optimum, scale = distance([best], points, target), values.sum() + 36
        yield (
            f"Procrustes, {name}",
            Problem(distance, (points, target), optimum, scale, [-best]),
        )

        vectors = basis(6)
        matrices = np.stack(
            [(vectors * random.permutation(values)) @ vectors.T for _ in range(3)]
        )
        halfway = np.eye(6)
        halfway[:2, :2] = np.array([[1, -1], [1, 1]]) / 2**0.5
        problem = Problem(
            off_diagonal, (matrices,), 0, (matrices**2).sum(), [vectors @ halfway]
        )
        yield f"joint diagonalisation, {name}", problem


def principal_components() -> Iterator[tuple[str, Problem]]:
    for name in DATA_SETS:
        covariance = np.cov(getattr(sklearn.datasets, f"load_{name}")().data.T)
        yield f"PCA, {name}", eigenvalues(-covariance, min(RANK, len(covariance) - 2))


def _gap(problem: Problem, leaves: Sequence[Any], dtype: str) -> float:
    """In roundings of the loss's largest term."""
    value = problem.loss(list(map(polar, leaves)), *problem.data)
    return (value - problem.optimum) / (problem.scale * float(np.finfo(dtype).eps))


def ours(problem: Problem, start: list[np.ndarray], dtype: str) -> dict[str, Any]:
    with jax.enable_x64(dtype == "float64"):
        start, data = jax.tree.map(
            lambda x: jnp.asarray(x, dtype), (start, problem.data)
        )
        found = jax.device_get(stiefax.minimize(problem.loss, start, args=data))
    return {
        "status": stiefax.Status(int(found.status)).name,
        "gap": _gap(problem, found.params, dtype),
        "evaluations": int(found.evaluations),
    }


def trust_regions(problem: Problem, start: list[np.ndarray]) -> dict[str, Any]:
    """pymanopt's, with its default of 1,000 steps, and a tolerance near rounding."""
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
    return {"gap": _gap(problem, found.reshape(-1, *start[0].shape), "float64")}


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
        groups[row["dtype"], row["start"]].append(row)
    return [
        {
            "dtype": dtype,
            "start": start,
            "solves": len(group),
            "converged": sum(x["status"] == "CONVERGED" for x in group),
            "falsely": sum(
                x["status"] == "CONVERGED" and x["gap"] > ROUNDINGS for x in group
            ),
            "at the minimum": sum(x["gap"] <= ROUNDINGS for x in group),
            "pymanopt at it": sum(
                x.get("pymanopt_gap", np.inf) <= ROUNDINGS for x in group
            ),
            "only pymanopt": sum(
                x.get("pymanopt_gap", np.inf) <= ROUNDINGS
                and x["status"] != "CONVERGED"
                for x in group
            ),
        }
        for (dtype, start), group in groups.items()
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    report.add_counts(parser, ("--seeds", 2, "draws of the grid"))
    parser.add_argument("--no-pymanopt", action="store_true", help="run ours alone")
    arguments = parser.parse_args(argv)
    grid = [
        *itertools.chain(*map(problems, range(arguments.seeds))),
        *principal_components(),
    ]
    rows, random = list[dict[str, Any]](), np.random.default_rng(0)
    for name, problem in grid[:1] if arguments.quick else grid:
        starts = {
            "random": [
                polar(random.standard_normal(x.shape)) for x in problem.stationary
            ],
            "eye": [np.eye(*x.shape) for x in problem.stationary],
            "stationary": problem.stationary,
        }
        for dtype, kind in itertools.product(("float32", "float64"), starts):
            row = {"problem": name, "dtype": dtype, "start": kind}
            rows.append(row | ours(problem, starts[kind], dtype))
            if (dtype, kind) == ("float64", "random") and not arguments.no_pymanopt:
                rows[-1]["pymanopt_gap"] = trust_regions(problem, starts[kind])["gap"]
    failures = [x for x in rows if x["status"] != "CONVERGED" or x["gap"] > ROUNDINGS]
    report.print_table(list(rows[0])[:6], (list(x.values())[:6] for x in failures))
    summary = summarize(rows)
    report.print_table(list(summary[0]), (list(row.values()) for row in summary))
    results = {"summary": summary, "failures": failures}
    report.record("solver_grid", arguments, results, packages=["pymanopt"])


if __name__ == "__main__":
    main()
