"""PPO's update, as pure functions. Every array's first axis is the task."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.minigrid_ppo.environments import Rollout
from benchmarks.minigrid_ppo.networks import Network

DISCOUNT = 0.99
TRACE_DECAY = 0.95
CLIP = 0.2
ENTROPY_BONUS = 0.01
ACTOR_EPOCHS = 8
CRITIC_EPOCHS = 1
MINIBATCHES = 8
_PADDING = 32
OPTIMIZER = optax.adam(1e-3)


class Model(NamedTuple):
    params: Any
    optimizer_state: Any


class Agent(NamedTuple):
    actor: Model
    critic: Model


def advantages(rollout: Rollout, values: Array, next_values: Array) -> Array:
    """Generalised advantage estimates, for arrays with the axes (task, step, copy).

    An episode that ran out of time still has a future, so only a terminated one
    drops the next value; either ends the trace.
    """
    future = jnp.where(rollout.terminated, 0, DISCOUNT * next_values)
    surprises = rollout.reward + future - values
    decays = jnp.where(
        rollout.terminated | rollout.truncated, 0, DISCOUNT * TRACE_DECAY
    )

    def accumulate(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        surprise, decay = step
        return (surprise + decay * later,) * 2

    by_step = surprises.swapaxes(0, 1), decays.swapaxes(0, 1)
    start = jnp.zeros_like(surprises[:, 0])
    return jax.lax.scan(accumulate, start, by_step, reverse=True)[1].swapaxes(0, 1)


def normalize_per_task(values: Array) -> Array:
    centred = values - values.mean(axis=1, keepdims=True)
    return centred / (values.std(axis=1, keepdims=True) + 1e-8)


def log_probability(logits: Array, action: Array) -> Array:
    return -optax.softmax_cross_entropy_with_integer_labels(logits, action)


def policy_loss(logits: Array, action: Array, old: Array, advantage: Array) -> Array:
    """The clipped surrogate less the entropy bonus; `old` is a log-probability."""
    ratio = jnp.exp(log_probability(logits, action) - old)
    clipped = jnp.clip(ratio, 1 - CLIP, 1 + CLIP)
    surrogate = jnp.minimum(ratio * advantage, clipped * advantage)
    entropy = optax.softmax_cross_entropy(logits, jax.nn.softmax(logits))
    return -jnp.mean(surrogate + ENTROPY_BONUS * entropy)


def value_loss(values: Array, returns: Array) -> Array:
    return jnp.mean((values[..., 0] - returns) ** 2)


@functools.partial(jax.jit, static_argnums=0)
def predict(network: Network, params: Any, views: Array) -> Array:
    return network.apply(params, views)[0]


def distinct(views: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each task's distinct views, and where each view lies among them.

    Most views in a batch are repeats, so the networks run on the distinct ones alone.
    Padding their number keeps the shapes to compile few.
    """
    rows = np.ascontiguousarray(views).reshape(*views.shape[:2], -1)
    found = [
        np.unique(task.view(f"V{task.shape[1]}")[:, 0], True, True)[1:] for task in rows
    ]
    size = -(-max(len(first) for first, _ in found) // _PADDING) * _PADDING
    padded = [
        task[np.resize(first, size)]
        for task, (first, _) in zip(views, found, strict=True)
    ]
    return np.stack(padded), np.stack([places for _, places in found])


def _predict_in_pieces(network: Network, params: Any, views: np.ndarray) -> np.ndarray:
    views, places = distinct(views)
    pieces = np.split(views, views.shape[1] // _PADDING, axis=1)
    outputs = np.concatenate([predict(network, params, piece) for piece in pieces], 1)
    return np.take_along_axis(outputs, places[..., None], axis=1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _descend(
    network: Network,
    loss: Callable[..., Array],
    model: Model,
    views: Array,
    places: Array,
    *targets: Array,
) -> Model:
    def objective(params: Any) -> Array:
        outputs = predict(network, params, views)
        return loss(jnp.take_along_axis(outputs, places[..., None], axis=1), *targets)

    gradients = jax.grad(objective)(model.params)
    updates, state = OPTIMIZER.update(gradients, model.optimizer_state)
    return Model(optax.apply_updates(model.params, updates), state)


def update(
    actor: Network,
    critic: Network,
    agent: Agent,
    rollout: Rollout,
    random: np.random.Generator,
) -> Agent:
    """One PPO iteration on a rollout."""
    shape = rollout.reward.shape

    def flat(array: Any) -> Any:
        return array.reshape(shape[0], -1, *array.shape[3:])

    def fit(
        network: Network, loss: Callable, model: Model, epochs: int, *targets: Any
    ) -> Model:
        for _ in range(epochs):
            for batch in np.array_split(
                random.permutation(views.shape[1]), MINIBATCHES
            ):
                picked = (np.asarray(target)[:, batch] for target in targets)
                model = _descend(
                    network, loss, model, *distinct(views[:, batch]), *picked
                )
        return model

    views, action = flat(rollout.observation), flat(rollout.action)
    values, next_values = (
        _predict_in_pieces(critic, agent.critic.params, flat(seen)).reshape(shape)
        for seen in (rollout.observation, rollout.next_observation)
    )
    advantage = jax.jit(advantages)(rollout, values, next_values)
    logits = _predict_in_pieces(actor, agent.actor.params, views)
    old = log_probability(jnp.asarray(logits), action)
    normalized = normalize_per_task(flat(advantage))
    return Agent(
        fit(actor, policy_loss, agent.actor, ACTOR_EPOCHS, action, old, normalized),
        fit(critic, value_loss, agent.critic, CRITIC_EPOCHS, flat(advantage + values)),
    )
