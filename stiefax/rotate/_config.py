"""Reads config.json as `LlamaConfig` does in transformers 5.27."""

import json
from typing import Any, NamedTuple

import numpy as np

from stiefax.rotate import _files

_DEFAULTS: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
    "tie_word_embeddings": False,
}
# Settings that change what transformers computes or reads, and their plain values.
_PLAIN = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "sliding_window": (),
    "attention_chunk_size": (),
    "per_layer_config": (),
    "quantization_config": (),
    "transformers_weights": (),
    "configuration_files": (),
}


class Config(NamedTuple):
    stored: dict[str, Any]
    depth: int
    context: int
    tied: bool
    epsilon: float
    # The rotary embedding's angle per position, for each pair of a head's entries.
    frequencies: np.ndarray
    # By the tensor's name, without ".weight" and with "{}" for a layer's number.
    shapes: dict[str, tuple[int, ...]]


def read(source: str) -> Config:
    """Refuses, by name, whatever the forward pass does not implement."""
    with _files.reading(source, "config.json") as path:
        stored = json.loads(path.read_text(encoding="utf-8"))
        settings = _DEFAULTS | {k: v for k, v in stored.items() if v is not None}
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        _check(source, settings | rope)
        size = settings.get(
            "head_dim", settings["hidden_size"] // settings["num_attention_heads"]
        )
        return Config(
            stored,
            depth=settings["num_hidden_layers"],
            context=settings["max_position_embeddings"],
            tied=settings["tie_word_embeddings"],
            epsilon=float(settings["rms_norm_eps"]),
            frequencies=_frequencies(source, settings, rope, size),
            shapes=_shapes(settings, size),
        )


def _refuse(source: str, feature: str) -> SystemExit:
    return SystemExit(
        f"{source} has {feature}, which stiefax does not implement. "
        "Use a plain LlamaForCausalLM, such as HuggingFaceTB/SmolLM2-135M."
    )


def _check(source: str, settings: dict[str, Any]) -> None:
    kind, names = settings.get("model_type"), settings.get("architectures", [])
    if kind != "llama" or {name.lower() for name in names} - {"llamaforcausallm"}:
        raise _refuse(source, f"the architecture {kind!r} ({', '.join(names)})")
    if "AutoModelForCausalLM" in settings.get("auto_map", {}):
        raise _refuse(source, "model code of its own (auto_map)")
    for key, plain in _PLAIN.items():
        if settings.get(key) not in (None, *plain):
            raise _refuse(source, f"{key}={settings[key]!r}")


def _frequencies(
    source: str, settings: dict[str, Any], rope: dict[str, Any], size: int
) -> np.ndarray:
    base = rope.get("rope_theta", settings["rope_theta"])
    plain = base ** -(np.arange(0, size, 2) / size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind == "linear":
        return plain / rope["factor"]
    if kind == "llama3":
        # Pairs that turn few times within the original context are slowed down.
        context = (rope | settings).get(
            "original_max_position_embeddings", settings["max_position_embeddings"]
        )
        turns = plain * context / (2 * np.pi)
        ends = rope["low_freq_factor"], rope["high_freq_factor"]
        return plain * np.interp(turns, ends, (1 / rope["factor"], 1))
    raise _refuse(source, f"the rotary scaling {kind!r}")


def _shapes(settings: dict[str, Any], size: int) -> dict[str, tuple[int, ...]]:
    width, inner = settings["hidden_size"], settings["intermediate_size"]
    heads = settings["num_attention_heads"]
    shared = settings.get("num_key_value_heads", heads)
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (heads * size, width),
        "self_attn.k_proj": (shared * size, width),
        "self_attn.v_proj": (shared * size, width),
        "self_attn.o_proj": (width, heads * size),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    return {f"model.layers.{{}}.{name}": shape for name, shape in layer.items()} | {
        "model.embed_tokens": (settings["vocab_size"], width),
        "model.norm": (width,),
        "lm_head": (settings["vocab_size"], width),
    }
