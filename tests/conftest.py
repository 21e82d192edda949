import os
import tempfile

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile", action="store_true", help="compile without optimising"
    )
    parser.addoption(
        "--skip-slow", action="store_true", help="unless tests are named by their paths"
    )
    parser.addoption(
        "--no-skips", action="store_true", help="fail a test that would be skipped"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip(collector.config, (yield))


def _refuse_skip(config, report):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr}"
    return report


def pytest_collection_modifyitems(config, items):
    """Leaves out slow tests, but for the cases that `slow(keep=[...])` names."""
    named = config.args_source == pytest.Config.ArgsSource.ARGS
    if named or not config.getoption("--skip-slow"):
        return
    skipped, missing = set(), {}
    for item in items:
        if marker := item.get_closest_marker("slow"):
            test, _, case = item.nodeid.removesuffix("]").partition("[")
            wanted = missing.setdefault(test, set(marker.kwargs.get("keep", ())))
            if case not in wanted:
                skipped.add(item)
            wanted.discard(case)
    if unknown := {test: cases for test, cases in missing.items() if cases}:
        raise pytest.UsageError(f"slow(keep=...) names no such cases: {unknown}")
    config.hook.pytest_deselected(items=list(skipped))
    items[:] = [item for item in items if item not in skipped]


def pytest_configure(config):
    # Many tests compile the same programs, so a run's processes share them on disk.
    if not jax.config.jax_compilation_cache_dir:
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        jax.config.update("jax_compilation_cache_dir", folder.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Compiling takes nine tenths of a small test's time.
    if config.getoption("--quick-compile"):
        flags = ["backend_optimization_level=0", "cpu_parallel_codegen_split_count=1"]
        if jax.__version_info__ < (0, 11):
            flags.append("cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join(f"--xla_{flag}" for flag in flags)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["float32", "complex64", "float64", "complex128"])
def dtype(request):
    with jax.enable_x64(request.param in ("float64", "complex128")):
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    # Thousands of live executables would exhaust the process's memory maps.
    yield
    jax.clear_caches()
