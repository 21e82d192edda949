"""Reads a checkpoint's tensors on demand, in the dtype that they are stored in."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors

from stiefax.rotate import _config, _files
from stiefax.rotate._config import EMBEDDING, HEAD, Config

# Old checkpoints store the rotary angles. transformers recomputes them, as we do.
_DERIVED = "rotary_emb.inv_freq"

# One layer's tensors, by short names such as "q_proj.weight".
Layer = dict[str, np.ndarray]


class Checkpoint:
    """A model on disk. Making one checks that it has just the right tensors.

    Attributes:
      config: the model's settings.
      bytes: the size of its tensors.
      dtype: the least precise dtype of its tensors.
    """

    def __init__(self, source: str, config: Config) -> None:
        self.config, self._source = config, source
        self._places = _places(source)
        # Tying fills in whichever is missing. If both are stored, both are used.
        if config.tied and (either := self._places.keys() & {EMBEDDING, HEAD}):
            place = self._places[min(either)]
            self._places = dict.fromkeys([EMBEDDING, HEAD], place) | self._places
        sizes, dtypes = {}, set()
        for name, shape in self._shapes():
            tensor = self._checked(name, shape)
            sizes[self._places[name]] = tensor.nbytes
            dtypes.add(tensor.dtype)
        unknown = self._places.keys() - dict(self._shapes()).keys()
        if names := sorted(name for name in unknown if not name.endswith(_DERIVED)):
            raise SystemExit(
                f"{source} has tensors that its family does not use, such as "
                f"{names[:3]}. A rotation could make them wrong, and the output would "
                "lack them. If you do not need them, load the model in transformers "
                "and save it again."
            )
        self.bytes = sum(sizes.values())
        self.dtype = min(dtypes, key=lambda dtype: _DTYPES.index(dtype.name))

    @property
    def is_tied(self) -> bool:
        """Whether one stored tensor serves as the embedding and the head."""
        return self._places[EMBEDDING] == self._places[HEAD]

    def tensor(self, name: str) -> np.ndarray:
        path, stored_name = self._places[name]
        # Closing the file unmaps it, so only this tensor stays in memory.
        with safetensors.safe_open(path, "numpy") as file:
            return file.get_tensor(stored_name)

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each tensor by its name, without a head that is tied."""
        names = (name for name, _ in self._shapes() if name != HEAD or not self.is_tied)
        return ((name, self.tensor(name)) for name in names)

    def layer(self, index: int) -> Layer:
        names = self.config.layer_shapes
        return {name: self.tensor(_config.tensor_name(index, name)) for name in names}

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from self.config.shapes.items()
        for index in range(self.config.depth):
            for name, shape in self.config.layer_shapes.items():
                yield _config.tensor_name(index, name), shape

    def _checked(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = None
        if name in self._places:
            with _files.explained(self._source, self._places[name][0].name):
                tensor = self.tensor(name)
        if tensor is None or tensor.shape != shape:
            found = "is missing" if tensor is None else f"has shape {tensor.shape}"
            problem = f"{found}, where config.json asks for shape {shape}"
        elif tensor.dtype.name not in _DTYPES:
            problem = f"is {tensor.dtype}, and not float32, float16 or bfloat16"
        elif not np.isfinite(tensor).all():
            problem = "holds NaN or infinity"
        else:
            return tensor
        raise SystemExit(f"In {self._source}, {name} {problem}. {_files.REMEDY}")


# From the fewest significant bits to the most.
_DTYPES = "bfloat16", "float16", "float32"


def _places(source: str) -> dict[str, tuple[Path, str]]:
    """For each tensor, its file and its name there."""
    names = _files.weight_files(source)
    if not Path(source, names[0]).is_file() and any(
        Path(source).glob("pytorch_model*.bin")
    ):
        raise _files.pickled_weights(source)
    places: dict[str, tuple[Path, str]] = {}
    for name in names:
        with (
            _files.reading(source, name) as path,
            safetensors.safe_open(path, "numpy") as file,
        ):
            places |= {key: (path, key) for key in file.keys()}  # noqa: SIM118
    return places
