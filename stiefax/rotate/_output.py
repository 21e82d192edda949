"""Writes a checkpoint whole, or not at all."""

import json
import math
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from stiefax.rotate import _files, _tensors
from stiefax.rotate._config import Config
from stiefax.rotate._weights import Model, Rotations

# Some loaders take every .safetensors, .bin or .pt file of a folder for weights.
ROTATIONS = "rotations.npz"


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


def check_space(out: Path, config: Config, dtype: np.dtype) -> None:
    needed = dtype.itemsize * sum(
        math.prod(shape) * (config.depth if "{}" in name else 1)
        for name, shape in config.shapes.items()
    )
    if (free := shutil.disk_usage(_nearest(out)).free) < needed:
        raise SystemExit(
            f"{out} needs {needed / 1e9:.2g} GB, and its disk has {free / 1e9:.2g} GB "
            "free. Make room, or name another folder."
        )


def _nearest(out: Path) -> Path:
    return next(folder for folder in out.absolute().parents if os.path.lexists(folder))


def write(
    out: Path, companions: Path, config: Config, model: Model, rotations: Rotations
) -> Path:
    """Gives the new folder, which has another name if `out` has since been taken."""
    tensors = _tensors.named(model, config)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as hidden:
            folder = Path(hidden) / out.name
            _fill(folder, companions, config, tensors, rotations)
            if os.path.lexists(out):
                out = Path(tempfile.mkdtemp(prefix=f"{out.name}-", dir=out.parent))
                out.rmdir()
            return folder.rename(out)
    except (OSError, safetensors.SafetensorError) as error:
        raise SystemExit(f"Cannot write {out} ({error}).") from error


def _fill(
    folder: Path,
    companions: Path,
    config: Config,
    tensors: dict[str, np.ndarray],
    rotations: Rotations,
) -> None:
    folder.mkdir()
    for pattern in _files.COMPANIONS:
        for path in filter(Path.is_file, companions.glob(pattern)):
            copy = folder / path.relative_to(companions)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    # The names are SpinQuant's.
    values = {
        f"model.layers.{layer}.self_attn.R2": rotation
        for layer, rotation in enumerate(rotations.values)
    }
    np.savez(folder / ROTATIONS, R1=rotations.residual, **values)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    shutil.copymode(folder / ROTATIONS, folder / "model.safetensors")
    # Last, so that no loader accepts what a killed process leaves.
    untied = config.stored | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(untied, indent=2) + "\n")
