"""The solver as a gradient transformation."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from stiefax._base import checks, leaf_checks, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise, parts
from stiefax._leaves.masks import Mask
from stiefax._leaves.roles import Role
from stiefax._optim import states
from stiefax._solver import iteration
from stiefax._solver.problem import Position, Problem
from stiefax._step import repair


class CayleyLBFGSState(NamedTuple):
    """The loss and its `jax.grad` at the new parameters, and the solver's memory."""

    value: Array
    grad: PyTree
    memory: iteration.Memory
    selection: PyTree


def cayley_lbfgs(
    mask: Mask = None, *, memory_size: int = 10
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS with a line search along the Cayley curve, for a deterministic loss.

    It is called as `optax.lbfgs` is, and moves constrained and free leaves together.
    If a search fails, the update is zero, and the next is a shorter steepest descent.
    The first update of a start off the manifold only moves it there.

    Args:
      mask: as in `constrain`. `None` reads every leaf as `"stack"`.
      memory_size: how many past steps estimate the curvature.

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
    checks.count("memory_size", memory_size)

    def init(params: PyTree) -> CayleyLBFGSState:
        if trees.is_probe(params):
            unlike: Any = trees.UNLIKE_PARAMS
            return CayleyLBFGSState(unlike, params, unlike, unlike)
        problem = Problem(params, mask)
        point = problem.flatten(params, parts.POINTS)
        states.warn_if_off_manifold(problem.selected(point), repair=True)
        return CayleyLBFGSState(
            value=jnp.full((), jnp.inf, problem.dtype),
            grad=optax.tree.zeros_like(params),
            memory=iteration.start(problem, point, memory_size),
            selection=parts.selection(params, problem.resolved),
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
        problem = Problem(params, mask)
        parts.check_selection(state.selection, problem.resolved, params)
        parts.check_gradients(updates, params, None)
        named = inspect.signature(value_fn).parameters.keys() & extra_args.keys()
        loss = functools.partial(value_fn, **{name: extra_args[name] for name in named})

        point = problem.flatten(params, parts.POINTS)
        gradient = optax.tree.cast_like(
            problem.flatten(updates, parts.GRADIENTS), point
        )
        here = Position(point, jnp.asarray(value, problem.dtype), gradient)
        tangent = problem.tangent(here)
        there, memory = iteration.advance(problem, loss, here, tangent, state.memory)

        # What was known at a point off the manifold is of no use on it.
        mended, disturbed = leafwise.unzip(
            leafwise.map_matrices(
                _mend, problem.selected(point), gives=(Role.MATRIX, Role.NUMBER)
            ),
            2,
        )
        unknown = here._replace(
            point=point | mended, value=jnp.full_like(here.value, jnp.inf)
        )
        there, memory = optax.tree.where(
            jnp.any(jnp.array([jnp.any(each) for each in disturbed.values()])),
            (unknown, iteration.start(problem, point, memory_size)),
            (there, memory),
        )

        # A NaN gradient shows in its own matrix, as with the other optimisers.
        changes = {
            path: there.point[path] - point[path] + 0 * tangent[path] for path in point
        }
        grad = problem.unflatten(optax.tree.conj(there.gradient), parts.GRADIENTS)
        return problem.unflatten(changes, parts.POINTS), CayleyLBFGSState(
            there.value,
            trees.rebuild(state.grad, trees.by_path(grad)),
            memory,
            state.selection,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _mend(point: Array) -> tuple[Array, Array]:
    tolerance = repair.tolerance(point, "highest")
    mended, drift = repair.reorthonormalize(point, tolerance)
    return mended, drift > tolerance
