"""The bound: never below what a network can do, and tight where it is promised."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from stiefax import lipschitz
from stiefax.linen import OrthogonalConv, OrthogonalDense
from stiefax.lipschitz import assume, bound
from tests import oracle
from tests.certify.helpers import steepest

KEY = jax.random.key(0)
SHAPE = 4, 4, 4
IMAGES = oracle.normal((2, *SHAPE))
ROTATION = jnp.asarray(oracle.point((4, 4)))
CHANNELS = np.arange(4)


def sorted_halves(x):
    return jnp.concatenate(
        [jnp.maximum(x[..., :2], x[..., 2:]), jnp.minimum(x[..., 2:], x[..., :2])], -1
    )


FROM_JAX = "relu relu6 leaky_relu elu celu softplus log_sigmoid hard_tanh soft_sign"
ACTIVATIONS = {
    "max_min": lipschitz.max_min,
    "sorted_halves": sorted_halves,
    "sort": jnp.sort,
    "some_abs": lambda x: jnp.where(CHANNELS < 3, jnp.abs(x), x),
    "prelu": lambda x: jnp.where(x >= 0, x, jnp.linspace(-1, 0.5, 4) * x),
    "guarded": lambda x: jnp.where(jnp.isinf(x), jnp.sign(x), x),
    "gated": lambda x: x * (x > 0),
    "clip": lambda x: jnp.clip(x, -1, 2),
    "clamp": lambda x: jax.lax.clamp(-1.0, x, 2.0),
    **{
        x.__name__: x
        for x in (jnp.abs, jnp.tanh, jnp.sin, jnp.cos, jnp.arctan, jnp.arcsinh)
    },
    **{name: getattr(jax.nn, name) for name in FROM_JAX.split()},
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.slow(keep=["max_min", "soft_sign"])
def test_any_activation_between_rotations_has_the_bound_one(name):
    def network(x):
        return ACTIVATIONS[name](x @ ROTATION + 0.3) @ ROTATION.T

    assert bound(network, IMAGES) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.sigmoid,
        jax.nn.gelu,
        lambda x: jax.nn.gelu(x, approximate=False),
        jax.nn.silu,
        jax.nn.selu,
        jax.nn.mish,
        jax.scipy.special.erf,
        lambda x: jnp.maximum(x - 1, 0) + 2 * jnp.minimum(x, 1),
        lambda x: jnp.tanh(x) - x / 2,
    ],
)
@pytest.mark.slow(keep=["sigmoid", "selu"])
def test_a_slope_is_that_of_a_fine_grid(function):
    grid = jnp.linspace(-9, 9, 20_001)
    expected = jnp.abs(jax.jit(jax.vmap(jax.grad(function)))(grid)).max()
    assert expected - 1e-6 <= bound(function, IMAGES) <= 1.03 * expected


def shifts(x):
    parts = jnp.split(x @ ROTATION, 4, axis=-1)
    moved = [jnp.roll(part, i % 2 * 2 - 1, 1 + i // 2) for i, part in enumerate(parts)]
    return jnp.concatenate(moved, -1) @ ROTATION.T


def masked_shifts(x):
    return (CHANNELS < 2) * jnp.roll(x, 1, 1) + (CHANNELS >= 2) * x


def halves(x):
    half = jnp.asarray(oracle.point((2, 2)))
    return jnp.concatenate([jnp.abs(x[..., ::2] @ half), x[..., 1::2]], -1) @ ROTATION


@pytest.mark.parametrize("block", [shifts, masked_shifts, halves])
@pytest.mark.slow
def test_splits_and_shifts_stay_tight_at_any_depth(block):
    def network(x):
        return jax.lax.fori_loop(0, 6, lambda _, x: lipschitz.max_min(block(x)), x)

    assert bound(network, IMAGES) == pytest.approx(1, abs=1e-3)


def test_a_skip_connection_has_the_sum_of_the_bounds():
    def network(x):
        for _ in range(3):
            x = x + halves(halves(x)) / 2
        return x

    assert bound(network, IMAGES) == pytest.approx(1.5**3, 1e-5)


@pytest.mark.slow
def test_a_whole_orthogonal_network():
    model = nn.Sequential(
        [
            *(OrthogonalConv(8, 3), lipschitz.max_min, OrthogonalConv(8, 3, 2, "SAME")),
            lambda x: lipschitz.l2_pool(x, (2, 2)),
            *(lambda x: x.reshape(len(x), -1), OrthogonalDense(3)),
        ]
    )
    params = jax.jit(model.init)(KEY, IMAGES)
    found = bound(jax.jit(lambda x: model.apply(params, x)), IMAGES)
    assert found == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("layer", "slack"),
    [
        (nn.Conv(3, (4, 3), (2, 1), "CIRCULAR"), 1),
        (
            nn.Conv(6, (3, 2), 1, "CIRCULAR", kernel_dilation=2, feature_group_count=2),
            1,
        ),
        (nn.Conv(3, (3, 3), 2), 1.3),
        (nn.Conv(3, (2, 3), 3, "CIRCULAR"), 1.6),
        (nn.Conv(3, (3, 3), padding="REFLECT"), 2.5),
        (nn.Conv(3, (3,), padding="CAUSAL"), 1.3),
        (nn.ConvTranspose(3, (3, 3), 2), 1.3),
        (nn.Conv(3, (3, 3), 2, ((1, 1), (2, -1)), input_dilation=3), 3),
        (nn.DenseGeneral((2, 3), axis=(1, 3)), 1),
        (nn.Sequential([lambda x: nn.avg_pool(x, (2, 2), (2, 2))]), 1),
        (nn.Sequential([lambda x: nn.max_pool(x, (2, 2), (2, 2))]), 1),
        (nn.Sequential([lambda x: x.mean((1, 2))]), 1),
    ],
    ids=lambda value: "",
)
@pytest.mark.slow(keep=["-0"])
def test_flaxs_own_layers(layer, slack):
    params = jax.jit(layer.init)(KEY, IMAGES)

    def network(x):
        return layer.apply(params, x)

    true = steepest(network, SHAPE)
    assert true * (1 - 1e-6) <= bound(network, IMAGES) <= slack * true * (1 + 1e-6)


def test_nnx_with_batch_norm():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, momentum=0.0, rngs=rngs)
    norm(IMAGES * (1 + CHANNELS) / 8)
    model = nnx.Sequential(norm, nnx.Dropout(0.5, rngs=rngs))
    model.eval()
    expected = float(norm.var[...].min() + 1e-5) ** -0.5
    assert bound(model, IMAGES) == pytest.approx(expected, 1e-6)


def test_equinox():
    model = eqx.nn.MLP(4, 2, 8, 1, key=KEY)
    expected = np.prod([np.linalg.norm(x.weight, 2) for x in model.layers])
    assert bound(jax.vmap(model), IMAGES[0, 0]) == pytest.approx(expected, 1e-6)


def test_only_the_computation_is_trusted():
    @jax.custom_jvp
    def relu(x):
        return 3 * x

    relu.defjvps(lambda change, *_: change)
    assert bound(jax.jit(relu), IMAGES) == pytest.approx(3)
    assert bound(lambda x: x + jax.lax.stop_gradient(x), IMAGES) == pytest.approx(2)


def test_parameters_are_read_as_they_are_now():
    params = {"scale": 2.0}

    def network(x):
        return params["scale"] * x

    for params["scale"] in (2.0, 5.0, np.nan):
        assert bound(network, IMAGES) == pytest.approx(
            np.nan_to_num(params["scale"], nan=np.inf)
        )


@pytest.mark.slow
def test_an_assumption_holds_through_every_transformation():
    softmax = assume(jax.nn.softmax, 0.5)
    for network in (
        softmax,
        jax.jit(softmax),
        jax.vmap(softmax),
        jax.checkpoint(softmax),
    ):
        assert bound(network, IMAGES) == pytest.approx(0.5)
    assert bound(assume(lambda x: softmax(x * x), 7), IMAGES) == pytest.approx(7)
    np.testing.assert_allclose(
        jax.jit(jax.grad(lambda x: softmax(x)[0]))(jnp.zeros(2)), [0.25, -0.25]
    )

    def copies(x):
        return jax.vmap(lambda y: assume(jnp.add, 1)(x, y), out_axes=1)(jnp.arange(9.0))

    assert bound(copies, IMAGES) == pytest.approx(3)


@pytest.mark.parametrize(
    "network",
    [
        lambda x: x - x.mean(-1, keepdims=True),
        lambda x: x - x.mean((1, 2))[:, None, None],
        lambda x: jnp.linalg.norm(x, axis=-1),
        lambda x: jnp.sqrt(jnp.sum(x**2, -1, keepdims=True) + 1e-6),
        lambda x: 2 * jnp.sqrt(nn.avg_pool(jnp.square(x), (2, 2), (2, 2))),
        lambda x: x.at[:, :2].apply(jnp.tanh),
        lambda x: jnp.log1p(jnp.abs(x)),
        lambda x: jax.nn.softplus(jnp.where(jnp.isinf(x), np.inf, x)),
    ],
)
@pytest.mark.slow(keep=["<lambda>0"])
def test_ordinary_parts_have_the_bound_one(network):
    assert bound(network, IMAGES) == pytest.approx(1, abs=1e-3)


ENTRYWISE = (
    "celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid "
    "mish relu relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid "
    "squareplus tanh"
)


@pytest.mark.parametrize("name", ENTRYWISE.split())
@pytest.mark.slow(keep=["celu", "identity", "sigmoid", "tanh"])
def test_every_activation_of_jax_is_read(name):
    function, grid = getattr(jax.nn, name), np.linspace(-30, 30, 6001, dtype="float32")
    expected = np.abs(np.diff(oracle.wide(function(grid))) / np.diff(grid)).max()
    assert expected - 1e-3 <= bound(function, IMAGES) <= 1.1 * expected


@pytest.mark.parametrize("factor", [10, 1.001])
def test_a_network_that_knows_the_size_of_its_batch(factor):
    with pytest.raises(ValueError, match="in a batch than alone"):
        bound(lambda x: x * (factor if len(x) > 4 else 1), oracle.normal((8, 3)))


def written_to_a_reference(x):
    reference = jax.new_ref(jnp.zeros_like(x))
    reference[...] = 99 * x
    return reference[...] + x


def attention(x):
    return jax.nn.softmax(x @ x.mT) @ x


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (attention, "'dot_general' at .*test_bound.py:.*both of its factors.*assume"),
        (
            lambda x: nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x),
            "no limit",
        ),
        (lambda x: x * x[..., ::-1], "'mul'.*both"),
        (lambda x: x * x, "'mul'.*no limit"),
        (jnp.log1p, "'log1p'.*pole"),
        (lambda x: x + jnp.minimum((x * x - 2) ** -1, -1e3), "pole"),
        (lambda x: jnp.where(jnp.isnan(jnp.sqrt(x)), 5.0, x), "'sqrt'"),
        (lambda x: jnp.where(jnp.isnan(x + np.nan), 9 * x, x), "chooses|jumps"),
        (lambda x: jnp.where(jnp.isinf(x / 0), 9 * x, x), "bound"),
        (
            lambda x: jnp.where(jnp.isnan(jnp.take(x, CHANNELS + 1, 3)), 9 * x, x),
            "jump",
        ),
        (written_to_a_reference, "has an effect"),
        (lambda x: jnp.matmul(x, ROTATION, precision="F16_F16_F16"), "below float32"),
        (lambda x: x + 10 * jax.nn.relu(x.mean(0) - x - 20), "in a batch than alone"),
        (lambda x: jax.lax.fori_loop(0, 10**7, lambda _, x: jnp.tanh(x), x), "100,000"),
        (lambda x: jnp.sum(x * x, -1), "sum of squares"),
        (lambda x: jnp.sqrt(jnp.sum(x * x, -1) - 1), "sum of squares"),
        (assume(lambda x: 3 * x, 1), "slope of 3 .*assume"),
        (lambda x: jnp.exp(x), "'exp'"),
        (lambda x: 1 / x, "'div'"),
        (lambda x: jnp.sqrt(jnp.abs(x)), "'sqrt'"),
        (lambda x: jnp.ceil(x), "'ceil'.*no rule"),
        (lambda x: jnp.sign(x), "'sign'.*jumps"),
        (lambda x: jnp.maximum(jnp.sign(x - 1), 0) * 2, "'sign'.*jumps"),
        (lambda x: jnp.where(x > 1, x, 0), "jumps"),
        (lambda x: jnp.where(x == 0, 1, x), "jumps"),
        (lambda x: jnp.where(jnp.abs(x) < 2, x, 2), "jumps"),
        (lambda x: jnp.where(jax.nn.relu(3 * x - 1) > 0, x + 1, x), "jumps"),
        (lambda x: jnp.where((3 * x - 1) ** 2 > 0, x, 0), "jumps"),
        (lambda x: jnp.where(x > CHANNELS, x, x / 2), "jumps"),
        (lambda x: jnp.where(x[..., ::-1] > 0, x, 0), "chooses by the input"),
        (lambda x: (x > 0) * 1.0, "jumps"),
        (lambda x: x > 0, "truth value"),
        (lambda x: x.astype(jnp.bfloat16), "bfloat16"),
        (lambda x: x.astype(jnp.int32) / 2, "not a real number"),
        (lambda x: jnp.take_along_axis(x, x.argsort(), -1), "'sort'.*by another"),
        (lambda x: jax.lax.cond(x.sum() > 0, jnp.abs, jnp.cos, x), "not a real number"),
        (lambda x: x - x.mean(0), "in a batch than alone"),
        (lambda x: x * len(x), "in a batch than alone"),
        (lambda x: assume(lambda y: y * x, 1)(2 * x), "shares values"),
        (jax.grad(lambda x: assume(jnp.exp, 1)(x).sum()), "assume"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_bound_is_refused(network, message):
    with pytest.raises(ValueError, match=message):
        bound(network, IMAGES)


def test_a_refusal_names_this_line_and_not_an_earlier_call():
    jax.make_jaxpr(lambda x: jnp.round(x))(IMAGES[:1])
    network = lambda x: jnp.round(x)  # noqa: E731
    line = network.__code__.co_firstlineno
    with pytest.raises(ValueError, match=f"'round' at {__file__}:{line}:"):
        bound(network, IMAGES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bound({"kernel": ROTATION}, IMAGES), "dict, but must be a function"),
        (lambda: bound(jnp.abs, np.ones((2, 3), "uint8")), "uint8"),
        (lambda: jax.jit(lambda: bound(jnp.abs, IMAGES))(), "under jit"),
        (lambda: jax.grad(lambda w: bound(lambda x: w * x, IMAGES))(2.0), "under jit"),
        (lambda: assume(jnp.abs, -1), "constant=-1"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
