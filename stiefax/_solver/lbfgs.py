"""The solver as a gradient transformation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._base import checks, leaf_checks, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise, parts
from stiefax._leaves.masks import Mask
from stiefax._optim import states
from stiefax._solver import challenges, problem, quasi_newton, vectors
from stiefax._solver.problem import Position, Problem
from stiefax._solver.solution import Status
from stiefax._solver.state import Limits, Memory, Stage, State, empty, opened
from stiefax._solver.unknowns import Unknowns
from stiefax._solver.vectors import Vector
from stiefax._step import repair


class CayleyLBFGSState(NamedTuple):
    """The loss and its `jax.grad` at the new parameters, and the solver's memory."""

    value: Array
    grad: PyTree
    memory: Memory
    selection: PyTree

    @property
    def converged(self) -> Array:
        """Whether the last update found its point converged, as `minimize` would."""
        return self.memory.stage == Stage.AT_MINIMUM


def cayley_lbfgs(
    mask: Mask = None,
    *,
    memory_size: int = 10,
    preconditioner: Callable[[PyTree, PyTree], PyTree] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`minimize`'s L-BFGS and Newton steps, one for each update. The loss is fixed.

    It is called as `optax.lbfgs` is, and moves constrained and free leaves together.
    A determinant keeps its sign. An update is zero if the line search fails, and once
    `state.converged` is true. The first update of a start off the manifold only
    moves it there. The update that confirms a minimum may run whole further descents,
    of up to a thousand steps. Extra arguments of `update` go to `value_fn`.

    Args:
      mask: as in `minimize`.
      memory_size: likewise.
      preconditioner: likewise.

    Examples:
      >>> import jax, jax.numpy as jnp, optax, stiefax
      >>> loss = lambda point: -point[2, 0]
      >>> tx, point = stiefax.cayley_lbfgs(), jnp.eye(3, 2)
      >>> @jax.jit
      ... def step(point, state):
      ...     value, grad = optax.value_and_grad_from_state(loss)(point, state=state)
      ...     updates, state = tx.update(
      ...         grad, state, point, value=value, grad=grad, value_fn=loss
      ...     )
      ...     return optax.apply_updates(point, updates), state
      >>> state = tx.init(point)
      >>> for _ in range(6):
      ...     point, state = step(point, state)
      >>> print(f"{loss(point):.3f}")
      -1.000
    """
    checks.lbfgs(memory_size, preconditioner)

    def init(params: PyTree) -> CayleyLBFGSState:
        if trees.is_probe(params):
            unlike: Any = trees.UNLIKE_PARAMS
            return CayleyLBFGSState(unlike, params, unlike, unlike)
        unknowns = Unknowns(params, mask)
        leaves = unknowns.by_path(params, parts.POINTS)
        selected = {path: leaves[path] for path in unknowns.layouts}
        states.warn_if_off_manifold(selected, repair=True)
        parts.check_rotations(selected, unknowns.layouts)
        memory = empty(leaves, memory_size)
        return CayleyLBFGSState(
            value=jnp.full_like(memory.unit, jnp.inf),
            grad=optax.tree.zeros_like(unknowns.only(params)),
            memory=memory,
            selection=parts.selection(params, unknowns.layouts),
        )

    def update(
        updates: PyTree,
        state: Any,
        params: PyTree = None,
        *,
        value: Any = None,
        value_fn: Callable[..., Any] | None = None,
        grad: PyTree = None,
        **extra_args: Any,
    ) -> tuple[PyTree, CayleyLBFGSState]:
        leaf_checks.params_given(params)
        leaf_checks.state_type(state, CayleyLBFGSState)
        if value is None or value_fn is None:
            raise ValueError(
                "A line search needs the loss. Call tx.update(grad, state, params, "
                "value=value, grad=grad, value_fn=loss), or use stiefax.minimize."
            )
        unknowns = Unknowns(params, mask)
        parts.check_selection(state.selection, unknowns.layouts, params)
        parts.check_gradients(unknowns.only(updates), unknowns.only(params), None)
        loss = functools.partial(value_fn, **extra_args)
        point = unknowns.to_vector(params, parts.POINTS)
        gradient: Any = unknowns.to_vector(updates, parts.GRADIENTS)
        gradient = optax.tree.cast_like(gradient, point)
        value = jnp.asarray(value, problem.real_dtype(point))

        with jax.default_matmul_precision("highest"):
            posed = problem.pose(unknowns, point, loss, preconditioner=preconditioner)
            stored = _convert(state.memory, unknowns.stack)
            change, there, stored = _update(posed, point, value, gradient, stored)
        grad = unknowns.to_tree(vectors.conjugate(there.gradient), parts.GRADIENTS)
        return unknowns.to_tree(change, parts.POINTS), CayleyLBFGSState(
            there.value,
            trees.rebuild(state.grad, trees.by_path(grad)),
            _convert(stored, unknowns.unstack),
            state.selection,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _convert(stored: Memory, convert: Callable[[Any, int], Any]) -> Memory:
    """The state holds the pairs by path, and the iteration works on stacks."""
    pairs = stored.pairs
    return stored._replace(
        pairs=pairs._replace(
            params=convert(pairs.params, 0),
            updates=convert(pairs.updates, 0),
            diff_params_memory=convert(pairs.diff_params_memory, 1),
            diff_updates_memory=convert(pairs.diff_updates_memory, 1),
        )
    )


@jax.jit
def _update(
    posed: Problem, point: Vector, value: Array, gradient: Vector, stored: Memory
) -> tuple[Vector, Position, Memory]:
    here = Position(point, value, gradient, posed.project(point, gradient))
    start = _reopened(stored, here)
    end, status = challenges.solve(posed, start, Limits(), 1, tries_signs=False)
    # A challenge that has failed, or has moved the point, leaves it unconverged.
    has_moved = end.here.value != value
    stored = end.entering(
        jnp.where(has_moved, Stage.LBFGS, Stage.STUCK),
        end.has_terminated & (has_moved | (status != Status.CONVERGED)),
    ).stored()

    # What was known at a point off the manifold is of no use on it.
    found: Any = posed.on_manifold(_restore, here.point)
    restored, disturbed = leafwise.unzip(found, 2)
    point = problem.replaced(here.point, restored)
    unevaluated = here._replace(point=point, value=jnp.full_like(here.value, jnp.inf))
    afresh = empty(point, len(stored.pairs.weights_memory))
    is_off = jnp.any(jnp.array([jnp.any(each) for each in disturbed.values()]))
    there, stored = vectors.where(is_off, (unevaluated, afresh), (end.here, stored))

    # Adding 0·gradient shows a NaN in its own matrix, as the other optimisers do.
    change = vectors.add(vectors.add(there.point, -1, here.point), 0, here.tangent)
    return change, there, stored


def _reopened(stored: Memory, here: Position) -> State:
    """A solve that has ended starts again if the point or the loss has changed."""
    state, pairs = opened(stored, here), stored.pairs
    has_changed = vectors.norm(vectors.add(here.point, -1, pairs.params)) > 0
    has_changed |= vectors.norm(here.tangent) > 2 * state.unit * vectors.norm(
        pairs.updates
    )
    state = state.entering(Stage.LBFGS, state.has_terminated & has_changed)
    return quasi_newton.remember(state)


def _restore(point: Array) -> tuple[Array, Array]:
    """The polar factor of each disturbed matrix, and which ones those are."""
    tolerance = repair.tolerance(point)
    restored, drift = repair.reorthonormalize(point, tolerance)
    return restored, drift > tolerance
