"""Do the promises hold on this machine's GPU or TPU, and how fast is a step there?

Runs the numerical tests, a short search for the worst error and a short step benchmark
on the accelerator, within ten minutes, and records them with the card's name. The
benchmark times the default, `precision="highest"`, POGO's formula and Optax's Muon, and
reads each one's error after a long run.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jax

from benchmarks.common import report

ROOT = Path(__file__).parents[1]
TESTS = [
    "tests/base/test_xla.py",
    "tests/base/test_gram.py::test_equal_entries_bias_neither_gram_matrix",
    "tests/step/test_matrix_units.py::test_any_gradient_at_any_rate",
    "tests/step/test_matrix_units.py::test_the_step_is_cayleys_but_for_rounding",
    "tests/step/test_structured.py::test_runs_whose_gram_matrices_have_equal_terms",
    "tests/leaves/test_half.py::test_leaves_stay_near_their_rounding_floor",
]
CASES = ["2048x2048", "4096x1024", "64x1024x16", "24*1024x1024"]
# The length of the run after which the error is read, and the seconds that it may take.
LONG_RUN = "--steps 10000 --run-seconds 3"
SHORT_SEARCH = "--optimizers sgd --widths 64 1024"
# Seconds for each part. With the start, they stay below ten minutes.
TEST_LIMIT, SEARCH_LIMIT, STEP_LIMIT = 240, 90, 240


def python(limit: float, platform: str, *arguments: Any) -> bool:
    """Whether a run ends in time. Each part has a process, since a TPU admits one."""
    chosen = {"JAX_PLATFORMS": "cpu"} if platform == "cpu" else {}
    try:
        subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | chosen | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            timeout=limit,
            check=True,
        )
    except subprocess.SubprocessError as error:
        print(error, file=sys.stderr)
        return False
    return True


def default_platform() -> str:
    code = "import jax; print(jax.default_backend())"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def run_tests(platform: str, tests: Sequence[str], folder: Path) -> dict[str, Any]:
    results = folder / "tests.xml"
    passed = python(
        TEST_LIMIT, platform, "-m", "pytest", "-q", f"--junitxml={results}", *tests
    )
    cases = (
        list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    )
    return {
        "passed": passed,
        "ran": sum(case.find("skipped") is None for case in cases),
        "failures": [
            case.get("name")
            for case in cases
            if {child.tag for child in case} & {"failure", "error"}
        ],
    }


def _results(name: str, limit: float, platform: str, folder: Path, *flags: str) -> Any:
    """What a benchmark records, or None if it failed before that."""
    python(limit, platform, "-m", f"benchmarks.{name}", "--output", folder, *flags)
    record = next(folder.glob(f"{name}*.json"), None)
    return record and json.loads(record.read_text())["results"]


def run_search(platform: str, flags: str, folder: Path) -> Any:
    return _results("worst_error", SEARCH_LIMIT, platform, folder, *flags.split())


def run_step(platform: str, cases: Sequence[str], folder: Path) -> Any:
    flags = f"--rules sgd muon --regimes small --highest --no-dense {LONG_RUN}".split()
    flags += ["--seconds", "0.1", "--cases", *cases]
    return _results("step", STEP_LIMIT, platform, folder, *flags)


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--cpu", action="store_true", help="run it all on the CPU")
    arguments = parser.parse_args(argv)
    start = time.perf_counter()
    platform = "cpu" if arguments.cpu else default_platform()
    if platform == "cpu" and not arguments.cpu:
        sys.exit(
            "JAX finds no GPU or TPU here, so nothing was run. If there is one, "
            "install JAX's plugin for it. To try this command on the CPU, pass --cpu."
        )
    tests, search, cases = TESTS, SHORT_SEARCH, CASES
    if arguments.quick:
        tests, cases = ["tests/base/test_xla.py"], ["8x4"]
        search = "--optimizers sgd --widths 64"
    with tempfile.TemporaryDirectory() as folder:
        results: dict[str, Any] = {
            "tests": run_tests(platform, tests, Path(folder)),
            "search": run_search(platform, f"{search} --units own", Path(folder)),
            "step": run_step(platform, cases, Path(folder)),
        }
    results["seconds"] = time.perf_counter() - start
    if arguments.cpu:
        jax.config.update("jax_platforms", "cpu")
    report.record("accelerator", arguments, results)
    holds = results["search"] is not None and results["search"]["holds"]
    if not (results["tests"]["passed"] and holds) or results["step"] is None:
        sys.exit("A part failed or ran out of time: see above.")


if __name__ == "__main__":
    main()
