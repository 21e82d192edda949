"""The orthogonal layers, by the singular values of their whole operators."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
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
        (OrthogonalConv(8, 3, 2), (4, 6, 1)),
        slow(OrthogonalConv(4, 3, 2), (6, 4, 3)),
        slow(OrthogonalConv(13, (5, 2), (3, 2)), (6, 4, 1)),
        slow(OrthogonalConv(9, (8,), 3), (12, 2)),
        slow(OrthogonalConv(6, 3, 2, "SAME"), (5, 5, 2)),
        slow(OrthogonalConv(4, 3, kernel_dilation=2), (5, 6, 2)),
        slow(OrthogonalConv(10, 3, 2, kernel_dilation=3), (8, 4, 2)),
        slow(OrthogonalConv(3, (4,), 2, kernel_dilation=3), (10, 2)),
        slow(OrthogonalConv(6, 3, feature_group_count=2), (4, 4, 4)),
        slow(OrthogonalConv(24, 3, 2, feature_group_count=3), (4, 4, 3)),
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
@pytest.mark.slow(keep=["(3, 2)-"])
def test_the_operator_is_orthogonal_before_and_after_training(layer, shape):
    inputs = oracle.normal((4, *shape))
    first = jax.jit(layer.init)(KEY, inputs)
    last = trained(layer, first, inputs)
    # With one channel, only the bias can move.
    assert optax.tree.norm(optax.tree.sub(last, first)) > 0.3 or layer.features == 1
    for params in (first, last):
        values = singular_values(layer, params, shape)
        bound = lipschitz.bound(functools.partial(layer.apply, params), inputs)
        assert values.max() - 1e-6 <= bound <= 1 + 1e-5
        assert values.min() >= 1 - 1e-5 or layer.padding != "CIRCULAR"
    plain, exported = layer.export(last["params"])
    assert_close(plain.apply({"params": exported}, inputs), layer.apply(last, inputs))


@pytest.mark.parametrize(
    ("channels", "options"),
    [(4, {}), slow(8, {"feature_group_count": 2, "kernel_dilation": 2})],
)
@pytest.mark.slow
def test_an_identity_start(channels, options):
    inputs, identity = (
        oracle.normal((2, 5, 6, channels)),
        stiefax.initializers.identity(),
    )
    layer = OrthogonalConv(channels, (3, 5), kernel_init=identity, **options)
    assert_close(jax.jit(layer.init_with_output)(KEY, inputs)[0], inputs, 5e-6)
    module = stiefax.nnx.OrthogonalConv(
        channels, channels, (3, 5), kernel_init=identity, rngs=nnx.Rngs(0), **options
    )
    assert_close(module(inputs), inputs, 5e-6)
    assert_close(module.export()(inputs), inputs, 5e-6)


@pytest.mark.parametrize("groups", [1, 2])
def test_any_initialiser_keeps_its_metadata_and_starts_orthonormal(groups):
    names, normal = (None, "model"), nn.initializers.normal()
    expected = (None,) * (groups > 1) + names
    layer = OrthogonalConv(
        8,
        2,
        2,
        feature_group_count=groups,
        kernel_init=nn.with_partitioning(normal, names),
    )
    params = jax.jit(layer.init)(KEY, jnp.ones((1, 4, 4, 2)))["params"]
    assert params["matrix_orthonormal"].names == expected
    assert oracle.error(layer.export(params)[1]["kernel"].reshape(-1, 8)[:, :4]) < 1e-5

    init = nnx.with_partitioning(normal, names, eager_sharding=False)
    module = stiefax.nnx.OrthogonalConv(
        2, 8, 2, 2, feature_group_count=groups, kernel_init=init, rngs=nnx.Rngs(0)
    )
    spec = nnx.get_partition_spec(nnx.state(module))["matrix_orthonormal"].get_value()
    assert tuple(spec) == expected
    assert oracle.error(module.matrix_orthonormal[...]) < 1e-5


@pytest.mark.parametrize(
    "create", [OrthogonalDense, lambda *x, **y: OrthogonalConv(*x, 2, **y)]
)
def test_dtype_and_precision_reach_the_product(create):
    inputs = jnp.ones((1, 4, 4, 2))
    for options, dtype, precision in (
        ({}, "f32", "HIGHEST"),
        ({"dtype": jnp.bfloat16, "precision": "default"}, "bf16", "DEFAULT"),
    ):
        layer = create(2, **options)
        params = jax.eval_shape(layer.init, KEY, inputs)
        lines = jax.jit(layer.apply).lower(params, inputs).as_text().splitlines()
        # The kernel's own products are in a function that comes later.
        product = next(x for x in lines if "dot_general" in x or "convolution" in x)
        assert precision in product and product.endswith(f"x{dtype}>")
        assert jax.eval_shape(layer.apply, params, inputs).dtype == (
            layer.dtype or "float32"
        )


@pytest.mark.slow
def test_nnx_has_linens_maths_and_trains_with_the_mask():
    rngs, inputs = nnx.Rngs(0), oracle.normal((2, 4, 4, 3))
    conv = stiefax.nnx.OrthogonalConv(3, 6, 4, 2, rngs=rngs)
    dense = stiefax.nnx.OrthogonalDense(6, 2, use_bias=False, rngs=rngs)
    model = nnx.Sequential(conv, dense)
    optimizer, before = nnx.Optimizer(model, TX, wrt=nnx.Param), model(inputs)
    optimizer.update(model, nnx.grad(lambda model: model(inputs).sum())(model))
    assert model(inputs).sum() < before.sum()
    params = {"params": nnx.to_pure_dict(nnx.state(conv))}
    assert_close(conv(inputs), OrthogonalConv(6, 4, 2).apply(params, inputs))
    exported = nnx.Sequential(conv.export(), dense.export())
    assert_close(model(inputs), exported(inputs))
    for network in (model, exported):
        assert lipschitz.bound(network, inputs) == pytest.approx(1, abs=1e-5)


IDENTITY = stiefax.initializers.identity()


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (OrthogonalConv(4, 1, 2), (1, 6, 6, 3), "at least its stride"),
        (OrthogonalConv(4, 3, 2, kernel_dilation=2), (1, 6, 6, 3), "no factor"),
        (OrthogonalConv(4, 4, 4), (1, 6, 6, 3), r"\(1, 6, 6, 3\).*strides \(4, 4\)"),
        (OrthogonalConv(4, 0), (1, 6, 6, 3), "kernel_size=0"),
        (OrthogonalConv(4, (3, 3), (1,)), (1, 6, 6, 3), r"strides=\(1,\)"),
        (OrthogonalConv(4, 3, 1, "REFLECT"), (1, 6, 6, 3), "'REFLECT'"),
        (
            OrthogonalConv(4, 3, feature_group_count=2),
            (1, 6, 6, 3),
            "must divide the 3",
        ),
        (OrthogonalConv(4, 3, param_dtype=jnp.complex64), (1, 6, 6, 3), "not real"),
        (OrthogonalConv(4, 3), (8, 6, 3), r"\(3,\) for one.*\(3, 3\)"),
        (OrthogonalConv(3, 3, kernel_init=IDENTITY), (1, 6, 6, 3), "channels even"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_orthogonal_is_refused(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(layer.init, KEY, jnp.ones(shape))
