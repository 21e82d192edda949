"""One agent's training run: rollouts, updates and evaluations."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.common.diversity import alignment
from benchmarks.minigrid_ppo import environments, learner
from benchmarks.minigrid_ppo.environments import NUM_ACTIONS, Rollout, Table
from benchmarks.minigrid_ppo.networks import Network, Windows
from stiefax import experts

NUM_EXPERTS = {"MT3": 2, "MT5": 3}
# The policy is computed for all views, in pieces of this many for each task.
_PIECE = 128
# With the network as a static argument, all seeds share one compilation.
_init, _apply = (jax.jit(x, static_argnums=0) for x in (Network.init, Network.apply))


class Settings(NamedTuple):
    suite: str
    method: str
    seed: int
    iterations: int = 100
    steps: int = 2000
    episodes: int = 16


class Suite:
    """Several tasks, whose views are numbered together."""

    def __init__(self, tables: Sequence[Table]) -> None:
        counts = [len(table.views) for table in tables]
        self._time_limits = [table.time_limit for table in tables]
        self._first_view = np.cumsum([0, *counts[:-1]])[:, None]
        self._tables = jax.device_put(list(tables))
        views = np.concatenate([table.views for table in tables])
        self.windows = jax.device_put(Windows.of(views))
        width = -(-max(counts) // _PIECE) * _PIECE
        numbers = np.stack([np.arange(width) % count for count in counts])
        self._pieces = np.split(self._first_view + numbers, width // _PIECE, axis=1)

    def policy(self, actor: Network, params: Any) -> np.ndarray:
        """The logits (task, view, action) for each of a task's own views."""
        found = [learner.predict(actor, params, self.windows, x) for x in self._pieces]
        return np.concatenate(found, axis=1)

    def rollout(self, policy: Any, key: Any, steps: int) -> tuple[Rollout, np.ndarray]:
        """One environment's steps for each task, and the logits that chose them."""
        keys = jax.random.split(key, len(policy))
        each = [
            environments.rollout(*task, steps)
            for task in zip(self._tables, policy, keys, strict=True)
        ]
        rollout = Rollout(*map(np.stack, zip(*each, strict=True)))
        logits = np.take_along_axis(policy, rollout.view[..., None], axis=1)
        return rollout._replace(
            view=rollout.view + self._first_view,
            next_view=rollout.next_view + self._first_view,
        ), logits

    def returns(self, policy: Any, key: Any, episodes: int) -> list[float]:
        keys = jax.random.split(key, len(policy))
        tasks = zip(self._tables, policy, keys, self._time_limits, strict=True)
        return [
            float(environments.mean_return(*task, episodes, limit))
            for *task, limit in tasks
        ]


def diversity(actor: Network, params: Any, suite: Suite, view: Any) -> dict[str, float]:
    """Of the actor's raw experts, averaged over tasks. One network has none."""
    outputs = _apply(actor, params, suite.windows, view)[1]
    if outputs is None:
        return {}
    return {
        "cosine": float(experts.pairwise_cosine(outputs.raw).mean()),
        "effective_rank": float(experts.effective_rank(outputs.raw).mean()),
        "cka": float(np.mean([alignment(task) for task in outputs.raw])),
        "length": float(np.linalg.norm(outputs.raw, axis=-2).mean()),
    }


def train(settings: Settings, suite: Suite) -> dict[str, Any]:
    """Each task's return after each iteration, and the experts' diversity."""
    began = time.process_time()
    shape = settings.method, NUM_EXPERTS[settings.suite]
    actor, critic = Network(*shape, NUM_ACTIONS), Network(*shape, 1)
    random = np.random.default_rng(settings.seed)
    actor_key, critic_key, key = jax.random.split(jax.random.key(settings.seed), 3)

    def start(network: Network, key: Any) -> learner.Model:
        views = np.zeros((len(environments.SUITES[settings.suite]), 1), int)
        params = _init(network, key, suite.windows, views)
        return learner.Model(params, learner.OPTIMIZER.init(params))

    agent = learner.Agent(start(actor, actor_key), start(critic, critic_key))
    policy = suite.policy(actor, agent.actor.params)
    # Every run's diversity is measured on the same views: those of a random walk.
    probe = suite.rollout(0 * policy, jax.random.key(0), settings.steps)[0].view[:, ::8]
    at_start = diversity(actor, agent.actor.params, suite, probe)
    returns = []
    for acting, evaluating in jax.random.split(key, (settings.iterations, 2)):
        rollout, logits = suite.rollout(policy, acting, settings.steps)
        agent = learner.update(
            actor, critic, agent, suite.windows, rollout, logits, random
        )
        policy = suite.policy(actor, agent.actor.params)
        returns.append(suite.returns(policy, evaluating, settings.episodes))
    return {
        "returns": returns,
        "diversity_at_start": at_start,
        "diversity": diversity(actor, agent.actor.params, suite, probe),
        "processor_seconds": time.process_time() - began,
    }
