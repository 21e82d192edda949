"""The solver as a gradient transformation."""

import difflib
import functools
import inspect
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
from stiefax._leaves.roles import Role
from stiefax._optim import states
from stiefax._solver import iteration, problem, vectors
from stiefax._solver.iteration import Memory
from stiefax._solver.problem import Position, Problem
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
        return self.memory.failures == iteration.CONVERGED


def cayley_lbfgs(
    mask: Mask = None,
    *,
    memory_size: int = 10,
    preconditioner: Callable[[PyTree, PyTree], PyTree] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS with a line search along the Cayley curve, for a deterministic loss.

    It is called as `optax.lbfgs` is, and moves constrained and free leaves together.
    Each update is one iteration of `minimize`. It is zero if the line search fails, and
    once `state.converged` is true. The first update of a start off the manifold only
    moves it there. Extra arguments of `update` reach `value_fn` if it accepts them.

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
        memory = iteration.start(leaves, memory_size)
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
        **extra_args: Any,
    ) -> tuple[PyTree, CayleyLBFGSState]:
        leaf_checks.params_given(params)
        if value is None or value_fn is None:
            raise ValueError(
                "A line search needs the loss. Call tx.update(grad, state, params, "
                "value=value, grad=grad, value_fn=loss), or use stiefax.minimize."
            )
        unknowns = Unknowns(params, mask)
        parts.check_selection(state.selection, unknowns.layouts, params)
        parts.check_gradients(unknowns.only(updates), unknowns.only(params), None)
        loss = functools.partial(value_fn, **_arguments_for(value_fn, extra_args))
        point = unknowns.to_vector(params, parts.POINTS)
        gradient: Any = unknowns.to_vector(updates, parts.GRADIENTS)
        gradient = optax.tree.cast_like(gradient, point)
        here = Position(point, jnp.asarray(value, problem.real_dtype(point)), gradient)

        with jax.default_matmul_precision("highest"):
            posed = problem.pose(unknowns, point, loss, preconditioner=preconditioner)
            memory = _convert(state.memory, unknowns.stack)
            change, there, memory = _update(posed, here, memory)
        conjugated: Any = optax.tree.conj(there.gradient)
        grad = unknowns.to_tree(conjugated, parts.GRADIENTS)
        return unknowns.to_tree(change, parts.POINTS), CayleyLBFGSState(
            there.value,
            trees.rebuild(state.grad, trees.by_path(grad)),
            _convert(memory, unknowns.unstack),
            state.selection,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _arguments_for(value_fn: Any, extra_args: dict[str, Any]) -> dict[str, Any]:
    """Those that the loss accepts. Others may be meant for another part of a chain."""
    _, *parameters = inspect.signature(value_fn).parameters.values()
    names = [each.name for each in parameters]
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        # Optax's line searches take `grad` for themselves.
        names += extra_args.keys() - {"grad"}
    missing = [name for name in names if name not in extra_args]
    for given in extra_args.keys() - {"grad", *names}:
        if nearest := difflib.get_close_matches(given, missing, 1):
            raise ValueError(
                f"update got the argument {given!r}, which value_fn does not take. It "
                f"does take {nearest[0]!r}, which was not given. Correct the name."
            )
    return {name: extra_args[name] for name in names if name in extra_args}


def _convert(memory: Memory, convert: Callable[[Any, int], Any]) -> Memory:
    """The state holds the pairs by path, and the iteration works on stacks."""
    pairs = memory.pairs
    return memory._replace(
        pairs=pairs._replace(
            params=convert(pairs.params, 0),
            updates=convert(pairs.updates, 0),
            diff_params_memory=convert(pairs.diff_params_memory, 1),
            diff_updates_memory=convert(pairs.diff_updates_memory, 1),
        )
    )


@jax.jit
def _update(
    posed: Problem, here: Position, memory: Memory
) -> tuple[Vector, Position, Memory]:
    tangent = posed.project(here.point, here.gradient)
    there, _, memory = iteration.advance(posed, here, tangent, memory)

    # What was known at a point off the manifold is of no use on it.
    roles = Role.MATRIX, Role.NUMBER
    found: Any = posed.on_manifold(_restore, here.point, gives=roles)
    restored, disturbed = leafwise.unzip(found, 2)
    point = problem.replaced(here.point, restored)
    unevaluated = here._replace(point=point, value=jnp.full_like(here.value, jnp.inf))
    empty = iteration.start(point, len(memory.pairs.weights_memory))
    is_off = jnp.any(jnp.array([jnp.any(each) for each in disturbed.values()]))
    there, memory = optax.tree.where(is_off, (unevaluated, empty), (there, memory))  # type: ignore[misc, str-unpack, assignment]

    # Adding 0·gradient shows a NaN in its own matrix, as the other optimisers do.
    change = vectors.add(vectors.add(there.point, -1, here.point), 0, tangent)
    return change, there, memory


def _restore(point: Array) -> tuple[Array, Array]:
    """The polar factor of each disturbed matrix, and which ones those are."""
    tolerance = repair.tolerance(point)
    restored, drift = repair.reorthonormalize(point, tolerance)
    return restored, drift > tolerance
