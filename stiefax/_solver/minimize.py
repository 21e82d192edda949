"""The solver as one call: its arguments, and its result in the user's own form."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from stiefax._base import checks, leaf_checks
from stiefax._base.trees import PyTree
from stiefax._leaves import parts
from stiefax._leaves.masks import Mask
from stiefax._solver import (
    challenges,
    derivatives,
    problem,
    quasi_newton,
    state,
    vectors,
)
from stiefax._solver.problem import Position, Problem
from stiefax._solver.solution import History, Solution, Status
from stiefax._solver.state import MAX_STEPS, Limits, Memory, Stage
from stiefax._solver.unknowns import Unknowns
from stiefax._solver.vectors import Vector


def minimize(
    loss: Callable[..., Any],
    params: PyTree,
    mask: Mask = None,
    *,
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    tolerance: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
    memory_size: int = 10,
    preconditioner: Callable[[PyTree, PyTree], PyTree] | None = None,
    history: bool = False,
    resume: Solution | None = None,
) -> Solution:
    """Finds a local minimum of a deterministic loss, with chosen leaves orthonormal.

    It runs L-BFGS and then Newton's method along the Cayley curve, from the nearest
    orthonormal start. Each real square matrix is tried with both signs of its
    determinant. A later call with the same loss and shapes reuses the compiled solver.
    The solution can be differentiated with respect to `args` and to whatever the loss
    closes over.

    Args:
      loss: a smooth function `loss(params, *args)` with a real scalar result. It is
        traced at the highest matmul precision.
      params: the start. Real and complex leaves are the unknowns, in single or double
        precision. Integers are refused, unless a module holds them. Those, and all
        other leaves, are carried along unchanged.
      mask: as in `constrain`. `None` reads every leaf as `"stack"`, and `False` leaves
        every leaf free.
      args: further arguments of the loss.
      has_aux: whether the loss returns a pair, whose second part becomes
        `Solution.aux`.
      tolerance: `None` solves until the loss cannot fall by more than its rounding
        error. A number is a bound on the norm of the tangent gradient instead.
      max_steps: after this many line searches, the solver gives up.
      memory_size: how many past steps estimate the curvature.
      preconditioner: `preconditioner(params, gradient)` applies an approximate inverse
        Hessian, symmetric and positive definite, to a tree like the gradient.
      history: whether to record each step's loss and gradient norm.
      resume: an earlier solution, whose curvature pairs the solver starts with.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> loss = lambda x: -jnp.sum(jnp.array([1.0, 2.0, 3.0]) @ x**2)
      >>> found = stiefax.minimize(loss, jnp.ones((3, 1)))
      >>> print(f"{found.value:.3f} {found.converged}")
      -3.000 True
    """
    checks.solve(args, has_aux, tolerance, max_steps, history)
    checks.lbfgs(memory_size, preconditioner)
    unknowns = Unknowns(params, mask)
    start = unknowns.to_vector(params, parts.POINTS)
    limits = Limits(max_steps) if tolerance is None else Limits(max_steps, tolerance)
    resumed = _resumed(resume, unknowns, memory_size)
    # A GPU's default precision would round the loss to three digits.
    with jax.default_matmul_precision("highest"):
        posed = problem.pose(unknowns, start, loss, args, has_aux, preconditioner)
        recorded_steps = int(max_steps) if history else None
        found = _solve(posed, start, resumed, limits, memory_size, recorded_steps)
    # The description is part of the tree's structure, so it survives `jit` and `vmap`.
    description = {path: {text: None} for path, text in unknowns.describe().items()}
    return dataclasses.replace(
        found,
        params=unknowns.to_params(found.params),
        _memory=(description, found._memory),
    )


@functools.partial(jax.jit, static_argnums=(4, 5))
def _solve(
    posed: Problem,
    point: Vector,
    resumed: Memory | None,
    limits: Limits,
    memory_size: int,
    recorded_steps: int | None,
) -> Solution:
    """The solution, with a vector for its `params`."""
    fixed, point, resumed, limits = jax.lax.stop_gradient(
        (posed, point, resumed, limits)
    )
    stored = state.empty(point, memory_size) if resumed is None else resumed
    history = None
    if recorded_steps is not None:
        history = History(*jnp.full((2, recorded_steps), jnp.nan, stored.unit.dtype))
    unevaluated = Position(point, jnp.full_like(stored.unit, jnp.inf), point, point)
    start = state.opened(
        stored._replace(evaluations=jnp.int32(0)), unevaluated, history
    )
    # The loss may have changed, so an earlier test of the point does not count.
    was_tested = start.has_terminated | (start.stage == Stage.SADDLE_SEARCH)
    start = start.entering(Stage.LBFGS, was_tested)
    end, status = challenges.solve(fixed, start, limits, limits.max_steps, True)

    converged = status == Status.CONVERGED
    point, value = derivatives.attach(posed, end.here, converged)
    return Solution(
        point,
        value,
        vectors.norm(end.here.tangent),
        end.steps,
        end.evaluations,
        converged,
        status,
        posed.objective(point)[1] if posed.has_aux else None,
        end.history,
        quasi_newton.remember(end).stored(),
    )


def _resumed(resume: Any, unknowns: Unknowns, memory_size: int) -> Memory | None:
    if resume is None:
        return None
    if not isinstance(resume, Solution) or resume._memory is None:
        raise ValueError(
            f"resume got a {type(resume).__name__} that holds no curvature pairs. Pass "
            "the Solution that minimize returned, or drop resume."
        )
    description, stored = resume._memory
    old = {path: min(text) for path, text in description.items()}
    leaf_checks.same_unknowns(old, unknowns.describe())
    if (shape := stored.pairs.weights_memory.shape) != (memory_size,):
        raise ValueError(
            f"resume holds curvature pairs of shape {shape}, but memory_size="
            f"{memory_size}. Pass one solution, with its own memory_size."
        )
    return stored
