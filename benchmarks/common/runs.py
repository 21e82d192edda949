"""Resumable work: each run keeps its progress in a file named by its settings."""

import hashlib
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
from tqdm import tqdm

State = TypeVar("State")
_ROOT = Path(__file__).parents[2]
FOLDER = _ROOT / "benchmarks" / "runs"


def code_digest(root: Path = _ROOT) -> str:
    """Changes with the library's code, the benchmarks' code and JAX's version."""
    files = sorted([*root.glob("stiefax/**/*.py"), *root.glob("benchmarks/**/*.py")])
    contents = [jax.__version__.encode(), *(file.read_bytes() for file in files)]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:12]


# It is read once, so it describes the code that this process has imported.
_CODE = code_digest()


class Runs:
    """The saved runs of one benchmark. Delete their folder to start afresh."""

    def __init__(self, folder: Path | None, seconds_between_saves: float = 60) -> None:
        self._folder = folder
        self._seconds_between_saves = seconds_between_saves

    @classmethod
    def of(cls, benchmark: str, quick: bool) -> "Runs":
        """The runs that today's code has saved. A quick benchmark saves none."""
        return cls(None if quick else FOLDER / benchmark / _CODE)

    def once(self, settings: Any, compute: Callable[[], State]) -> State:
        """The result of `compute`, or the one saved for these settings."""
        saved = self._load(settings)
        if saved is None:
            saved = jax.device_get(compute())
            self._save(settings, saved)
        return saved

    def loop(
        self,
        settings: Any,
        label: str,
        count: int,
        start: Callable[[], State],
        advance: Callable[[State, int], State],
        describe: Callable[[State], str] = lambda _: "",
    ) -> State:
        """Calls `advance(state, index)` `count` times, going on from the last save."""
        done, state = self._load(settings) or (0, start())
        if done == count:
            return state
        saved_at = time.monotonic()
        with tqdm(desc=label, total=count, initial=done, mininterval=1) as progress:
            for index in range(done, count):
                state = advance(state, index)
                progress.set_postfix_str(describe(state), refresh=False)
                progress.update()
                waited = time.monotonic() - saved_at
                if index + 1 == count or waited >= self._seconds_between_saves:
                    self._save(settings, (index + 1, state))
                    saved_at = time.monotonic()
        return state

    def _path(self, settings: Any) -> Path | None:
        digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
        return self._folder and self._folder / f"{digest}.pickle"

    def _load(self, settings: Any) -> Any:
        path = self._path(settings)
        if path is None or not path.exists():
            return None
        try:
            return pickle.loads(path.read_bytes())
        except (pickle.UnpicklingError, EOFError) as error:
            raise SystemExit(
                f"The saved run {path} is damaged. Delete it to start that run again."
            ) from error

    def _save(self, settings: Any, value: Any) -> None:
        path = self._path(settings)
        if path is None:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renaming is atomic, so an interruption leaves the last save whole.
        partial = path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(value))
        partial.replace(path)
