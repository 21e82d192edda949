"""Do the promises hold on this machine's GPU or TPU, and how fast is a step there?

Runs a short step benchmark, a run that does not wait after each step, a short search
for the worst error and the numerical tests, within ten minutes. The record has the
card's name, and is saved as each part finishes. It needs no git and no network.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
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
STEP_LIMIT, UNBLOCKED_LIMIT, SEARCH_LIMIT, TEST_LIMIT = 170, 40, 130, 190
# By default a GPU's host waits for each test of a loop. This adds loops to the kinds of
# work that XLA puts into one command buffer.
LOOPS_ON_THE_CARD = "--xla_gpu_enable_command_buffer=+WHILE"


def python(limit: float, platform: str, *arguments: Any, xla_flags: str = "") -> bool:
    """Whether a run ends in time. Each part has a process, since a TPU admits one."""
    chosen = {"JAX_PLATFORMS": "cpu"} if platform == "cpu" else {}
    chosen["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip()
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


def run_tests(platform: str, tests: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "tests.xml"
        flags = "-m", "pytest", "-q", f"--junitxml={file}"
        passed = python(TEST_LIMIT, platform, *flags, *tests)
        cases = list(ElementTree.parse(file).iter("testcase")) if file.exists() else []
    return {
        "passed": passed,
        "ran": sum(case.find("skipped") is None for case in cases),
        "failures": [
            case.get("name")
            for case in cases
            if {child.tag for child in case} & {"failure", "error"}
        ],
    }


def _results(name: str, limit: float, platform: str, *flags: str, xla: str = "") -> Any:
    """What a benchmark records, or None if it failed before that."""
    with tempfile.TemporaryDirectory() as folder:
        module = "-m", f"benchmarks.{name}", "--output", folder
        python(limit, platform, *module, *flags, xla_flags=xla)
        record = next(Path(folder).glob("*.json"), None)
        return record and json.loads(record.read_text())["results"]


def describe_device(platform: str) -> tuple[str, str]:
    """JAX's platform and its device. This process must leave a TPU to the others."""
    code = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)"
    chosen = os.environ | ({"JAX_PLATFORMS": platform} if platform else {})
    found = subprocess.check_output([sys.executable, "-c", code], env=chosen, text=True)
    platform, _, device = found.strip().partition(" ")
    return platform, device


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--cpu", action="store_true", help="run it all on the CPU")
    arguments = parser.parse_args(argv)
    start = time.perf_counter()
    platform, device = describe_device("cpu" if arguments.cpu else "")
    if platform == "cpu" and not arguments.cpu:
        sys.exit(
            "JAX finds no GPU or TPU here, so nothing was run. If there is one, "
            "install JAX's plugin for it. To try this command on the CPU, pass --cpu."
        )
    jax.config.update("jax_platforms", "cpu")
    tests, search, cases = TESTS, SHORT_SEARCH, CASES
    if arguments.quick:
        tests, cases = ["tests/base/test_xla.py::test_they_agree_with_numpy"], ["8x4"]
        search = "--optimizers sgd --widths 64"
    step = f"--rules sgd muon --regimes small --highest --no-dense {LONG_RUN}".split()
    step += ["--seconds", "0.1", "--cases", *cases]
    unblocked = functools.partial(
        _results, "unblocked", UNBLOCKED_LIMIT, platform, "--case", cases[-1]
    )
    parts: dict[str, Callable[[], Any]] = {
        "step": lambda: _results("step", STEP_LIMIT, platform, *step),
        "unblocked": unblocked,
        "unblocked, with loops on the card": lambda: unblocked(xla=LOOPS_ON_THE_CARD),
        "search": lambda: _results(
            "worst_error", SEARCH_LIMIT, platform, *search.split(), "--units", "own"
        ),
        "tests": lambda: run_tests(platform, tests),
    }
    results: dict[str, Any] = {}
    for name, part in parts.items():
        results[name], results["seconds"] = part(), time.perf_counter() - start
        report.record("accelerator", arguments, results, device=(platform, device))
    if None in results.values():
        sys.exit("A part failed or ran out of time: see above.")
    if not (results["tests"]["passed"] and results["search"]["holds"]):
        sys.exit("A promise does not hold here: see above.")


if __name__ == "__main__":
    main()
