"""Learns rotations and scales that lower the quantisation loss, a layer at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import trange

import stiefax
from stiefax.rotate import _loss
from stiefax.rotate._checkpoint import Checkpoint, Layer
from stiefax.rotate._config import NORM
from stiefax.rotate._folding import Rotations, Scales, Site, Transformation
from stiefax.rotate._formats import Format
from stiefax.rotate._statistics import Moments

# The first steps' sizes: the spectral norm of a rotation's step, and the change of a
# scale's logarithm. Neither depends on the width of the model or the scale of the loss.
# Over a layer's few dozen steps, they let a rotation turn by about a radian, and a
# scale change by a factor of two. The shared rotation takes a step with every layer.
_RATES = {"residual": 0.03, "values": 0.1, "scales": 0.05}
# Keeps the logarithm of a loss of zero finite.
_TINY = 1e-30
# A layer gets only a few dozen steps, so its moments have to forget quickly.
_MOMENTUM = 0.8
# The rates were chosen with this many iterations, which cost little beside a gradient.
_MUON_STEPS = 8


class Recipe(NamedTuple):
    """What to learn, and for which rounding."""

    rounding: Format
    steps: int
    rotates_residual: bool
    # The benchmark's ablation turns these off.
    rotates_values: bool = True
    scales: bool = True


def unchanged_scales(layer: Layer) -> Scales:
    """The logarithms of the scales that leave a layer as it is."""

    def of(site: Site) -> Array:
        if not site.norm:
            return jnp.zeros(len(layer[f"{site.producer}.weight"]))
        weight = jnp.abs(jnp.asarray(layer[site.norm], jnp.float32))
        return -jnp.log(jnp.where(weight > 0, weight, 1))

    return {site.name: of(site) for site in Site}


def unrotated(
    model: Checkpoint, moments: list[list[Moments]] | None = None
) -> Transformation:
    """Identity rotations, with the closed-form scales if moments are given."""
    rotations = [{"values": jnp.eye(model.config.head_size)}] * model.config.depth
    log_scales = [
        unchanged_scales(model.layer(index))
        if moments is None
        else _loss.closed_form_scales(model.layer(index), moments[index], rotations[0])
        for index in range(model.config.depth)
    ]
    return Transformation({}, rotations, log_scales)


def _start(
    model: Checkpoint, moments: list[list[Moments]], recipe: Recipe
) -> tuple[Transformation, np.ndarray]:
    """The better of the identity and Hadamard's rotations, and each layer's loss.

    Hadamard's spread out the outliers that hurt rounded activations. But they also even
    out the inputs' magnitudes, from which the scales gain most.

    The format "int-symmetric" is that of GPTQ, which the loss does not model. GPTQ
    distorts a row for the sake of one huge activation, so there the residual stream
    always starts from Hadamard's rotation.
    """
    sizes = {"values": model.config.head_size}
    sizes |= (
        {"residual": model.config.shapes[NORM][0]} if recipe.rotates_residual else {}
    )
    initializers = [stiefax.initializers.identity()]
    initializers += [stiefax.initializers.hadamard()] * recipe.rotates_values
    candidates = []
    for initializer in initializers:
        key = jax.random.key(0)
        rotations = {
            name: initializer(key, (size, size)) for name, size in sizes.items()
        }
        if recipe.rotates_residual and recipe.rounding.name == "int-symmetric":
            rotations["residual"] = initializers[-1](key, (sizes["residual"],) * 2)
        log_scales, losses = [], []
        for index, own in enumerate(moments):
            layer = model.layer(index)
            scales = unchanged_scales(layer)
            if recipe.scales:
                scales = _loss.closed_form_scales(layer, own, rotations)
            elif recipe.rotates_residual and initializer is not initializers[0]:
                scales = optax.tree.zeros_like(scales)  # type: ignore[assignment]
            log_scales.append(scales)
            losses.append(
                float(_loss.of_layer(layer, own, rotations, scales, recipe.rounding))
            )
        values = [{"values": rotations.pop("values")}] * len(moments)
        candidates.append(
            (Transformation(rotations, values, log_scales), np.array(losses))
        )
    return min(candidates, key=lambda candidate: np.log(candidate[1] + _TINY).sum())


def _optimizer(
    name: str, recipe: Recipe, decay: Any = 1.0
) -> optax.GradientTransformation:
    """For a tree with the named rotation, and with any scales beside it."""
    learns = recipe.rotates_values or name == "residual"
    return stiefax.constrain(
        stiefax.cayley_muon(
            learns * decay * _RATES[name], _MOMENTUM, steps=_MUON_STEPS
        ),
        optax.adam(recipe.scales * decay * _RATES["scales"], _MOMENTUM),
        {"rotations": True},
    )


# The parameters, with the keys "rotations" and "scales", and the optimiser's state.
_Learner = tuple[dict[str, Any], optax.OptState]


@functools.partial(jax.jit, static_argnames="recipe")
def _step(
    learners: dict[str, _Learner],
    layer: Layer,
    moments: list[Moments],
    decay: float,
    recipe: Recipe,
) -> tuple[dict[str, _Learner], Array]:
    """One step of a layer's parameters, "values", and the shared "residual" ones."""

    def log_loss(params: dict[str, Any]) -> tuple[Array, Array]:
        rotations: Rotations = {
            name: each["rotations"] for name, each in params.items()
        }
        scales = params["values"]["scales"]
        loss = _loss.of_layer(layer, moments, rotations, scales, recipe.rounding)
        return jnp.log(loss + _TINY), loss

    params = {name: learner[0] for name, learner in learners.items()}
    gradients, loss = jax.grad(log_loss, has_aux=True)(params)
    stepped = {}
    for name, (own, state) in learners.items():
        updates, state = _optimizer(name, recipe, decay).update(
            gradients[name], state, own
        )
        stepped[name] = optax.apply_updates(own, updates), state
    return stepped, loss  # type: ignore[return-value]


def learn(
    model: Checkpoint, moments: list[list[Moments]], recipe: Recipe
) -> Transformation:
    """Minimises the sum of the logarithms of the layers' losses.

    The plain sum would be ruled by the few layers with huge activations on the first
    token, whose loss the estimate overstates many times.
    """
    start, losses = _start(model, moments, recipe)

    def learner(name: str, rotations: Rotations, scales: Any = None) -> _Learner:
        params = {"rotations": rotations[name], "scales": scales}
        return params, jax.jit(_optimizer(name, recipe).init)(params)

    shared = {name: learner(name, start.shared) for name in start.shared}
    layers = [learner("values", *each) for each in zip(*start[1:], strict=True)]
    for count in (progress := trange(recipe.steps, desc="learning")):
        index = count % len(layers)
        arguments = model.layer(index), moments[index], 1 - count / recipe.steps
        shared, loss = _step(shared | {"values": layers[index]}, *arguments, recipe)
        layers[index], losses[index] = shared.pop("values"), float(loss)
        progress.set_postfix_str(f"loss {losses.sum():.4f}", refresh=False)
    return Transformation(
        {name: params["rotations"] for name, (params, _) in shared.items()},
        [{"values": params["rotations"]} for params, _ in layers],
        [params["scales"] for params, _ in layers],
    )
