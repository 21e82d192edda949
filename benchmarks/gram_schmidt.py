"""Is `gram_schmidt`, forward and backward, as fast as batched `jnp.linalg.qr`?"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

import stiefax
from benchmarks.common import report, timing


def _forward_and_backward(
    function: Callable[[Array], Array], vectors: Array, cotangent: Array
) -> Callable[[], object]:
    @jax.jit
    def both(vectors: Array, cotangent: Array) -> tuple[Array, Array]:
        basis, pull_back = jax.vjp(function, vectors)
        return basis, pull_back(cotangent)

    return lambda: jax.block_until_ready(both(vectors, cotangent))


def main(argv: Sequence[str] | None = None) -> None:
    arguments = report.parser(__doc__).parse_args(argv)
    shape = (64 if arguments.quick else 2048, 1024, 4)
    inputs = jax.random.normal(jax.random.key(0), (2, *shape))
    functions = {
        "gram_schmidt": stiefax.gram_schmidt,
        "qr": lambda x: jnp.linalg.qr(x).Q,
    }
    calls = {name: _forward_and_backward(f, *inputs) for name, f in functions.items()}
    seconds = timing.interleaved(calls, 0.2 if arguments.quick else 3)
    milliseconds = {name: 1e3 * value for name, value in seconds.items()}
    report.print_table([str(shape), "milliseconds"], milliseconds.items())
    report.record(
        "gram_schmidt", arguments, {"shape": shape, "milliseconds": milliseconds}
    )


if __name__ == "__main__":
    main()
