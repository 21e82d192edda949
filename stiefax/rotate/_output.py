"""Writes a checkpoint whole, or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from stiefax.rotate import _config, _files
from stiefax.rotate._checkpoint import Checkpoint
from stiefax.rotate._config import HEAD
from stiefax.rotate._files import INDEX, SINGLE

# Some loaders take every .safetensors, .bin or .pt file of a folder for weights.
ROTATIONS = "rotations.npz"
# A shard is held in memory while it is written. It is closed once it reaches this size.
SHARD_BYTES = 500_000_000

_Tensors = Iterable[tuple[str, np.ndarray]]


def check_path(out: Path, source: str) -> None:
    """Refuses a folder that must not, or cannot, be made."""
    try:
        if os.path.lexists(out):
            raise SystemExit(
                f"{out} exists, and is never overwritten. Name a new folder."
            )
        if Path(source).is_dir() and Path(source).resolve() in out.resolve().parents:
            raise SystemExit(f"{out} lies in the model's folder. Name one outside it.")
        with tempfile.TemporaryDirectory(dir=_nearest(out)) as probe:
            (Path(probe) / out.name).mkdir()
    except OSError as error:
        raise SystemExit(
            f"Cannot write {out} ({error}). Name another folder."
        ) from error


def check_space(out: Path, model: Checkpoint, unties: bool) -> None:
    needed = model.bytes + (model.tensor(HEAD).nbytes if unties else 0)
    if (free := shutil.disk_usage(_nearest(out)).free) < needed:
        raise SystemExit(
            f"{out} needs {needed / 1e9:.2g} GB, and its disk has {free / 1e9:.2g} GB "
            "free. Make room, or name another folder."
        )


def _nearest(out: Path) -> Path:
    return next(folder for folder in out.absolute().parents if os.path.lexists(folder))


class Draft:
    """A hidden folder beside the output, which is removed unless it is published."""

    def __init__(self, out: Path, source: Path) -> None:
        self._out, self._source = out, source

    def __enter__(self) -> "Draft":
        self._hidden = tempfile.TemporaryDirectory(
            prefix=".partial-", dir=_nearest(self._out)
        )
        self.folder = Path(self._hidden.name) / self._out.name
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._hidden.cleanup()
        if isinstance(error, OSError | safetensors.SafetensorError):
            raise SystemExit(f"Cannot write {self._out} ({error}).") from error

    def write(
        self,
        config: dict[str, Any],
        fold: Callable[[dict[str, Any]], _Tensors],
    ) -> bool:
        """Replaces the draft's files. Returns whether all of the tensors were finite.

        `fold` yields the tensors, and adds the rotations and scales to its argument.
        """
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        for pattern in _files.COMPANIONS:
            for path in filter(Path.is_file, self._source.glob(pattern)):
                copy = self.folder / path.relative_to(self._source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
        record: dict[str, Any] = {}
        if not _write_shards(self.folder, fold(record)):
            return False
        np.savez(self.folder / ROTATIONS, **record)
        # safetensors makes files that only their owner can read.
        for path in self.folder.glob("*.safetensors"):
            shutil.copymode(self.folder / ROTATIONS, path)
        # This comes last, so that no loader accepts what a killed process leaves.
        (self.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        return True

    def read(self) -> Checkpoint:
        return Checkpoint(str(self.folder), _config.read(str(self.folder)))

    def publish(self) -> Path:
        """Returns the new folder, which has another name if its own was taken."""
        out = self._out
        out.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(out):
            out = Path(tempfile.mkdtemp(prefix=f"{out.name}-", dir=out.parent))
            out.rmdir()
        return self.folder.rename(out)


def _write_shards(folder: Path, tensors: _Tensors) -> bool:
    """Writes one file, or shards and their index, as `save_pretrained` names them."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        shards.append(list(pending))
        safetensors.numpy.save_file(
            pending, folder / str(len(shards)), {"format": "pt"}
        )
        pending.clear()

    for name, tensor in tensors:
        if not np.isfinite(tensor).all():
            return False
        if sum(each.nbytes for each in pending.values()) >= SHARD_BYTES:
            flush()
        # safetensors would silently transpose an array that lies in another order.
        pending[name] = np.ascontiguousarray(tensor)
        total += tensor.nbytes
    flush()

    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / (file if len(shards) > 1 else SINGLE))
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    return True
