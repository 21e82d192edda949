"""The transposed convolution, against the dense matrix of the one it transposes."""

import jax
import numpy as np
import pytest
from flax import nnx

import stiefax.nnx
from stiefax import initializers, lipschitz
from stiefax.linen import OrthogonalConv, OrthogonalConvTranspose, OrthogonalDense
from tests import oracle
from tests.helpers import assert_close

KEY = jax.random.key(0)
# The layer's outputs and further arguments, and the shape of its input.
CASES = [
    (2, {"kernel_size": 3, "strides": 2}, (3, 2, 8)),
    (3, {"kernel_size": (4, 3), "strides": (2, 1)}, (2, 3, 4)),
    (1, {"kernel_size": (3,), "strides": 3}, (4, 3)),
    (2, {"kernel_size": (7,), "strides": 4}, (1, 5)),
    (4, {"kernel_size": (2,)}, (5, 2)),
    (2, {"kernel_size": (4,), "strides": 2, "kernel_dilation": 3}, (5, 4)),
    (2, {"kernel_size": (3,), "strides": 3, "kernel_dilation": 2}, (3, 6)),
    (2, {"kernel_size": 5, "strides": 2, "padding": "SAME"}, (2, 3, 4)),
    (2, {"kernel_size": (4,), "padding": "SAME", "kernel_dilation": 3}, (6, 2)),
    (2, {"kernel_size": 3, "strides": 2, "padding": "VALID"}, (2, 3, 4)),
    (4, {"kernel_size": 3, "strides": 2, "feature_group_count": 2}, (2, 2, 12)),
]


def dense(function, shape):
    basis = np.eye(np.prod(shape), dtype="float32").reshape(-1, *shape)
    outputs = jax.jit(function)(basis)
    return oracle.wide(outputs).reshape(len(basis), -1), outputs.shape[1:]


@pytest.mark.parametrize(("features", "options", "shape"), CASES, ids=str)
@pytest.mark.slow
def test_it_is_the_adjoint_and_so_is_its_export(features, options, shape):
    layer = OrthogonalConvTranspose(features, use_bias=False, **options)
    inputs = oracle.normal((2, *shape))
    params = jax.jit(layer.init)(KEY, inputs)
    matrix, enlarged = dense(lambda x: layer.apply(params, x), shape)
    forward = OrthogonalConv(shape[-1], use_bias=False, **options)
    assert_close(matrix.T, dense(lambda x: forward.apply(params, x), enlarged)[0])
    if layer.padding == "CIRCULAR":
        assert_close(np.linalg.svdvals(matrix), np.ones(min(matrix.shape)), 1e-5)

    plain, exported = layer.export(params["params"])
    assert_close(
        dense(lambda x: plain.apply({"params": exported}, x), shape)[0], matrix
    )
    for model, variables in ((layer, params), (plain, {"params": exported})):
        network = jax.jit(jax.tree_util.Partial(model.apply, variables))
        assert lipschitz.bound(network, inputs) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("features", "options", "shape"), CASES[::5], ids=str)
@pytest.mark.slow(keep=["2-{'kernel_size': 3, 'strides': 2}-(3, 2, 8)"])
def test_nnx_has_linens_parameters_and_outputs(features, options, shape):
    inputs, bias = oracle.normal((2, *shape)), nnx.initializers.normal(1)
    module = stiefax.nnx.OrthogonalConvTranspose(
        shape[-1], features, **options, bias_init=bias, rngs=nnx.Rngs(0)
    )
    params = {"params": nnx.to_pure_dict(nnx.state(module))}
    expected = OrthogonalConvTranspose(features, **options).apply(params, inputs)
    assert_close((module(inputs), module.export()(inputs)), (expected, expected), 1e-5)


@pytest.mark.parametrize("kind", [OrthogonalConv, OrthogonalConvTranspose])
def test_an_identity_start_is_the_identity_or_is_refused(kind):
    images, identity = oracle.normal((1, 4, 4, 4)), initializers.identity("conv")
    layer = kind(4, (3, 3), feature_group_count=2, kernel_init=identity)
    assert_close(jax.jit(layer.init_with_output)(KEY, images)[0], images, 1e-5)
    with pytest.raises(ValueError, match="1 channels in a group.*drop kernel_init"):
        layer.clone(feature_group_count=4).init(KEY, images)


def test_a_stack_of_layers_is_exported_as_its_message_says():
    create = nnx.vmap(lambda rngs: stiefax.nnx.OrthogonalDense(3, 4, rngs=rngs))
    layers, inputs = create(nnx.Rngs(0).split(2)), oracle.normal((2, 3))
    with pytest.raises(ValueError, match=r"\(2, 3, 4\).*stack of layers") as refusal:
        layers.export()
    message, names = str(refusal.value), {"nnx": nnx, "jax": jax, "layers": layers}
    call = nnx.vmap(lambda layer, x: layer(x))
    exported = eval(message.split("as in ")[1].split(", or in")[0], names)
    assert_close(call(exported, inputs), call(layers, inputs))

    params = nnx.to_pure_dict(nnx.state(layers))
    names |= {"layer": OrthogonalDense(4), "params": params}
    exported = eval(message.split("linen ")[1].rstrip("."), names)
    assert_close(exported["kernel"], params["matrix_orthonormal"], 0)
