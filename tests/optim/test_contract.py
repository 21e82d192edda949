"""What Optax and JAX expect of every transformation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, one_step, stepper


def block(transformation):
    return lambda learning_rate: optax.chain(transformation, optax.sgd(learning_rate))


def retraction(**options):
    return lambda learning_rate: optax.chain(
        optax.sgd(learning_rate), stiefax.cayley_retraction(**options)
    )


def retraction_of(kind):
    return lambda learning_rate: optax.chain(
        optax.sgd(learning_rate), stiefax.retraction(kind)
    )


# Each makes the transformation from a learning rate.
FACTORIES = {
    "project_to_skew": block(stiefax.project_to_skew("canonical")),
    "tangent_momentum": block(stiefax.tangent_momentum(0.9, nesterov=True)),
    "scale_by_tangent_adam": block(stiefax.scale_by_tangent_adam()),
    "scale_by_tangent_muon": block(stiefax.scale_by_tangent_muon()),
    "cayley_retraction": retraction(),
    **{kind: retraction_of(kind) for kind in oracle.RETRACTIONS if kind != "cayley"},
    "solve": retraction(method="solve"),
    "iterations": retraction(iterations=7),
    "cayley_sgd": lambda learning_rate: stiefax.cayley_sgd(learning_rate, 0.9),
    "cayley_adam": lambda learning_rate: stiefax.cayley_adam(learning_rate),
    "cayley_muon": lambda learning_rate: stiefax.cayley_muon(learning_rate),
    "on_manifold_masked": lambda learning_rate: stiefax.on_manifold(
        optax.sgd(learning_rate, 0.9), mask={"wide": "stack"}
    ),
    "on_manifold": lambda learning_rate: stiefax.on_manifold(
        optax.adamw(learning_rate, eps_root=1e-6)
    ),
    "constrain": lambda learning_rate: stiefax.constrain(
        stiefax.cayley_sgd(learning_rate, 0.9),
        optax.sgd(learning_rate),
        {"wide": "stack"},
    ),
    "reference_sgd": lambda learning_rate: stiefax.reference.cayley_sgd(
        learning_rate, 0.9
    ),
    "reference_adam": lambda learning_rate: stiefax.reference.cayley_adam(
        learning_rate
    ),
}
RATE = 0.03125


# These three have an `update` of their own, and take the whole contract. The others
# share that code, and take the tests that concern their own maths and state.
IN_FULL = ["cayley_sgd", "on_manifold_masked", "constrain"]
in_full = pytest.mark.parametrize("create", IN_FULL, indirect=True)


def slow_except(*quick):
    """Runs a test for every factory, of which `make test` takes these."""
    slow = [name for name in FACTORIES if name not in quick]
    names = [*quick, *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]
    return pytest.mark.parametrize("create", names, indirect=True)


@pytest.fixture(params=FACTORIES)
def create(request):
    return FACTORIES[request.param]


def tree(make, dtype="float32", **options):
    shapes = {"square": (3, 3), "wide": (2, 2, 5)}
    return {
        name: jnp.asarray(make(shape, dtype, **options))
        for name, shape in shapes.items()
    }


def steps(tx, gradients, params=None, **extra_args):
    params = tree(oracle.point) if params is None else params
    state = tx.init(params)
    for gradient in gradients:
        updates, state = tx.update(gradient, state, params, **extra_args)
        params = optax.apply_updates(params, updates)
    return params


@pytest.fixture
def gradients():
    return [tree(oracle.normal, seed=seed) for seed in range(4)]


@in_full
@pytest.mark.slow(keep=["cayley_sgd"])
def test_schedules_and_extra_arguments(create, gradients):
    tx = create(lambda count: RATE * (count < 2))
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    found = steps(tx, gradients, value=1.0, anything="else")
    assert_close(found, steps(create(RATE), gradients[:2]))


@in_full
def test_clipping_and_weight_decay_before_it(create, gradients):
    before = optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.1)
    params, gradient = tree(oracle.point), gradients[0]
    length = optax.tree.norm(gradient)
    by_hand = jax.tree.map(lambda g, x: g / length + 0.1 * x, gradient, params)
    assert_close(
        steps(optax.chain(*before, create(RATE)), [gradient]),
        steps(create(RATE), [by_hand]),
    )


@in_full
def test_multi_steps(create, gradients):
    tx = optax.MultiSteps(create(RATE), 2)
    means = [
        jax.tree.map(lambda a, b: (a + b) / 2, *gradients[i : i + 2]) for i in (0, 2)
    ]
    found = steps(optax.GradientTransformation(tx.init, jax.jit(tx.update)), gradients)
    assert_close(found, steps(create(RATE), means))


@in_full
def test_apply_if_finite_skips_nan(create, gradients):
    tx = optax.apply_if_finite(create(RATE), 3)
    bad = optax.tree.full_like(gradients[0], jnp.nan)
    found = steps(
        tx._replace(update=jax.jit(tx.update)), [gradients[0], bad, gradients[1]]
    )
    assert_close(found, steps(create(RATE), gradients[:2]))


@in_full
def test_inject_hyperparams(create, gradients):
    tx, params = optax.inject_hyperparams(create)(1.0), tree(oracle.point)
    state = optax.tree.set(tx.init(params), learning_rate=jnp.float32(RATE))
    found, _ = jax.jit(stepper(tx))(params, state, gradients[0])
    assert_close(found, steps(create(RATE), gradients[:1]))


@slow_except(*IN_FULL, "cayley_adam", "polar")
@pytest.mark.slow(keep=["cayley_sgd", "reference_adam"])
def test_jit_traces_once_and_buffers_can_be_donated(create, gradients):
    tx, traces = create(RATE), []

    def counted(*arguments):
        traces.append(None)
        return stepper(tx)(*arguments)

    step, params = jax.jit(counted, donate_argnums=(0, 1)), tree(oracle.point)
    state = tx.init(params)
    for gradient in gradients:
        params, state = step(params, state, gradient)
    assert len(traces) == 1
    assert_close(params, steps(tx, gradients))


@slow_except("cayley_sgd", "on_manifold")
@pytest.mark.slow(keep=["cayley_sgd"])
def test_scan_and_vmap_over_learning_rates(create, gradients):
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *gradients)

    def train(rate):
        tx, params = create(rate), tree(oracle.point)
        carry = params, tx.init(params)
        return jax.lax.scan(
            lambda carry, g: (stepper(tx)(*carry, g), None), carry, stacked
        )[0][0]

    rates = [RATE / 32, RATE, 0.25]
    found = jax.vmap(train)(jnp.array(rates))
    for index, rate in enumerate(rates):
        assert_close(
            jax.tree.map(lambda x, i=index: x[i], found),
            steps(create(rate), gradients),
            2e-6,
        )


@slow_except("cayley_sgd")
@pytest.mark.slow
def test_gradients_through_updates_match_finite_differences(create, x64):
    params = tree(oracle.point, "float64")
    gradients = tree(lambda shape, dtype: oracle.normal((3, *shape), dtype), "float64")
    weights = tree(oracle.normal, "float64", seed=9)

    def outcome(rate, gradients, params):
        tx = create(rate)
        carry = params, tx.init(params)
        carry, _ = jax.lax.scan(
            lambda carry, g: (stepper(tx)(*carry, g), None), carry, gradients
        )
        return optax.tree.vdot(carry[0], weights)

    outcome = jax.jit(jax.value_and_grad(outcome, argnums=(0, 1, 2)))
    for rate, stretch in ((RATE, 1), (0.7, 1), (RATE, 1.3)):
        inputs = rate, gradients, optax.tree.scale(stretch, params)
        direction = jax.tree.map(
            lambda x: oracle.normal(np.shape(x), "float64", 4), inputs
        )
        # Five points, since Muon's polynomial bends too sharply for three.
        values = [
            outcome(*optax.tree.add_scale(inputs, 1e-6 * shift, direction))[0]
            for shift in (-2, -1, 1, 2)
        ]
        slope = optax.tree.vdot(outcome(*inputs)[1], direction)
        expected = np.dot([1, -8, 8, -1], values) / 12e-6
        assert float(slope) == pytest.approx(expected, rel=1e-6)
    chex.assert_tree_all_finite(outcome(RATE, optax.tree.zeros_like(gradients), params))


@pytest.mark.parametrize(
    ("square", "wide", "double"),
    [
        ("float32", "bfloat16", True),
        pytest.param("float16", "complex64", False, marks=pytest.mark.slow),
        pytest.param("complex64", "float16", True, marks=pytest.mark.slow),
        pytest.param("bfloat16", "float32", False, marks=pytest.mark.slow),
    ],
)
def test_state_keeps_its_structure_and_dtypes(create, square, wide, double):
    params = {"square": jnp.eye(4, dtype=square), "wide": jnp.eye(4, 16, dtype=wide)}
    for tx in (create(RATE), optax.MultiSteps(create(RATE), 4)):
        with jax.enable_x64(double), jax.numpy_rank_promotion("raise"):
            state = jax.eval_shape(tx.init, params)
            after = jax.eval_shape(tx.update, params, state, params)
        chex.assert_trees_all_equal_shapes_and_dtypes(after, (params, state))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
@pytest.mark.slow(keep=["bfloat16"])
def test_no_dtype_is_promoted_implicitly(dtype):
    params = [jnp.eye(*shape, dtype=dtype) for shape in ((20, 20), (40, 2), (70, 66))]
    for tx in (stiefax.cayley_sgd(RATE, 0.9), stiefax.cayley_adam(RATE)):
        with jax.numpy_dtype_promotion("strict"):
            updates, _ = jax.eval_shape(tx.update, params, tx.init(params), params)
        chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)


def test_tree_map_params_finds_the_state(create):
    tx = create(RATE)
    state = tx.init(tree(oracle.point))
    chex.assert_trees_all_equal(
        optax.tree_map_params(tx, lambda leaf: leaf, state), state
    )


def test_forgotten_params_are_refused(create, gradients):
    tx = create(RATE)
    with pytest.raises(ValueError, match=r"tx.update\(grads, state, params\)"):
        tx.update(gradients[0], tx.init(tree(oracle.point)))


def test_gradients_of_another_shape_are_refused(create, gradients):
    tx, params = create(RATE), tree(oracle.point)
    with pytest.raises(ValueError, match=r"'wide' has shape \(2, 2, 5\).*\(2, 5\)"):
        tx.update(gradients[0] | {"wide": jnp.ones((2, 5))}, tx.init(params), params)


@pytest.mark.parametrize("dtype", ["float32", "complex64", "bfloat16"])
@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (stiefax.cayley_sgd, {"momentum": 0.5, "iterations": 3}),
        (stiefax.cayley_adam, {}),
        (stiefax.cayley_muon, {"momentum": 0.5}),
    ],
    ids=["sgd", "adam", "muon"],
)
@pytest.mark.slow(keep=["sgd-float32"])
def test_every_number_can_be_injected(factory, options, dtype):
    point, gradient = (
        jnp.eye(6, 2, dtype=dtype),
        jnp.arange(12).reshape(6, 2).astype(dtype),
    )
    hyperparam_dtype = jnp.float32 if dtype == "bfloat16" else None
    tx = optax.inject_hyperparams(factory, hyperparam_dtype=hyperparam_dtype)(
        0.1, max_step=0.5, **options
    )
    found, _ = jax.jit(stepper(tx))(point, tx.init(point), gradient)
    assert_close(
        found, one_step(factory(0.1, max_step=0.5, **options), point, gradient)[0]
    )


def test_bfloat16_under_scan_and_multi_steps():
    tx = optax.MultiSteps(stiefax.cayley_sgd(0.01, 0.9), 4)
    point, gradient = (
        jnp.eye(16, 4, dtype=jnp.bfloat16),
        oracle.normal((16, 4), jnp.bfloat16),
    )
    carry, _ = jax.lax.scan(
        lambda c, _: (stepper(tx)(*c, gradient), None),
        (point, tx.init(point)),
        length=4,
    )
    assert_close(carry[0], oracle.retract(point, -0.01 * oracle.wide(gradient)), 2**-8)
