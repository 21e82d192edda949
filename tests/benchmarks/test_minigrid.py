"""The parts of the PPO learner, against known values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.common.runs import Runs
from benchmarks.minigrid_ppo import learner, training
from benchmarks.minigrid_ppo.environments import SUITES, Environments, Rollout
from benchmarks.minigrid_ppo.networks import Expert, Network
from tests import oracle
from tests.helpers import assert_close

pytestmark = pytest.mark.slow


def test_advantages_bootstrap_after_a_time_limit_but_not_after_the_end():
    def column(*values):
        return np.array(values).reshape(1, -1, 1)

    ended, timed_out = (
        column(False, True, False, False),
        column(False, False, True, False),
    )
    rollout = Rollout(None, None, column(0.0, 1, 0, 0), None, ended, timed_out)
    found = learner.advantages(
        rollout, column(0.5, 0.6, 0.2, 0.1), column(0.6, 9, 0.3, 0.4)
    )
    assert_close(found, column(0.094 + 0.9405 * 0.4, 0.4, 0.097, 0.296))


@pytest.mark.parametrize(
    ("ratio", "advantage", "surrogate"),
    [(1.1, 2, 2.2), (2, 1, 1.2), (2, -1, -2), (0.5, -1, -0.8), (0.5, 1, 0.5)],
)
def test_the_policy_loss_clips_pessimistically(ratio, advantage, surrogate):
    found = learner.policy_loss(
        jnp.zeros((1, 4)), jnp.array([2]), np.log(0.25 / ratio), advantage
    )
    assert found == pytest.approx(-surrogate - 0.01 * np.log(4), rel=1e-6)


def test_value_loss_and_normalisation():
    assert learner.value_loss(jnp.array([[[1.0], [2.0]]]), jnp.array([[0.0, 5.0]])) == 5
    assert_close(
        learner.normalize_per_task(jnp.array([[1.0, 3], [50, 10]])),
        np.array([[-1, 1], [1, -1]]),
    )


def test_distinct_views_lose_nothing():
    random = np.random.default_rng(0)
    views = random.integers(9, size=(40, 7, 7, 3), dtype=np.uint8)[
        random.integers(40, size=(3, 250))
    ]
    table, places = learner.distinct(views)
    assert table.shape[1] == 64
    assert (table[np.arange(3)[:, None], places] == views).all()


def test_an_expert_is_three_convolutions():
    image = features = oracle.normal((2, 7, 7, 3))
    variables = Expert().init(jax.random.key(0), image)
    for index, layer in enumerate(variables["params"].values()):
        kernel = layer["kernel"].reshape(2, 2, features.shape[-1], -1)
        features = jax.lax.conv_general_dilated(
            features,
            kernel,
            (1, 1),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        features = jnp.maximum(features, 0) if index < 2 else features
    assert_close(Expert().apply(variables, image), features.reshape(2, 1024), 1e-5)


@pytest.mark.parametrize(
    ("shared", "shape"), [(True, (1027, 128)), (False, (3, 1024, 128))]
)
def test_heads(shared, shape):
    variables = jax.eval_shape(
        Network("moore", 2, shared, 7, 1).init,
        jax.random.key(0),
        jnp.zeros((3, 1, 7, 7, 3)),
    )
    assert shape in [leaf.shape for leaf in jax.tree.leaves(variables)]


def test_rollouts_restart_episodes_and_keep_their_last_view():
    # Walking straight on, DistShift1's agent reaches the lava at its second step.
    rollout = Environments(["DistShift1"], 1, [0]).rollout(lambda _: np.array([[2]]), 4)
    assert rollout.terminated.ravel().tolist() == [False, True, False, True]
    seen, following = rollout.observation[0], rollout.next_observation[0]
    assert (seen[1] == following[0]).all() and (seen[2] == seen[0]).all()
    assert (seen[2] != following[1]).any()
    assert Environments(SUITES["MT7"], 2, [0]).rollout(
        lambda _: np.zeros((7, 2), int), 1
    ).reward.shape == (7, 1, 2)


def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    settings = training.Settings(
        "MT3", "single", 0, True, iterations=2, steps=16, episodes=1
    )
    unbroken = training.train(settings, Runs(None))
    update, calls = learner.update, []

    def fails_once(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return update(*arguments)

    monkeypatch.setattr(learner, "update", fails_once)
    with pytest.raises(KeyboardInterrupt):
        training.train(settings, Runs(tmp_path, 0))
    resumed = training.train(settings, Runs(tmp_path, 0))
    assert len(calls) == 3
    assert_close(resumed.agent, unbroken.agent, 0)
