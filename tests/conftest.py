import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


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
