"""The quantisation loss: a smooth estimate of what rounding does to predictions.

Rounding adds noise of variance Δ²/12 to a weight whose grid has the spacing Δ. To
second order, the KL divergence from the unrounded model is then ½Σ gᵢ·aⱼ·Δ²/12 over the
weights, where aⱼ and gᵢ are the diagonals of the input's and the output gradient's
moments.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from stiefax.rotate import _folding
from stiefax.rotate._checkpoint import Layer
from stiefax.rotate._folding import PROJECTIONS, Rotations, Scales, Site
from stiefax.rotate._formats import Format
from stiefax.rotate._statistics import GROUPS, Moments

# This norm stands in for a group's largest magnitude, whose gradient would reach only
# one entry.
_POWER = 8
# That norm of a standard normal variable, whose eighth moment is 105.
_NORMAL_NORM = 105 ** (1 / _POWER)
# A channel that the calibration text hardly uses may matter for other text. So every
# input's mean square is raised by this share of the typical one.
_DAMPING = 0.1
# With an importance matrix, llama.cpp fits a group's scale to its few largest inputs,
# which a power mean below 1 imitates. On five layers of SmolLM2-135M, this power left
# 2% less weighted error than 1 did. It is not tuned further.
_SEARCH_POWER = 0.7


class _Term(NamedTuple):
    """One matrix in the rotated bases, before its scales."""

    site: Site
    weight: Array
    inputs: Array  # aⱼ
    outputs: Array  # gᵢ


def _diagonal(blocks: Array, rotation: Array | None) -> Array:
    """The diagonal of RᵀMR, for a block-diagonal moment M."""
    if rotation is None:
        return jnp.diagonal(blocks, axis1=1, axis2=2).ravel()
    return jnp.sum(blocks @ rotation * rotation[None], -2).ravel()


def _safe_ratio(part: Array, whole: Array) -> Array:
    return part / jnp.where(whole > 0, whole, 1)


def _damped(values: Array) -> Array:
    """The geometric mean is typical even if a few channels are huge."""
    floor = (
        jnp.finfo(values.dtype).eps ** 2 * values.max() + jnp.finfo(values.dtype).tiny
    )
    typical = jnp.exp(jnp.mean(jnp.log(jnp.maximum(values, floor))))
    return values + _DAMPING * jax.lax.stop_gradient(typical)


def _terms(
    layer: Layer, moments: list[Moments], rotations: Rotations
) -> Iterator[_Term]:
    for names, moment in zip(GROUPS, moments, strict=True):
        site, output_rotation = PROJECTIONS[names[0]]
        inputs = _damped(_diagonal(moment.inputs, rotations.get(site.rotation)))
        outputs = _diagonal(moment.outputs, rotations.get(output_rotation))
        for name in names:
            weight = _folding.rotated_weight(layer, name, rotations)
            own, outputs = jnp.split(outputs, [len(weight)])
            yield _Term(site, weight, inputs, own)


def _groups(values: Array, size: int) -> Array:
    """Cuts the last axis into groups. Zeros fill a short last one."""
    *batch, width = values.shape
    size = min(size, width)
    padding = [(0, 0)] * len(batch) + [(0, -width % size)]
    return jnp.pad(values, padding).reshape(*batch, -1, size)


def _squared_largest(squares: Array) -> Array:
    """A smooth maximum along the last axis."""
    # Dividing by the mean keeps the powers in range, and their sum at 1 or more.
    mean = jax.lax.stop_gradient(squares.mean(-1))
    unit = squares * _safe_ratio(jnp.ones_like(mean), mean)[..., None]
    powers = jnp.sum(unit ** (_POWER // 2), -1)
    return mean * jnp.sqrt(jnp.sqrt(jnp.maximum(powers, 1)))


def _squared_range(groups: Array, symmetric: bool) -> Array:
    """The square of the interval that each group's grid has to cover."""
    if symmetric:
        return 4 * _squared_largest(groups**2)
    tiny = jnp.finfo(groups.dtype).tiny
    ends = (_squared_largest(jax.nn.relu(sign * groups) ** 2) for sign in (1, -1))
    return jnp.square(sum(jnp.sqrt(end + tiny) for end in ends))


def _noise(squared_range: Array, bits: int) -> Array:
    """Δ²/12 for a grid of this many bits."""
    return squared_range / (2**bits - 1) ** 2 / 12


def _importance(inputs: Array, rounding: Format) -> Array:
    """What a unit of noise in each group costs, from its inputs' mean squares."""
    if rounding.name != "iq4_nl":
        return inputs.sum(-1)
    # This is the sum where the inputs are equal, and less where a few stand out.
    return inputs.shape[-1] * jnp.mean(inputs**_SEARCH_POWER, -1) ** (1 / _SEARCH_POWER)


@functools.partial(jax.jit, static_argnames="rounding")
def of_layer(
    layer: Layer,
    moments: list[Moments],
    rotations: Rotations,
    log_scales: Scales,
    rounding: Format,
) -> Array:
    """A layer's loss in nats for each token. The smooth maximum makes it a little high.

    Scaling a row changes its grid and its gᵢ in ways that cancel, so only the scales of
    the columns appear.
    """
    total, size = jnp.zeros(()), rounding.group_size
    for site, weight, inputs, outputs in _terms(layer, moments, rotations):
        sizes = len(inputs), len(rotations["values"])
        scale = _folding.for_each_input(jnp.exp(log_scales[site.name]), *sizes)
        weight, inputs = weight * scale[None], inputs / scale**2
        ranges = _squared_range(_groups(weight, size), rounding.is_symmetric)
        noise = _noise(ranges, rounding.bits)
        total += outputs @ noise @ _importance(_groups(inputs, size), rounding)
        if rounding.activation_bits is not None:
            # Each input is taken to be normal, with its mean square as its variance.
            ranges = 4 * _NORMAL_NORM**2 * _squared_largest(inputs)
            noise = _noise(ranges, rounding.activation_bits)
            total += noise * (outputs @ jnp.sum(weight**2, -1))
    return total / 2


@jax.jit
def closed_form_scales(
    layer: Layer, moments: list[Moments], rotations: Rotations
) -> Scales:
    """log sⱼ for sⱼ = (aⱼ/wⱼ)^¼, with wⱼ = Σᵢ gᵢWᵢⱼ².

    That is the minimum if a grid's spacing follows its group's root mean square, since
    the loss is then proportional to (Σ wⱼsⱼ²)(Σ aⱼ/sⱼ²).
    """
    head_size, channels = len(rotations["values"]), len(layer["v_proj.weight"])
    inputs = dict.fromkeys(Site, jnp.zeros(()))
    weights = dict(inputs)
    for term in _terms(layer, moments, rotations):
        columns = term.outputs @ term.weight**2
        inputs[term.site] += _safe_ratio(term.inputs, term.inputs.sum()) * columns.sum()
        weights[term.site] += columns

    def log_scale(site: Site) -> Array:
        pair = inputs[site], weights[site]
        if site is Site.VALUES:
            # The query heads that read one value head share its scale.
            shape = channels // head_size, -1, head_size
            pair = jax.tree.map(lambda each: each.reshape(shape).sum(1).ravel(), pair)
        logarithms = (jnp.log(_damped(pair[0])) - jnp.log(_damped(pair[1]))) / 4
        return jnp.nan_to_num(logarithms - logarithms.mean(), posinf=0, neginf=0)

    return {site.name: log_scale(site) for site in Site}
