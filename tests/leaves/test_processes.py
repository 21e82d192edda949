"""Matrices that are dealt out across processes step as they do on one device."""

import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import stiefax
from tests import oracle
from tests.helpers import ROOT, assert_close, stepper

RATE = 0.01


def step_in_one_of_two_processes(index, port):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    # Four devices do not divide five leaves.
    points = [oracle.point((16, 16), seed=100 + seed) for seed in range(5)]
    gradients = [oracle.normal((16, 16), seed=seed) for seed in range(5)]
    expected = [
        oracle.retract(point, -RATE * gradient)
        for point, gradient in zip(points, gradients, strict=True)
    ]
    tx = stiefax.cayley_sgd(RATE, 0.9)

    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
        sharding = NamedSharding(mesh, P("x", "y"))
        params, given = jax.device_put((points, gradients), sharding)
        moved, _ = jax.jit(stepper(tx))(params, tx.init(params), given)
        moved = jax.block_until_ready(moved)
        assert all(leaf.sharding.is_equivalent_to(sharding, 2) for leaf in moved)
        whole = multihost_utils.process_allgather(moved, tiled=True)
        assert_close(np.array(whole), np.array(expected))


@pytest.mark.slow
def test_owners_in_two_processes_give_the_dense_step():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = [
        subprocess.Popen([sys.executable, "-m", __name__, index, str(port)], cwd=ROOT)
        for index in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    step_in_one_of_two_processes(*map(int, sys.argv[1:]))
