"""From a checkpoint's named tensors to a `Model`, and back."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from stiefax.rotate import _files
from stiefax.rotate._config import Config
from stiefax.rotate._weights import Layer, Model, Scales

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_LAYER = "model.layers.{}."
# The tensors whose rows, in this order, make each array of a model.
_NAMES: Any = {
    "embedding": "model.embed_tokens",
    "layers": Layer(
        query_key=f"{_LAYER}self_attn.q_proj {_LAYER}self_attn.k_proj",
        value=f"{_LAYER}self_attn.v_proj",
        output=f"{_LAYER}self_attn.o_proj",
        gate_up=f"{_LAYER}mlp.gate_proj {_LAYER}mlp.up_proj",
        down=f"{_LAYER}mlp.down_proj",
    ),
    "head": "lm_head",
    "scales": Scales(
        attention=f"{_LAYER}input_layernorm",
        mlp=f"{_LAYER}post_attention_layernorm",
        head="model.norm",
    ),
}


def _load(source: str) -> dict[str, np.ndarray]:
    # As in transformers, the single file wins over an index of shards.
    folder, names = _files.fetch(source, [_SINGLE, _INDEX]), [_SINGLE]
    if not (folder / _SINGLE).is_file() and (folder / _INDEX).is_file():
        with _files.reading(source, _INDEX) as path:
            index = json.loads(path.read_text(encoding="utf-8"))
            names = sorted(set(index["weight_map"].values()))
    tensors: dict[str, np.ndarray] = {}
    for name in names:
        with _files.reading(source, name) as path:
            tensors |= safetensors.numpy.load_file(path)
    return tensors


def _take(
    source: str, tensors: dict[str, np.ndarray], name: str, shape: tuple[int, ...]
) -> np.ndarray:
    tensor = tensors.pop(name, None)
    if tensor is None or tensor.shape != shape:
        found = "is missing" if tensor is None else f"has shape {tensor.shape}"
        problem = f"{found}, where config.json asks for shape {shape}"
    elif tensor.dtype.name not in ("float32", "float16", "bfloat16"):
        problem = f"is {tensor.dtype}, and not float32, float16 or bfloat16"
    elif not np.isfinite(tensor).all():
        problem = "holds NaN or infinity"
    else:
        return tensor
    raise SystemExit(f"In {source}, {name} {problem}. {_files.REMEDY}")


def read(source: str, config: Config) -> tuple[Model, np.dtype]:
    """The model in float32, and a dtype that holds each of its stored matrices."""
    tensors, dtypes = _load(source), set[np.dtype]()
    # Tying fills in whichever is missing. Two that are stored both count.
    if config.tied and (either := tensors.keys() & {_EMBEDDING, _HEAD}):
        tensors = dict.fromkeys([_EMBEDDING, _HEAD], tensors[min(either)]) | tensors

    def joined(names: str, layer: int | None = None) -> np.ndarray:
        rows = [
            _take(source, tensors, f"{name.format(layer)}.weight", config.shapes[name])
            for name in names.split()
        ]
        dtypes.update(each.dtype for each in rows if each.ndim == 2)
        return np.concatenate(rows, dtype=np.float32)

    def array(names: str) -> jax.Array:
        if not names.startswith(_LAYER):
            return jnp.asarray(joined(names))
        return jnp.asarray(np.stack([joined(names, i) for i in range(config.depth)]))

    model = Model(
        **jax.tree.map(array, _NAMES),
        frequencies=jnp.asarray(config.frequencies, jnp.float32),
        epsilon=config.epsilon,
    )
    return model, jnp.result_type(*dtypes)


def named(model: Model, config: Config) -> dict[str, np.ndarray]:
    """Every tensor, in the dtype of the model's matrices."""
    tensors = {}

    def add(names: str, array: jax.Array) -> None:
        # safetensors would silently transpose an array that lies in another order.
        stack = np.ascontiguousarray(array, model.head.dtype)
        for layer, rows in enumerate(stack if names.startswith(_LAYER) else [stack]):
            for name in names.split():
                key = f"{name.format(layer)}.weight"
                tensors[key], rows = np.split(rows, config.shapes[name][:1])

    jax.tree.map(add, _NAMES, {field: getattr(model, field) for field in _NAMES})
    return tensors
