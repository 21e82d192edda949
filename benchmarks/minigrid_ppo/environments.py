"""Farama's MiniGrid tasks, stepped side by side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium
import minigrid
import numpy as np

gymnasium.register_envs(minigrid)

_TASKS = (
    "LavaGapS7",
    "RedBlueDoors-6x6",
    "MemoryS11",
    "DoorKey-6x6",
    "DistShift1",
    "SimpleCrossingS9N2",
    "MultiRoom-N2-S4",
)
SUITES = {"MT3": _TASKS[:3], "MT5": _TASKS[:5], "MT7": _TASKS}
NUM_ACTIONS = 7
VIEW = (7, 7, 3)

Policy = Callable[[np.ndarray], np.ndarray]


class Rollout(NamedTuple):
    """Arrays with the leading axes (task, step, copy)."""

    observation: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_observation: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class Environments:
    """Several copies of each task. Observations have the axes (task, copy, ...)."""

    def __init__(self, tasks: Sequence[str], copies: int, seed: Sequence[int]) -> None:
        self._shape = (len(tasks), copies)
        self._environments = {
            index: gymnasium.make(f"MiniGrid-{tasks[index[0]]}-v0").unwrapped
            for index in np.ndindex(self._shape)
        }
        self._observation = np.zeros(self._shape + VIEW, np.uint8)
        seeds = np.random.default_rng(seed).integers(2**31, size=self._shape)
        for index, environment in self._environments.items():
            first, _ = environment.reset(seed=int(seeds[index]))
            self._observation[index] = first["image"]

    def rollout(self, policy: Policy, steps: int) -> Rollout:
        """Steps every copy, starting a new episode where one ends."""
        transitions = [
            self._step(policy, np.ones(self._shape, bool)) for _ in range(steps)
        ]
        return Rollout(
            *(np.stack(field, 1) for field in zip(*transitions, strict=True))
        )

    def episode_returns(self, policy: Policy) -> np.ndarray:
        """The undiscounted return of each copy's current episode."""
        returns, running = np.zeros(self._shape), np.ones(self._shape, bool)
        while running.any():
            transition = self._step(policy, running)
            returns += transition.reward
            running &= ~(transition.terminated | transition.truncated)
        return returns

    def _step(self, policy: Policy, running: np.ndarray) -> Rollout:
        observation = self._observation.copy()
        action = policy(observation)
        reward = np.zeros(self._shape, np.float32)
        terminated, truncated = np.zeros((2, *self._shape), bool)
        next_observation = observation.copy()
        for index, environment in self._environments.items():
            if not running[index]:
                continue
            seen, reward[index], terminated[index], truncated[index], _ = (
                environment.step(action[index])
            )
            next_observation[index] = seen["image"]
            if terminated[index] or truncated[index]:
                seen, _ = environment.reset()
            self._observation[index] = seen["image"]
        return Rollout(
            observation, action, reward, next_observation, terminated, truncated
        )
