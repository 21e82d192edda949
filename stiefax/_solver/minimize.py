"""The solver as one call: its arguments, and its result in the user's own form."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from stiefax._base import checks, leaf_checks
from stiefax._base.trees import PyTree
from stiefax._leaves import parts
from stiefax._leaves.masks import Mask
from stiefax._solver import loop, problem
from stiefax._solver.memory import Memory
from stiefax._solver.solution import Solution
from stiefax._solver.unknowns import Unknowns


def minimize(
    loss: Callable[..., Any],
    params: PyTree,
    mask: Mask = None,
    *,
    args: tuple[Any, ...] = (),
    has_aux: bool = False,
    tolerance: ArrayLike | None = None,
    max_steps: int = 1000,
    memory_size: int = 10,
    preconditioner: Callable[[PyTree, PyTree], PyTree] | None = None,
    history: bool = False,
    resume: Solution | None = None,
) -> Solution:
    """Finds a local minimum of a deterministic loss, with chosen leaves orthonormal.

    It runs L-BFGS and then Newton's method along the Cayley curve, from the nearest
    orthonormal start. Each real square matrix is tried with both signs of its
    determinant, if there are at most eight. A later call with the same loss and shapes
    reuses the compiled solver. The solution can be differentiated with respect to
    `args` and to whatever the loss closes over.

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
    memory = _resumed(resume, unknowns, memory_size)
    # A GPU's default precision would round the loss to three digits.
    with jax.default_matmul_precision("highest"):
        posed = problem.pose(unknowns, start, loss, args, has_aux, preconditioner)
        recorded_steps = int(max_steps) if history else None
        found = loop.solve(
            posed,
            start,
            memory,
            tolerance,
            max_steps,
            memory_size,
            recorded_steps,
            unknowns.rotations,
        )
    # The description is part of the tree's structure, so it survives `jit` and `vmap`.
    description = {path: {text: None} for path, text in unknowns.describe().items()}
    return dataclasses.replace(
        found,
        params=unknowns.to_params(found.params),
        _memory=(description, found._memory),
    )


def _resumed(resume: Any, unknowns: Unknowns, memory_size: int) -> Memory | None:
    if resume is None:
        return None
    if not isinstance(resume, Solution) or resume._memory is None:
        raise ValueError(
            f"resume got a {type(resume).__name__} that holds no curvature pairs. Pass "
            "the Solution that minimize returned, or drop resume."
        )
    description, memory = resume._memory
    old = {path: min(text) for path, text in description.items()}
    leaf_checks.same_unknowns(old, unknowns.describe())
    if (shape := memory.pairs.weights_memory.shape) != (memory_size,):
        raise ValueError(
            f"resume holds curvature pairs of shape {shape}, but memory_size="
            f"{memory_size}. Pass one solution, with its own memory_size."
        )
    return memory
