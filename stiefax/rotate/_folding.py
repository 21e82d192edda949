"""Rotations and scales, and how they fold into a checkpoint's weights.

The rotations are SpinQuant's (Liu and others, arXiv 2405.16406), and the scales follow
them as in OSTQuant (arXiv 2501.13987). The input x of a projection becomes xR/s, and
its weight W becomes WR·s. That changes what is rounded, and at full precision nothing
else.
"""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from stiefax.rotate import _config, _model
from stiefax.rotate._checkpoint import Checkpoint, Layer
from stiefax.rotate._config import EMBEDDING, HEAD, NORM


class Site(enum.Enum):
    """An input of a layer's projections. Each has a scale for each of its channels.

    Attributes:
      rotation: the name of the rotation that acts on it, if any.
      norm: the norm that produces it, and takes the inverse of its scale.
      producer: otherwise, the projection whose rows take that inverse.
    """

    ATTENTION = "residual", "input_layernorm.weight", None
    VALUES = "values", None, "v_proj"
    MLP = "residual", "post_attention_layernorm.weight", None
    INNER = None, None, "up_proj"

    def __init__(self, rotation: Any, norm: Any, producer: Any) -> None:
        self.rotation, self.norm, self.producer = rotation, norm, producer


# For each projection, its input and the name of the rotation of its output.
PROJECTIONS = {
    "q_proj": (Site.ATTENTION, None),
    "k_proj": (Site.ATTENTION, None),
    "v_proj": (Site.ATTENTION, "values"),
    "o_proj": (Site.VALUES, "residual"),
    "gate_proj": (Site.MLP, None),
    "up_proj": (Site.MLP, None),
    "down_proj": (Site.INNER, "residual"),
}
# The embedding and the head are rotated this many rows at a time, to bound the memory.
_ROWS = 4096

# A layer's rotations by name. One that is missing is the identity.
Rotations = dict[Any, Array]
# A layer's scales, by the name of their site.
Scales = dict[str, Array]


class Transformation(NamedTuple):
    """What is learned for a model.

    Attributes:
      shared: the rotation "residual", unless the residual stream is left alone.
      rotations: for each layer, the rotation "values" that all its heads share.
      log_scales: for each layer, the logarithms of its scales.
    """

    shared: Rotations
    rotations: list[Rotations]
    log_scales: list[Scales]


def rotate(values: Array, rotation: Array | None) -> Array:
    """Multiplies each block of the last axis by the rotation, from the right."""
    if rotation is None:
        return values
    return (values.reshape(-1, len(rotation)) @ rotation).reshape(values.shape)


def rotated_weight(layer: Layer, name: str, rotations: Rotations) -> Array:
    """A projection's matrix in the rotated bases, with its norm's weight folded in."""
    site, output_rotation = PROJECTIONS[name]
    weight = _model.widened(layer[f"{name}.weight"])
    if site.norm:
        weight *= _model.widened(layer[site.norm])[None]
    weight = rotate(weight, rotations.get(site.rotation))
    if (rotation := rotations.get(output_rotation)) is None:
        return weight
    blocks = weight.reshape(-1, len(rotation), weight.shape[1])
    return jnp.einsum("ab,nac->nbc", rotation, blocks).reshape(weight.shape)


def for_each_input(scale: Array, inputs: int, head_size: int) -> Array:
    """Repeats the scale of a value head for each of the query heads that read it."""
    if len(scale) == inputs:
        return scale
    return jnp.repeat(scale.reshape(-1, head_size), inputs // len(scale), 0).ravel()


def _root_mean_square(matrices: list[Any], axis: Any = None) -> Array:
    """It is 1 for zeros, so that it can be divided by."""
    mean = jnp.mean(jnp.concatenate(_model.widened(matrices)) ** 2, axis)
    return jnp.where(mean > 0, jnp.sqrt(mean), 1)


@jax.jit
def fold_layer(
    layer: Layer, rotations: Rotations, log_scales: Scales, exact: bool
) -> tuple[Layer, Scales]:
    """A layer's new tensors in their stored dtypes, and the scales that they hold.

    A site's scales matter only relative to each other. Their common factor is chosen
    to keep the weights at the source's magnitude, which half precision can hold.

    Args:
      layer: the source's tensors.
      rotations: this layer's, and the shared one.
      log_scales: this layer's.
      exact: whether every column changes by a power of two, which rounds nothing if
        the rotations are identities.
    """
    weights = {name: rotated_weight(layer, name, rotations) for name in PROJECTIONS}
    tensors, scales = _model.widened(layer), {}
    for name, (_, output_rotation) in PROJECTIONS.items():
        if (bias := f"{name}.bias") in layer:
            tensors[bias] = rotate(tensors[bias], rotations.get(output_rotation))

    for site in Site:
        names = [name for name in PROJECTIONS if PROJECTIONS[name][0] is site]
        scale = jnp.exp(log_scales[site.name] - jnp.mean(log_scales[site.name]))
        folded: Any = 1
        if site.norm:
            scaled = [weights[name] * scale[None] for name in names]
            before = _root_mean_square([layer[f"{name}.weight"] for name in names])
            scale *= before / _root_mean_square(scaled)
            folded = jnp.where(tensors[site.norm] == 0, 1, jnp.abs(tensors[site.norm]))
        exponent = jnp.round(jnp.log2(scale * folded)).astype(jnp.int32)
        scale = jnp.where(
            exact, jnp.ldexp(jnp.ones_like(scale), exponent) / folded, scale
        )

        if site.norm:
            # The weights make up for the rounding of the norm's new weight.
            tensors[site.norm] = _rounded(1 / scale, layer[site.norm].dtype)
            scale = 1 / tensors[site.norm]
        else:
            weights[site.producer] /= scale[:, None]
            if (bias := f"{site.producer}.bias") in layer:
                tensors[bias] /= scale
        for name in names:
            sizes = weights[name].shape[1], len(rotations["values"])
            weights[name] *= for_each_input(scale, *sizes)[None]
        scales[site.name] = scale

    tensors |= {f"{name}.weight": weight for name, weight in weights.items()}
    return {name: tensors[name].astype(layer[name].dtype) for name in layer}, scales


def _rounded(values: Array, dtype: DTypeLike) -> Array:
    """Rounds to normal numbers of a dtype. XLA may drop a pair of casts instead."""
    limits = jnp.finfo(dtype)
    values = jnp.clip(values, float(limits.tiny), float(limits.max))
    return jax.lax.reduce_precision(values, limits.nexp, limits.nmant)


def fold_outer(
    model: Checkpoint, rotation: Array | None
) -> Iterator[tuple[str, np.ndarray]]:
    """The embedding, the last norm and the head, by their names."""
    if rotation is None:
        names = [EMBEDDING, NORM] + [HEAD] * (not model.is_tied)
        yield from ((name, model.tensor(name)) for name in names)
        return

    def blocks(table: np.ndarray, scale: Any) -> Iterator[Array]:
        for start in range(0, len(table), _ROWS):
            yield _model.widened(table[start : start + _ROWS]) * scale @ rotation

    def stored(table: np.ndarray, before: Any, after: Any) -> np.ndarray:
        parts = [(block * after).astype(table.dtype) for block in blocks(table, before)]
        return np.concatenate(parts)

    yield EMBEDDING, stored(model.tensor(EMBEDDING), 1, 1)
    # The new norm takes over the columns' magnitudes, which keeps the head in range.
    head, norm = model.tensor(HEAD), model.tensor(NORM)
    folded = _model.widened(norm)[None]
    columns = [_root_mean_square([block], 0)[None] for block in blocks(head, folded)]
    new_norm = _root_mean_square(columns, 0) / _root_mean_square([head[:_ROWS]])
    new_norm = _rounded(new_norm, norm.dtype)
    yield NORM, np.asarray(new_norm.astype(norm.dtype))
    yield HEAD, stored(head, folded, 1 / new_norm[None])


def fold(
    model: Checkpoint,
    transformation: Transformation,
    exact: bool,
    record: dict[str, Any],
) -> Iterator[tuple[str, np.ndarray]]:
    """Every tensor of the new checkpoint. What they hold is added to `record`."""
    shared, width = transformation.shared, model.config.shapes[NORM][0]
    # The names of the rotations are SpinQuant's.
    record["R1"] = shared.get("residual", np.eye(width, dtype=np.float32))
    yield from fold_outer(model, shared.get("residual"))
    for index, (rotations, log_scales) in enumerate(
        zip(*transformation[1:], strict=True)
    ):
        tensors, scales = fold_layer(
            model.layer(index), shared | rotations, log_scales, exact
        )
        record[f"model.layers.{index}.self_attn.R2"] = rotations["values"]
        for site, scale in scales.items():
            record[f"model.layers.{index}.{site.lower()}_scale"] = scale
        for name, tensor in tensors.items():
            yield _config.tensor_name(index, name), np.asarray(tensor)
