"""A loss of a pytree, as a loss of matrices on the manifold and of free arrays."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._base import leaf_checks, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise, masks, parts
from stiefax._leaves.leafwise import Leaves
from stiefax._leaves.masks import Mask
from stiefax._step import curve, tangent


class Position(NamedTuple):
    """A point and what is known there, by path. Gradients are conjugated."""

    point: Leaves
    value: Array
    gradient: Leaves


class Problem:
    """The selected leaves are read as matrices without their scale."""

    def __init__(self, params: PyTree, mask: Mask) -> None:
        self.resolved = masks.resolve(mask, params)
        leaves = trees.by_path(params)
        for path, leaf in leaves.items():
            leaf_checks.solver_leaf(path, leaf)
        limits = [jnp.finfo(jnp.result_type(leaf)) for leaf in leaves.values()]
        self.dtype = min(limits, key=lambda each: each.eps).dtype
        self.epsilon = float(max(each.eps for each in limits))
        self._params = jax.tree.map(jnp.asarray, params)

    def flatten(self, tree: PyTree, power: int) -> Leaves:
        selected, rest = parts.split(
            jax.tree.map(jnp.asarray, tree), self.resolved, power
        )
        return leafwise.matrices(selected) | trees.by_path(rest)

    def unflatten(self, leaves: Leaves, power: int) -> PyTree:
        return parts.replace(self._params, self.resolved, leaves, power)

    def selected(self, leaves: Leaves) -> Leaves:
        return {path: leaves[path] for path in self.resolved}

    def evaluate(self, loss: Callable[[PyTree], Any], point: Leaves) -> Position:
        def checked(point: Leaves) -> Array:
            value = loss(self.unflatten(point, parts.POINTS))
            leaf_checks.loss_value(value)
            return jnp.asarray(value, self.dtype)

        value, gradient = jax.value_and_grad(checked)(point)
        return Position(point, value, optax.tree.conj(gradient))

    def tangent(self, position: Position) -> Leaves:
        point, _, gradient = position
        projected = leafwise.map_matrices(
            tangent.project, self.selected(point), gradient
        )
        return gradient | projected

    def move(
        self, point: Leaves, direction: Leaves, distance: Array
    ) -> tuple[Leaves, Leaves]:
        """The point at a distance along a direction, and the velocity there."""
        results = leafwise.map_matrices(
            curve.at, self.selected(point), direction, distance=distance
        )
        moved, velocity = leafwise.unzip(results, 2)
        straight: Any = optax.tree.add_scale(point, distance, direction)
        return straight | moved, direction | velocity


def dot(left: Leaves, right: Leaves) -> Array:
    return sum(jnp.sum(jnp.real(jnp.conj(left[path]) * right[path])) for path in left)  # type: ignore[return-value]


def norm(leaves: Leaves) -> Array:
    """The Euclidean norm of all the leaves, where their squares may be out of range."""
    entries = (jnp.max(jnp.abs(leaf), initial=0) for leaf in leaves.values())
    largest = functools.reduce(jnp.maximum, entries)
    unit = divide(leaves, jnp.where(largest == 0, 1, largest))
    return largest * jnp.sqrt(dot(unit, unit))


def divide(leaves: Leaves, divisor: Any) -> Leaves:
    return {path: (leaf / divisor).astype(leaf.dtype) for path, leaf in leaves.items()}
