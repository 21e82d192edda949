"""What is the largest error ‖XᴴX − I‖₂ that a search for failures can find?

The search has two parts, and each tries every optimiser and every retraction.

The first looks for rounding errors that add up. It starts from matrices whose entries
are equal or zero, and takes gradients of the same kind and turns within the span. It
sweeps the length of the step, on square, tall and complex matrices. The worst
combinations of each width go on to the next.

The second has few columns, where no rounding averages out. It runs on to a minimum,
from many starts and at many rates.

A CPU imitates each kind of matrix unit, and in the first part a GPU's order of
summation. An accelerator uses its own.
"""

import argparse
import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg

import stiefax
from benchmarks.common import cases, contenders, imitation, report
from benchmarks.common.errors import spectral_error
from benchmarks.common.runs import Runs

PROMISE = 5e-6
STEPS = 3
# The error peaks just before a step gets one more correction. Neighbouring lengths
# differ by a fifth, and momentum fills the gaps.
LENGTHS = np.geomspace(0.004, 1.1, 32)
# A wider matrix is tried at these multiples of the length that was worst so far.
NEARBY = np.geomspace(0.6, 1.5, 10)
# Each width, and the fields whose worst case goes on to it.
STAGES = {
    64: (),
    256: ("unit", "form", "optimizer"),
    1024: ("unit", "form"),
}


def _pipeline(kind: Any, rate: Any) -> optax.GradientTransformation:
    return stiefax.on_manifold(optax.sgd(rate, 0.5), retraction=kind)


OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "sgd": lambda rate: stiefax.cayley_sgd(rate, 0.5),
    "adam": stiefax.cayley_adam,
    "muon": stiefax.cayley_muon,
    **{kind: functools.partial(_pipeline, kind) for kind in contenders.RETRACTIONS},
    "keep_orthonormal": lambda rate: optax.chain(
        optax.sgd(rate, 0.5), stiefax.keep_orthonormal()
    ),
}
FORMS = "square", "tall", "complex"
STARTS = "hadamard", "fourier", "identity", "permutation", "butterfly"
GRADIENTS = "equal", "signs", "rank one", "turn"
# The second part's forms, its losses, and the steps of each of its runs.
FEW_COLUMNS = {
    "4x2": "float32",
    "100x2": "float32",
    "3x3": "float32",
    "6x2": "complex64",
}
LOSSES, LONG_RUN = ("turned target", "endless turn", "principal components"), 100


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
        "turn": start @ np.sign(np.subtract.outer(across, across)),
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


def runs_to_a_minimum(optimizer: str, starts: Any, angles: Any, rates: Any) -> Any:
    """The points of a run for each loss, and for each start with its angle and rate."""
    rows, columns = starts.shape[-2:]
    skew = np.zeros((columns, columns), starts.dtype)
    skew[0, 1], skew[1, 0] = 1, -1
    spectrum = np.linspace(0.1, 1, rows, dtype="float32")[:, None]

    def run(loss: Any, start: Any, angle: Any, rate: Any) -> Any:
        plane = jnp.sin(angle) * skew + (1 - jnp.cos(angle)) * (skew @ skew)
        target = start + jnp.matmul(start, plane, precision="highest")
        tx = OPTIMIZERS[optimizer](rate)

        def step(carry: Any, _: None) -> Any:
            point = carry[0]
            turn = jnp.matmul(point, skew, precision="highest")
            gradient = jnp.stack([2 * (point - target), turn, -2 * spectrum * point])
            carry = contenders.stepper(tx)(point, carry[1], gradient[loss])
            return carry, carry[0]

        return jax.lax.scan(step, (start, tx.init(start)), length=LONG_RUN)[1]

    each = jax.vmap(jax.vmap(run, (None, 0, 0, 0)), (0, None, None, None))
    return np.asarray(jax.jit(each)(np.arange(len(LOSSES)), starts, angles, rates))


def sweep_few_columns(case: Case) -> Case:
    """The case with its worst loss and rate, and the error there."""
    random, rates = np.random.default_rng(0), np.repeat(LENGTHS, 6).astype("float32")
    shape, dtype = (len(rates), *cases.shapes_of(case.form)[0]), FEW_COLUMNS[case.form]
    real, imaginary = random.standard_normal((2, *shape))
    starts = np.linalg.qr(real + 1j * imaginary if dtype == "complex64" else real).Q
    angles = random.uniform(1, 3, len(rates)).astype("float32")
    paths = runs_to_a_minimum(case.optimizer, starts.astype(dtype), angles, rates)
    errors = np.array([[spectral_error([run]) for run in runs] for runs in paths])
    loss, run = np.unravel_index(errors.argmax(), errors.shape)
    return case._replace(
        gradient=LOSSES[loss], length=float(rates[run]), error=float(errors.max())
    )


def sweep_all(chosen: Sequence[Case], width: int) -> list[tuple[Any, ...]]:
    """Sweeps cases that share their unit and their form."""
    unit, is_small = chosen[0].unit, chosen[0].form in FEW_COLUMNS
    imitated = imitation.accelerator(unit, ordered_sums=not is_small)
    with imitated if unit in imitation.UNITS else contextlib.nullcontext():
        return [
            tuple(sweep_few_columns(case) if is_small else sweep(case, width))
            for case in chosen
        ]


def worst_of(found: Sequence[Case], fields: Sequence[str]) -> list[Case]:
    """The worst case for each value of these fields."""
    groups = collections.defaultdict(list)
    for case in found:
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
    small = [axes[0], list(FEW_COLUMNS), axes[2], ["random"], [""]]
    if arguments.quick:
        axes, small = ([axis[:1] for axis in each] for each in (axes, small))
        arguments.widths = [64]
    runs = Runs.of("worst_error", quick=not arguments.resume)
    rows: list[dict[str, Any]] = []

    def search(chosen: Iterable[Case], width: int) -> list[Case]:
        found = []
        for label, group in itertools.groupby(chosen, lambda case: case[:2]):
            print(width, *label, flush=True)
            settings = list(group), width
            swept = runs.once(settings, functools.partial(sweep_all, *settings))
            found += [Case(*fields) for fields in swept]
        worst = worst_of(found, ("unit", "form", "optimizer"))
        rows.extend({"width": width, **case._asdict()} for case in worst)
        return found

    search(itertools.starmap(Case, itertools.product(*small)), 2)
    found = list(itertools.starmap(Case, itertools.product(*axes)))
    for index, width in enumerate(arguments.widths):
        found = search(worst_of(found, STAGES[width]) if index else found, width)
    report.print_table(list(rows[0]), (list(row.values()) for row in rows))
    largest = float(np.max([row["error"] for row in rows]))
    print(f"The worst error is {largest:.2g}.")
    results = {"worst": largest, "holds": largest <= PROMISE, "rows": rows}
    report.record("worst_error", arguments, results)
    if not results["holds"]:
        raise SystemExit(f"That breaks the promise of {PROMISE}.")


if __name__ == "__main__":
    main()
