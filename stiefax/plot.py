"""Pictures of leaves and of training. They need Matplotlib: `stiefax[plot]`.

Each function draws on `ax`, or on a new figure if there is none, and returns the axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from stiefax._base import checks, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import layouts
from stiefax._leaves.layouts import LayoutLike
from stiefax._optim.diagnostics import StepInfo
from stiefax._solver.solution import Status

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator
except ImportError as missing:
    raise ImportError(
        'stiefax.plot needs Matplotlib. Run: pip install "stiefax[plot]"'
    ) from missing

__all__ = ["error", "gram", "singular_values", "solution", "step_size"]

# Matplotlib's colours repeat after ten lines, so a longer legend would mislead.
_LONGEST_LEGEND = 10


def gram(
    leaf: ArrayLike,
    layout: LayoutLike = True,
    *,
    index: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """A heat map of the Gram matrix XᴴX, which is the identity on the manifold.

    A wide matrix shows XXᴴ, and a complex one the entries' magnitudes.

    Args:
      leaf: one array.
      layout: how it is read as matrices, as in a mask.
      index: which matrix of a batch to show, counted in row-major order.
      ax: where to draw.

    Examples:
      >>> import jax.numpy as jnp, stiefax.plot
      >>> ax = stiefax.plot.gram(jnp.ones((3, 3, 4, 8)), "conv")
      >>> ax.images[0].get_array().shape
      (8, 8)
    """
    matrices = _matrices(leaf, layout)
    count, rows, columns = matrices.shape
    checks.number(
        "index",
        index,
        lambda value: value in range(count),
        f"a whole number from 0 to {count - 1}, the leaf's last matrix",
    )
    tall = rows >= columns
    matrix = matrices[int(index)] if tall else matrices[int(index)].conj().T
    product = matrix.conj().T @ matrix
    name, kind = ("XᴴX", "column") if tall else ("XXᴴ", "row")
    if np.iscomplexobj(product):
        product, name = abs(product), f"|{name}|"
    limit = max(abs(product).max(), 1.0)
    ax = _axes(ax)
    image = ax.imshow(product, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.figure.colorbar(image, ax=ax, label=name)
    ax.set(xlabel=kind, ylabel=kind)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return ax


def singular_values(
    leaf: ArrayLike,
    layout: LayoutLike = True,
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The singular values, largest first. On the manifold all are 1.

    A batch of matrices shows its median, in a band from the least to the greatest.

    Args:
      leaf: one array.
      layout: how it is read as matrices, as in a mask.
      label: the line's name in the legend.
      ax: where to draw. Reuse it to compare leaves.

    Examples:
      >>> import jax.numpy as jnp, stiefax.plot
      >>> ax = stiefax.plot.singular_values(jnp.diag(jnp.array([1.0, -3.0])))
      >>> print(ax.lines[0].get_ydata())
      [3. 1.]
    """
    values = np.linalg.svd(_matrices(leaf, layout), compute_uv=False)
    places = np.arange(1, values.shape[1] + 1)
    ax = _axes(ax)
    (line,) = ax.plot(places, np.median(values, axis=0), marker=".", label=label)
    if len(values) > 1:
        ends = values.min(axis=0), values.max(axis=0)
        ax.fill_between(places, *ends, color=line.get_color(), alpha=0.2)
    # From zero, or the axis would magnify the rounding of an orthonormal leaf.
    ax.set(xlabel="index", ylabel="singular value")
    ax.set_ylim(0, 1.1 * max(ax.dataLim.y1, 1))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if label is not None:
        ax.legend()
    return ax


def error(
    history: PyTree, *, steps: Sequence[int] | None = None, ax: Axes | None = None
) -> Axes:
    """The orthogonality error ‖XᴴX − I‖_F over training, on a logarithmic axis.

    Args:
      history: a list with the result of `step_info` at each moment, or those results
        stacked as `jax.lax.scan` returns them. Each leaf gets a line, for the `drift`
        of its worst matrix. Numbers such as `orthogonality_error`'s may stand in
        their place, alone or in a dict by name.
      steps: the step of each moment; by default 1, 2, 3 and so on.
      ax: where to draw.

    Examples:
      >>> import stiefax.plot
      >>> ax = stiefax.plot.error({"free": [1e-3, 1e-1], "Cayley": [2e-7, 3e-7]})
      >>> [line.get_label() for line in ax.lines]
      ['free', 'Cayley']
    """
    return _over_training(history, "drift", "orthogonality error", steps, ax)


def step_size(
    history: PyTree, *, steps: Sequence[int] | None = None, ax: Axes | None = None
) -> Axes:
    """Each leaf's longest step over training. A line flat at `max_step` is capped.

    Args:
      history: as in `error`; the `size` of each `StepInfo` is drawn.
      steps: as in `error`.
      ax: where to draw.

    Examples:
      >>> import jax.numpy as jnp, stiefax, stiefax.plot
      >>> tx, params = stiefax.cayley_sgd(100.0), {"w": jnp.eye(4, 2)}
      >>> _, state = tx.update({"w": jnp.ones((4, 2))}, tx.init(params), params)
      >>> ax = stiefax.plot.step_size([stiefax.step_info(state)])
      >>> print(ax.lines[0].get_ydata().round(3))
      [1.]
    """
    return _over_training(history, "size", "step size", steps, ax)


def solution(found: Any, *, ax: Axes | None = None) -> Axes:
    """The history of a solve, on a logarithmic axis.

    One line is the norm of the tangent gradient, and the other is how far the loss is
    above the lowest that it reached.

    Args:
      found: what `minimize` returned with `history=True`.
      ax: where to draw.

    Examples:
      >>> import jax.numpy as jnp, stiefax, stiefax.plot
      >>> found = stiefax.minimize(lambda x: x[0, 0], jnp.ones((3, 1)), history=True)
      >>> len(stiefax.plot.solution(found).lines[0].get_xdata()) == int(found.steps)
      True
    """
    history = getattr(found, "history", None)
    if history is None or np.ndim(history.value) != 1:
        raise ValueError(
            "This holds no history of one solve. Pass what minimize(..., history=True) "
            "returned; from a batch, pick one with jax.tree.map(lambda x: x[0], found)."
        )
    values, norms = (np.asarray(each)[: int(found.steps)] for each in history)
    steps, ax = np.arange(1, len(values) + 1), _axes(ax)
    ax.plot(steps, norms, label="gradient norm")
    ax.plot(steps, values - values.min(initial=np.inf), label="loss above its lowest")
    ax.set(xlabel="step", title=Status(int(found.status)).name)
    if ax.dataLim.y1 > 0:
        ax.set_yscale("log", nonpositive="mask")
    ax.legend()
    return ax


def _axes(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _matrices(leaf: Any, layout: LayoutLike) -> np.ndarray:
    """The leaf as (count, rows, columns), without its scale, in NumPy's float64."""
    layouts.require_layout(layout)
    leaf = trees.unbox(leaf)
    if not hasattr(leaf, "shape"):
        raise ValueError(
            f"The leaf is a {type(leaf).__name__}, but a picture shows one array. "
            "Pick it out, as in params['Dense_0']['kernel']."
        )
    resolved = layouts.resolve("", leaf, layout)
    values = np.asarray(leaf).astype(complex if jnp.iscomplexobj(leaf) else float)
    if not np.isfinite(values).all():
        raise ValueError(
            f"{trees.describe('', leaf)} and entries that are not finite, so it "
            "cannot be drawn. optax.apply_if_finite skips the steps that cause them."
        )
    values /= resolved.scale
    return resolved.arranged(values).reshape(-1, *resolved.matrix_shape[-2:])


def _series(history: PyTree, field: str) -> dict[str, np.ndarray]:
    """For each name, one number for each moment."""
    first = history[0] if isinstance(history, Sequence) and history else None
    if isinstance(first, Mapping | StepInfo):
        history = jax.tree.map(lambda *moments: np.stack(moments), *history)
    named = history if isinstance(history, Mapping) else {"": history}
    series = {}
    for name, values in named.items():
        values = getattr(values, field) if isinstance(values, StepInfo) else values
        values = np.asarray(values, float)
        if values.ndim == 0 or values.size == 0:
            raise ValueError(
                f"The history of {name or 'the leaf'!r} has shape {values.shape}, but "
                "needs an entry for each moment. Append stiefax.step_info(opt_state) "
                "to a list as you train, and pass the list."
            )
        series[str(name)] = values.reshape(len(values), -1).max(axis=1)
    return series


def _over_training(
    history: PyTree,
    field: str,
    label: str,
    steps: Sequence[int] | None,
    ax: Axes | None,
) -> Axes:
    series = _series(history, field)
    for name, values in series.items():
        if steps is not None and len(steps) != len(values):
            raise ValueError(
                f"There are {len(steps)} steps, but {len(values)} moments in the "
                f"history of {name or 'the leaf'!r}. Give one step for each moment."
            )
    ax = _axes(ax)
    for name, values in series.items():
        ax.plot(
            np.arange(1, len(values) + 1) if steps is None else steps,
            values,
            marker="." if len(values) == 1 else "",
            # Matplotlib would read text between dollars as mathematics.
            label=name.replace("$", r"\$"),
        )
    ax.set(xlabel="step", ylabel=label)
    if ax.dataLim.y1 > 0:
        ax.set_yscale("log", nonpositive="mask")
    if any(series) and len(ax.lines) <= _LONGEST_LEGEND:
        ax.legend()
    return ax
