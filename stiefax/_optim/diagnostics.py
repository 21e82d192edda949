"""What a user can ask about parameters and optimiser states."""

import dataclasses
import html
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from stiefax._base import leaf_checks, linalg, trees
from stiefax._base.trees import PyTree
from stiefax._leaves import leafwise, masks
from stiefax._leaves.layouts import ResolvedLayout
from stiefax._leaves.masks import Mask
from stiefax._optim.states import CayleyRetractionState


class StepInfo(NamedTuple):
    """What the retraction last saw of a leaf, with one number for each matrix.

    Attributes:
      size: the last step's size after the cap, in the units of `max_step`: an upper
        bound on the spectral norm of its tangent part.
      drift: ‖XᴴX − I‖_F before that step, and before its repair. Near the level of
        rounding it is an estimate.
      capped: how many steps have been shortened since `init`.
    """

    size: Array
    drift: Array
    capped: Array


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table that prints as text, and shows as HTML in a notebook."""

    _rows: tuple[tuple[str, ...], ...]

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self._rows, strict=True)]
        return "\n".join(
            "  ".join(map(str.ljust, row, widths)).rstrip() for row in self._rows
        )

    def _repr_html_(self) -> str:
        def line(row: tuple[str, ...], tag: str) -> str:
            cells = (f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            return f"<tr>{''.join(cells)}</tr>"

        header, *rows = self._rows
        body = "".join(line(row, "td") for row in rows)
        return (
            f"<table><thead>{line(header, 'th')}</thead><tbody>{body}</tbody></table>"
        )


def _errors(params: PyTree, resolved: dict[str, ResolvedLayout]) -> dict[str, Array]:
    leaves = trees.by_path(params)
    for path in resolved:
        leaf_checks.has_values(path, leaves[path])
    matrices = {
        path: layout.rescale(layout.to_matrices(linalg.widen(leaves[path])), -1)
        for path, layout in resolved.items()
    }
    return leafwise.largest_errors(leafwise.matrices(matrices))


def orthogonality_error(params: PyTree, mask: Mask = None) -> Array:
    """The largest ‖XᴴX − I‖_F among the selected matrices. It can be jitted.

    Args:
      params: a pytree, or one array.
      mask: as in `constrain`. `None` reads every leaf as `"stack"`.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> print(stiefax.orthogonality_error(2 * jnp.eye(3, 1)))
      3.0
    """
    errors = _errors(params, masks.resolve(mask, params))
    with jax.numpy_dtype_promotion("standard"):
        return jnp.max(jnp.stack(list(errors.values())))


def step_info(opt_state: optax.OptState) -> dict[str, StepInfo]:
    """The `StepInfo` of each constrained leaf, by its path. It can be jitted.

    Args:
      opt_state: any optimiser state with a `cayley_retraction` somewhere inside.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> tx, params = stiefax.cayley_sgd(100.0), {"w": jnp.eye(4, 2)}
      >>> _, state = tx.update({"w": jnp.ones((4, 2))}, tx.init(params), params)
      >>> info = stiefax.step_info(state)["w"]
      >>> print(f"{info.size:.2f} {info.capped}")
      1.00 1
    """
    states = optax.tree.get_all_with_path(opt_state, CayleyRetractionState.__name__)
    if not states:
        raise ValueError(
            "This state holds no cayley_retraction. Pass the state of cayley_sgd, "
            "cayley_adam, cayley_muon, on_manifold or a chain around one; restore a "
            "checkpoint into the structure from tx.init."
        )
    info: dict[str, StepInfo] = {}
    for _, state in states:
        size, drift, capped = map(
            trees.by_path, (state.size, state.drift, state.capped)
        )
        info |= {path: StepInfo(size[path], drift[path], capped[path]) for path in size}
    return info


def summary(params: PyTree, mask: Mask) -> Summary:
    """A table of the leaves: which are selected, as which matrices, with what error.

    Args:
      params: a pytree. Leaves without values, as from `jax.eval_shape`, show no error.
      mask: as in `constrain`.

    Examples:
      >>> import jax.numpy as jnp, stiefax
      >>> params = {"bias": jnp.zeros(2), "kernel": jnp.eye(6, 2).reshape(2, 3, 2)}
      >>> stiefax.summary(params, {"kernel": "conv"})
      leaf    shape      dtype    constrained  read as  error
      bias    (2,)       float32  no
      kernel  (2, 3, 2)  float32  columns      6x2      0.0e+00
    """
    resolved = masks.resolve(mask, params)
    leaves = trees.by_path(params)
    unknown = jax.ShapeDtypeStruct | jax.core.Tracer
    known = {
        path: resolved[path]
        for path in resolved
        if not isinstance(leaves[path], unknown)
    }
    errors = {path: f"{error:.1e}" for path, error in _errors(params, known).items()}
    table = [("leaf", "shape", "dtype", "constrained", "read as", "error")]
    for path, leaf in leaves.items():
        verdict = "no", "", ""
        if path in resolved:
            rows, columns = resolved[path].matrix_shape[-2:]
            orthonormal = "columns" if rows >= columns else "rows"
            verdict = orthonormal, resolved[path].describe(), errors.get(path, "")
        dtype = getattr(leaf, "dtype", type(leaf).__name__)
        table.append((path, str(getattr(leaf, "shape", "")), str(dtype), *verdict))
    return Summary(tuple(table))
