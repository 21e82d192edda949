"""L-BFGS, which makes the first and cheap part of a descent.

The pairs are kept in Optax's `ScaleByLBFGSState`, which is the stored format. Optax's
own recursion starts from a multiple of the identity, so it cannot use a preconditioner
or a scale for each leaf.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from stiefax._solver import line_search, noise, vectors
from stiefax._solver.line_search import Proposal
from stiefax._solver.problem import Problem, epsilon
from stiefax._solver.state import MAX_STEPS, Limits, Pairs, Stage, State
from stiefax._solver.vectors import Vector

# A leaf gets its own scale only as far as that differs from the common one by more than
# this factor. Estimates from ten pairs scatter about that much for leaves of one scale.
_SCALE_SCATTER = 4.0
# L-BFGS crawls if its gradient has not fallen tenfold in this many steps, or if it has
# taken three times as many. That leaves two fifths of the default steps for the rest.
_CRAWLING_STEPS = MAX_STEPS // 5
# A step of fewer roundings of the point is too short to give a pair with a digit in it.
_LEAST_STEP_ROUNDINGS = 16
# The noise is not measured here. A sum of a few hundred terms has this many times the
# expected rounding error.
_UNMEASURED_NOISE = 16


def propose(problem: Problem, state: State, limits: Limits) -> tuple[State, Proposal]:
    """The next direction, with no trial for it once L-BFGS can gain no more."""
    state, here = remember(state), state.here
    gradient_norms = vectors.leaf_norms(here.gradient) / state.unit
    ascent = _inverse_hessian_product(
        problem, state.pairs, gradient_norms, state.first_length
    )
    gain, expected = vectors.dot(here.tangent, ascent), noise.expected(problem, here)
    terminates = (gain <= noise.NEGLIGIBLE_GAIN * expected) | limits.tolerates(here)
    # At an exact fit the noise vanishes with the loss, so the length has to tell.
    rounding = epsilon(ascent) * vectors.norm(here.point)
    terminates |= vectors.norm(ascent) <= _LEAST_STEP_ROUNDINGS * rounding
    terminates |= state.steps_since_fall >= _CRAWLING_STEPS
    terminates |= state.pairs.count >= 3 * _CRAWLING_STEPS
    return state, Proposal(
        vectors.times(-1, ascent),
        -gain,
        _UNMEASURED_NOISE * expected,
        jnp.where(terminates, 0, jnp.int32(line_search.MOST_TRIALS)),
        is_scan=jnp.array(False),
    )


def note(state: State, proposal: Proposal, distance: Array) -> State:
    """After the line search. Without a step, Newton's method takes over."""
    return state._replace(
        steps_since_fall=state.steps_since_fall + 1,
        first_length=jnp.minimum(distance * vectors.norm(proposal.direction), 1),
    ).entering(Stage.NEWTON, distance == 0)


def remember(state: State) -> State:
    """Adds the pair of the last step, and makes this point the current one."""
    here, pairs, slope = state.here, state.pairs, vectors.norm(state.here.tangent)
    step = vectors.add(here.point, -1, pairs.params)
    change = vectors.add(vectors.divided(here.tangent, state.unit), -1, pairs.updates)
    step_norms = vectors.leaf_norms(step)
    rounding = epsilon(step) * jnp.sum(step_norms * vectors.leaf_norms(change))
    is_first = pairs.count == 0
    is_curved = ~is_first & (vectors.dot(step, change) > rounding)
    # Without a step, as in a resumed solve, the pairs stay as they are. After one
    # without positive curvature, they are forgotten.
    is_still = ~is_first & ~jnp.any(step_norms)
    empty: Pairs = optax.tree.zeros_like(pairs)
    kept = vectors.where(is_still, pairs, empty._replace(count=empty.count + 1))
    pairs = vectors.where(is_curved, _appended(pairs, step, change), kept)

    has_fallen = (slope > 0) & (is_first | (slope < state.unit / 10))
    unit = jnp.where(has_fallen, slope, state.unit)
    factor = jnp.where(is_first, 1, state.unit / unit)
    pairs = pairs._replace(
        params=here.point,
        updates=vectors.divided(here.tangent, unit),
        diff_updates_memory=vectors.times(factor, pairs.diff_updates_memory),
        weights_memory=pairs.weights_memory / factor.astype(pairs.weights_memory.dtype),
    )
    count = jnp.where(has_fallen, 0, state.steps_since_fall)
    return state._replace(pairs=pairs, unit=unit, steps_since_fall=count)


def _appended(pairs: Pairs, step: Vector, change: Vector) -> Pairs:
    """Overwrites the oldest pair."""
    slot = (pairs.count - 1) % len(pairs.weights_memory)
    memories = pairs.diff_params_memory, pairs.diff_updates_memory, pairs.weights_memory
    new = step, change, 1 / vectors.dot(step, change)
    steps, changes, weights = jax.tree.map(
        lambda memory, value: memory.at[slot].set(value.astype(memory.dtype)),
        memories,
        new,
    )
    return pairs._replace(
        count=optax.safe_increment(pairs.count),
        diff_params_memory=steps,
        diff_updates_memory=changes,
        weights_memory=weights,
    )


def _pair(pairs: Pairs, age: ArrayLike) -> tuple[Vector, Vector, Array]:
    """s, y and 1/sᵀy, where the newest has the age 0. An unused pair is all zeros."""
    slot = (pairs.count - 2 - age) % len(pairs.weights_memory)
    memories = pairs.diff_params_memory, pairs.diff_updates_memory, pairs.weights_memory
    return jax.tree.map(lambda memory: memory[slot], memories)


def _inverse_hessian_product(
    problem: Problem, pairs: Pairs, gradient_norms: Array, first_length: Array
) -> Vector:
    """The two-loop recursion (Nocedal and Wright, algorithm 7.4) on the last gradient.

    Args:
      problem: gives the preconditioner.
      pairs: with the current point and tangent gradient.
      gradient_norms: of each leaf's Euclidean gradient, in the units of the pairs.
      first_length: the length of the result if there is no pair yet.
    """
    ages = jnp.arange(len(pairs.weights_memory))

    def backward(vector: Vector, age: Array) -> tuple[Vector, Array]:
        step, change, weight = _pair(pairs, age)
        coefficient = weight * vectors.dot(step, vector)
        return vectors.add(vector, -coefficient, change), coefficient

    def forward(vector: Vector, inputs: tuple[Array, Array]) -> tuple[Vector, None]:
        step, change, weight = _pair(pairs, inputs[0])
        coefficient = inputs[1] - weight * vectors.dot(change, vector)
        return vectors.add(vector, coefficient, step), None

    initial = _initial_matrix(problem, pairs, gradient_norms)
    vector, coefficients = jax.lax.scan(backward, pairs.updates, ages)
    vector = initial(vector)
    # Scale the initial matrix so that it fits the newest pair.
    _, change, weight = _pair(pairs, 0)
    scale = 1 / (weight * vectors.dot(change, initial(change)))
    scale = jnp.where(weight > 0, scale, first_length / vectors.norm(vector))
    vector = vectors.times(jnp.where(jnp.isfinite(scale), scale, 0), vector)
    return jax.lax.scan(forward, vector, (ages, coefficients), reverse=True)[0]


def _initial_matrix(problem: Problem, pairs: Pairs, gradient_norms: Array) -> Any:
    """The preconditioner, or else a multiple of the identity for each leaf."""
    if problem.preconditioner is not None:
        return functools.partial(problem.precondition, pairs.params)
    if len(gradient_norms) == 1:
        return lambda vector: vector

    # ‖s‖/‖y‖ estimates a leaf's inverse curvature. Pairs count by their weight, and no
    # difference is known to less than its rounding error. Thanks to that floor, a leaf
    # whose steps were too short to change it gets longer ones.
    steps, changes = (
        jax.vmap(vectors.leaf_norms)(x)
        for x in (pairs.diff_params_memory, pairs.diff_updates_memory)
    )
    rounding = epsilon(pairs.params)
    weights = jnp.sqrt(pairs.weights_memory)[:, None]
    point_norms = vectors.leaf_norms(pairs.params)
    steps = weights * (steps + rounding * point_norms[None])
    changes = weights * (changes + rounding * gradient_norms[None])
    # The common scale is the stiffest leaf's.
    logarithms = jnp.log(
        vectors.leaf_norms([steps.T]) / vectors.leaf_norms([changes.T])
    )
    is_known = jnp.isfinite(logarithms)
    excess = logarithms - jnp.min(logarithms, where=is_known, initial=jnp.inf)
    excess = jnp.where(is_known, jnp.maximum(excess - jnp.log(_SCALE_SCATTER), 0), 0)
    # Two equal factors keep each one, and the partial product, in range.
    roots = vectors.spread(jnp.exp(excess / 2 - jnp.max(excess) / 4), pairs.params)
    return lambda vector: vectors.times(roots, vectors.times(roots, vector))
