"""The project's own checks can fail."""

import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("first", "second", "passes"),
    [
        (0, 0, True),
        (0, 5, True),
        (5, 0, True),
        (5, 5, False),
        (1, 0, False),
        (0, 1, False),
    ],
)
def test_make_test_needs_a_test_to_run_and_none_to_fail(
    first, second, passes, tmp_path
):
    fake = tmp_path / "pytest.sh"
    fake.write_text(
        f'case "$*" in *"not optimized"*) exit {first};; esac; exit {second}'
    )
    command = [
        "make",
        "test",
        "-o",
        ".venv/.extra-test",
        "VENV=.venv",
        "PYTEST=sh pytest.sh",
    ]
    shutil.copy(ROOT / "Makefile", tmp_path)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (done.returncode == 0) == passes


@pytest.mark.parametrize("place", ["", "def test_it():\n    "])
def test_a_missing_package_fails_when_skips_are_refused(place, tmp_path):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    skipped = f"import pytest\n{place}pytest.importorskip('no_such_package')"
    (tmp_path / "test_skipped.py").write_text(skipped)
    (tmp_path / "test_other.py").write_text("def test_it(): assert True")
    codes = [
        subprocess.run(
            [sys.executable, "-m", "pytest", *flags], cwd=tmp_path
        ).returncode
        for flags in ([], ["--no-skips"])
    ]
    assert codes[0] == 0 != codes[1]
