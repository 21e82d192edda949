"""The bound: never below what a network can do, and tight where it is promised."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from stiefax import lipschitz
from stiefax._certify import program, rules, slopes
from stiefax.linen import OrthogonalConv, OrthogonalDense
from stiefax.lipschitz import assume, bound
from tests import oracle
from tests.certify.helpers import matrix, steepest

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
@pytest.mark.slow(keep=4)
def test_flaxs_own_layers(layer, slack):
    params = jax.jit(layer.init)(KEY, IMAGES)

    def network(x):
        return layer.apply(params, x)

    true = steepest(network, SHAPE)
    assert true * (1 - 1e-6) <= bound(network, IMAGES) <= slack * true * (1 + 1e-6)


@pytest.mark.slow(keep=1)
def test_nnx_with_batch_norm():
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(4, momentum=0.0, rngs=rngs)
    norm(IMAGES * (1 + CHANNELS) / 8)
    model = nnx.Sequential(norm, nnx.Dropout(0.5, rngs=rngs))
    model.eval()
    expected = float(norm.var[...].min() + 1e-5) ** -0.5
    assert bound(model, IMAGES) == pytest.approx(expected, 1e-6)


@pytest.mark.slow(keep=1)
def test_equinox():
    model = eqx.nn.MLP(4, 2, 8, 1, key=KEY)
    expected = np.prod([np.linalg.norm(x.weight, 2) for x in model.layers])
    assert bound(jax.vmap(model), IMAGES[0, 0]) == pytest.approx(expected, 1e-6)


def window(x, start, combine, size, step, gap=1):
    return jax.lax.reduce_window(
        x,
        start,
        combine,
        (1, size, 2, 1),
        (1, step, 1, 1),
        "SAME",
        None,
        (1, gap, 1, 1),
    )[:, jnp.arange(4) // step]


def scanned(x):
    def step(carry, inputs):
        return (jnp.tanh(carry @ inputs[0]) + inputs[1],) * 2

    sequence = matrix(4, 4, 4), x.swapaxes(0, 1)
    return jax.lax.scan(step, x[:, 0], sequence, reverse=True)[1].swapaxes(0, 1)


def convolved(x, seed):
    kernel, axes = matrix(3, 2, 4, 4, seed=seed), ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, axes)


@jax.custom_jvp
def misnamed_relu(x):
    return 3 * x


misnamed_relu.defjvps(lambda change, *_: 3 * change)

# Each keeps the shape, and takes another earlier result and a seed.
BLOCKS = [
    *(lambda x, *_, f=f: f(x) for f in (*ACTIVATIONS.values(), shifts, masked_shifts)),
    *(
        lambda x, *_, f=f: f(x)
        for f in (jax.nn.gelu, jax.nn.mish, scanned, misnamed_relu)
    ),
    lambda x, y, _: x + y,
    lambda x, y, _: 0.3 * x - y[..., ::-1],
    lambda x, y, _: jnp.maximum(x, y),
    lambda x, y, _: jnp.where(x < y, x, y),
    lambda x, y, _: jnp.concatenate([x[..., 1:], y[..., 1:2]], -1),
    lambda x, y, _: jnp.stack([x, y], 2)[:, :, 0] + x.at[:, 1].set(y[:, 2]),
    lambda x, y, _: jax.lax.dynamic_update_slice(x, y[:, :2], (0, 1, 0, 0)),
    lambda x, y, seed: x @ matrix(4, 4, seed=seed) + jnp.unstack(y, axis=1)[0][:, None],
    lambda x, _, seed: jnp.einsum("hij,bhjc->bhic", matrix(4, 4, 4, seed=seed), x),
    lambda x, _, seed: convolved(x, seed),
    lambda x, _, seed: (
        (x - 1) / (1 + matrix(4, 4, seed=seed) ** 2) * matrix(4, seed=seed)
    ),
    lambda x, _, seed: jnp.take(x, np.random.default_rng(seed).integers(4, size=4), 2),
    lambda x, *_: jnp.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)], "edge")[:, :4],
    lambda x, *_: jnp.pad(x, [(0, 0), (0, 0), (1, 0), (0, 0)], constant_values=2)[
        :, :, :4
    ],
    lambda x, *_: jnp.tile(jax.lax.dynamic_slice_in_dim(x, 1, 2, 3), 2),
    lambda x, *_: x - x.mean(1, keepdims=True) + x.max(2, keepdims=True),
    lambda x, *_: jnp.copy(x.min(3, keepdims=True)) * jnp.ones(4),
    lambda x, *_: window(x, 0.0, jax.lax.add, 3, 2),
    lambda x, *_: window(x, 0.0, jax.lax.add, 2, 2, gap=2),
    lambda x, *_: window(x, -np.inf, jax.lax.max, 3, 2),
    lambda x, *_: window(x, np.inf, jax.lax.min, 2, 1),
    lambda x, *_: jnp.repeat(lipschitz.l2_pool(x, (2, 1)), 2, 1),
    lambda x, *_: jax.checkpoint(jnp.negative)(x).transpose(0, 2, 3, 1),
    lambda x, *_: jax.lax.cond(True, lambda x: 2 * x, jnp.exp, x),
    lambda x, *_: x * jax.lax.rsqrt(jnp.square(x) + 1) + jnp.log(x**2 + 1) / 2,
    lambda x, *_: jnp.sqrt(x**2 + 1) - x,
]


def drawn_network(seed):
    """Four blocks. The first two go through the list, so that every block is drawn."""
    random = np.random.default_rng(seed)
    chosen = [2 * seed % len(BLOCKS), (2 * seed + 1) % len(BLOCKS)]
    chosen = random.permutation([*chosen, *random.integers(len(BLOCKS), size=2)])
    others = [random.integers(count + 1) for count in range(4)]

    def network(x):
        results = [x]
        for index, other in zip(chosen, others, strict=True):
            results.append(BLOCKS[index](results[-1], results[other], seed))
        return results[-1]

    return network


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow(keep=6)
def test_no_drawn_network_exceeds_its_bound(seed):
    network = drawn_network(seed)
    found = bound(network, IMAGES)
    assert 0 < steepest(network, SHAPE, seed) <= found * (1 + 1e-5) < np.inf


@pytest.mark.slow
def test_the_drawn_networks_use_every_rule():
    def all_blocks(x):
        return [block(x, jnp.abs(x), 0) for block in BLOCKS]

    used = {
        x.name for x in program.trace(all_blocks, (1, *SHAPE), "float32").operations
    }
    # The comparisons share one rule, and so do the identities.
    others = {*slopes.COMPARISONS, "name", "sharding_constraint", "stop_gradient"}
    assert rules.RULES.keys() - used - others == {"add_any", "erf", "erfc", "logistic"}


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
        (lambda x: jnp.exp(x), "'exp'"),
        (lambda x: 1 / x, "'div'"),
        (lambda x: jnp.sqrt(jnp.abs(x)), "'sqrt'"),
        (lambda x: jnp.ceil(x), "'ceil'.*no rule"),
        (lambda x: jnp.sign(x), "'sign'.*jumps"),
        (lambda x: jnp.maximum(jnp.sign(x - 1), 0) * 2, "'sign'.*jumps"),
        (lambda x: jnp.where(x > 1, x, 0), "jumps"),
        (lambda x: jnp.where(x == 0, 1, x), "jumps"),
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
