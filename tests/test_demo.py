"""The demo from the checkout, and the commands from installed copies."""

import re
import shutil
import subprocess
import sys

import pytest

from stiefax import demo
from tests.helpers import ROOT, python
from tests.rotate import llama_oracle

pytestmark = pytest.mark.slow


def result(output):
    last = output.splitlines()[-1]
    found = re.fullmatch(r"held-out accuracy (.*)%, orthogonality error (.*)", last)
    return float(found[1]), float(found[2])


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_the_demo_learns(optimizer, capsys):
    demo.main(["--optimizer", optimizer])
    printed = capsys.readouterr()
    accuracy, error = result(printed.out)
    assert accuracy >= 97 and error < 5e-6
    assert "144x32" in printed.out and "100%" in printed.err


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(SystemExit, match=r"stiefax\[demo\]"):
        demo.main([])


@pytest.mark.parametrize(("flags", "code"), [(["--help"], 0), (["--steps", "0"], 2)])
def test_help_and_bad_flags(flags, code, capsys):
    with pytest.raises(SystemExit) as stopped:
        demo.main(flags)
    assert stopped.value.code == code
    assert "--optimizer" in "".join(capsys.readouterr())


def modules(folder):
    return {path.relative_to(folder) for path in folder.glob("stiefax/**/*.py")}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_every_module_is_installed_and_it_runs(source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(
        ROOT / "stiefax",
        project / "stiefax",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", cwd=project)
        (requirement,) = project.glob("dist/*.whl")
    else:
        git = [
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "-c",
            "commit.gpgsign=false",
        ]
        for command in ("init", "add .", "commit -m test"):
            subprocess.run([*git, *command.split()], cwd=project, check=True)
        requirement = f"git+{project.as_uri()}"
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    python("-m", "pip", "install", *offline, "--target", site, requirement)
    assert (site / "stiefax" / "py.typed").exists()
    assert modules(site) == modules(ROOT)
    # The working directory comes first on the path, ahead of the checkout.
    assert result(python("-m", "stiefax.demo", "--steps", "5", cwd=site))[1] < 5e-6
    if source == "wheel":
        model = llama_oracle.write(tmp_path / "model")
        flags = "--steps=0", "--format=nf4"
        python("-m", "stiefax.rotate", model, tmp_path / "out", *flags, cwd=site)
        assert (
            llama_oracle.stored(tmp_path / "out").keys()
            == llama_oracle.tensors().keys()
        )
