"""The environments and the PPO learner, against MiniGrid, PyTorch and known values.

`python -m tests.benchmarks.test_minigrid` records the episodes with the installed
MiniGrid. The file in the repository is from version 2.3.1, which MOORE's authors used.
"""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

from benchmarks import moore_minigrid
from benchmarks.minigrid_ppo import environments, learner
from benchmarks.minigrid_ppo.environments import SUITES, Rollout, Table
from benchmarks.minigrid_ppo.networks import Expert, Network, Windows
from tests.helpers import assert_close

pytestmark = pytest.mark.slow

EPISODES, SEEDS = Path(__file__).with_name("minigrid_episodes.npz"), 2
VIEWS = np.random.default_rng(0).integers(2, size=(6, 7, 7, 3), dtype=np.uint8)


def test_advantages_bootstrap_after_a_time_limit_but_not_after_the_end():
    ended, timed_out = np.eye(4, dtype=bool)[1:3, None]
    rollout = Rollout(None, None, np.array([[0.0, 1, 0, 0]]), None, ended, timed_out)
    found = learner.advantages(
        rollout, np.array([[0.5, 0.6, 0.2, 0.1]]), np.array([[0.6, 9, 0.3, 0.4]])
    )
    assert_close(found, np.array([[0.094 + 0.9405 * 0.4, 0.4, 0.097, 0.296]]))


@pytest.mark.parametrize(
    ("ratio", "advantage", "surrogate"),
    [(1.1, 2, 2.2), (2, 1, 1.2), (2, -1, -2), (0.5, -1, -0.8), (0.5, 1, 0.5)],
)
def test_the_policy_loss_clips_pessimistically(ratio, advantage, surrogate):
    found = learner.policy_loss(
        jnp.zeros((1, 4)), jnp.array([2]), np.log(0.25 / ratio), advantage
    )
    assert found[0] == pytest.approx(-surrogate - 0.01 * np.log(4), rel=1e-6)


def test_value_loss_and_normalisation():
    losses = learner.value_loss(jnp.array([[1.0], [2.0]]), jnp.array([0.0, 5.0]))
    assert losses.tolist() == [1, 9]
    assert_close(
        learner.normalize_per_task(jnp.array([[1.0, 3], [50, 10]])),
        np.array([[-1, 1], [1, -1]]),
    )


def test_minibatches_have_the_authors_sizes_and_draw_from_all_tasks_together():
    batches = list(learner.minibatches(3, 2000, np.random.default_rng(0)))
    assert [len(task) for task, _ in batches] == [768] * 7 + [624]
    task, step = np.concatenate(batches, axis=1)
    assert sorted(2000 * task + step) == list(range(6000))
    assert len({np.sum(task == 0) for task, _ in batches[:-1]}) > 1


def test_an_iteration_is_plain_ppo_with_one_step_of_the_critic(monkeypatch):
    """The oracle runs the networks on every sample, with no padding."""
    monkeypatch.setattr(learner, "BATCH_SIZE", 4)
    monkeypatch.setattr(learner, "OPTIMIZER", optax.sgd(0.05))
    random, windows = np.random.default_rng(0), jax.device_put(Windows.of(VIEWS))
    view, action, next_view = random.integers(6, size=(3, 2, 7))
    never = np.zeros((2, 7), bool)
    rollout = Rollout(view, action, random.random((2, 7)), next_view, never, never)
    actor, critic = Network("mixture", 2, 7), Network("single", 2, 1)
    weights = [x.init(jax.random.key(0), windows, view) for x in (actor, critic)]

    def descended(params, loss):
        return optax.tree.add_scale(params, -0.05, jax.grad(loss)(params))

    values, next_values = (
        critic.apply(weights[1], windows, x)[0][..., 0] for x in (view, next_view)
    )
    advantage = learner.advantages(rollout, values, next_values)
    logits = actor.apply(weights[0], windows, view)[0]
    old = learner.log_probability(logits, action)
    normalized = scipy.stats.zscore(advantage, axis=1)

    @jax.jit
    def actor_step(params, batch):
        def loss(params):
            logits = actor.apply(params, windows, view)[0]
            return learner.policy_loss(logits, action, old, normalized)[batch].mean()

        return descended(params, loss)

    def critic_loss(params):
        predicted = critic.apply(params, windows, view)[0][..., 0]
        return jnp.mean((predicted - advantage - values) ** 2)

    expected, random = weights[0], np.random.default_rng(1)
    for _ in range(8):
        for batch in learner.minibatches(2, 7, random):
            expected = actor_step(expected, batch)
    expected = expected, descended(weights[1], critic_loss)
    agent = learner.Agent(*(learner.Model(x, optax.sgd(1).init(x)) for x in weights))
    random = np.random.default_rng(1)
    agent = learner.update(actor, critic, agent, windows, rollout, logits, random)
    assert_close((agent.actor.params, agent.critic.params), expected, 1e-5)


def test_an_expert_is_three_convolutions():
    inputs, features = (jax.device_put(Windows.of(VIEWS)), np.arange(6)), VIEWS * 1.0
    variables = Expert().init(jax.random.key(0), inputs)
    for index, layer in enumerate(variables["params"].values()):
        kernel = layer["kernel"].reshape(2, 2, features.shape[-1], -1)
        features = layer["bias"] + jax.lax.conv_general_dilated(
            features,
            kernel,
            (1, 1),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        features = jnp.maximum(features, 0) if index < 2 else features
    assert_close(Expert().apply(variables, inputs), features.reshape(6, 1024), 1e-5)


def test_every_parameter_starts_as_in_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    windows, view = jax.device_put(Windows.of(VIEWS)), np.zeros((3, 1), int)
    init = jax.vmap(lambda key: Network("moore", 2, 7).init(key, windows, view))
    params = jax.jit(init)(jax.random.split(jax.random.key(0), 64))["params"]
    mixture, heads = params["OrthogonalExperts_0"], params["VmapHead_0"]
    layers = [
        (mixture["expert"]["Dense_0"], lambda: torch.nn.Conv2d(3, 16, 2)),
        (mixture["expert"]["Dense_1"], lambda: torch.nn.Conv2d(16, 32, 2)),
        (mixture["expert"]["Dense_2"], lambda: torch.nn.Conv2d(32, 64, 2)),
        (heads["Dense_0"], lambda: torch.nn.Linear(1024, 128)),
        (heads["Dense_1"], lambda: torch.nn.Linear(128, 7)),
        ({"kernel": mixture["task_weights"]}, lambda: torch.nn.Linear(3, 2)),
    ]
    for ours, create in layers:
        theirs = [create() for _ in range(64)]
        for name, values in ours.items():
            drawn = [getattr(x, name.replace("kernel", "weight")) for x in theirs]
            drawn = torch.stack(drawn).detach().ravel()
            test = scipy.stats.ks_2samp(values.ravel()[:9999], drawn[:9999])
            assert test.pvalue > 1e-3


def episode(environment, seed, actions):
    """Rows of (seed, time, action, reward, terminated, truncated), and the views."""
    rows, views = [], [environment.reset(seed=seed)[0]["image"]]
    for time, action in enumerate(actions, 1):
        seen, reward, *ends, _ = environment.step(action)
        rows.append((seed, time, action, reward, *ends))
        views.append(seen["image"])
        if any(ends):
            return np.float32(rows), np.array(views)


def recorded_episodes(task):
    """One episode that runs out of time, ten at random, and three that succeed."""
    environment, random = environments.make(task), np.random.default_rng(0)
    walks = (
        episode(environment, seed, random.choice([0, 1, 2, 2, 2, 3, 4, 5, 6], 999))
        for seed in itertools.cycle(range(SEEDS))
    )
    episodes = [episode(environment, 0, [0] * 999), *itertools.islice(walks, 10)]
    episodes += itertools.islice((x for x in walks if x[0][-1, 3] > 0), 3)
    rows, views = map(np.concatenate, zip(*episodes, strict=True))
    return {task: rows, f"{task} views": views}


@pytest.mark.parametrize("task", SUITES["MT5"])
def test_a_table_replays_minigrids_episodes(task):
    table, recorded = environments.tabulate(task, SEEDS), np.load(EPISODES)
    rows, views = recorded[task], iter(recorded[f"{task} views"])
    assert rows[:, 3:].any(axis=0).all()
    for seed, time, action, reward, *ends in rows.tolist():
        if time == 1:
            state = table.starts[int(seed)]
            assert (table.views[table.view[state]] == next(views)).all()
        state, found = environments.step(table, state, time, int(action))
        assert (table.views[found.next_view] == next(views)).all()
        assert abs(found.reward - reward) < 1e-7
        assert [found.terminated, found.truncated] == ends


def test_rollouts_restart_episodes_and_keep_their_last_view():
    # A corridor of three states. The first action waits, and every other walks on.
    following = np.minimum(np.arange(3)[:, None] + (np.arange(7) > 0), 2)
    ends = following == 2
    table = Table(None, np.arange(3), following, ends, ends, np.zeros(1, int), 3)
    walk, wait = (np.tile(99.0 * np.eye(7)[action], (3, 1)) for action in (1, 0))
    key = jax.random.key(0)
    rollout = environments.rollout(table, walk, key, 4)
    assert rollout.view.tolist() == [0, 1, 0, 1]
    assert rollout.next_view.tolist() == [1, 2, 1, 2]
    assert_close(rollout.reward, np.array([0, 0.4, 0, 0.4]))
    assert environments.rollout(table, wait, key, 6).truncated.tolist() == [0, 0, 1] * 2
    assert_close(environments.mean_return(table, walk, key, 5, 3), 0.4)


def test_the_statistics():
    run = {"returns": np.arange(1, 101)[:, None] * [1, 3], "diversity": {}}
    assert moore_minigrid.statistics(run) == {"final": 191, "area": 101}
    # Equal variances of 1 give 4 degrees of freedom, whose quantile is 2.776.
    lead = moore_minigrid.difference([4, 5, 6], [1, 2, 3])
    assert_close(lead, (3, 2.776 * (2 / 3) ** 0.5), 1e-3)


if __name__ == "__main__":
    episodes = [recorded_episodes(task).items() for task in SUITES["MT5"]]
    np.savez_compressed(EPISODES, **{k: v for each in episodes for k, v in each})
