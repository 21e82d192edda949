"""The code in the README and the manual runs, assertions and all."""

import re
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests import oracle
from tests.helpers import ROOT, assert_close

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(
        r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M
    )


def is_script(block):
    return block.startswith("# train.py")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
@pytest.mark.slow(keep=["README.md"])
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(block for block in blocks(page) if not is_script(block))
    assert "assert " in code
    exec(compile(code, page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_two_processes_train_as_one_does(tmp_path):
    (script,) = filter(is_script, blocks(ROOT / "docs" / "hardware.md"))
    (tmp_path / "train.py").write_text(script, encoding="utf-8")
    for count in (1, 2):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        processes = [
            subprocess.Popen(
                [sys.executable, "train.py", str(index), str(count), str(port)],
                cwd=tmp_path,
            )
            for index in range(count)
        ]
        try:
            assert [process.wait(timeout=300) for process in processes] == [0] * count
        finally:
            for process in processes:
                process.kill()
    alone, together = (np.load(tmp_path / f"basis_{count}.npy") for count in (1, 2))
    assert_close(together, alone, 1e-5)
    assert oracle.error(together) <= 5e-6
    # The first four features vary most, so the basis has to lie among them.
    assert np.linalg.norm(together[:4]) ** 2 > 3.9


@pytest.mark.slow
def test_the_adapters_compute_the_same_in_peft(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peft, torch = map(pytest.importorskip, ("peft", "torch"))
    names = {"__name__": __name__}
    imports = "import jax, jax.numpy as jnp, optax, stiefax"
    data = "x = jax.random.normal(jax.random.key(0), (96, 16))"
    exec("\n".join([imports, data, blocks(ROOT / "docs" / "recipes.md")[-1]]), names)
    inputs = oracle.normal((5, 16))
    for adapter, folder in zip(names["adapted"].layers, ("stella", "oft"), strict=True):
        base = torch.nn.Sequential(torch.nn.Linear(16, 16))
        base[0].weight.data = torch.tensor(np.float32(adapter.base.kernel[...]).T)
        base[0].bias.data = torch.tensor(np.float32(adapter.base.bias[...]))
        found = peft.PeftModel.from_pretrained(base, folder)(torch.tensor(inputs))
        assert np.abs(adapter(inputs) - adapter.base(inputs)).max() > 0.1
        assert_close(found.detach().numpy(), adapter(inputs), 1e-5)
