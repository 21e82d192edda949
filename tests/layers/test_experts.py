import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import stiefax.linen
import stiefax.nnx
from stiefax import experts
from tests import oracle
from tests.helpers import assert_close
from tests.step.test_orthogonalize import textbook_gram_schmidt

INPUTS, TASK = oracle.normal((5, 6)), np.array([0, 2, 1, 1, 2])


def linen_layer(mode, **options):
    layer = stiefax.linen.OrthogonalExperts(nn.Dense(8), 4, 3, mode, **options)
    variables = layer.init(jax.random.key(0), INPUTS, TASK)
    params = variables["params"]
    return layer.bind(variables), params["expert"]["kernel"], params["task_weights"]


def nnx_layer(mode, **options):
    layer = stiefax.nnx.OrthogonalExperts(
        lambda rngs: nnx.Linear(6, 8, rngs=rngs),
        4,
        3,
        mode,
        **options,
        rngs=nnx.Rngs(0),
    )
    return layer, layer.expert.kernel[...], layer.task_weights[...]


@pytest.mark.parametrize("create", [linen_layer, nnx_layer])
@pytest.mark.parametrize(
    ("mode", "orthogonalize"),
    [
        (None, oracle.wide),
        ("gram_schmidt", textbook_gram_schmidt),
        ("normalize", lambda raw: raw / np.linalg.norm(raw, axis=-2, keepdims=True)),
        ("symmetric", oracle.polar),
    ],
)
@pytest.mark.slow(keep=["None-wide-linen_layer", "symmetric-polar-nnx_layer"])
def test_layers_follow_the_formula(create, mode, orthogonalize):
    layer, kernels, weights = create(mode)
    raw = np.stack([INPUTS @ kernel for kernel in kernels], axis=-1)
    assert np.linalg.matrix_rank(raw).tolist() == [4] * 5
    mixed = np.einsum("bdk,bk->bd", orthogonalize(raw), np.asarray(weights)[TASK])
    assert_close(
        tuple(layer.outputs(INPUTS, TASK)), (mixed, raw, orthogonalize(raw)), 5e-6
    )
    assert_close(layer(INPUTS, 1)[2:4], mixed[2:4], 5e-6)


@pytest.mark.parametrize("create", [linen_layer, nnx_layer])
def test_the_task_weights_start_as_asked(create):
    weights = create(None, task_weights_init=nn.initializers.constant(0.25))[2]
    assert_close(weights, np.full((3, 4), 0.25), 0)


def test_the_default_task_weights_are_normal():
    key = jax.random.key(3)
    expected = jax.random.normal(key, (3, 5)) * 5**-0.5
    found = experts._initial_task_weights(key, 3, 5, None)
    # Newer versions of JAX compile the initialiser, which folds two factors into one.
    assert_close(found, expected, 0, 2 * np.finfo("float32").eps)


@pytest.mark.slow
def test_normalising_works_at_any_magnitude_and_with_more_experts_than_features():
    outputs = jnp.array([[3e30, 3e-30, 0], [4e30, -4e-30, 0]])

    def mixed(outputs):
        return experts.mix(outputs, jnp.array([[1.0, 2, 5]]), 0, "normalize").mixed

    assert_close(mixed(outputs), np.array([1.8, -0.8]))
    assert np.isfinite(jax.jacrev(mixed)(outputs)).all()


@pytest.mark.parametrize(
    "wrap", [lambda function: function, jax.jit], ids=["eager", "jit"]
)
def test_a_task_for_each_sequence_is_never_read_as_one_for_each_position(wrap):
    outputs, weights, task = (
        jnp.ones((4, 4, 8, 1)),
        jnp.arange(4.0)[:, None],
        np.arange(4),
    )
    mix = wrap(lambda task: experts.mix(outputs, weights, task, None).mixed[..., 0])
    with pytest.raises(ValueError, match="a scalar, or have an axis for each") as error:
        mix(task)
    by_sequence, by_position = (
        eval(code, {"task": task})
        for code in re.findall(r"task\[.*?\]", str(error.value))
    )
    assert_close(mix(by_sequence), np.indices((4, 4))[0], 0)
    assert_close(mix(by_position), np.indices((4, 4))[1], 0)


def test_linen_experts_keep_their_own_statistics_and_dropout():
    class Expert(nn.Module):
        @nn.compact
        def __call__(self, inputs, train):
            features = nn.BatchNorm(not train)(nn.Dense(8)(inputs))
            return nn.Dropout(0.5, deterministic=not train)(features)

    layer = stiefax.linen.OrthogonalExperts(Expert(), 4, 3)
    variables = layer.init(jax.random.key(0), INPUTS, TASK, train=False)
    outputs, changed = layer.apply(
        variables,
        INPUTS,
        TASK,
        train=True,
        method="outputs",
        mutable="batch_stats",
        rngs={"dropout": jax.random.key(1)},
    )
    means = changed["batch_stats"]["expert"]["BatchNorm_0"]["mean"]
    assert len(np.unique(means, axis=0)) == 4
    assert len(np.unique((outputs.raw == 0).reshape(-1, 4), axis=1).T) == 4


def test_nnx_experts_keep_their_own_statistics_and_dropout():
    def create(rngs):
        layers = (
            nnx.Linear(6, 8, rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        return nnx.Sequential(*layers)

    layer = stiefax.nnx.OrthogonalExperts(create, 4, 3, rngs=nnx.Rngs(0))
    raw = nnx.jit(lambda layer: layer.outputs(INPUTS, TASK).raw)(layer)
    assert len(np.unique(layer.expert.layers[1].mean[...], axis=0)) == 4
    assert len(np.unique((raw == 0).reshape(-1, 4), axis=1).T) == 4


def test_the_symmetric_form_favours_no_expert():
    outputs, weights, order = (
        oracle.normal((5, 8, 4)),
        oracle.normal((3, 4)),
        [2, 0, 3, 1],
    )
    for mode, invariant in (("symmetric", True), ("gram_schmidt", False)):
        mixed = experts.mix(outputs, weights, TASK, mode).mixed
        shuffled = experts.mix(outputs[..., order], weights[:, order], TASK, mode).mixed
        assert np.allclose(mixed, shuffled, atol=1e-5) == invariant


@pytest.mark.parametrize("unknown", [-1, 3])
def test_an_unknown_task_picks_no_other(unknown):
    outputs, weights, task = (
        oracle.normal((2, 8, 4)),
        jnp.ones((3, 4)),
        jnp.array([0, unknown]),
    )
    with pytest.raises(ValueError, match=f"task {unknown} is out of range"):
        experts.mix(outputs, weights, task)
    mixed = jax.jit(experts.mix)(outputs, weights, task).mixed
    assert np.isfinite(mixed[0]).all() and np.isnan(mixed[1]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": 1.0}, "integer"),
        ({"task": [0, 1, 2]}, "batch"),
        ({"task": [[0], [1]]}, "batch"),
        ({"orthogonalization": "qr"}, "'symmetric'"),
        ({"task_weights": jnp.ones((3, 5))}, "num_tasks, k"),
    ],
)
def test_refusals(change, message):
    arguments = {
        "outputs": jnp.ones((2, 8, 4)),
        "task_weights": jnp.ones((3, 4)),
        "task": 0,
    }
    with pytest.raises(ValueError, match=message):
        experts.mix(**arguments | change)


def test_penalty_and_diversity_of_known_vectors():
    outputs = jnp.array(
        [[[1, 0], [0, 1j]], [[1, -2], [0, 0]], [[0, 0], [0, 0]], [[3, 0], [0, 1]]]
    )
    assert_close(experts.orthogonality_penalty(outputs), np.array([0, 17, 2, 64]))
    assert_close(experts.pairwise_cosine(outputs), np.array([0, 1, 0, 0]))
    assert_close(
        experts.effective_rank(outputs), np.array([2, 1, 0, 0.75**-0.75 * 0.25**-0.25])
    )
