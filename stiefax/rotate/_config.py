"""Reads config.json as transformers 5.27 does."""

import json
from typing import Any, NamedTuple

import numpy as np

from stiefax.rotate import _families, _files, _rotary
from stiefax.rotate._families import FAMILIES, Family, Settings

EMBEDDING, NORM, HEAD = (
    "model.embed_tokens.weight",
    "model.norm.weight",
    "lm_head.weight",
)

# Settings that change what transformers computes or reads, with the values that the
# forward pass here implements. They may also be absent or null.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "attention_chunk_size": (),
    "per_layer_config": (),
    "quantization_config": (),
    "transformers_weights": (),
    "configuration_files": (),
}
_ORIGINAL_CONTEXT = "original_max_position_embeddings"


class Geometry(NamedTuple):
    """What a layer's forward pass needs besides its weights.

    Attributes:
      angles: the rotary embedding's angle per position, for each pair of entries.
      amplitude: the factor on that embedding's cosines and sines.
      epsilon: added to the mean square in an RMS norm.
    """

    angles: np.ndarray
    amplitude: float
    epsilon: float


class Config(NamedTuple):
    """A model's settings.

    Attributes:
      stored: the file's contents.
      context: the longest sequence that the model was made for.
      tied: whether the head is the embedding.
      windows: for each layer, how many tokens its attention sees.
      geometry: the same for all layers.
      shapes: of the embedding, the last norm and the head, by their tensors' names.
      layer_shapes: of each layer's tensors, by short names such as "q_proj.weight".
    """

    stored: Settings
    context: int
    tied: bool
    windows: list[int]
    geometry: Geometry
    shapes: dict[str, tuple[int, ...]]
    layer_shapes: dict[str, tuple[int, ...]]

    @property
    def depth(self) -> int:
        return len(self.windows)

    @property
    def head_size(self) -> int:
        return 2 * len(self.geometry.angles)


def tensor_name(layer: int, short_name: str) -> str:
    """The checkpoint's name for one of a layer's tensors."""
    module = short_name.partition(".")[0]
    block = "mlp." if module in _families.MLP else "self_attn."
    return f"model.layers.{layer}.{'' if 'layernorm' in module else block}{short_name}"


def read(source: str) -> Config:
    """Refuses, by name, whatever the forward pass does not implement."""
    with _files.reading(source, "config.json") as path:
        stored = json.loads(path.read_text(encoding="utf-8"))
        family = _family(source, stored)
        settings = _families.LLAMA_DEFAULTS | family.defaults | stored
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        _check(source, family, settings | rope)
        width, heads = settings["hidden_size"], settings["num_attention_heads"]
        head_size = settings.get("head_dim") or width // heads
        context = settings["max_position_embeddings"]
        windows = [
            family.window and family.window(settings, layer)
            for layer in range(settings["num_hidden_layers"])
        ]
        table = settings["vocab_size"], width
        return Config(
            stored,
            context,
            bool(settings["tie_word_embeddings"]),
            [window or context for window in windows],
            _geometry(source, settings, rope, head_size),
            {EMBEDDING: table, NORM: (width,), HEAD: table},
            _layer_shapes(family, settings, head_size),
        )


def _refuse(source: str, feature: str) -> SystemExit:
    names = ", ".join(family.architecture for family in FAMILIES.values())
    return SystemExit(
        f"{source} has {feature}, which stiefax does not implement. Use an ordinary "
        f"model of one of these classes: {names}."
    )


def _family(source: str, stored: Settings) -> Family:
    kind, names = stored.get("model_type"), stored.get("architectures") or []
    family = FAMILIES.get(str(kind))
    if not family or {name.lower() for name in names} - {family.architecture.lower()}:
        raise _refuse(source, f"the architecture {kind!r} ({', '.join(names)})")
    if "AutoModelForCausalLM" in (stored.get("auto_map") or {}):
        raise _refuse(source, "model code of its own (auto_map)")
    return family


def _check(source: str, family: Family, settings: Settings) -> None:
    supported = _SUPPORTED | ({} if family.window else {"sliding_window": ()})
    supported |= {} if family.has_layer_types else {"layer_types": ()}
    for key, values in supported.items():
        if settings.get(key) not in (None, *values):
            raise _refuse(source, f"{key}={settings[key]!r}")


def _geometry(source: str, settings: Settings, rope: Settings, size: int) -> Geometry:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _rotary.SCALINGS:
        raise _refuse(source, f"the rotary scaling {kind!r}")
    # The rotary settings win over the model's, except for the original context.
    original = settings.get(_ORIGINAL_CONTEXT) or rope.get(_ORIGINAL_CONTEXT)
    merged = settings | rope
    merged[_ORIGINAL_CONTEXT] = original or settings["max_position_embeddings"]
    plain = merged["rope_theta"] ** -(np.arange(0, size, 2) / size)
    angles, amplitude = _rotary.SCALINGS[kind](plain, merged)
    epsilon = float(settings["rms_norm_eps"])
    return Geometry(angles.astype(np.float32), float(amplitude), epsilon)


def _layer_shapes(
    family: Family, settings: Settings, size: int
) -> dict[str, tuple[int, ...]]:
    width, inner = settings["hidden_size"], settings["intermediate_size"]
    heads = settings["num_attention_heads"]
    value_heads = settings.get("num_key_value_heads") or heads
    weights: dict[str, tuple[int, ...]] = {
        "input_layernorm": (width,),
        "q_proj": (heads * size, width),
        "k_proj": (value_heads * size, width),
        "v_proj": (value_heads * size, width),
        "o_proj": (width, heads * size),
        "post_attention_layernorm": (width,),
        "gate_proj": (inner, width),
        "up_proj": (inner, width),
        "down_proj": (width, inner),
    }
    if family.normalizes_heads:
        weights |= {"q_norm": (size,), "k_norm": (size,)}
    biases = {f"{name}.bias": weights[name][:1] for name in family.biased(settings)}
    return {f"{name}.weight": shape for name, shape in weights.items()} | biases
