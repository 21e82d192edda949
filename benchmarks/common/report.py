"""A benchmark's command line, and the record that it leaves."""

import argparse
import datetime
import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.stats

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"
_PACKAGES = ("jax", "jaxlib", "optax", "flax", "numpy")


def parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the flags that every benchmark takes."""
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument(
        "--quick", action="store_true", help="a tiny run that records nothing"
    )
    result.add_argument(
        "--output",
        type=Path,
        default=RESULTS,
        help="the folder for the record and its pictures (default: benchmarks/results)",
    )
    return result


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_counts(parser: argparse.ArgumentParser, *flags: tuple[str, int, str]) -> None:
    """Adds flags that count something, each given as its name, default and meaning."""
    for flag, default, meaning in flags:
        described = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=_positive, default=default, help=described)


def _processor() -> str:
    description = Path("/proc/cpuinfo")
    if description.exists():
        for line in description.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _commit() -> str | None:
    """The commit that ran, marked as dirty if the measured code differs from it.

    A plain copy of the files has none.
    """
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return None

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    changes = git("status", "--porcelain", "stiefax/*.py", "benchmarks/*.py")
    return git("rev-parse", "--short", "HEAD") + "-dirty" * bool(changes)


def _rounded(value: Any) -> Any:
    """Plain JSON values with six digits; a number that is not finite becomes null."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if np.isfinite(value) else None
    return value


def record(
    name: str,
    arguments: argparse.Namespace,
    results: Any,
    *,
    figure: Any = None,
    packages: Iterable[str] = (),
    device: tuple[str, str] | None = None,
) -> None:
    """Writes NAME.json, with the commit, versions and hardware, and NAME.png.

    `device` is the platform and the card, if another process used them.
    """
    if arguments.quick:
        print("A quick run: nothing recorded.", file=sys.stderr)
        return
    settings = {
        key: value.name if isinstance(value, Path) else value
        for key, value in vars(arguments).items()
        if key not in ("quick", "output")
    }
    versions = {x: importlib.metadata.version(x) for x in (*_PACKAGES, *packages)}
    backend, card = device or (jax.default_backend(), jax.devices()[0].device_kind)
    document = {
        "commit": _commit(),
        "date": datetime.date.today().isoformat(),
        "versions": {"python": platform.python_version(), **versions},
        "hardware": {
            "processor": _processor(),
            "cores": os.cpu_count(),
            "device": card,
        },
        "settings": settings,
        "results": results,
    }
    # An accelerator's figures stand beside the CPU's, not in their place.
    if backend != "cpu":
        name = f"{name}_{backend}"
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / f"{name}.json"
    path.write_text(json.dumps(_rounded(document), indent=1) + "\n")
    if figure is not None:
        figure.savefig(path.with_suffix(".png"), dpi=110)
    print(f"Recorded {path}", file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints a Markdown table, with three digits for floats."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"
        return "" if value is None else str(value)

    lines = [list(header), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)


def mean_and_interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% Student interval (NaN for one value)."""
    count = len(values)
    if count < 2:
        return float(np.mean(values)), float("nan")
    quantile = scipy.stats.t.ppf(0.975, count - 1)
    return float(np.mean(values)), float(quantile * scipy.stats.sem(values))


def plus_minus(values: Sequence[float], digits: int = 2) -> str:
    mean, interval = mean_and_interval(values)
    return f"{mean:.{digits}f}" + (
        "" if len(values) < 2 else f" ± {interval:.{digits}f}"
    )
