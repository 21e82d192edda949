"""Farama's MiniGrid tasks as tables, which MiniGrid itself fills in.

Each task has only a few thousand states. So every action is tried once in every state,
and an episode is then a sequence of look-ups.
"""

import pickle
from collections.abc import Hashable
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import minigrid
import numpy as np
from jax import Array

gymnasium.register_envs(minigrid)

_TASKS = ("LavaGapS7", "RedBlueDoors-6x6", "MemoryS11", "DoorKey-6x6", "DistShift1")
SUITES = {"MT3": _TASKS[:3], "MT5": _TASKS}
NUM_ACTIONS = 7
# An episode starts where one of this many of MiniGrid's own resets did. That is twenty
# for each of the starts of RedBlueDoors, the task of MT3 that has most.
RESETS = 20_000


class Table(NamedTuple):
    """One task. States and views are numbered.

    Attributes:
      views: the distinct observations, (views, 7, 7, 3).
      view: for each state, what the agent sees.
      following: for each state and action, the next state.
      terminates: likewise, whether the episode ends.
      succeeds: likewise, whether it ends with a reward.
      starts: for each seed, the state that MiniGrid resets to.
      time_limit: the most steps of an episode.
    """

    views: Any
    view: Any
    following: Any
    terminates: Any
    succeeds: Any
    starts: Any
    time_limit: Any


class Rollout(NamedTuple):
    """Arrays whose last axis is the step. Views are given by their numbers."""

    view: Any
    action: Any
    reward: Any
    next_view: Any
    terminated: Any
    truncated: Any


def make(task: str) -> Any:
    return gymnasium.make(f"MiniGrid-{task}-v0").unwrapped


def _state_of(environment: Any) -> Hashable:
    """All that a step depends on, but for the time."""
    carried = environment.carrying and environment.carrying.encode()
    place = *map(int, environment.agent_pos), int(environment.agent_dir)
    return environment.grid.encode().tobytes(), place, carried


def tabulate(task: str, resets: int = RESETS) -> Table:
    """Explores every state that can be reached from the first `resets` seeds."""
    numbers: dict[Hashable, int] = {}
    snapshots: list[bytes | None] = []
    images = []

    def number(environment: Any, seen: dict[str, Any], is_final: bool = False) -> int:
        state = _state_of(environment), is_final
        if state not in numbers:
            numbers[state] = len(numbers)
            snapshots.append(None if is_final else pickle.dumps(environment))
            images.append(seen["image"])
        return numbers[state]

    def outcome(snapshot: bytes | None, action: int) -> tuple[int, bool, bool]:
        if snapshot is None:
            return 0, True, False
        environment = pickle.loads(snapshot)
        seen, reward, terminated, _, _ = environment.step(action)
        return number(environment, seen, terminated), terminated, reward > 0

    first = make(task)
    starts = [number(first, first.reset(seed=seed)[0]) for seed in range(resets)]
    # The list of snapshots grows while it is read, until no new state is found.
    outcomes = [
        [outcome(snapshot, action) for action in range(NUM_ACTIONS)]
        for snapshot in snapshots
    ]
    following, terminates, succeeds = np.moveaxis(np.array(outcomes, np.int32), -1, 0)
    views, view = np.unique(images, axis=0, return_inverse=True)
    ends = terminates == 1, succeeds == 1
    return Table(views, view, following, *ends, np.array(starts), first.max_steps)


def step(
    table: Table, state: Array, time: Array, action: Array
) -> tuple[Array, Rollout]:
    """The next state and the transition, for an episode's step number `time` from 1."""
    following = table.following[state, action]
    reward = table.succeeds[state, action] * (1 - 0.9 * time / table.time_limit)
    views = table.view[state], table.view[following]
    ends = table.terminates[state, action], time >= table.time_limit
    return following, Rollout(views[0], action, reward, views[1], *ends)


@jax.jit(static_argnames="steps")
def rollout(table: Table, logits: Array, key: Array, steps: int) -> Rollout:
    """Resets one environment and steps it, starting a new episode where one ends.

    `logits` is the policy, with a row for each of the table's views.
    """

    def advance(carry: tuple[Array, Array], drawn: tuple[Array, Array]) -> Any:
        (state, time), (start, noise) = carry, drawn
        state = jnp.where(time == 0, start, state)
        action = jnp.argmax(logits[table.view[state]] + noise)
        state, transition = step(table, state, time + 1, action)
        ended = transition.terminated | transition.truncated
        return (state, jnp.where(ended, 0, time + 1)), transition

    start_key, action_key = jax.random.split(key)
    starts = jax.random.choice(start_key, table.starts, (steps,))
    noise = jax.random.gumbel(action_key, (steps, NUM_ACTIONS))
    return jax.lax.scan(advance, (starts[0], jnp.int32(0)), (starts, noise))[1]


@jax.jit(static_argnames=("episodes", "time_limit"))
def mean_return(
    table: Table, logits: Array, key: Array, episodes: int, time_limit: int
) -> Array:
    """The mean undiscounted return of whole episodes."""

    def first_return(key: Array) -> Array:
        path = rollout(table, logits, key, time_limit)
        # Only an episode's last step has a reward.
        return path.reward[jnp.argmax(path.terminated | path.truncated)]

    return jax.vmap(first_return)(jax.random.split(key, episodes)).mean()
