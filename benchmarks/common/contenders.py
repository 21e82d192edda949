"""Our optimisers and their peers, behind one interface.

Each keeps its matrices in the form that its authors advise, and is handed gradients
in that form, so that no conversion is timed.
"""

import importlib
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import stiefax

MOMENTUM = 0.9
PEERS = ("pogo", "geoopt_qr", "geoopt_cayley")
RETRACTIONS = ("cayley", "polar", "qr", "exponential")
Arrays = Sequence[np.ndarray]


class Contender(Protocol):
    params: list[Any]

    def native(self, arrays: Arrays) -> list[Any]:
        """Arrays shaped like the starting points, in this library's own form."""

    def step(self, gradients: list[Any]) -> None:
        """One whole update, finished on return."""

    def points(self) -> Arrays:
        """The current matrices, shaped like the starting points."""


Step = Callable[[Any, Any, Any], tuple[Any, Any]]


def stepper(tx: optax.GradientTransformation) -> Step:
    """An Optax update and `apply_updates`."""

    def step(params: Any, state: Any, gradients: Any) -> tuple[Any, Any]:
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return step


def pogo_formula(rate: float, decay: float) -> Step:
    """POGO's step with momentum, in six products at JAX's default precision."""

    def tall(point: Array, momentum: Array) -> Array:
        gram, along = point.mT @ point, momentum.mT @ point
        point -= rate / 2 * (momentum @ gram - point @ along)
        error = point.mT @ point - jnp.eye(point.shape[-1])
        return point - point @ (error / 2)

    def move(point: Array, momentum: Array) -> Array:
        wide = point.shape[-2] < point.shape[-1]
        return tall(point.mT, momentum.mT).mT if wide else tall(point, momentum)

    def step(params: Any, momenta: Any, gradients: Any) -> tuple[Any, Any]:
        momenta = optax.tree.add_scale(gradients, decay, momenta)
        return jax.tree.map(move, params, momenta), momenta

    return step


class JaxContender:
    """A step under `jit`, with buffers donated."""

    def __init__(self, init: Callable[[Any], Any], step: Step, points: Arrays) -> None:
        self.params = self.native(points)
        self.state = init(self.params)
        self._step = jax.jit(step, donate_argnums=(0, 1))
        start = time.perf_counter()
        compiled = self._step.lower(self.params, self.state, self.params).compile()
        self.compile_seconds = time.perf_counter() - start
        memory: Any = compiled.memory_analysis()
        self.temporary_bytes = memory.temp_size_in_bytes

    def native(self, arrays: Arrays) -> list[Any]:
        return [jnp.array(array) for array in arrays]

    def step(self, gradients: list[Any]) -> None:
        self.params, self.state = self._step(self.params, self.state, gradients)
        # One executable finishes all of its results together.
        self.params[-1].block_until_ready()

    def points(self) -> Arrays:
        return [np.array(point) for point in self.params]


class TorchContender:
    """POGO on (batch, p, n) tensors, or geoopt on (..., n, p) ones."""

    def __init__(
        self, name: str, rule: str, rate: float, points: Arrays, momentum: float
    ) -> None:
        self._torch = importlib.import_module("torch")
        self._device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        self._shapes = [point.shape for point in points]
        self._wants_wide = name == "pogo"
        # POGO starts its momentum at the first gradient, and then adds that gradient as
        # usual. Dividing it by 1 + momentum gives POGO the others' first step.
        self._next_divisor = 1 + momentum if (name, rule) == ("pogo", "sgd") else 1
        tensors = self.native(points)
        if name == "pogo":
            pogo, base = map(importlib.import_module, ("pogo", "pogo.base"))
            self.params = [self._torch.nn.Parameter(tensor) for tensor in tensors]
            inner = base.SGD(momentum=momentum) if rule == "sgd" else base.VectorAdam()
            self._optimizer = pogo.POGO(self.params, inner, rate)
            return
        geoopt = importlib.import_module("geoopt")
        manifold = geoopt.Stiefel(canonical=name == "geoopt_cayley")
        self.params = [geoopt.ManifoldParameter(x, manifold=manifold) for x in tensors]
        if rule == "sgd":
            self._optimizer = geoopt.optim.RiemannianSGD(self.params, rate, momentum)
        else:
            self._optimizer = geoopt.optim.RiemannianAdam(self.params, rate)

    def _is_flipped(self, shape: tuple[int, ...]) -> bool:
        return (shape[-2] < shape[-1]) != self._wants_wide

    def native(self, arrays: Arrays) -> list[Any]:
        tensors = []
        for array in arrays:
            array = array.mT if self._is_flipped(array.shape) else array
            array = array.reshape(-1, *array.shape[-2:]) if self._wants_wide else array
            tensors.append(self._torch.tensor(array.copy(), device=self._device))
        return tensors

    def step(self, gradients: list[Any]) -> None:
        if self._next_divisor != 1:
            gradients = [gradient / self._next_divisor for gradient in gradients]
            self._next_divisor = 1
        for param, gradient in zip(self.params, gradients, strict=True):
            param.grad = gradient
        self._optimizer.step()
        if self._device == "cuda":
            self._torch.cuda.synchronize()

    def points(self) -> Arrays:
        arrays = (param.detach().cpu().numpy().copy() for param in self.params)
        return [
            (array.mT if self._is_flipped(shape) else array).reshape(shape)
            for array, shape in zip(arrays, self._shapes, strict=True)
        ]


def create(
    name: str, rule: str, rate: float, points: Arrays, momentum: float = MOMENTUM
) -> Contender:
    """The contender of this name, for the rule `"sgd"`, `"adam"` or `"muon"`."""
    if name in PEERS:
        return TorchContender(name, rule, rate, points, momentum)
    return JaxContender(*jax_step(name, rule, rate, momentum), points)


def jax_step(
    name: str, rule: str, rate: float, momentum: float = MOMENTUM
) -> tuple[Callable[[Any], Any], Step]:
    """The `init` and the step of a contender that is written in JAX."""
    if name == "pogo_jit":
        return optax.tree.zeros_like, pogo_formula(rate, momentum)
    if name == "optax_muon":
        matrices = optax.contrib.MuonDimensionNumbers(-2, -1)
        tx: Any = optax.contrib.muon(rate, muon_weight_dimension_numbers=matrices)
    elif name in RETRACTIONS:
        kind: Any = name
        tx = optax.chain(optax.sgd(rate), stiefax.retraction(kind))
        if momentum:
            tx = optax.chain(stiefax.tangent_momentum(momentum), tx)
    else:
        module: Any = stiefax.reference if name == "reference" else stiefax
        options: Any = {"precision": "highest"} if name == "stiefax_highest" else {}
        options |= {"momentum": momentum} if rule == "sgd" else {}
        tx = getattr(module, f"cayley_{rule}")(rate, **options)
    return tx.init, stepper(tx)


def available_peers() -> list[str]:
    """The peers that can run on JAX's device; says a word about the others."""
    found = []
    for name in PEERS:
        try:
            importlib.import_module(name.partition("_")[0])
        except ImportError as error:
            print(
                f"Skipping {name}: {error}. The extra `peers` has it.", file=sys.stderr
            )
            continue
        backend = jax.default_backend()
        has_cuda: Callable[[], bool] = importlib.import_module(
            "torch"
        ).cuda.is_available
        if backend == "cpu" or (backend == "gpu" and has_cuda()):
            found.append(name)
        else:
            print(
                f"Skipping {name}: PyTorch cannot use the {backend}.", file=sys.stderr
            )
    return found


def peer_packages(names: Sequence[str]) -> list[str]:
    """The distributions whose versions a record should hold."""
    peers = set(names) & set(PEERS)
    packages = {"pogo-torch" if name == "pogo" else "geoopt" for name in peers}
    return ["torch", *sorted(packages)] if packages else []
