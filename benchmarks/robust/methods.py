"""One network, made 1-Lipschitz in each of the ways that are compared."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.linalg import solve_triangular

import stiefax
from stiefax import lipschitz
from stiefax.linen import OrthogonalConv, OrthogonalDense

CONVOLUTIONS = {"conv_0": 16, "conv_1": 32}
DENSES = {"dense_0": 128, "dense_1": 128}
KERNEL, STRIDE = 4, 2
# Adam's peak rate for the biases and the head, with every method.
FREE_RATE = 0.01


def _convolution(features: int, plain: bool, name: str | None = None) -> nn.Module:
    if plain:
        return nn.Conv(features, (KERNEL,) * 2, STRIDE, "CIRCULAR", name=name)
    return OrthogonalConv(features, KERNEL, STRIDE, name=name)


class Network(nn.Module):
    """Gives the logits, and the head with unit columns that made them."""

    plain: bool = False

    @nn.compact
    def __call__(self, images: Array) -> tuple[Array, Array]:
        x = images - 0.5
        for name, features in CONVOLUTIONS.items():
            x = lipschitz.max_min(_convolution(features, self.plain, name)(x))
        x = x.reshape(len(x), -1)
        for name, features in DENSES.items():
            layer = nn.Dense if self.plain else OrthogonalDense
            x = lipschitz.max_min(layer(features, name=name)(x))
        head = self.param("head", nn.initializers.orthogonal(), (x.shape[-1], 10))
        head /= jnp.linalg.norm(head, axis=0, keepdims=True)
        return x @ head + self.param("bias", nn.initializers.zeros, 10)[None], head


def _is_constrained(path: Any, _: Any = None) -> bool:
    return path[-1].key.endswith(("_orthonormal", "kernel"))


def _tall(matrices: Array) -> Array:
    return matrices if matrices.shape[-2] >= matrices.shape[-1] else matrices.mT


def _cholesky_qr(matrices: Array) -> Array:
    """The cheapest of the usual orthogonalisations: two large products."""
    tall = _tall(matrices)
    lower = jnp.linalg.cholesky(tall.mT @ tall)
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1]), lower.shape)
    basis = tall @ solve_triangular(lower, identity, lower=True).mT
    return basis if basis.shape == matrices.shape else basis.mT


def _operator(name: str, kernel: Array) -> Callable[[Array], Array]:
    if name in DENSES:
        return lambda vector: vector @ kernel
    layer = nn.Conv(kernel.shape[-1], (KERNEL,) * 2, STRIDE, "CIRCULAR", use_bias=False)
    return lambda image: layer.apply({"params": {"kernel": kernel}}, image)  # type: ignore[return-value]


def operator_norm(kernel: Array, side: int) -> float:
    """A circular convolution of blocks of pixels is one matrix for each frequency."""
    matrices: Any = np.asarray(kernel, np.float64)
    if matrices.ndim == 4:
        taps, features = KERNEL // STRIDE, kernel.shape[-1]
        blocks = matrices.reshape(taps, STRIDE, taps, STRIDE, -1, features).swapaxes(
            1, 2
        )
        blocks = blocks.reshape(taps, taps, -1, features)
        matrices = np.fft.fft2(blocks, (side // STRIDE,) * 2, axes=(0, 1))
    return float(np.linalg.svdvals(matrices).max())


class Method(NamedTuple):
    """`kind` is one of our optimisers, or a baseline, which Adam trains."""

    kind: str
    penalty: float = 0.0

    @property
    def network(self) -> Network:
        return Network(plain=self.kind == "spectral normalisation")

    def start(self, key: Array, images: Array) -> tuple[Any, dict[str, Array]]:
        """The parameters, and the power iteration's vectors. All start orthogonal."""
        params = dict(Network().init(key, images)["params"])
        if not self.network.plain:
            return params, {}
        vectors, side, channels = {}, images.shape[1], images.shape[-1]
        for name, features in CONVOLUTIONS.items():
            params[name] = OrthogonalConv(features, KERNEL, STRIDE).export(
                params[name]
            )[1]
            vectors[name] = jax.random.normal(key, (side, side, channels))
            side, channels = side // STRIDE, features
        for name in DENSES:
            kernel = params[name]["matrix_orthonormal"]
            params[name] = {"kernel": kernel, "bias": params[name]["bias"]}
            vectors[name] = jax.random.normal(key, kernel.shape[:1])
        return params, vectors

    def optimizer(self, rate: Any, steps: int) -> optax.GradientTransformation:
        def schedule(peak: Any) -> Any:
            return lambda count: peak * (1 - count / steps)

        free = optax.adam(schedule(FREE_RATE))
        if self.kind == "on_manifold(adam)":
            held = stiefax.on_manifold(optax.adam(schedule(rate)))
        elif self.kind.startswith("cayley"):
            held = getattr(stiefax, self.kind)(schedule(rate))
        else:
            labels = lambda params: jax.tree.map_with_path(_is_constrained, params)  # noqa: E731
            return optax.partition(
                {True: optax.adam(schedule(rate)), False: free}, labels
            )
        return stiefax.constrain(held, free, lipschitz.MASK)

    def used(self, params: Any, vectors: dict[str, Array]) -> tuple[Any, Any]:
        """The parameters that the forward pass uses, and the next vectors."""
        if self.kind == "reparametrised":
            params = jax.tree.map_with_path(
                lambda path, x: _cholesky_qr(x) if _is_constrained(path) else x, params
            )
        params, vectors = dict(params), dict(vectors)
        for name, vector in vectors.items():
            # One step of the power iteration on the layer's whole operator.
            kernel = params[name]["kernel"]
            image, transpose = jax.vjp(_operator(name, kernel), vector)
            (vector,) = jax.lax.stop_gradient(transpose(image))
            vectors[name] = vector / jnp.linalg.norm(vector)
            norm = jnp.linalg.norm(_operator(name, kernel)(vectors[name]))
            params[name] = params[name] | {"kernel": kernel / norm}
        return params, vectors

    def regularizer(self, params: Any) -> Any:
        if self.kind != "penalty":
            return 0
        leaves = jax.tree.leaves_with_path(params)
        return self.penalty * sum(
            stiefax.experts.orthogonality_penalty(_tall(leaf)).sum()
            for path, leaf in leaves
            if _is_constrained(path)
        )

    def bound(self, used: Any, vectors: dict[str, Array]) -> float:
        """A sound bound on the Lipschitz constant before the head."""
        if not self.network.plain:
            return lipschitz.bound(used)
        norms = [
            operator_norm(used[name]["kernel"], len(x)) for name, x in vectors.items()
        ]
        return float(np.prod(norms))
