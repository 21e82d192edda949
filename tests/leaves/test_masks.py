"""Masks, layouts, `constrain` and `orthonormalize`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stiefax
from stiefax import Layout
from tests import oracle
from tests.helpers import assert_close, one_step, run

PARAMS = {
    "Conv_0": {
        "kernel": oracle.normal((3, 3, 20, 40)),
        "bias": np.zeros(40, "float32"),
    },
    "Dense_0": {"kernel": oracle.normal((6, 4)), "bias": np.zeros(4, "float32")},
    "Dense_1": {"kernel": oracle.normal((6, 4), seed=1)},
}
DENSE = {"Dense_0/kernel", "Dense_1/kernel"}


def selected(mask, params=PARAMS):
    tx = stiefax.constrain(stiefax.cayley_sgd(0.1), optax.sgd(0.1), mask)
    return set(stiefax.step_info(jax.eval_shape(tx.init, params)))


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("Dense_*/kernel", DENSE),
        (["Dense_0/kernel", "*1/kernel"], DENSE),
        ({"*/kernel": True, "Conv_*/kernel": False}, DENSE),
        ({"Conv_*/kernel": "conv", "*/kernel": True}, DENSE | {"Conv_0/kernel"}),
        (
            {
                "Conv_0": False,
                "Dense_0": {"kernel": True, "bias": False},
                "Dense_1": True,
            },
            DENSE,
        ),
        (jax.tree.map(lambda leaf: np.bool_(leaf.ndim == 2), PARAMS), DENSE),
        (lambda params: jax.tree.map(lambda leaf: leaf.ndim == 2, params), DENSE),
        (lambda params: "Dense_1", {"Dense_1/kernel"}),
    ],
)
def test_every_form_of_mask(mask, expected):
    assert selected(mask) == expected


def test_masks_over_lists_and_odd_keys():
    leaves = [jnp.ones((2, 3, 4)), jnp.ones((3, 4))]
    assert selected(["conv", "stack"], leaves) == selected(None, leaves) == {"0", "1"}
    assert selected([False, True], leaves) == {"1"}
    assert selected({"w[0]": True}, {"w[0]": leaves[1], "w0": leaves[1]}) == {"w[0]"}
    assert selected("*/value", {"attention": {"value": leaves[1]}}) == {
        "attention/value"
    }


@pytest.mark.parametrize(
    ("shape", "layout", "as_matrices"),
    [
        ((3, 3, 20, 40), "conv", lambda x: x.reshape(180, 40)),
        ((16, 2, 4), Layout(columns=(-2, -1)), lambda x: x.reshape(16, 8)),
        ((2, 4, 16), "conv", lambda x: x.reshape(8, 16)),
        ((3, 8, 8), "stack", lambda x: x),
        ((8, 4, 3, 3), Layout(columns=0), lambda x: x.reshape(8, 36).T),
        (
            (5, 2, 3, 4),
            Layout(columns=[0], batch=2),
            lambda x: np.einsum("cabd->badc", x).reshape(3, 8, 5),
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else "",
)
@pytest.mark.slow(keep=["(3, 3, 20, 40)--"])
def test_layouts(shape, layout, as_matrices):
    raw, gradient, mask = (
        oracle.normal(shape),
        oracle.normal(shape, seed=1),
        {"w": layout},
    )
    params = stiefax.orthonormalize({"w": raw}, mask)
    point = as_matrices(params["w"])
    assert_close(point, oracle.polar(as_matrices(raw)), 2e-6)
    tx = stiefax.constrain(stiefax.cayley_sgd(0.01), optax.sgd(0.1), mask)
    moved, _ = one_step(tx, params, {"w": gradient})
    assert_close(
        as_matrices(moved["w"]), oracle.retract(point, -0.01 * as_matrices(gradient))
    )


def test_constrain_nests_and_sends_the_rest_to_the_other_optimiser():
    point, gradient = oracle.point((6, 4)), oracle.normal((6, 4))
    params = {"a": point, "b": point, "bias": jnp.zeros(3)}
    inner_mask = {"a": False, "b": True, "bias": False}
    inner = stiefax.constrain(stiefax.cayley_sgd(0.02), optax.sgd(0.1), inner_mask)
    tx = stiefax.constrain(stiefax.cayley_sgd(0.01), inner, "a")
    moved, state = one_step(
        tx, params, {"a": gradient, "b": gradient, "bias": jnp.ones(3)}
    )
    expected = {
        name: oracle.retract(point, -rate * gradient)
        for name, rate in (("a", 0.01), ("b", 0.02))
    }
    assert_close(moved, expected | {"bias": np.full(3, -0.1)})
    assert set(stiefax.step_info(state)) == {"a", "b"}


def test_extra_arguments_reach_both_optimisers():
    scaled = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda g, state, _, *, rate: (optax.tree.scale(-rate, g), state)
    )
    tx = stiefax.constrain(stiefax.on_manifold(scaled), scaled, "w")
    params = {"w": oracle.point((6, 4)), "bias": jnp.ones(2)}
    gradients = {"w": oracle.normal((6, 4)), "bias": jnp.ones(2)}
    updates, _ = tx.update(gradients, tx.init(params), params, rate=0.01)
    assert_close(
        params["w"] + updates["w"], oracle.retract(params["w"], -0.01 * gradients["w"])
    )
    assert_close(updates["bias"], np.full(2, -0.01))


@pytest.mark.parametrize(
    "shapes",
    [[(6, 4)] * 5 + [(2, 3, 3)] * 4 + [(4, 6)], [(1024, 16)] * 4],
    ids=["as_a_batch", "in_turn"],
)
@pytest.mark.slow
def test_leaves_that_share_their_code_step_as_they_do_alone(shapes):
    params = [oracle.point(shape, seed=seed) for seed, shape in enumerate(shapes)]
    moves = [oracle.step(point, 0.05 * seed, 50) for seed, point in enumerate(params)]
    tx = stiefax.cayley_retraction()
    moved, state = one_step(tx, params, moves)
    assert_close(moved, list(map(oracle.retract, params, moves)))
    assert_close(stiefax.step_info(state)["3"].size, 0.15, 1e-5)
    # At a step of zero, the retraction's derivative is the projection.
    zeros = optax.tree.zeros_like(moves)
    _, pull_back = jax.vjp(lambda moves: one_step(tx, params, moves)[0], zeros)
    assert_close(pull_back(moves)[0], list(map(oracle.project, params, moves)))


@pytest.mark.parametrize("dtype", ["float32", "complex64", "bfloat16"])
def test_orthonormalize_fills_in_a_deficient_rank(dtype):
    rank_one = oracle.normal((64, 1)) * oracle.normal((1, 8))
    leaves = np.stack([0 * rank_one, rank_one, 1e30 * oracle.normal((64, 8))]).astype(
        dtype
    )
    found = stiefax.orthonormalize(leaves)
    assert found.dtype == dtype
    assert oracle.error(found) <= (2**-8 if dtype == "bfloat16" else 1e-6)
    # The nearest point has the largest inner product, the sum of the singular values.
    overlap = np.vdot(oracle.wide(found[1]), rank_one).real
    assert overlap == pytest.approx(
        np.linalg.norm(rank_one), rel=5e-3 if dtype == "bfloat16" else 1e-6
    )


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ("*/kernal", r"'\*/kernal' matches no leaf.*/kernel"),
        (["Dense_0/kernel", "Dense_7/kernel"], "'Dense_7/kernel' matches no leaf"),
        ({"Dense_*/kernel": True, "head": False}, "'head' matches no leaf"),
        (
            "*/kernel",
            r"'Conv_0/kernel' has shape \(3, 3, 20, "
            r"40\).*conv.*180x40.*stack.*9 of 20x40",
        ),
        ("Dense_0", r"'Dense_0/bias' has shape \(4,\).*two axes"),
        ({"Dense_1": "rows"}, "the layout 'rows'"),
        ({"Dense_1": 1}, "the layout 1"),
        ({"Dense_1": Layout(columns=2)}, "axis that it lacks"),
        ({"Dense_1": Layout(columns=1, batch=-1)}, "twice"),
        ({"Dense_1": Layout(columns=(0, 1))}, "no rows"),
        (
            {"Dense_*/kernel": True, "*_0/*": False},
            "'Dense_0/kernel'.*different layouts",
        ),
        (False, "selects no leaf"),
        ([], "selects no leaf"),
    ],
)
def test_bad_masks_are_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        selected(mask)
    with pytest.raises(ValueError, match=message):
        stiefax.orthonormalize(PARAMS, mask)


@pytest.mark.parametrize(
    ("leaf", "shape"),
    [
        (jnp.ones(3), r"\(3,\)"),
        (1.0, r"\(\)"),
        (jnp.eye(3, dtype=int), r"\(3, 3\)"),
        (jnp.ones((0, 3)), r"\(0, 3\)"),
    ],
)
def test_a_leaf_that_is_no_matrix_is_refused(leaf, shape):
    bare = stiefax.cayley_sgd(0.1)
    for tx in (bare, stiefax.constrain(bare, optax.sgd(0.1), "w")):
        with pytest.raises(ValueError, match=f"'w'.*shape {shape}.*mask"):
            tx.init({"w": leaf})


@pytest.mark.parametrize(
    "other_mask", ["b", ["a", "b"], {"a": Layout(columns=0)}], ids=str
)
def test_state_of_another_mask_is_refused(other_mask):
    params = {"a": jnp.eye(4), "b": jnp.eye(4)}
    made, used = (
        stiefax.constrain(stiefax.cayley_adam(0.1), optax.adam(0.1), mask)
        for mask in ("a", other_mask)
    )
    with pytest.raises(ValueError, match="another mask.*'[ab]'.*tx.init"):
        jax.jit(used.update)(params, made.init(params), params)


@pytest.mark.parametrize("empty", [{}, (), [], None, optax.MaskedNode()], ids=repr)
@pytest.mark.parametrize("layout", [False, True])
def test_an_entry_may_name_a_module_without_parameters(empty, layout):
    params = {"w": jnp.eye(3), "dropout": empty}
    assert selected({"w": True, "dropout": layout}, params) == {"w"}


def test_entries_may_lie_below_what_an_outer_mask_removed():
    mask = {"w": True, "head": {"kernel": True, "bias": False}}
    params = {"w": jnp.eye(3), "head": {"kernel": jnp.eye(3), "bias": jnp.ones(3)}}
    inner = stiefax.constrain(stiefax.cayley_sgd(0.1), optax.sgd(0.1), mask)
    tx = optax.masked(inner, {"w": True, "head": False})
    assert set(stiefax.step_info(tx.init(params))) == {"w"}


def test_keys_that_look_like_paths_or_globs():
    layer = {"w": jnp.eye(3)}
    assert selected({"a": True}, {"a": layer, "a/b": layer}) == {"a/w"}
    assert selected({"a": True}, {"a": jnp.eye(3), "a/b": jnp.eye(3)}) == {"a"}
    assert selected("a", {"a/b": layer, "c": layer}) == {"a/b/w"}
    assert selected({"l[0]": True}, {"l[0]": layer, "l0": jnp.eye(3)}) == {"l[0]/w"}
    with pytest.raises(ValueError, match=re.escape("write 'l[[]0]/*'")):
        selected("l[0]/*", {"l[0]": layer})
    assert selected("l[[]0]/*", {"l[0]": layer}) == {"l[0]/w"}


def test_a_line_search_for_the_free_leaves():
    target, mask = oracle.normal((6, 2)), {"w": "conv"}
    params = {"w": oracle.point((6, 2)).reshape(2, 3, 2), "bias": jnp.zeros(2)}
    tx = stiefax.constrain(stiefax.cayley_sgd(0.1), optax.lbfgs(), mask)

    def loss(params, wanted):
        distance = jnp.sum((params["w"].reshape(6, 2) - target) ** 2)
        return distance + 40 * jnp.sum((params["bias"] - wanted) ** 2)

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss)(params, 3.0)
        updates, state = tx.update(
            grad, state, params, value=value, grad=grad, value_fn=loss, wanted=3.0
        )
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(100):
        params, state = step(params, state)
    expected = {"w": oracle.polar(target).reshape(2, 3, 2), "bias": np.full(2, 3)}
    assert_close(params, expected, 1e-4)


def test_the_selected_leaves_get_their_own_arguments_too():
    def update(updates, state, params, *, grad, value_fn):
        assert_close(jax.grad(value_fn)(params), grad)
        return updates, state

    def loss(params):
        return jnp.sum(params["w"][0] ** 3) * params["gain"]

    checked = optax.GradientTransformationExtraArgs(optax.identity().init, update)
    params = {"w": oracle.normal((2, 3, 2)), "gain": jnp.float32(2)}
    tx, grad = (
        stiefax.constrain(checked, checked, {"w": "conv"}),
        jax.grad(loss)(params),
    )
    found, _ = tx.update(grad, tx.init(params), params, grad=grad, value_fn=loss)
    landed = oracle.polar((params["w"] + grad["w"]).reshape(6, 2)).reshape(2, 3, 2)
    assert_close(found, {"w": landed - params["w"], "gain": grad["gain"]})


@pytest.mark.parametrize(
    ("mask", "change"),
    [
        (
            {"b": "stack"},
            """'a' had the layout "conv" at tx.init, but now needs no con""",
        ),
        (
            "conv",
            """'b' had no constraint at tx.init, but now needs the layout "conv".""",
        ),
        ({"a": "stack"}, 'now needs the layout "stack"'),
        ({"a": Layout(0, 1)}, "now needs the layout Layout(columns=(0,), batch=(1,))"),
    ],
)
def test_a_changed_mask_is_told_in_the_masks_words(mask, change):
    params = {"a": jnp.ones((2, 4, 4)), "b": jnp.ones((2, 4, 4))}
    made, used = (
        stiefax.constrain(stiefax.cayley_sgd(0.1), optax.sgd(0.1), each)
        for each in ({"a": "conv"}, mask)
    )
    with pytest.raises(ValueError, match=f"{re.escape(change)}.*tx.init"):
        used.update(params, jax.eval_shape(made.init, params), params)


def test_swapped_optimisers_are_refused():
    params = {"a": jnp.eye(3), "b": jnp.eye(3)}
    with pytest.raises(ValueError, match="'a' is selected.*swap"):
        stiefax.constrain(optax.adam(0.1), stiefax.cayley_sgd(0.1), "a").init(params)
    frozen, solver = optax.set_to_zero(), stiefax.cayley_lbfgs()
    for first in (frozen, solver, stiefax.reference.cayley_sgd(0.1)):
        assert stiefax.constrain(first, optax.sgd(0.1), "a").init(params).selection["a"]


@pytest.mark.parametrize(
    ("layout", "shape", "axes"),
    [
        ("sphere", (5,), 0),
        ("sphere", (2, 3, 4), (0, 1, 2)),
        ("unit_columns", (3, 9), 0),
        (stiefax.Layout((), -1), (2, 3, 9), (0, 1)),
    ],
)
@pytest.mark.parametrize("wrap", ["constrain", "on_manifold"])
@pytest.mark.slow(keep=["constrain-sphere-shape0-0"])
def test_unit_vectors(layout, shape, axes, wrap):
    def normalized(values):
        return values / np.sqrt((values**2).sum(axes, keepdims=True))

    target, raw = oracle.normal(shape), oracle.normal(shape, seed=1)
    start = stiefax.orthonormalize(raw, layout)
    assert_close(start, normalized(raw))
    tx = stiefax.constrain(stiefax.cayley_sgd(0.2, 0.5), optax.sgd(0.1), layout)
    if wrap == "on_manifold":
        tx = stiefax.on_manifold(optax.sgd(0.2, 0.5), mask=layout)
    found, _ = run(tx, start, lambda *_: -target, 200)
    assert_close(found, normalized(target), 2e-6)
    assert stiefax.orthogonality_error(found, layout) < 1e-6
