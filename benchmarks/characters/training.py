"""One run. Methods differ only in how they start and train the hidden matrices."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import stiefax
from benchmarks.characters.model import CONTEXT, LAYERS, Text, Transformer
from benchmarks.common.contenders import stepper
from benchmarks.common.errors import spectral_error

BATCH, OTHER_RATE = 16, 0.02
MATRICES = {
    "all": ("query", "key", "value", "out", "up", "down"),
    "attention": ("query", "key", "value", "out"),
}


class Method(NamedTuple):
    """`optimizer` trains `matrices`, and Optax's Muon the other hidden ones."""

    optimizer: str
    # Of queries and keys, of values and outputs, and of the MLP. A free matrix only
    # starts at its scale.
    scales: tuple[float, float, float] = (1, 1, 1)
    matrices: str = "all"
    # The share of the run after which Optax's Muon takes over.
    release: float = 1.0
    momentum: float = 0.9
    weight_decay: float = 0.0
    gains: bool = False
    # The `steps` of `cayley_muon`, if they are not its default.
    iterations: int | None = None

    @property
    def constrained(self) -> bool:
        return self.optimizer.startswith(("cayley", "on_manifold"))

    def scale(self, kind: str) -> float:
        return self.scales[MATRICES["all"].index(kind) // 2]

    @property
    def mask(self) -> dict[str, stiefax.Layout]:
        return {
            f"layer_*_{kind}/kernel": stiefax.Layout(scale=self.scale(kind))
            for kind in MATRICES[self.matrices]
        }


def optimizer(
    method: Method, rate: Any, steps: int, first_step: Any = 0
) -> optax.GradientTransformation:
    """Every rate rises for a twentieth of the run, and falls in a line to zero."""

    def schedule(peak: Any) -> Callable[[Any], Any]:
        def at(count: Any) -> Any:
            done = (first_step + count + 1) / steps
            return peak * jnp.minimum(20 * done, (1 - done) / 0.95)

        return at

    decay = method.weight_decay
    free = optax.contrib.muon(schedule(rate), beta=method.momentum, weight_decay=decay)
    if method.optimizer == "adamw":
        free = optax.adamw(schedule(rate), method.momentum, 0.99, weight_decay=decay)
    rest = optax.partition(
        {True: free, False: optax.adam(schedule(OTHER_RATE), b2=0.99)},
        functools.partial(jax.tree.map_with_path, _is_hidden),
    )
    if not method.constrained:
        return rest
    if method.optimizer == "on_manifold":
        return stiefax.on_manifold(rest, mask=method.mask)
    options = {"steps": method.iterations} if method.iterations else {}
    held = getattr(stiefax, method.optimizer)(
        schedule(rate), method.momentum, **options
    )
    return stiefax.constrain(held, rest, method.mask)


def _hidden(matrices: str) -> list[tuple[str, str]]:
    """The kind and the name of each of these layers."""
    kinds = MATRICES[matrices]
    return [(kind, f"layer_{i}_{kind}") for i in range(LAYERS) for kind in kinds]


def _is_hidden(path: Any, _: Array) -> bool:
    return path[0].key.startswith("layer_") and path[-1].key == "kernel"


@functools.partial(jax.jit, static_argnums=0)
def _loss(model: Transformer, params: Any, windows: Array) -> Array:
    logits = model.apply({"params": params}, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(
        logits, windows[:, 1:]
    ).mean()


_gradients = jax.jit(jax.grad(_loss, 1), static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(
    method: Method, steps: int, rate: float, first_step: int, *arguments: Any
) -> tuple[Any, Any]:
    return stepper(optimizer(method, rate, steps, first_step))(*arguments)


@functools.partial(jax.jit, static_argnums=0)
def _initial(model: Transformer, seed: int) -> Any:
    return model.init(jax.random.key(seed), jnp.zeros((1, CONTEXT), int))["params"]


@functools.partial(jax.jit, static_argnums=0)
def _state(method: Method, params: Any) -> Any:
    return optimizer(method, 1.0, 1).init(params)


class Run:
    """A model in training. `step` takes one step, and waits for it."""

    def __init__(
        self, text: Text, method: Method, width: int, rate: float, steps: int, seed: int
    ) -> None:
        self._text, self._method, self._rate, self._steps = text, method, rate, steps
        self._model = Transformer(width, method.gains)
        self._random, self._taken = np.random.default_rng(seed), 0
        self.params = jax.device_get(_initial(self._model, seed))
        for kind, name in _hidden("all"):
            left, _, right = np.linalg.svd(self.params[name]["kernel"], False)
            self.params[name]["kernel"] = method.scale(kind) * left @ right
        self._begin(method)

    def _begin(self, method: Method) -> None:
        # Settings that a phase does not read would only compile it again.
        unread: dict[str, Any] = {"release": 1.0}
        unread |= {"weight_decay": 0.0} if method.constrained else {"scales": (1, 1, 1)}
        method = method._replace(**unread)
        self._phase = method, self._steps, self._rate, self._taken
        self._state = _state(method, self.params)

    def step(self) -> None:
        method = self._method
        if method.release < 1 and self._taken == round(method.release * self._steps):
            self._begin(method._replace(optimizer="muon"))
        starts = self._random.integers(len(self._text.training) - CONTEXT, size=BATCH)
        windows = self._text.training[starts[:, None] + np.arange(CONTEXT + 1)]
        gradients = _gradients(self._model, self.params, windows)
        self.params, self._state = jax.block_until_ready(
            _update(*self._phase, self.params, self._state, gradients)
        )
        self._taken += 1

    def loss(self, windows: np.ndarray) -> float:
        batches = windows.reshape(-1, BATCH, CONTEXT + 1)
        return float(
            np.mean([_loss(self._model, self.params, each) for each in batches])
        )

    def error(self) -> float:
        """How far the chosen matrices are from their scale times orthonormal ones."""
        return spectral_error(
            np.asarray(self.params[name]["kernel"], float) / self._method.scale(kind)
            for kind, name in _hidden(self._method.matrices)
        )
