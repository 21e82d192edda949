import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from tests import oracle
from tests.helpers import assert_close, noise, python, run


def test_orthogonality_error_is_the_largest_frobenius_norm():
    params = {
        "wide": oracle.normal((3, 2, 5), "complex64"),
        "fine": jnp.eye(4),
        "bias": jnp.ones(3),
    }
    gram = oracle.wide(params["wide"]) @ oracle.adjoint(params["wide"])
    expected = np.linalg.norm(gram - np.eye(2), axis=(1, 2)).max()
    error = jax.jit(
        lambda tree: stiefax.orthogonality_error(tree, {"wide": "stack", "fine": True})
    )
    assert error(params) == pytest.approx(expected, rel=1e-6)
    assert np.isnan(error(params | {"fine": jnp.full((4, 4), jnp.nan)}))


def test_step_info_shows_a_transformation_after_the_retraction():
    point = oracle.point((16, 4))
    for after, drifts in ((optax.identity(), False), (optax.scale(0.5), True)):
        _, state = run(optax.chain(stiefax.cayley_sgd(0.05), after), point, noise, 5)
        assert (stiefax.step_info(state)[""].drift > 1e-4) == drifts


@pytest.mark.parametrize("shape", [(16, 4), (24, 24)], ids=str)
@pytest.mark.parametrize("length", [1e-5, 0.01, 0.7])
def test_the_reported_size_bounds_the_spectral_norm(shape, length):
    point = oracle.point(shape)
    step, tx = oracle.step(point, length, tangent=True), stiefax.cayley_retraction()
    size = stiefax.step_info(tx.update(step, tx.init(point), point)[1])[""].size
    assert np.linalg.norm(step, 2) <= size <= 1.001 * np.linalg.norm(step)
    assert_close(size, length, 1e-3)


def test_step_info_refuses_a_state_without_a_retraction():
    with pytest.raises(ValueError, match="no cayley_retraction"):
        stiefax.step_info(optax.adam(0.1).init(jnp.eye(3)))


def test_summary_as_text_and_as_escaped_html():
    params = {"<b>&": 2 * jnp.stack([jnp.eye(1, 5)] * 3), "bias": jnp.ones(2)}
    table = stiefax.summary(params, {"<b>&": "stack"})
    assert str(table).splitlines()[1].split() == [
        "<b>&",
        "(3,",
        "1,",
        "5)",
        "float32",
        "rows",
        "3",
        "of",
        "1x5",
        "3.0e+00",
    ]
    assert "<td>&lt;b&gt;&amp;</td>" in table._repr_html_()
    assert "<b>" not in table._repr_html_()


@pytest.mark.slow
def test_importing_stiefax_imports_nothing_heavy():
    modules = python("-c", "import sys, stiefax; print(*sys.modules)").split()
    assert "optax" in modules
    assert not {"flax.nnx", "matplotlib", "sklearn", "torch"} & set(modules)


def test_shapes_without_values():
    shapes = jax.eval_shape(lambda: {"w": jnp.ones((2, 3, 2)), "bias": jnp.ones(2)})
    table = str(stiefax.summary(shapes, {"w": "conv"}))
    assert table.splitlines()[2].split()[-3:] == ["float32", "columns", "6x2"]
    for function in (stiefax.orthogonality_error, stiefax.orthonormalize):
        with pytest.raises(ValueError, match="'w'.*no values.*eval_shape"):
            function(shapes, {"w": "conv"})
