"""A loss of the solver's vectors, with the geometry of their stacks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from stiefax._base import leaf_checks, linalg, trees
from stiefax._leaves import leafwise, parts
from stiefax._solver import tracing, vectors
from stiefax._solver.tracing import Traced
from stiefax._solver.unknowns import Unknowns
from stiefax._solver.vectors import Vector
from stiefax._step import curve, orthogonalize, tangent


class Position(NamedTuple):
    """A point, with the loss, its conjugated gradient, and that one's tangent part."""

    point: Vector
    value: Array
    gradient: Vector
    tangent: Vector

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(vectors.norm(self.tangent))


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["objective", "preconditioner"],
    meta_fields=["constrained", "rotations", "has_aux"],
)
@dataclasses.dataclass(frozen=True)
class Problem:
    """What is minimised, and over what. It can be an argument of `jit`.

    Attributes:
      objective: from a point to the loss and its auxiliary output.
      preconditioner: from a point and a gradient to a direction, if there is one.
      constrained: whether each stack of a vector is on the manifold.
      rotations: whether each stack's determinants have to be 1.
      has_aux: whether the loss has an auxiliary output.
    """

    objective: Traced
    preconditioner: Traced | None
    constrained: tuple[bool, ...]
    rotations: tuple[bool, ...]
    has_aux: bool

    def loss(self, point: Vector) -> Array:
        return self.objective(point)[0]

    def evaluate(self, point: Vector) -> Position:
        value, gradient = jax.value_and_grad(self.loss)(point)
        gradient = vectors.conjugate(gradient)
        return Position(point, value, gradient, self.project(point, gradient))

    def on_manifold(
        self, function: Callable[..., Any], *arguments: Vector, **options: Any
    ) -> dict[int, Any]:
        """The results of a function of matrices, by the index of each such stack."""
        indices = [index for index, chosen in enumerate(self.constrained) if chosen]
        stacks: Any = ({i: vector[i] for i in indices} for vector in arguments)
        return leafwise.map_matrices(function, *stacks, **options)  # type: ignore[return-value]

    def project(self, point: Vector, vector: Vector) -> Vector:
        """The tangent part of a vector."""
        return replaced(vector, self.on_manifold(tangent.project, point, vector))

    def nearest(self, vector: Vector) -> Vector:
        """The nearest point of the manifold, with rotations where they are wanted."""
        for rotation in (False, True):
            stacks: Any = {
                index: stack
                for index, stack in enumerate(vector)
                if self.constrained[index] and self.rotations[index] == rotation
            }
            found = leafwise.map_matrices(
                orthogonalize.nearest, stacks, rotation=rotation
            )
            vector = replaced(vector, found)
        return vector

    def move(
        self, point: Vector, direction: Vector, distance: Array
    ) -> tuple[Vector, Vector]:
        """The point at a distance along a direction's curve, and the velocity there."""
        found: Any = self.on_manifold(curve.at, point, direction, distance=distance)
        moved, velocity = leafwise.unzip(found, 2)
        straight = vectors.add(point, distance, direction)
        return replaced(straight, moved), replaced(direction, velocity)

    def precondition(self, point: Vector, gradient: Vector) -> Vector:
        """The user's approximate inverse Hessian, as a map of the tangent space.

        It acts on the skew parts XA and on the rest separately. Otherwise it would turn
        a gradient without a skew part into a large rotation of the columns, which a
        loss of their span ignores, but which spoils the curvature pairs.
        """
        assert self.preconditioner is not None
        skew_part, rest = (
            self.split(point, self.preconditioner(point, part))[index]
            for index, part in enumerate(self.split(point, gradient))
        )
        return vectors.add(skew_part, 1, rest)

    def split(self, point: Vector, vector: Vector) -> tuple[Vector, Vector]:
        """The skew parts XA of a vector, and the rest of its tangent part."""
        found: Any = self.on_manifold(_skew_part_and_rest, point, vector)
        skew_parts, rest = leafwise.unzip(found, 2)
        return replaced(vectors.times(0, vector), skew_parts), replaced(vector, rest)

    def is_constrained(self, like: Vector) -> np.ndarray:
        """For each leaf, whether it is on the manifold."""
        return np.repeat(self.constrained, [len(stack) for stack in like])

    def sizes(self, point: Vector) -> Array:
        """For each leaf, the length of a step that changes it thoroughly."""
        norms = vectors.leaf_norms(point)
        return jnp.where(self.is_constrained(point) | (norms == 0), 1, norms)

    def tangent_gradient(self, point: Vector) -> Vector:
        return self.evaluate(point).tangent

    def hessian(self, point: Vector) -> tuple[Callable[[Vector], Vector], float]:
        """The Riemannian Hessian's product with tangent vectors, and its accuracy.

        It is the tangent part of the derivative of the tangent gradient.
        """
        accuracy = epsilon(point)
        if tracing.has_second_derivative(self.objective, point):
            # Reverse mode also works for a loss that has only a custom VJP.
            _, pullback = jax.vjp(self.tangent_gradient, point)

            def derivative(vector: Vector) -> Vector:
                return vectors.conjugate(*pullback(vectors.conjugate(vector)))
        else:
            gradient, sizes = self.tangent_gradient(point), self.sizes(point)
            # A step of √ε balances a forward difference's two errors.
            accuracy **= 0.5

            def derivative(vector: Vector) -> Vector:
                length = jnp.max(vectors.leaf_norms(vector) / sizes)
                step = accuracy / jnp.where(length == 0, 1, length)
                nearby = self.tangent_gradient(vectors.add(point, step, vector))
                return vectors.divided(vectors.add(nearby, -1, gradient), step)

        return lambda vector: self.project(point, derivative(vector)), accuracy


def _skew_part_and_rest(point: Array, direction: Array) -> tuple[Array, Array]:
    found = tangent.decompose(point, direction)
    return linalg.matmul(point, found.skew), tangent.complement(point, found)


def replaced(vector: Vector, stacks: dict[Any, Array]) -> Vector:
    return [stacks.get(index, stack) for index, stack in enumerate(vector)]


def epsilon(vector: Vector) -> float:
    """The machine epsilon of the least precise leaf."""
    return max(float(jnp.finfo(stack.dtype).eps) for stack in vector)


def real_dtype(vector: Vector) -> np.dtype:
    """The real dtype of the most precise leaf, which the loss is given."""
    return min((jnp.finfo(x.dtype) for x in vector), key=lambda info: info.eps).dtype


def pose(
    unknowns: Unknowns,
    point: Vector,
    loss: Callable[..., Any],
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    preconditioner: Callable[..., Any] | None = None,
) -> Problem:
    """Traces the user's functions, and refuses those that return the wrong thing."""

    if isinstance(loss, jax.stages.Wrapped):
        # A jitted function would keep the arrays that it closes over in its program.
        loss = getattr(loss, "__wrapped__", loss)

    def objective(args: tuple[Any, ...], point: Vector) -> tuple[Array, Any]:
        result = loss(unknowns.to_params(point), *args)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError(
                "With has_aux=True the loss must return a pair (value, aux), but it "
                f"returned a {type(result).__name__}. Return both, or drop has_aux."
            )
        value, aux = result if has_aux else (result, None)
        leaf_checks.loss_value(value)
        return jnp.asarray(value, real_dtype(point)), aux

    def precondition(_: object, point: Vector, gradient: Vector) -> Vector:
        assert preconditioner is not None
        given = unknowns.to_tree(gradient, parts.GRADIENTS)
        found = preconditioner(unknowns.to_params(point), given)
        leaf_checks.preconditioned(trees.by_path(found), trees.by_path(given))
        direction = unknowns.to_vector(found, parts.POINTS)
        return optax.tree.cast_like(direction, gradient)  # type: ignore[return-value]

    traced = tracing.trace(objective, args, point, differentiated=True)
    inverse = preconditioner and tracing.trace(precondition, (), point, point)
    return Problem(traced, inverse, unknowns.constrained, unknowns.rotations, has_aux)  # type: ignore[arg-type]
