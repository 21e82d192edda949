"""Problems whose answers NumPy's factorisations know."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tests import oracle


class Problem(NamedTuple):
    loss: Callable
    start: Any
    # Gives two arrays that are equal at the answer, whatever its symmetries.
    compare: Callable
    mask: Any = None


def projector(basis):
    return basis @ oracle.adjoint(basis)


def eigenvectors(dtype, values=None):
    values = np.linspace(1, 3, 30) if values is None else values
    basis = oracle.point((len(values),) * 2, np.result_type(dtype, "float64"))
    matrix = ((basis * values) @ oracle.adjoint(basis)).astype(dtype)
    return Problem(
        lambda x: -jnp.vdot(x, matrix @ x).real,
        oracle.normal((len(values), 3), dtype),
        lambda x: (projector(x), projector(basis[:, -3:])),
    )


def stiff_eigenvectors(dtype):
    """The least three of a spectrum from 1 to 1000."""
    return eigenvectors(dtype, -np.geomspace(1000, 1, 20))


def procrustes(dtype):
    """An exact fit, where the whole gradient vanishes at the answer."""
    left, answer = oracle.normal((60, 12), dtype), oracle.point((12, 4), dtype)
    right = left @ answer
    return Problem(
        lambda x: jnp.sum(((left @ x - right) * (left @ x - right).conj()).real),
        oracle.normal((12, 4), dtype, 1),
        lambda x: (x, answer),
    )


def truncated_svd(dtype):
    left, right = oracle.point((15, 8), dtype), oracle.point((8, 8), dtype, 1)
    values = np.linspace(4, 0.5, 8).astype(dtype)
    matrix = (left * values) @ right

    def product(params):
        return params["u"] @ params["core"] @ params["v"]

    start = {"u": (15, 2), "core": (2, 2), "v": (2, 8)}
    return Problem(
        lambda params: jnp.sum((product(params) - matrix) ** 2),
        {name: oracle.normal(shape, dtype, 2) for name, shape in start.items()},
        lambda params: (product(params), (left[:, :2] * values[:2]) @ right[:2]),
        ["u", "v"],
    )


def joint_diagonalisation(dtype):
    basis = oracle.point((6, 6), dtype)
    matrices = (basis * oracle.normal((5, 1, 6), dtype)) @ basis.T
    return Problem(
        lambda x: jnp.sum((x.T @ matrices @ x * (1 - np.eye(6, dtype=dtype))) ** 2),
        oracle.normal((6, 6), dtype, 1),
        lambda x: (np.abs(basis.T @ x).max(axis=0), np.ones(6)),
    )


def canonical_correlations(dtype):
    shared = oracle.normal((200, 2), dtype) * np.array([2, 0.7], dtype)
    views = [
        shared @ oracle.point((2, size), dtype, size)
        + oracle.normal((200, size), dtype, size)
        for size in (5, 7)
    ]
    # XᴴBX = I becomes plain orthonormality in whitened coordinates.
    first, second = (np.linalg.qr(view).Q for view in views)
    cross, weights = first.T @ second, np.array([2, 1], dtype)
    return Problem(
        lambda pair: -jnp.diag(pair[0].T @ cross @ pair[1]) @ weights,
        (oracle.normal((5, 2), dtype), oracle.normal((7, 2), dtype)),
        lambda pair: (
            pair[0].T @ cross @ pair[1],
            np.diag(np.linalg.svdvals(cross)[:2]),
        ),
    )
