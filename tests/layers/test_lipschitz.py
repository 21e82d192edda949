"""The certificate is sound: dense operators, attacks, and spoiled parameters."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from flax import nnx

import stiefax
import stiefax.nnx
from stiefax import lipschitz
from stiefax.linen import OrthogonalConv, OrthogonalDense
from tests import oracle
from tests.helpers import assert_close, run

KEY = jax.random.key(0)
TX = stiefax.constrain(stiefax.cayley_adam(0.3), optax.adam(0.03), lipschitz.MASK)


def singular_values(layer, params, shape):
    """Of the layer's whole operator, from its response to every basis vector."""
    basis = np.eye(np.prod(shape) + 1, np.prod(shape), dtype="float32").reshape(
        -1, *shape
    )
    outputs = oracle.wide(jax.jit(layer.apply)(params, basis))
    return np.linalg.svdvals((outputs[:-1] - outputs[-1]).reshape(len(basis) - 1, -1))


def trained(layer, params, inputs, tx=TX):
    def loss(params):
        return jnp.sum(jnp.sin(3 * layer.apply(params, inputs)))

    return run(tx, params, lambda params, _: jax.grad(loss)(params), 20)[0]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (OrthogonalConv(5, (3, 2)), (4, 5, 3)),
        (OrthogonalConv(3, (4, 3), (2, 1)), (6, 4, 2)),
        (OrthogonalConv(8, 4, 2, "SAME"), (4, 6, 2)),
        slow(OrthogonalDense(7), (4,)),
        slow(OrthogonalConv(1, 3), (4, 4, 1)),
        slow(OrthogonalConv(4, 2, 2), (4, 4, 1)),
        slow(OrthogonalConv(4, 5), (2, 3, 4)),
        slow(OrthogonalConv(2, 3, padding="VALID"), (5, 4, 3)),
        slow(OrthogonalConv(7, (6,), 3), (9, 2)),
        slow(OrthogonalConv(2, (2, 2, 2)), (3, 3, 3, 2)),
    ],
    ids=lambda value: str(getattr(value, "kernel_size", "")),
)
def test_the_operator_is_orthogonal_before_and_after_training(layer, shape):
    inputs = oracle.normal((4, *shape))
    first = jax.jit(layer.init)(KEY, inputs)
    last = trained(layer, first, inputs)
    # With one channel, only the bias can move.
    assert optax.tree.norm(optax.tree.sub(last, first)) > 0.3 or layer.features == 1
    for params in (first, last):
        values = singular_values(layer, params, shape)
        assert values.max() - 1e-6 <= lipschitz.bound(params) <= 1 + 1e-5
        assert values.min() >= 1 - 1e-5 or layer.padding != "CIRCULAR"
    if isinstance(layer, OrthogonalConv):
        plain, exported = layer.export(last["params"])
        assert_close(
            plain.apply({"params": exported}, inputs), layer.apply(last, inputs)
        )


def test_a_forgotten_mask_and_half_precision_show_in_the_bound():
    layer, inputs = OrthogonalConv(4, 3), oracle.normal((4, 4, 4, 4))
    params = jax.jit(layer.init)(KEY, inputs)
    free = trained(layer, params, inputs, optax.adam(0.02))
    for wrong, least in ((free, 1.2), (optax.tree.cast(params, "bfloat16"), 1.001)):
        assert (
            least
            < singular_values(layer, wrong, (4, 4, 4)).max()
            <= lipschitz.bound(wrong)
        )
    assert lipschitz.bound(optax.tree.scale(np.nan, params)) == np.inf


def test_attacks_find_nothing_within_the_radius_and_much_beyond_it():
    flatten = lambda x: x.reshape(len(x), -1)  # noqa: E731
    layers = OrthogonalConv(4, 4, 2), lipschitz.max_min, flatten, OrthogonalDense(8)
    model = nn.Sequential([*layers, lipschitz.max_min, nn.Dense(3)])
    labels = np.arange(48) % 3
    images = (
        oracle.normal((3, 4, 4, 1))[labels] + oracle.normal((48, 4, 4, 1), seed=1) / 2
    )

    def loss(params, images):
        return lipschitz.margin_loss(model.apply(params, images), labels).mean()

    @jax.jit
    def attack(params, radii):
        """Projected gradient ascent. Tells which examples it ever misclassified."""

        def lead(images):
            logits = model.apply(params, images)
            rival = jnp.max(logits - 1e9 * jax.nn.one_hot(labels, 3), -1)
            return logits[np.arange(48), labels] - rival

        def shortened(change, most):
            length = jnp.linalg.norm(flatten(change), axis=1)
            return change * jnp.minimum(1, most / length)[:, None, None, None]

        def step(change, _):
            gradient = jax.grad(lambda change: lead(images + change).sum())(change)
            change = shortened(change - shortened(1e3 * gradient, radii / 8), radii)
            return change, lead(images + change) < 0

        return jax.lax.scan(step, 0 * images, length=100)[1].any(0)

    params = jax.jit(model.init)(KEY, images)
    params = run(TX, params, lambda params, _: jax.grad(loss)(params, images), 60)[0]
    head = params["params"]["layers_5"]["kernel"]
    radii = lipschitz.certified_radius(model.apply(params, images), labels, head)
    radii /= lipschitz.bound(params)
    assert radii.min() > 0.1
    assert not attack(params, 0.999 * radii).any()
    assert attack(params, 1.5 * radii).mean() > 0.5


def test_nnx_has_linens_maths_and_trains_with_the_mask():
    rngs, inputs = nnx.Rngs(0), oracle.normal((2, 4, 4, 3))
    conv = stiefax.nnx.OrthogonalConv(3, 6, 4, 2, rngs=rngs)
    model = nnx.Sequential(
        conv, stiefax.nnx.OrthogonalDense(6, 2, use_bias=False, rngs=rngs)
    )
    optimizer, before = nnx.Optimizer(model, TX, wrt=nnx.Param), model(inputs)
    optimizer.update(model, nnx.grad(lambda model: model(inputs).sum())(model))
    assert model(inputs).sum() < before.sum() and lipschitz.bound(model) <= 1 + 1e-5
    params = {"params": nnx.to_pure_dict(nnx.state(conv))}
    assert_close(conv(inputs), OrthogonalConv(6, 4, 2).apply(params, inputs))
    assert_close(conv(inputs), conv.export()(inputs))


def test_known_radii_and_losses():
    logits, labels = (
        np.float32([[5, 2, 1], [5, 2, 1], [2, 2, 0], [np.nan, 0, 0]]),
        [0, 1, 0, 0],
    )
    assert_close(
        lipschitz.certified_radius(logits, labels), np.array([3 / 2**0.5, 0, 0, 0])
    )
    # The third class is further behind, but its column is further from the first.
    head = np.float32([[1, 0.6, -1], [0, 0.8, 0]])
    assert_close(
        lipschitz.certified_radius(logits, labels, head), np.array([2, 0, 0, 0])
    )
    assert lipschitz.certified_radius(logits[0], 7) == 0
    expected = -0.5 * scipy.special.log_softmax(np.array([5 - 2, 2, 1]) / 0.5)[0]
    assert_close(lipschitz.margin_loss(logits[0], 0, 2.0, 0.5), expected)


def test_max_min_has_an_orthogonal_jacobian_at_ties_too():
    jacobian = jax.jacobian(lipschitz.max_min)(jnp.array([1.0, 1.0, 0.0, 2.0]))
    assert_close(jacobian, np.eye(4)[[0, 1, 3, 2]], 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lipschitz.max_min(x), r"\(6, 6, 3\).*even number"),
        (
            lambda x: OrthogonalConv(4, 3, 2).init(KEY, x),
            "does not divide kernel_size=3",
        ),
        (
            lambda x: OrthogonalConv(4, 4, 4).init(KEY, x),
            r"\(6, 6, 3\).*strides \(4, 4\)",
        ),
        (lambda x: OrthogonalConv(4, 0).init(KEY, x), "kernel_size=0"),
        (lambda x: OrthogonalConv(4, 3, 1, "REFLECT").init(KEY, x), "'REFLECT'"),
        (lambda x: lipschitz.certified_radius(x, x), "one-hot"),
        (lambda x: lipschitz.certified_radius(x[0, 0], 0, x[0].T), "features, classes"),
        (lambda x: lipschitz.bound({"kernel": x}), "nothing to bound"),
    ],
)
def test_what_does_not_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call, jnp.ones((6, 6, 3)))
