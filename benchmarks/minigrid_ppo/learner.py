"""PPO's update, as pure functions. A rollout's axes are (task, step)."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.minigrid_ppo.environments import Rollout
from benchmarks.minigrid_ppo.networks import Network, Windows

DISCOUNT = 0.99
TRACE_DECAY = 0.95
CLIP = 0.2
ENTROPY_BONUS = 0.01
ACTOR_EPOCHS = 8
# A minibatch has this many samples for each task, but draws them from all together.
BATCH_SIZE = 256
OPTIMIZER = optax.adam(1e-3)
# The distinct views are padded to a multiple of this, so few shapes are compiled.
_PADDING = 16


class Model(NamedTuple):
    params: Any
    optimizer_state: Any


class Agent(NamedTuple):
    actor: Model
    critic: Model


@jax.jit
def advantages(rollout: Rollout, values: Array, next_values: Array) -> Array:
    """Generalised advantage estimates.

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
    return -(surrogate + ENTROPY_BONUS * entropy)


def value_loss(values: Array, returns: Array) -> Array:
    return (values[..., 0] - returns) ** 2


def minibatches(tasks: int, steps: int, random: np.random.Generator) -> Iterator[Any]:
    """One epoch, as indices (task, step). The last minibatch has the samples left."""
    order, size = random.permutation(tasks * steps), BATCH_SIZE * tasks
    for batch in np.split(order, range(size, len(order), size)):
        yield np.divmod(batch, steps)


def distinct(
    task: np.ndarray, view: np.ndarray, tasks: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each task's distinct views, and each sample's place among its own task's.

    Most views in a batch are repeats, so the networks run on the distinct ones alone.
    """
    place, found = np.zeros_like(view), []
    for index in range(tasks):
        views, place[task == index] = np.unique(
            view[task == index], return_inverse=True
        )
        found.append(views)
    size = -(-max(map(len, found)) // _PADDING) * _PADDING
    return np.stack([np.resize(views, size) for views in found]), place


@functools.partial(jax.jit, static_argnums=0)
def predict(network: Network, params: Any, windows: Windows, view: Array) -> Array:
    return network.apply(params, windows, view)[0]


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _descend(
    network: Network,
    loss: Callable[..., Array],
    model: Model,
    windows: Windows,
    view: Array,
    samples: tuple[Array, ...],
    count: Array,
) -> Model:
    """One step on the mean loss of the first `count` samples. The rest are padding."""
    task, place, *targets = samples

    def objective(params: Any) -> Array:
        losses = loss(predict(network, params, windows, view)[task, place], *targets)
        return losses.mean(where=jnp.arange(len(task)) < count)

    gradients = jax.grad(objective)(model.params)
    updates, state = OPTIMIZER.update(gradients, model.optimizer_state)
    return Model(optax.apply_updates(model.params, updates), state)


def update(
    actor: Network,
    critic: Network,
    agent: Agent,
    windows: Windows,
    rollout: Rollout,
    logits: np.ndarray,
    random: np.random.Generator,
) -> Agent:
    """One PPO iteration on a rollout, whose actions were drawn from `logits`."""
    tasks, steps = rollout.reward.shape
    task_of = np.indices((tasks, steps))[0]

    def descend(
        network: Network, loss: Callable, model: Model, batch: Any, *targets: Any
    ) -> Model:
        task, size = batch[0], max(len(batch[0]), BATCH_SIZE * tasks)
        view, place = distinct(task, rollout.view[batch], tasks)
        samples = task, place, *(np.asarray(target)[batch] for target in targets)
        padded = tuple(np.resize(each, size) for each in samples)
        return _descend(network, loss, model, windows, view, padded, len(task))

    seen = np.stack([rollout.view, rollout.next_view])
    view, place = distinct(np.stack([task_of] * 2), seen, tasks)
    predicted = np.asarray(predict(critic, agent.critic.params, windows, view))
    values, next_values = predicted[task_of, place, 0]
    advantage = advantages(rollout, values, next_values)
    old = log_probability(jnp.asarray(logits), rollout.action)
    targets = rollout.action, old, normalize_per_task(advantage)

    model = agent.actor
    for _ in range(ACTOR_EPOCHS):
        for batch in minibatches(tasks, steps, random):
            model = descend(actor, policy_loss, model, batch, *targets)
    # The critic takes one step, on the whole rollout.
    everything = np.divmod(np.arange(tasks * steps), steps)
    returns = advantage + values
    return Agent(model, descend(critic, value_loss, agent.critic, everything, returns))
