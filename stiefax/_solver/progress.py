"""Where a solve stands, and how far it may go."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from stiefax._solver import vectors
from stiefax._solver.memory import State
from stiefax._solver.problem import Position
from stiefax._solver.solution import History

# The default of `max_steps`.
MAX_STEPS = 1000


class Progress(NamedTuple):
    """A position, the solver's state there, and the steps that led to it."""

    here: Position
    state: State
    steps: Array
    history: History | None

    def with_state(self, **fields: Any) -> "Progress":
        return self._replace(state=self.state._replace(**fields))

    def entering(self, stage: ArrayLike, when: ArrayLike = True) -> "Progress":
        return self._replace(state=self.state.entering(stage, when))

    def having_spent(self, evaluations: ArrayLike) -> "Progress":
        return self.with_state(evaluations=self.state.evaluations + evaluations)

    def moved_to(self, there: Position, trials: Array) -> "Progress":
        """After a line search of this many trials. One without any is no step."""
        moved = self._replace(here=there, steps=self.steps + (trials > 0))
        return moved.having_spent(trials).recorded_since(self.steps)

    def recorded_since(self, first_step: Array) -> "Progress":
        """With the current position in the history, from that step to the last."""
        if self.history is None:
            return self
        index = jnp.arange(len(self.history.value))
        chosen = (first_step <= index) & (index < self.steps)
        entries = History(self.here.value, vectors.norm(self.here.tangent))
        history = jax.tree.map(lambda *x: jnp.where(chosen, *x), entries, self.history)
        return self._replace(history=history)


class Limits(NamedTuple):
    """`minimize`'s arguments. Without a tolerance, that field is minus infinity."""

    max_steps: ArrayLike = MAX_STEPS
    tolerance: ArrayLike = -jnp.inf

    @property
    def has_tolerance(self) -> Array:
        return jnp.isfinite(self.tolerance)

    def tolerates(self, here: Position) -> Array:
        return vectors.norm(here.tangent) <= self.tolerance

    def allow_a_step(self, progress: Progress) -> Array:
        return progress.steps < self.max_steps
