import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax

ROOT = Path(__file__).parents[1]


def is_double(dtype):
    return np.finfo(dtype).eps < 1e-10


def promised_error(dtype):
    return 1e-13 if is_double(dtype) else 5e-6


def rounding(dtype):
    return 1e-14 if is_double(dtype) else 1e-6


def assert_close(actual, expected, tolerance=1e-6, relative=0):
    def compare(left, right):
        assert np.shape(left) == np.shape(right)
        left, right = (np.asarray(x).astype(np.complex128) for x in (left, right))
        np.testing.assert_allclose(left, right, relative, tolerance, equal_nan=False)

    jax.tree.map(compare, actual, expected)


def stepper(tx):
    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return step


def one_step(tx, params, gradients):
    params = jax.tree.map(jax.numpy.asarray, params)
    return stepper(tx)(params, tx.init(params), gradients)


def run(tx, params, gradient_of, steps, keep=False):
    """Scans `gradient_of(params, index)`. Returns the last params, or all if `keep`."""

    def body(carry, index):
        carry = stepper(tx)(*carry, gradient_of(carry[0], index))
        return carry, carry[0] if keep else None

    (params, state), path = jax.lax.scan(
        body, (params, tx.init(params)), np.arange(steps)
    )
    return path if keep else params, state


def noise(point, index):
    key = jax.random.fold_in(jax.random.key(0), index)
    return jax.random.normal(key, point.shape, point.dtype)


def python(*arguments, cwd=ROOT, **environment):
    """Runs a new interpreter, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_quickly(module, flags, monkeypatch):
    """Runs `main` with `--quick`, and gives the results that it would have recorded."""
    recorded = {}

    def record(name, arguments, results, *, figure, packages=()):
        figure.draw_without_rendering()
        recorded.update(json.loads(json.dumps(results)))

    monkeypatch.setattr(module.report, "record", record)
    module.main(["--quick", *map(str, flags)])
    return recorded
