"""Radii by hand, attacks on trained networks, and the pieces that train them."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import stiefax
from benchmarks.robust.attack import breaks
from stiefax import lipschitz
from stiefax.linen import OrthogonalConv, OrthogonalDense
from stiefax.lipschitz import certified_radius, margin_loss
from tests import oracle
from tests.certify.helpers import steepest
from tests.helpers import assert_close, run

KEY = jax.random.key(0)
TX = stiefax.constrain(stiefax.cayley_adam(0.3), optax.adam(0.03), lipschitz.MASK)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return lipschitz.max_min(OrthogonalDense(8)(x)), None


class Network(nn.Module):
    """A small orthogonal network, with one ordinary thing that is not 1-Lipschitz."""

    kind: str

    @nn.compact
    def __call__(self, x):
        if self.kind == "scaled inputs":
            x = (x - 0.1307) / 0.3081
        x = lipschitz.max_min(OrthogonalConv(4, 2, 2)(x))
        if self.kind == "overlapping pooling":
            x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        x = lipschitz.max_min(OrthogonalDense(8)(x.reshape(len(x), -1)))
        if self.kind == "skip connection":
            x = x + OrthogonalDense(8)(x)
        if self.kind == "own matrix":
            x = x @ self.param("rotation", nn.initializers.orthogonal(), (8, 8))
        if self.kind == "stacked on another axis":
            options = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, **options, length=3)()(x, None)
        return (nn.Dense if self.kind == "plain head" else OrthogonalDense)(3)(x)


@pytest.mark.parametrize(
    "kind",
    [
        "scaled inputs",
        "orthogonal",
        "skip connection",
        "plain head",
        "overlapping pooling",
        "own matrix",
        "stacked on another axis",
    ],
)
@pytest.mark.slow
def test_no_attack_breaks_a_certificate(kind):
    model, labels = Network(kind), np.arange(48) % 3
    noise = oracle.normal((48, 6, 6, 1), seed=1)
    images = oracle.normal((3, 6, 6, 1))[labels] + noise / 2

    def gradient(params, _):
        return jax.grad(
            lambda x: margin_loss(model.apply(x, images), labels, 4.0).mean()
        )(params)

    params = jax.jit(lambda: run(TX, model.init(KEY, images), gradient, 60)[0])()
    network = functools.partial(model.apply, params)
    radii = certified_radius(network, images, labels)
    assert np.mean(radii > 0) > 0.9
    assert steepest(network, (6, 6, 1)) <= lipschitz.bound(network, images) * (1 + 1e-6)
    assert not breaks(network, images, labels, 0.99 * radii)[radii > 0].any()
    if kind in ("orthogonal", "scaled inputs"):
        # The attack works, and the radius gives little away.
        assert breaks(network, images, labels, 1.5 * radii).mean() > 0.5


def test_known_radii():
    logits = np.float32([[5, 2, 1], [5, 2, 1], [2, 2, 0], [np.nan, 0, 0]])
    expected = np.array([3 / 2**0.5, 0, 0, 0])
    assert_close(certified_radius(jnp.abs, logits, [0, 1, 0, 0]), expected)
    assert_close(certified_radius(jnp.abs, logits), expected[[0, 0, 2, 3]])


@pytest.mark.parametrize("scale", [1, 1e-20, 1e20])
def test_each_rival_has_its_own_rate_at_any_scale(scale):
    # The third class is further behind, but its column is further from the first.
    head = np.float32([[1, 0.6, -1], [0, 0.8, 0]]) * np.float32(scale)
    bias = np.float32([5, 2, 1]) * np.float32(scale)
    found = certified_radius(lambda x: jnp.abs(x) @ head + bias, np.zeros((1, 2)), [0])
    # The logits' rounding in float32 comes off the lead.
    assert 2 - 1e-5 < found[0] <= 2


def test_a_linear_network_has_its_true_radius():
    kernel, inputs = oracle.normal((3, 3, 2, 4)), oracle.normal((5, 4, 4, 2), seed=1)

    def network(x):
        convolved = nn.Conv(4, (3, 3), use_bias=False).apply(
            {"params": {"kernel": kernel}}, x
        )
        return 1 - (convolved - x[..., :1]).mean((1, 2)) / np.arange(1, 5)

    logits = oracle.wide(network(inputs))
    rows = oracle.wide(jax.jacobian(network)(inputs[:1])).reshape(4, -1)
    expected = [
        min(
            (x.max() - x[j]) / np.linalg.norm(rows[i] - rows[j])
            for j in {0, 1, 2, 3} - {i}
        )
        for x, i in zip(logits, logits.argmax(1), strict=True)
    ]
    assert_close(certified_radius(network, inputs), np.array(expected), 1e-5)


@pytest.mark.parametrize("network", [lambda x: x, lambda x: x[:, 0]])
def test_one_logit_means_two_classes(network):
    logits = np.float32([[-2], [0.01], [2]])
    assert_close(certified_radius(network, logits, [0, 0, 0]), np.array([2, 0, 0]))
    assert_close(certified_radius(network, logits), np.array([2, 0.01, 2]))
    expected = np.logaddexp(0, np.array([-2 + 1, 0.01 + 1, -2 + 1]))
    assert_close(margin_loss(logits, [0, 0, 1], temperature=1.0), expected)


UNIT = np.float32([[0.6], [0.8]])
NEAR = np.float32([[0.806, -0.592], [-2.2, 0.4]])


@pytest.mark.parametrize(
    "ending",
    [
        jax.nn.sigmoid,
        jnp.squeeze,
        lambda z: jax.nn.sigmoid(z).squeeze(),
        lambda z: jax.nn.sigmoid(z[:, 0]),
    ],
    ids=["sigmoid", "squeezed", "squeezed sigmoid", "flat sigmoid"],
)
@pytest.mark.slow(keep=["squeezed sigmoid"])
def test_a_binary_classifier_has_the_radius_of_its_logit(ending):
    for count in (1, 2):
        found = certified_radius(
            lambda x: ending(x @ UNIT), NEAR[:count], [1, 0][:count]
        )
        assert_close(found, np.array([0.01, 1])[:count], 1e-5)


@pytest.mark.parametrize(
    "ending",
    [
        jax.nn.relu,
        jax.nn.log_sigmoid,
        lambda z: (1 + jnp.tanh(z / 2)) / 2,
        lambda z: 1 - jax.nn.sigmoid(z),
        lambda z: jnp.clip(z, 0, 1),
        lambda z: jax.nn.sigmoid(jnp.abs(z)),
    ],
    ids=["relu", "log_sigmoid", "tanh", "complement", "clipped", "one class"],
)
@pytest.mark.slow(keep=["tanh"])
def test_one_output_that_keeps_its_sign_is_refused(ending):
    with pytest.raises(ValueError, match="one output.*probability"):
        certified_radius(lambda x: ending(x @ UNIT), NEAR)


@pytest.mark.slow
def test_a_squeezed_head_of_several_classes():
    logits = np.float32([[5, 2, 1]])
    found = certified_radius(lambda x: jnp.abs(x).squeeze(), logits, [0])
    assert_close(found, np.array([3 / 2**0.5]), 1e-5)


def test_narrow_labels_do_not_wrap_round():
    logits = np.zeros((1, 300), "float32")
    logits[0, 256 + 7] = 5
    labels = np.uint8([7])
    assert certified_radius(jnp.abs, logits, labels) == 0
    assert margin_loss(logits, labels) > 5


def test_rounded_logits_give_no_radius():
    """Both logits are the same function, so every exact lead is 0."""
    inputs, weights = 1000 + oracle.normal((2000, 8)), oracle.normal((8,), seed=1)

    def network(x):
        return jnp.stack(
            [
                jnp.abs(x) @ weights,
                jnp.abs(x - 512) @ weights + 512 * jnp.ones(8) * (x * 0 + 1) @ weights,
            ],
            1,
        )

    assert (np.ptp(network(inputs), axis=1) > 0).any()
    assert not certified_radius(network, inputs).any()


@pytest.mark.parametrize("count", [1, 500])
def test_no_point_changes_class_as_the_network_rounds(count):
    weights = oracle.normal((4, 2))
    normal = oracle.wide(weights[:, 0] - weights[:, 1])
    normal /= np.linalg.norm(normal)
    points = oracle.normal((count, 4), "float64", 1)
    distances = np.geomspace(1e-3, 0.1, count)
    points = np.float32(points + np.outer(distances - points @ normal, normal))

    def network(x):
        return (x + 1e4) @ weights - 1e4 * weights.sum(0)

    radii = certified_radius(network, points, np.zeros(count, int))
    moved = jnp.asarray(points - 0.999 * np.outer(radii, normal), "float32")
    assert not network(moved).argmax(1)[radii > 0].any()
    assert (radii > 0).any() == (count > 1)


@pytest.mark.parametrize("ending", [jax.nn.softmax, jax.nn.log_softmax])
def test_a_final_softmax_has_the_radius_of_its_logits(ending):
    inputs, head = 30 * oracle.normal((8, 4)), oracle.normal((4, 3), seed=1)
    expected = certified_radius(lambda x: x @ head, inputs)
    assert_close(certified_radius(lambda x: ending(x @ head), inputs), expected, 1e-4)
    with pytest.raises(ValueError, match="No Lipschitz bound"):
        certified_radius(lambda x: ending(x @ head, axis=0), inputs)
    with pytest.raises(ValueError, match="in a batch than alone"):
        certified_radius(lambda x: ending(x @ head * (1 + (len(x) > 4))), inputs)


@pytest.mark.parametrize("low", [-np.inf, -1e9])
def test_a_masked_class_is_no_rival(low):
    logits, mask = np.float32([[5, 9, 2]]), np.float32([0, low, 0])
    for network in (lambda x: x + mask, lambda x: jnp.where(mask < 0, low, x)):
        assert_close(certified_radius(network, logits), np.array([3 / 2**0.5]), 1e-5)
        assert certified_radius(network, logits, [1]) == 0


def test_a_head_of_many_classes():
    inputs, head = oracle.normal((3, 8)), oracle.normal((8, 50_000), seed=1)
    logits = oracle.wide(np.abs(inputs)) @ head
    expected = [
        np.delete(
            (x[i] - x) / (np.linalg.norm(head.T - head[:, i], axis=1) + 1e-30), i
        ).min()
        for x, i in zip(logits, logits.argmax(1), strict=True)
    ]
    found = certified_radius(lambda x: jnp.abs(x) @ head + 1, inputs)
    assert_close(found, np.array(expected), 1e-4)


def test_a_known_loss():
    expected = -0.5 * scipy.special.log_softmax(np.array([5 - 2, 2, 1]) / 0.5)[0]
    assert_close(margin_loss(jnp.array([5.0, 2, 1]), 0, 2.0, 0.5), expected)


@pytest.mark.parametrize("label", [-1, 2])
def test_a_label_that_is_no_class(label):
    logits, labels = jnp.array([[2, 0.5]]), jnp.array([label])
    for call in (margin_loss, functools.partial(certified_radius, jnp.abs)):
        with pytest.raises(ValueError, match="classes are 0 to 1"):
            call(logits, labels)
    assert np.isnan(jax.jit(margin_loss)(logits, labels))


def test_max_min_has_an_orthogonal_jacobian_at_ties_too():
    jacobian = jax.jacobian(lipschitz.max_min)(jnp.array([1.0, 1.0, 0.0, 2.0]))
    assert_close(jacobian, np.eye(4)[[0, 1, 3, 2]], 0)


def test_l2_pool_takes_norms_and_has_a_gradient_at_zero():
    images = oracle.normal((2, 4, 6, 3))
    expected = np.linalg.norm(images.reshape(2, 2, 2, 2, 3, 3), axis=(2, 4))
    assert_close(lipschitz.l2_pool(images, (2, 3)), expected)
    gradient = jax.grad(lambda x: lipschitz.l2_pool(x, (2, 3)).sum())(0 * images)
    assert_close(gradient, 0 * images, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lipschitz.max_min(x), r"\(6, 6, 3\).*even number"),
        (lambda x: lipschitz.l2_pool(x, (4, 2)), r"\(4, 2\).*divides"),
        (lambda x: lipschitz.l2_pool(x, 2), "one size for each"),
        (lambda x: margin_loss(x, x), "one-hot"),
        (lambda x: certified_radius(x[0], np.zeros(6, int)), "must be a function"),
        (lambda x: certified_radius(jnp.abs, x), r"\(batch, classes\)"),
        (
            lambda x: jax.jit(certified_radius, static_argnums=0)(jnp.abs, x[0]),
            "under jit",
        ),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones((6, 6, 3)))
