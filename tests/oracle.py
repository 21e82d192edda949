"""The formulas of docs/maths.md in dense NumPy float64. It does not import stiefax."""

import numpy as np
import scipy.linalg


def wide(array):
    array = np.asarray(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def adjoint(matrix):
    return matrix.conj().mT


def either_way(function):
    """Widens the arrays, and handles a wide point as its adjoint."""

    def wrapped(point, direction, *args, **kwargs):
        point, direction = wide(point), wide(direction)
        if point.shape[-2] >= point.shape[-1]:
            return function(point, direction, *args, **kwargs)
        return adjoint(function(adjoint(point), adjoint(direction), *args, **kwargs))

    return wrapped


def generator(point, direction, metric="euclidean"):
    if metric == "euclidean":
        direction = direction - point @ adjoint(point) @ direction / 2
    return direction @ adjoint(point) - point @ adjoint(direction)


@either_way
def project(point, direction, metric="euclidean"):
    return generator(point, direction, metric) @ point


@either_way
def retract(point, step, iterations=None):
    skew = generator(point, step)
    if iterations is None:
        identity = np.eye(skew.shape[-1])
        return np.linalg.solve(identity - skew / 2, (identity + skew / 2) @ point)
    iterate = point + skew @ point
    for _ in range(iterations):
        iterate = point + skew @ (point + iterate) / 2
    return iterate


def size(point, step):
    """The bound that the cap applies to: the Schatten 4-norm of the tangent part."""
    return (np.linalg.svdvals(project(point, step)) ** 4).sum(-1) ** 0.25


def polar(matrix):
    left, _, right = np.linalg.svd(wide(matrix), full_matrices=False)
    return left @ right


@either_way
def retract_by_polar(point, step):
    return polar(point + project(point, step))


@either_way
def retract_by_qr(point, step):
    basis, triangle = np.linalg.qr(point + project(point, step))
    diagonal = np.diagonal(triangle, axis1=-2, axis2=-1)
    return basis * (diagonal / abs(diagonal))[..., None, :]


@either_way
def retract_by_exponential(point, step):
    """The geodesic in its n×n form, exp(DXᴴ − XDᴴ)·X·exp(−XᴴD)."""
    step = project(point, step)
    outer = scipy.linalg.expm(generator(point, step, "canonical"))
    return outer @ point @ scipy.linalg.expm(-adjoint(point) @ step)


# The polynomials of Muon's last five iterations. Earlier ones repeat the first.
QUINTICS = [
    (4.03277, -10.75501, 7.22087),
    (3.96666, -10.26283, 6.82883),
    (3.70509, -8.46347, 5.41196),
    (2.89769, -4.25398, 2.25807),
    (1.99622, -1.49691, 0.49898),
]


@either_way
def muon(point, momentum, steps):
    """Muon's direction, with its polynomials applied to an SVD of the generator."""
    half = project(point, momentum) @ adjoint(point)
    left, values, right = np.linalg.svd((half - adjoint(half)) / 2)
    values /= (values**8).sum(-1, keepdims=True) ** 0.125
    for a, b, c in (QUINTICS[:1] * steps + QUINTICS)[-steps:]:
        values = a * values + b * values**3 + c * values**5
    return (left * values[..., None, :]) @ right @ point


RETRACTIONS = {
    "cayley": retract,
    "polar": retract_by_polar,
    "qr": retract_by_qr,
    "exponential": retract_by_exponential,
}


def error(point):
    """The largest ‖XᴴX − I‖₂ in a batch."""
    point = wide(point)
    point = point if point.shape[-2] >= point.shape[-1] else adjoint(point)
    return np.abs(np.linalg.eigvalsh(adjoint(point) @ point) - 1).max()


def normal(shape, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    values = random.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.standard_normal(shape)
    return values.astype(dtype)


def point(shape, dtype="float32", seed=100):
    return polar(normal(shape, dtype, seed)).astype(dtype)


def hadamard(shape):
    """Sylvester's matrix, cut to the shape. The longer side is a power of two."""
    rows, columns = np.indices(shape)
    signs = (-1.0) ** np.bitwise_count(rows & columns)
    return (signs / max(shape) ** 0.5).astype("float32")


def step(point, length, seed=1, tangent=False):
    """A random step whose tangent part has this size."""
    direction = normal(point.shape, point.dtype, seed)
    direction = project(point, direction) if tangent else direction
    sizes = np.maximum(size(point, direction), 1e-3)[..., None, None]
    return (direction * length / sizes).astype(point.dtype)
