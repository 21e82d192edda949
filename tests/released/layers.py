"""The orthogonal layers whose parameters and outputs a release saved."""

import flax.serialization
import jax
from flax import nnx

import stiefax.linen
import stiefax.nnx
from tests import oracle

# The class, its arguments from the number of outputs on, and the inputs' shape.
_FIRST = {
    "dense": ("OrthogonalDense", (3,), (2, 5)),
    "widening": ("OrthogonalConv", (6, 3), (2, 4, 4, 2)),
    "narrowing": ("OrthogonalConv", (2, (2, 3), 1, "SAME"), (2, 4, 4, 5)),
    "strided": ("OrthogonalConv", (6, 4, 2), (2, 4, 4, 2)),
    "strided_widening": ("OrthogonalConv", (9, (4,), (2,), "VALID"), (2, 8, 2)),
    "one_channel": ("OrthogonalConv", (1, 2), (2, 3, 3, 1)),
}
_ADDED = {
    "grouped": ("OrthogonalConv", (8, 3), (2, 4, 4, 4)),
    "dilated": ("OrthogonalConv", (4, 3), (2, 6, 6, 3)),
    "uneven": ("OrthogonalConv", (12, 3, 2), (2, 4, 4, 2)),
    "uneven_narrowing": ("OrthogonalConv", (3, (5, 2), (3, 1), "SAME"), (2, 6, 4, 4)),
    "all_three": ("OrthogonalConv", (16, (3,), (2,)), (2, 8, 4)),
}
_TRANSPOSED = {
    "transposed": ("OrthogonalConvTranspose", (3, 3), (2, 4, 4, 3)),
    "transposed_strided": ("OrthogonalConvTranspose", (1, 3, 2), (2, 3, 3, 4)),
    "transposed_valid": ("OrthogonalConvTranspose", (2, (4,), 2, "VALID"), (2, 5, 6)),
    "transposed_grouped": ("OrthogonalConvTranspose", (4, 3, 2), (2, 3, 3, 8)),
}
_OPTIONS = {
    "transposed_grouped": {"feature_group_count": 2},
    "grouped": {"feature_group_count": 2},
    "dilated": {"kernel_dilation": (2, 1)},
    "all_three": {"feature_group_count": 2, "kernel_dilation": 3},
}
LAYERS = _FIRST | _ADDED | _TRANSPOSED
FOLDERS = {
    "format_1_layers": list(_FIRST),
    "format_1_rotations": list(_ADDED),
    "format_1_stages": list(_TRANSPOSED),
}


def inputs(name):
    return oracle.normal(LAYERS[name][2])


def linen_layer(name):
    kind, arguments, _ = LAYERS[name]
    return getattr(stiefax.linen, kind)(*arguments, **_OPTIONS.get(name, {}))


def nnx_layer(name, seed):
    kind, arguments, shape = LAYERS[name]
    options = _OPTIONS.get(name, {}) | {"rngs": nnx.Rngs(seed)}
    return getattr(stiefax.nnx, kind)(shape[-1], *arguments, **options)


def save(folder):
    saved = {}
    for name in FOLDERS[folder.name]:
        layer, module = linen_layer(name), nnx_layer(name, 1)
        variables = layer.init(jax.random.key(0), inputs(name))
        variables["params"]["bias"] += 0.5
        module.bias[...] += 0.25
        saved[name] = {
            "linen": variables,
            "linen_outputs": layer.apply(variables, inputs(name)),
            "nnx": nnx.to_pure_dict(nnx.state(module)),
            "nnx_outputs": module(inputs(name)),
        }
    (folder / "layers.msgpack").write_bytes(flax.serialization.to_bytes(saved))
