"""Benchmarks run, record what they should, and measure what they say."""

import argparse
import importlib
import itertools
import json
import re
import shutil
import sys

import numpy as np
import pytest

from benchmarks import (
    accelerator,
    convergence,
    gpu_plan,
    moore_ablation,
    solver_grid,
    step,
)
from benchmarks.common import contenders, diversity, report, traffic
from benchmarks.common.errors import spectral_error
from benchmarks.common.runs import Runs, code_digest
from tests import oracle
from tests.helpers import ROOT, assert_close, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "flags", "printed"),
    [
        ("step", ["--cases", "12x4+2*3x3", "--seconds", "0.01"], "temporaries"),
        ("convergence", [], "Procrustes"),
        ("false_bounds", [], "bounded"),
        ("hints", [], "runtime_index"),
        ("iterations", [], "with repair"),
        ("overhead", [], "transformer"),
        ("retractions", [], "exponential"),
        ("muon_iterations", [], "The fewest"),
        ("sparse_autoencoder", [], "active features"),
        ("unit_vectors", [], "over by hand"),
        ("transformer", [], "cayley_muon, scaled"),
        ("moore_ablation", [], "against plain"),
        ("moore_minigrid", [], "effective_rank"),
    ],
)
def test_a_quick_run_records_nothing(name, flags, printed, tmp_path, capsys):
    main = importlib.import_module(f"benchmarks.{name}").main
    main(["--quick", "--output", str(tmp_path), *flags])
    assert printed in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_the_solver_runs_beside_pymanopt():
    # In a process of its own, since importing pymanopt turns on JAX's 64 bits.
    assert "trust regions" in python("-m", "benchmarks.solver", "--quick")


def test_the_grid_runs_beside_pymanopt():
    printed = python("-m", "benchmarks.solver_grid", "--quick")
    assert re.search(r"float64 +(\| 3 +){2}(\| 0 +){2}\| 3 +(\| 1 +){2}", printed)


def test_the_grids_judge_rejects_every_planted_saddle():
    for _, problem in itertools.chain(*solver_grid.families(2).values()):
        assert solver_grid.judge(problem, problem.solution, "float32")["right"]
        if problem.stationary:
            assert not solver_grid.judge(problem, problem.stationary, "float32")[
                "right"
            ]


def test_rotations_are_averaged_with_and_without_the_preconditioner():
    printed = python("-m", "benchmarks.rotation_averaging", "--quick")
    plain, preconditioned = re.findall(r"CONVERGED \| (\S+)", printed)
    assert plain == preconditioned


def test_compilation_is_timed_beside_adam():
    assert "optax.adam" in python("-m", "benchmarks.compilation", "--quick")


def test_the_accelerator_command_says_when_there_is_none(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(SystemExit, match="no GPU or TPU.*--cpu"):
        accelerator.main([])


def test_the_accelerator_command_saves_each_part_and_a_failure(monkeypatch, tmp_path):
    (tmp_path / "test_two.py").write_text("def test_good(): pass\ndef test_bad(): 1/0")
    monkeypatch.setattr(accelerator, "TESTS", [tmp_path / "test_two.py"])
    record, saved = tmp_path / "accelerator.json", []

    def part(*_, **__):
        saved.append(record.exists() and len(json.loads(record.read_text())["results"]))
        return {"holds": True}

    monkeypatch.setattr(accelerator, "_results", part)
    with pytest.raises(SystemExit, match="does not hold"):
        accelerator.main(["--cpu", "--output", str(tmp_path)])
    found = json.loads(record.read_text())
    assert saved == [False, 2, 3, 4] and found["hardware"]["device"] == "cpu"
    assert found["results"]["tests"] == {
        "passed": False,
        "ran": 2,
        "failures": ["test_bad"],
    }


def test_the_accelerator_command_records_from_a_plain_copy(tmp_path):
    for name in ("stiefax", "benchmarks", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    code = """if True:
        from benchmarks import accelerator
        accelerator.TESTS, accelerator.CASES = ["tests/base/test_xla.py"], ["8x4"]
        accelerator.SHORT_SEARCH = "--optimizers sgd --widths 64"
        accelerator.main(["--cpu"])
    """
    python("-c", code, cwd=tmp_path)
    found = json.loads((tmp_path / "benchmarks/results/accelerator.json").read_text())
    assert found["commit"] is None
    results = found["results"]
    sgd, muon = results["step"]["rows"]
    assert {"stiefax", "stiefax_highest", "pogo_jit"} <= sgd.keys()
    assert {"stiefax", "stiefax_highest", "optax_muon"} <= muon.keys()
    assert sgd["stiefax"]["steps"] >= 10_000 and sgd["stiefax"]["error"] <= 5e-6
    assert results["unblocked, with loops on the card"]["stiefax"]["not waiting"] > 0
    forms = {row["form"] for row in results["search"]["rows"]}
    assert {"square", "tall", "complex", "100x2"} <= forms
    assert 0 < results["search"]["worst"] <= 5e-6


def test_a_record_holds_versions_hardware_and_valid_json(tmp_path):
    arguments = argparse.Namespace(quick=False, output=tmp_path, seeds=3)
    report.record("name", arguments, {"values": np.array([1 / 3, np.nan])})
    (path,) = tmp_path.iterdir()
    found = json.loads(path.read_text())
    assert found["results"] == {"values": [0.333333, None]}
    assert found["settings"] == {"seeds": 3}
    assert found["versions"]["numpy"] == np.__version__
    assert found["hardware"]["cores"] >= 1
    assert re.fullmatch("[0-9a-f]{7,}(-dirty)?", found["commit"])


def test_saved_runs_are_not_reused_once_the_code_has_changed(tmp_path):
    digests = set()
    for name, text in (("stiefax", "a"), ("stiefax", "b"), ("benchmarks", "a")):
        (tmp_path / name / "inner").mkdir(parents=True, exist_ok=True)
        (tmp_path / name / "inner" / "code.py").write_text(text)
        digests.add(code_digest(tmp_path))
    assert len(digests) == 3
    assert Runs.of("name", quick=False)._path("settings").parent.name == code_digest()


def test_a_missing_peer_is_skipped_with_a_word(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pogo", None)
    assert "pogo" not in contenders.available_peers()
    assert "Skipping pogo" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["stiefax", "reference", "pogo_jit", *contenders.PEERS]
)
@pytest.mark.parametrize("shape", [(12, 3), (2, 3, 12)], ids=str)
def test_every_contender_descends_on_the_manifold(name, shape):
    if name in contenders.PEERS:
        pytest.importorskip(name.partition("_")[0])
    point, gradient = oracle.point(shape), oracle.normal(shape)
    contender = contenders.create(name, "sgd", 1e-3, [point])
    contender.step(contender.native([gradient]))
    (moved,), tangent = contender.points(), oracle.project(point, gradient)
    if name == "geoopt_cayley":
        tangent = oracle.project(
            point, oracle.project(point, gradient, "canonical"), "canonical"
        )
    assert np.vdot(point - moved, tangent) > 0.9 * np.linalg.norm(
        point - moved
    ) * np.linalg.norm(tangent)
    assert spectral_error([moved]) == pytest.approx(oracle.error(moved), abs=1e-12)
    assert oracle.error(moved) < 1e-5


@pytest.mark.parametrize("shape", [(12, 3), (2, 3, 12)], ids=str)
def test_the_jitted_formula_is_pogos_step(shape):
    pytest.importorskip("pogo")
    points = []
    for name in ("pogo", "pogo_jit"):
        contender = contenders.create(name, "sgd", 0.01, [oracle.point(shape)])
        for seed in range(3):
            contender.step(contender.native([oracle.normal(shape, seed=seed)]))
        points.append(contender.points())
    assert_close(*points)


@pytest.mark.parametrize("shape", [(200, 200), (512, 16)], ids=str)
def test_the_step_benchmark_keeps_its_steps_at_one_size(shape):
    random = np.random.default_rng(0)
    points = [step.random_point(shape, random)]
    first, second = ([step.unit_gradient(shape, random)] for _ in range(2))
    contender = contenders.create("stiefax", "sgd", 0.01 * 1.81**0.5, points)
    gradients = step._gradients(contender, first, second)
    for _ in range(10):
        (before,) = contender.points()
        contender.step(next(gradients))
        assert np.linalg.norm(contender.points()[0] - before, 2) == pytest.approx(
            0.01, rel=0.1
        )


@pytest.mark.parametrize("create", [convergence.pca, convergence.procrustes])
def test_the_convergence_problems_have_a_gap_of_zero_at_their_optimum(
    create, monkeypatch
):
    monkeypatch.setattr(convergence, "GOAL", -np.inf)
    curve = convergence.descend(
        create(16, np.random.default_rng(0)), "stiefax", 0.3, 0.9, 400
    )
    assert abs(curve["gap"][-1]) < 1e-9


def test_a_compiled_program_is_counted():
    program = """
      %start = (f32[8,4]{1,0}, f32[8,4]{1,0}) all-to-all-start(%x), channel_id=1
      %done = f32[8,4]{1,0} all-to-all-done(%start)
      %both = (bf16[3]{0}, pred[]) all-reduce(%y, %z), to_apply=%add
      %loop = (s32[], f32[2]{0}) while(%tuple), body=%body
      ROOT %sum = f32[8,4]{1,0} fusion(%done), kind=kLoop
    """
    assert gpu_plan.read_program(program) == {"received": 135, "loops": 1, "kernels": 1}


def test_a_fusion_reads_only_the_slices_that_it_takes():
    program = """
%fused (p: f32[8,4]) -> f32[2,4] {
  %p = f32[8,4]{1,0} parameter(0)
  ROOT %part = f32[2,4]{1,0} slice(%p), slice={[0:2], [0:4]}
}
ENTRY %main (x: f32[8,4]) -> f32[2,2] {
  %x = f32[8,4]{1,0} parameter(0)
  %top = f32[2,4]{1,0} fusion(%x), kind=kLoop, calls=%fused
  ROOT %gram = f32[2,2]{1,0} custom-call(%top, %top), custom_call_target="gemm"
}
"""
    assert dict(traffic.kernels(program, {})) == {"%top": 32 + 32, "%gram": 32 + 16}


def test_a_loop_is_counted_as_often_as_it_runs():
    program = """
%test (t: f32[4]) -> pred[] {
  %t = f32[4]{0} parameter(0)
}
%body (b: f32[4]) -> f32[4] {
  %b = f32[4]{0} parameter(0)
  ROOT %twice = f32[4]{0} add(%b, %b)
}
ENTRY %main (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  %a = f32[4]{0} while(%x), condition=%test, body=%body, op_name="f/series/while"
  %c = f32[4]{0} while(%a), condition=%test, body=%body, op_name="f/other/while"
  %d = f32[4]{0} while(%c), condition=%test, body=%body, {"known_trip_count":{"n":"5"}}
}
"""
    assert list(traffic.kernels(program, {"series": 2})) == [("%twice", 32)] * 7


def test_planned_products_are_read_with_their_precision():
    program = """
      %a = f32[2,8,4]{2,1,0} parameter(0)
      %b = f32[2,4,4]{2,1,0} dot(%a, %a), lhs_contracting_dims={1}, {precision}
      %c = f32[2,8,4]{2,1,0} dot(%a, %b), lhs_contracting_dims={2}, op_name="while/dot"
    """.replace("{precision}", "operand_precision={highest,highest}")
    assert gpu_plan.planned_products(program) == [
        (256, True, False),
        (256, False, True),
    ]


def test_the_interval_is_students():
    assert_close(report.mean_and_interval([1, 2, 3]), (2, 4.302653 / 3**0.5))


def test_a_finished_run_is_kept_and_a_damaged_one_is_named(tmp_path):
    assert Runs(tmp_path).once("settings", lambda: 1) == 1
    assert Runs(tmp_path).once("settings", lambda: 2) == 1
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SystemExit, match=f"{path.name} is damaged"):
        Runs(tmp_path).once("settings", lambda: 2)


def test_the_ablations_splits_share_no_image():
    images = [
        {bytes(image) for image in data.pictures.reshape(-1, 64)}
        for data in moore_ablation.splits(0, 3000)
    ]
    assert len(set.union(*images)) == sum(map(len, images)) > 1700


def test_alignment_sees_a_rotated_copy():
    features, other = oracle.normal((2, 4000, 6))
    assert_close(
        diversity.alignment(np.stack([features, features @ oracle.point((6, 6))], -1)),
        1.0,
        1e-5,
    )
    assert diversity.alignment(np.stack([features, other], -1)) < 0.01
