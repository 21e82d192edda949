"""What a network can really do, found without the rules."""

import jax
import numpy as np

from tests import oracle


def steepest(network, shape, seed=0):
    """The largest Jacobian norm and ratio of distances seen, in float64."""
    scales = np.geomspace(0.05, 20, 12).reshape(-1, *[1] * len(shape))
    points = np.float32(oracle.normal((12, *shape), seed=seed) * scales)

    def flat(example):
        return network(example[None]).ravel()

    @jax.jit
    def measure(points):
        return jax.vmap(flat)(points), jax.vmap(jax.jacfwd(flat))(points)

    outputs, jacobians = map(oracle.wide, measure(points))
    norms = np.linalg.svdvals(jacobians.reshape(*outputs.shape, -1))[:, 0]
    points = oracle.wide(points).reshape(12, -1)
    first, second = np.triu_indices(12, 1)
    moves = (np.linalg.norm(x[first] - x[second], axis=1) for x in (outputs, points))
    return max(norms.max(), np.divide(*moves).max())
