"""One agent's training run: rollouts, updates and evaluations."""

from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.common.diversity import alignment
from benchmarks.common.runs import Runs
from benchmarks.minigrid_ppo import learner
from benchmarks.minigrid_ppo.environments import (
    NUM_ACTIONS,
    SUITES,
    VIEW,
    Environments,
    Policy,
)
from benchmarks.minigrid_ppo.networks import Network
from stiefax import experts

NUM_EXPERTS = {"MT3": 2, "MT5": 3, "MT7": 4}
COPIES = 8
_TRAINING, _ACTING, _EVALUATING = range(3)


class Settings(NamedTuple):
    suite: str
    method: str
    seed: int
    shared_head: bool = False
    iterations: int = 100
    steps: int = 2000
    episodes: int = 16
    evaluate_every: int = 10


class Progress(NamedTuple):
    agent: learner.Agent
    environments: Environments
    evaluations: list[dict[str, Any]]


def _networks(settings: Settings) -> tuple[Network, Network]:
    shape = settings.method, NUM_EXPERTS[settings.suite], settings.shared_head
    return Network(*shape, NUM_ACTIONS, 0.01), Network(*shape, 1, 1.0)


def _policy(network: Network, params: Any, random: np.random.Generator) -> Policy:
    def act(views: np.ndarray) -> np.ndarray:
        logits = np.asarray(learner.predict(network, params, views))
        return np.argmax(logits + random.gumbel(size=logits.shape), axis=-1)

    return act


def _diversity(network: Network, params: Any, views: np.ndarray) -> dict[str, float]:
    outputs = jax.jit(network.apply)(params, views)[1]
    if outputs is None:
        return {}
    return {
        f"{measure.__name__}_{moment}": float(measure(vectors).mean())
        for moment, vectors in (
            ("before", outputs.raw),
            ("after", outputs.orthogonalized),
        )
        for measure in (experts.pairwise_cosine, experts.effective_rank)
    }


def final_alignment(settings: Settings, agent: learner.Agent) -> dict[str, float]:
    """The CKA between the actor's experts on fresh episodes, averaged over tasks."""
    if settings.method == "single":
        return {}
    actor, seed = (
        _networks(settings)[0],
        (settings.seed, _EVALUATING, settings.iterations),
    )
    policy = _policy(actor, agent.actor.params, np.random.default_rng(seed))
    views = (
        Environments(SUITES[settings.suite], COPIES, seed)
        .rollout(policy, 32)
        .observation
    )
    outputs = jax.jit(actor.apply)(
        agent.actor.params, views.reshape(len(views), -1, *VIEW)
    )[1]
    return {
        f"cka_{moment}": float(np.mean([alignment(task) for task in vectors]))
        for moment, vectors in (
            ("before", outputs.raw),
            ("after", outputs.orthogonalized),
        )
    }


def train(settings: Settings, runs: Runs) -> Progress:
    """Trains an agent, or goes on with its saved run."""
    tasks = SUITES[settings.suite]
    actor, critic = _networks(settings)
    actor_key, critic_key = jax.random.split(jax.random.key(settings.seed))

    def start() -> Progress:
        views = np.zeros((len(tasks), 1, *VIEW), np.uint8)
        models = []
        for network, key in ((actor, actor_key), (critic, critic_key)):
            params = jax.jit(network.init)(key, views)
            models.append(learner.Model(params, learner.OPTIMIZER.init(params)))
        environments = Environments(tasks, COPIES, (settings.seed, _TRAINING))
        return Progress(learner.Agent(*models), environments, [])

    def advance(progress: Progress, iteration: int) -> Progress:
        agent, environments, evaluations = progress
        random = np.random.default_rng((settings.seed, _ACTING, iteration))
        policy = _policy(actor, agent.actor.params, random)
        rollout = environments.rollout(policy, settings.steps // COPIES)
        agent = learner.update(actor, critic, agent, rollout, random)
        done = iteration + 1
        if done % settings.evaluate_every == 0 or done == settings.iterations:
            seed = settings.seed, _EVALUATING, iteration
            returns = Environments(tasks, settings.episodes, seed).episode_returns(
                _policy(actor, agent.actor.params, random)
            )
            views = rollout.observation[:, :, 0]
            evaluation = {
                "steps": done * settings.steps,
                "returns": returns.mean(axis=1).tolist(),
                **_diversity(actor, agent.actor.params, views),
            }
            evaluations = [*evaluations, evaluation]
        return Progress(agent, environments, evaluations)

    def describe(progress: Progress) -> str:
        latest = progress.evaluations[-1:]
        return "".join(f"returns {np.round(item['returns'], 2)}" for item in latest)

    label = f"{settings.suite} {settings.method}, seed {settings.seed}"
    return runs.loop(settings, label, settings.iterations, start, advance, describe)
