"""Runs the solver's iteration until it stops."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._base import checks, leaf_checks
from stiefax._base.trees import PyTree
from stiefax._leaves import parts
from stiefax._leaves.masks import Mask
from stiefax._solver import derivatives, iteration, problem, vectors
from stiefax._solver.iteration import Memory
from stiefax._solver.problem import Position, Problem
from stiefax._solver.solution import History, Solution, Status
from stiefax._solver.unknowns import Unknowns
from stiefax._solver.vectors import Vector
from stiefax._step import orthogonalize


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

    It runs L-BFGS along the Cayley curve, from the nearest orthonormal start. A later
    call with the same loss and shapes reuses the compiled solver. The solution can be
    differentiated with respect to `args` and to whatever the loss closes over.

    Args:
      loss: a smooth function `loss(params, *args)` with a real scalar result. It is
        traced at the highest matmul precision.
      params: the start. Real and complex leaves are the unknowns, in single or double
        precision. All other leaves are carried along unchanged.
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
        found = _solve(
            posed, start, memory, tolerance, max_steps, memory_size, recorded_steps
        )
    # The description is part of the tree's structure, so it survives `jit` and `vmap`.
    description = {path: {text: None} for path, text in unknowns.describe().items()}
    return found._replace(
        params=unknowns.to_params(found.params), _memory=(description, found._memory)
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


class _Progress(NamedTuple):
    here: Position
    tangent: Vector
    memory: Memory
    steps: Array
    history: History | None
    may_move: Array


@functools.partial(jax.jit, static_argnums=(5, 6))
def _solve(
    posed: Problem,
    start: Vector,
    memory: Memory | None,
    tolerance: Array | None,
    max_steps: Array,
    memory_size: int,
    recorded_steps: int | None,
) -> Solution:
    """The solution, with a vector for its `params`."""
    arguments = jax.lax.stop_gradient((posed, start, memory, tolerance, max_steps))
    end = _iterate(*arguments, memory_size, recorded_steps)
    gradient_norm = vectors.norm(end.tangent)
    status = iteration.status(end.memory, end.here.value, gradient_norm)
    converged = status == Status.CONVERGED
    point, value = derivatives.attach(posed, end.here, converged)
    evaluations = 1 + end.memory.evaluations
    solution = Solution(point, value, gradient_norm, end.steps, evaluations, converged)
    aux = posed.objective(point)[1] if posed.has_aux else None
    return solution._replace(
        status=status, aux=aux, history=end.history, _memory=end.memory
    )


def _iterate(
    posed: Problem,
    start: Vector,
    resumed: Memory | None,
    tolerance: Array | None,
    max_steps: Array,
    memory_size: int,
    recorded_steps: int | None,
) -> _Progress:
    def unfinished(progress: _Progress) -> Array:
        here, tangent, memory, *_ = progress
        status = iteration.status(memory, here.value, vectors.norm(tangent))
        return progress.may_move & (status == Status.MAX_STEPS)

    def advance(progress: _Progress) -> _Progress:
        here, tangent, memory, steps, history, _ = progress
        # When the steps have run out, one more iteration tests the last point.
        may_move = steps < max_steps
        here, tangent, memory = iteration.advance(
            posed, here, tangent, memory, tolerance, may_move
        )
        stepped = may_move & (memory.failures != iteration.CONVERGED)
        if history is not None:
            entries = History(here.value, vectors.norm(tangent))
            is_now = stepped & (jnp.arange(len(history.value)) == steps)
            history = jax.tree.map(
                functools.partial(jnp.where, is_now), entries, history
            )
        return _Progress(here, tangent, memory, steps + stepped, history, may_move)

    point = problem.replaced(start, posed.on_manifold(orthogonalize.nearest, start))
    here = posed.evaluate(point)
    tangent = posed.project(point, here.gradient)
    memory = iteration.start(point, memory_size)
    if resumed is not None:
        pairs = resumed.pairs._replace(params=point)
        memory = memory._replace(pairs=pairs, unit=resumed.unit, reach=resumed.reach)
    history = None
    if recorded_steps is not None:
        unknown = jnp.full(recorded_steps, jnp.nan, here.value.dtype)
        history = History(unknown, unknown)
    progress = _Progress(here, tangent, memory, jnp.int32(0), history, jnp.array(True))
    return jax.lax.while_loop(unfinished, advance, progress)
