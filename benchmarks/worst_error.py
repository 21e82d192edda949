"""What is the largest error ‖XᴴX − I‖₂ that a search for failures can find?

The bound of 5e-6 counts on rounding errors that cancel. So the search starts from
matrices whose entries are equal or zero, and takes gradients of the same kind. It tries
every optimiser and retraction, on square, tall and complex matrices, and sweeps the
length of the step. The worst combinations of each width go on to the next.

A CPU imitates each kind of matrix unit, and a GPU's order of summation. An accelerator
uses its own.
"""

import argparse
import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import scipy.linalg

import stiefax
from benchmarks.common import contenders, imitation, report
from benchmarks.common.errors import spectral_error
from benchmarks.common.runs import Runs

PROMISE = 5e-6
STEPS = 3
# A correction starts at a length of about 0.02 in bfloat16, 0.04 in TF32 and 0.5 in
# float32. Neighbouring lengths differ by a fifth, and momentum fills the gaps.
LENGTHS = np.geomspace(0.004, 1.1, 32)
# A wider matrix is tried at these multiples of the length that was worst so far.
NEARBY = np.geomspace(0.6, 1.5, 10)
# Each width, and the fields whose worst case goes on to it.
STAGES = {
    64: (),
    256: ("unit", "form", "optimizer"),
    1024: ("unit", "form"),
}


def _retraction(kind: Any, rate: float) -> optax.GradientTransformation:
    return optax.chain(optax.sgd(rate, 0.5), stiefax.retraction(kind))


OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "sgd": lambda rate: stiefax.cayley_sgd(rate, 0.5),
    "adam": stiefax.cayley_adam,
    "muon": stiefax.cayley_muon,
    **{
        kind: functools.partial(_retraction, kind)
        for kind in contenders.RETRACTIONS[1:]
    },
}
FORMS = "square", "tall", "complex"
STARTS = "hadamard", "fourier", "identity", "permutation", "butterfly"
GRADIENTS = "equal", "signs", "rank one"


class Case(NamedTuple):
    unit: str
    form: str
    optimizer: str
    start: str
    gradient: str
    length: float = 0.0
    error: float = 0.0


def start_of(name: str, shape: tuple[int, int], is_complex: bool) -> np.ndarray:
    rows, columns = shape
    if name == "hadamard":
        matrix = scipy.linalg.hadamard(rows, np.int8)[:, :columns] / rows**0.5
    elif name == "fourier":
        turns = np.outer(np.arange(rows), np.arange(columns)) / rows
        matrix = np.exp(2j * np.pi * turns) / rows**0.5
        # Hartley's matrix is the real form of Fourier's.
        matrix = matrix if is_complex else matrix.real + matrix.imag
    elif name == "butterfly":
        # Between a column's two large entries, a running sum stands at a half.
        matrix = np.kron([[1, 1], [1, -1]], np.eye(rows // 2, columns // 2)) / 2**0.5
    else:
        matrix = np.eye(rows, columns)
    if name == "permutation":
        matrix = np.random.default_rng(0).permutation(matrix)
    return matrix.astype("complex64" if is_complex else "float32")


def gradient_of(name: str, start: np.ndarray) -> np.ndarray:
    """A gradient whose entries do not cancel, with a norm of 1."""
    random = np.random.default_rng(1)
    down, across = (random.standard_normal(size) for size in start.shape)
    matrix = {
        "equal": np.ones(start.shape),
        "signs": np.sign(np.outer(down, across)),
        "rank one": np.outer(down, across),
    }[name]
    phase = np.exp(1j) if np.iscomplexobj(start) else 1
    return (phase * matrix / np.linalg.norm(matrix)).astype(start.dtype)


@functools.partial(jax.jit, static_argnums=0)
def path(optimizer: str, start: Any, gradient: Any, rate: float) -> Any:
    """The points of a short run."""
    tx = OPTIMIZERS[optimizer](rate)

    def step(carry: Any, _: None) -> Any:
        carry = contenders.stepper(tx)(carry[0], carry[1], gradient)
        return carry, carry[0]

    return jax.lax.scan(step, (start, tx.init(start)), length=STEPS)[1]


def sweep(case: Case, width: int) -> Case:
    """The case with its worst length, and the error there."""
    shape = (4 * width, width // 4) if case.form == "tall" else (width, width)
    start = start_of(case.start, shape, case.form == "complex")
    gradient = gradient_of(case.gradient, start)
    lengths = case.length * NEARBY if case.length else LENGTHS
    errors = [
        spectral_error([np.asarray(path(case.optimizer, start, gradient, length))])
        for length in lengths.tolist()
    ]
    worst = int(np.argmax(errors))
    return case._replace(length=float(lengths[worst]), error=errors[worst])


def sweep_all(cases: Sequence[Case], width: int) -> list[tuple[Any, ...]]:
    """Sweeps cases that share their unit."""
    unit = cases[0].unit
    imitated = imitation.accelerator(unit, ordered_sums=True)
    with imitated if unit in imitation.UNITS else contextlib.nullcontext():
        return [tuple(sweep(case, width)) for case in cases]


def worst_of(cases: Sequence[Case], fields: Sequence[str]) -> list[Case]:
    """The worst case for each value of these fields."""
    groups = collections.defaultdict(list)
    for case in cases:
        groups[tuple(getattr(case, field) for field in fields)].append(case)
    return [
        group[int(np.argmax([case.error for case in group]))]
        for group in groups.values()
    ]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = report.parser(__doc__)
    add = parser.add_argument
    add("--widths", nargs="+", type=int, choices=STAGES, default=list(STAGES))
    add("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    add(
        "--units",
        nargs="+",
        choices=[*imitation.UNITS, "own"],
        help="the arithmetic to imitate, or the device's own",
    )
    add("--resume", action="store_true", help="keep the sweeps already made")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse(argv)
    units = list(imitation.UNITS) if jax.default_backend() == "cpu" else ["own"]
    axes: list[Any] = [
        arguments.units or units,
        FORMS,
        arguments.optimizers,
        STARTS,
        GRADIENTS,
    ]
    if arguments.quick:
        axes, arguments.widths = [axis[:1] for axis in axes], [64]
    runs = Runs.of("worst_error", quick=not arguments.resume)
    cases = [Case(*fields) for fields in itertools.product(*axes)]
    rows = []
    for index, width in enumerate(arguments.widths):
        chosen = worst_of(cases, STAGES[width]) if index else cases
        cases = []
        for label, found in itertools.groupby(chosen, lambda case: case[:2]):
            print(width, *label, flush=True)
            settings = list(found), width
            swept = runs.once(settings, functools.partial(sweep_all, *settings))
            cases += [Case(*fields) for fields in swept]
        worst = worst_of(cases, ("unit", "form", "optimizer"))
        rows += [{"width": width, **case._asdict()} for case in worst]
    report.print_table(list(rows[0]), (list(row.values()) for row in rows))
    largest = float(np.max([row["error"] for row in rows]))
    print(f"The worst error is {largest:.2g}.")
    results = {"worst": largest, "holds": largest <= PROMISE, "rows": rows}
    report.record("worst_error", arguments, results)
    if not results["holds"]:
        raise SystemExit(f"That breaks the promise of {PROMISE}.")


if __name__ == "__main__":
    main()
