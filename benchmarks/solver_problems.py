"""Problems whose solutions NumPy's factorisations know, for `solver_grid`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import sklearn.datasets

import stiefax

SIZE, RANK = 30, 4
DATA_SETS = "iris", "wine", "breast_cancer", "diabetes", "digits"
OFFSETS = 10.0 ** np.arange(7)
Leaves = list[np.ndarray]


class Problem(NamedTuple):
    """A loss of a list of leaves, and what is known of its minimum.

    Attributes:
      loss: of the leaves and the data.
      data: arrays.
      solution: a minimum.
      scale: the loss is resolved to a rounding of this.
      distance: from leaves to the nearest minimum, whatever the symmetries.
      condition: how many roundings of distance one rounding of the data can cause.
      stationary: a point without gradient that is no minimum, if one is known.
      mask: for each leaf. `None` constrains them all.
    """

    loss: Callable[..., Any]
    data: tuple[np.ndarray, ...]
    solution: Leaves
    scale: float
    distance: Callable[[Leaves], float]
    condition: float
    stationary: Leaves | None = None
    mask: Any = None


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


def misfit(leaves: Any, left: Any, right: Any) -> Any:
    return ((left @ leaves[0] - right) ** 2).sum()


def shifted_misfit(leaves: Any, left: Any, right: Any) -> Any:
    return ((left @ leaves[0] + leaves[1] - right) ** 2).sum(-1).mean()


def off_diagonal(leaves: Any, matrices: Any) -> Any:
    mask = 1 - np.eye(matrices.shape[-1], dtype=matrices.dtype)
    return ((leaves[0].T @ matrices @ leaves[0] * mask) ** 2).sum()


def polar(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(np.asarray(matrix, float), full_matrices=False)
    return left @ right


def _from_spans(solution: Leaves) -> Callable[[Leaves], float]:
    return lambda leaves: max(
        float(np.linalg.norm(x - best @ (best.T @ x), 2))
        for x, best in zip(leaves, solution, strict=True)
    )


def _from_first(best: np.ndarray) -> Callable[[Leaves], float]:
    """A shift follows from the other leaf, so the loss judges that."""
    return lambda leaves: float(np.abs(leaves[0] - best).max() / np.abs(best).max())


def eigenvalues(matrix: np.ndarray, rank: int) -> Problem:
    values, vectors = np.linalg.eigh(matrix)
    solution, scale = [vectors[:, :rank]], abs(values).max()
    condition = scale / (values[rank] - values[rank - 1])
    saddle = [vectors[:, [*range(rank - 1), rank]]]
    return Problem(
        trace, (matrix,), solution, scale, _from_spans(solution), condition, saddle
    )


def singular_values(left: np.ndarray, values: np.ndarray, right: np.ndarray) -> Problem:
    solution, saddle = ([x[:, i : RANK + i] for x in (left, right)] for i in (0, 1))
    data, condition = (
        ((left * values) @ right.T,),
        values[0] / np.ptp(values[RANK - 1 :][:2]),
    )
    return Problem(
        bilinear, data, solution, values[0], _from_spans(solution), condition, saddle
    )


def procrustes(points: np.ndarray, target: np.ndarray) -> Problem:
    best, scale = polar(points.mT @ target), (points**2).sum() + target.size
    curvature = np.linalg.svdvals(points.mT @ target)[..., -2:].sum(-1).min()
    data, condition = (points, target), scale / curvature
    return Problem(misfit, data, [best], scale, _from_first(best), condition, [-best])


def joint_diagonalisation(vectors: np.ndarray, diagonals: np.ndarray) -> Problem:
    matrices, size = (vectors * diagonals[:, None]) @ vectors.T, len(vectors)
    halfway = np.eye(size)
    halfway[:2, :2] = np.array([[1, -1], [1, 1]]) / 2**0.5
    first, second = np.triu_indices(size, 1)
    curvature = ((diagonals[:, first] - diagonals[:, second]) ** 2).sum(0).min()

    def distance(leaves: Leaves) -> float:
        """Any order and any signs of the vectors will do."""
        return float(np.sort(np.abs(vectors.T @ leaves[0]), axis=0)[-2].max())

    scale, saddle = (matrices**2).sum(), [vectors @ halfway]
    return Problem(
        off_diagonal, (matrices,), [vectors], scale, distance, scale / curvature, saddle
    )


def with_a_shift(left: np.ndarray, right: np.ndarray, layout: Any) -> Problem:
    """Least squares with an intercept. The layout constrains the matrix, or not."""
    # Both dtypes get the same numbers.
    left, right = (x.astype("float32").astype(float) for x in (left, right))
    means = [x.mean(-2, keepdims=True) for x in (left, right)]
    inputs, outputs = left - means[0], right - means[1]
    best = polar(inputs.mT @ outputs) if layout else np.linalg.pinv(inputs) @ outputs
    solution = [best, means[1] - means[0] @ best]
    largest = (np.abs(left) @ np.abs(best)).max()
    # Each residual is rounded as its largest term is.
    scale = largest * shifted_misfit(solution, left, right) ** 0.5
    condition = np.abs(left).max() / inputs.std(-2).min()
    data, mask = (left, right), [layout, False]
    return Problem(
        shifted_misfit, data, solution, scale, _from_first(best), condition, None, mask
    )


def factorisations(seed: int) -> Iterator[tuple[str, Problem]]:
    random = np.random.default_rng(seed)

    def basis(size: int) -> np.ndarray:
        return polar(random.standard_normal((size, size)))

    for name, values in spectra(SIZE).items():
        left, right = basis(SIZE), basis(SIZE)
        matrix = (left * values) @ left.T
        yield f"largest eigenvalues, {name}", eigenvalues(-matrix, RANK)
        yield f"least eigenvalues, {name}", eigenvalues(matrix, RANK)
        yield f"diagonal matrix, {name}", eigenvalues(np.diag(values), RANK)
        yield f"SVD, {name}", singular_values(left, values, right)
    for name, values in spectra(6).items():
        points, target = basis(6) * values**0.5, random.standard_normal((6, 6))
        yield f"Procrustes, {name}", procrustes(points, target)
        vectors = basis(6)
        diagonals = np.stack([random.permutation(values) for _ in range(3)])
        yield (
            f"joint diagonalisation, {name}",
            joint_diagonalisation(vectors, diagonals),
        )


def _covariance(name: str) -> np.ndarray:
    return np.cov(getattr(sklearn.datasets, f"load_{name}")().data.T)


def principal_components() -> Iterator[tuple[str, Problem]]:
    for name in DATA_SETS:
        covariance = _covariance(name)
        yield f"PCA, {name}", eigenvalues(-covariance, min(RANK, len(covariance) - 2))


def spans() -> Iterator[tuple[str, Problem]]:
    for name, rank in (
        ("digits", 10),
        ("digits", 30),
        ("wine", 6),
        ("breast_cancer", 8),
    ):
        yield f"{rank} components, {name}", eigenvalues(-_covariance(name), rank)


def uncentred(seed: int) -> Iterator[tuple[str, Problem]]:
    random = np.random.default_rng(seed)
    for offset in OFFSETS:
        points, rotation = (
            random.standard_normal((200, 3)),
            polar(random.standard_normal((3, 3))),
        )
        rotation *= np.linalg.det(rotation)
        moved = points @ rotation + 0.006 * random.standard_normal((200, 3))
        here, there = offset * random.uniform(0.5, 1, (2, 3))
        problem = with_a_shift(
            points + here, moved + there, stiefax.Layout(determinant=1)
        )
        yield f"alignment, offset {offset:.0e}", problem
        outputs = moved[:, :1] + 0.1 * random.standard_normal((200, 1))
        yield (
            f"regression, offset {offset:.0e}",
            with_a_shift(points + here, outputs, False),
        )


def stacks(seed: int) -> Iterator[tuple[str, Problem]]:
    random = np.random.default_rng(seed)
    for count in (3, 9, 100):
        points, noise = random.standard_normal((2, count, 10, 3))
        target = points @ polar(random.standard_normal((count, 3, 3))) + noise / 10
        yield f"{count} matrices", procrustes(points, target)
        yield f"{count} matrices and shifts", with_a_shift(points + 3, target, "stack")


def fourth_moment(leaves: Any, axes: Any) -> Any:
    return -((axes @ leaves[0]) ** 4).sum()


def cubed_overlap(leaves: Any, axis: Any) -> Any:
    return -((axis @ leaves[0]).sum() ** 3)


def flat_starts(seed: int) -> Iterator[tuple[str, Problem]]:
    """Unit vectors, with a start at which the gradient and the Hessian are zero."""
    random = np.random.default_rng(seed)
    for size in (3, 10, 30):
        axes = np.zeros((size - 1, size))
        axes[:, 1:] = polar(random.standard_normal((size - 1, size - 1)))
        start, best = [np.eye(size, 1)], [axes[:1].T]

        def distance(leaves: Leaves, axes: np.ndarray = axes) -> float:
            """Any of the axes will do, with either sign."""
            return float(np.abs(np.vstack([axes, -axes]) - leaves[0].T).max(1).min())

        problem = Problem(fourth_moment, (axes,), best, 1, distance, 1, start)
        yield f"fourth moment of {size}", problem
        yield (
            f"cubed overlap of {size}",
            problem._replace(
                loss=cubed_overlap, data=(axes[:1],), distance=_from_first(best[0])
            ),
        )
