"""One iteration of the solver, which `minimize` and `cayley_lbfgs` share.

It updates the curvature pairs, tests for convergence if the point looks finished, and
otherwise searches along the L-BFGS direction or the test's Newton step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._solver import convergence, curvature, line_search, vectors
from stiefax._solver.curvature import Pairs
from stiefax._solver.problem import Position, Problem, epsilon, real_dtype
from stiefax._solver.solution import Status
from stiefax._solver.vectors import Vector

# The line search takes the loss to be known to this many times its expected noise,
# which allows for the rounding errors of a long sum.
_NOISE_FACTOR = 16
# A gradient looks finished at ε to this power, relative to its leaf's scale. That is 24
# machine epsilons in float32, and 1,400 in float64, which has digits to spare.
_GRADIENT_POWER = 0.8
# The Hessian is symmetric, so s₁ᵀy₂ = s₂ᵀy₁ for short steps. When the two differ by
# this share, rounding errors are a tenth of the gradient's changes.
_ASYMMETRY = 0.1
# After a failed search, the next first trial is this much shorter. A search that only
# bisects covers a factor of 1e6, so the two overlap by half.
_RETREAT = 1e-3
# After this many iterations in a row without progress, a point that passes the test is
# accepted even though its Newton step is long. After twice as many, the solver gives
# up.
_PATIENCE = 2
# The value of `Memory.failures` at a point that has converged.
CONVERGED = -1


class Memory(NamedTuple):
    """What an iteration leaves for the next. It is a stored format.

    Attributes:
      pairs: the curvature pairs, in Optax's L-BFGS state.
      unit: the gradients in `pairs` are divided by this, to keep their products in
        range.
      reach: the length of the first step after the pairs have been reset.
      failures: iterations in a row without progress, or `CONVERGED`.
      evaluations: of the loss and its derivatives, so far.
    """

    pairs: Pairs
    unit: Array
    reach: Array
    failures: Array
    evaluations: Array


def start(point: Any, size: int) -> Memory:
    """An empty memory, for a vector or for leaves by path."""
    one = jnp.ones((), real_dtype(jax.tree.leaves(point)))
    zero = jnp.zeros((), jnp.int32)
    return Memory(optax.scale_by_lbfgs(size).init(point), one, one, zero, zero)


def status(memory: Memory, value: Array, gradient_norm: Array) -> Array:
    """Why the solver stops, or `MAX_STEPS` if it could go on."""
    found = jnp.where(
        memory.failures >= 2 * _PATIENCE, Status.STALLED, Status.MAX_STEPS
    )
    found = jnp.where(memory.failures == CONVERGED, Status.CONVERGED, found)
    is_finite = jnp.isfinite(value) & jnp.isfinite(gradient_norm)
    return jnp.where(is_finite, found, Status.NOT_FINITE).astype(jnp.int32)


def advance(
    problem: Problem,
    here: Position,
    tangent: Vector,
    memory: Memory,
    tolerance: Array | None = None,
    may_move: Array | bool = True,
) -> tuple[Position, Vector, Memory]:
    """The next position, its tangent gradient and the memory.

    The position is still `here` if that has converged, or if the search fails.

    Args:
      problem: what is minimised.
      here: the current position.
      tangent: the tangent part of its gradient.
      memory: from the last iteration.
      tolerance: a bound on the norm of `tangent`, which replaces the default test.
      may_move: whether to take a step, or only to test for convergence.
    """
    memory = _remember(here.point, tangent, memory)
    gradient_norms = vectors.leaf_norms(here.gradient) / memory.unit
    ascent = curvature.inverse_hessian_product(
        problem, memory.pairs, gradient_norms, memory.reach
    )
    direction = vectors.times(-1, ascent)
    noise = _NOISE_FACTOR * convergence.expected_noise(here)

    least_gain, test_cost = jnp.full_like(noise, -jnp.inf), jnp.int32(0)
    if tolerance is None:
        is_level = jnp.abs(vectors.dot(tangent, direction)) <= noise
        is_tested = is_level & _looks_finished(problem, memory.pairs, gradient_norms)
        is_tested |= memory.failures > 0
        verdict = _test_if(is_tested, problem, here, tangent)
        is_patient = memory.failures < _PATIENCE
        converged = verdict.clear | (verdict.passed & ~is_patient)
        use_newton = vectors.dot(tangent, verdict.direction) < 0
        direction = optax.tree.where(use_newton, verdict.direction, direction)  # type: ignore[assignment]
        noise, test_cost = jnp.maximum(noise, verdict.noise), verdict.evaluations
        # After a test, a step has made progress only if the loss has fallen. If the
        # test promised no gain, it has to fall by more than its noise.
        least_gain = jnp.where(is_tested, verdict.passed * verdict.noise, least_gain)
    else:
        converged = vectors.norm(tangent) <= tolerance

    slope = vectors.dot(tangent, direction).astype(noise.dtype)
    searches = ~converged & may_move
    there, trials = line_search.search(
        problem, here, direction, slope, noise, searches & (slope < 0)
    )
    length = vectors.norm(vectors.add(there.point, -1, here.point))
    reach = jnp.where(length > 0, length, _RETREAT * memory.reach)
    reach = jnp.clip(reach, epsilon(here.point) ** 2, 1)
    progressed = (length > 0) & (here.value - there.value > least_gain)
    failures = jnp.maximum(memory.failures, 0)
    # A step that only halves the gradient is neither progress nor a failure.
    new_tangent = problem.project(there.point, there.gradient)
    failed = searches & ~(vectors.norm(new_tangent) < vectors.norm(tangent) / 2)
    failures = jnp.where(progressed, 0, failures + failed)
    return (
        there,
        new_tangent,
        memory._replace(
            reach=jnp.where(searches, reach, memory.reach),
            failures=jnp.where(converged, CONVERGED, failures),
            evaluations=memory.evaluations + test_cost + trials,
        ),
    )


def _remember(point: Vector, tangent: Vector, memory: Memory) -> Memory:
    """Adds the pair of the last step, and makes this point the current one."""
    pairs = memory.pairs
    step = vectors.add(point, -1, pairs.params)
    change = vectors.add(vectors.divided(tangent, memory.unit), -1, pairs.updates)
    step_norms = vectors.leaf_norms(step)
    rounding = epsilon(point) * jnp.sum(step_norms * vectors.leaf_norms(change))
    is_curved = (pairs.count > 0) & (vectors.dot(step, change) > rounding)
    # A resumed solve starts without a step, and keeps its pairs as they are.
    is_resumed = (pairs.count > 0) & ~jnp.any(step_norms) & (memory.failures <= 0)

    # Reset the history after non-positive curvature or a failed line search.
    empty: Any = optax.tree.zeros_like(pairs)
    kept = optax.tree.where(is_resumed, pairs, empty._replace(count=empty.count + 1))
    pairs = optax.tree.where(is_curved, curvature.appended(pairs, step, change), kept)
    length = vectors.norm(tangent)
    keeps_unit = is_curved | is_resumed | (length == 0)
    unit = jnp.where(keeps_unit, memory.unit, length / memory.reach)
    pairs = pairs._replace(params=point, updates=vectors.divided(tangent, unit))  # type: ignore[union-attr]
    return memory._replace(pairs=pairs, unit=unit)


def _looks_finished(problem: Problem, pairs: Pairs, gradient_norms: Array) -> Array:
    """Whether every leaf's gradient is tiny, or the pairs show mostly rounding errors.

    This costs no evaluation. It only chooses when to run the test of convergence.
    """
    steps, changes = curvature.lengths(pairs)
    relative_steps = jnp.max(
        steps / problem.sizes(pairs.params)[None], 1, keepdims=True
    )
    stiffness = jnp.max(
        changes / relative_steps, 0, where=relative_steps > 0, initial=0
    )
    tolerances = epsilon(pairs.params) ** _GRADIENT_POWER * (gradient_norms + stiffness)
    is_small = jnp.all(vectors.leaf_norms(pairs.updates) <= tolerances)

    step, change, weight = curvature.pair(pairs, 0)
    earlier_step, earlier_change, earlier_weight = curvature.pair(pairs, 1)
    asymmetry = vectors.dot(step, earlier_change) - vectors.dot(earlier_step, change)
    asymmetry *= jnp.sqrt(weight) * jnp.sqrt(earlier_weight)
    return is_small | (jnp.abs(asymmetry) > _ASYMMETRY) | (weight == 0)


def _test_if(
    wanted: Array, problem: Problem, here: Position, tangent: Vector
) -> convergence.Verdict:
    """A loop of one iteration or none. Under `vmap`, a `cond` would always run it."""
    no, zero = jnp.array(False), jnp.zeros_like(here.value)
    untested = convergence.Verdict(
        no, no, vectors.times(0, tangent), zero, jnp.int32(0)
    )
    return jax.lax.while_loop(
        lambda carry: carry[0],
        lambda _: (no, convergence.test(problem, here, tangent)),
        (wanted, untested),
    )[1]
