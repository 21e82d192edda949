"""The model families, each as its differences from Llama in transformers 5.27."""

from collections.abc import Callable
from typing import Any, NamedTuple

Settings = dict[str, Any]

ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"
MLP = "gate_proj", "up_proj", "down_proj"


class Family(NamedTuple):
    """How `transformers` builds one `model_type`.

    Attributes:
      architecture: the name of its class for causal language modelling.
      defaults: the settings whose defaults are not Llama's.
      biased: from the settings, the projections that have a bias.
      window: from the settings and a layer's number, how many tokens its attention
        sees, or `None` for all. A family without sliding windows has no such function.
      has_layer_types: whether `window` reads the setting `layer_types`. Otherwise that
        is refused: `transformers` loads a Mistral that has it as another family.
      normalizes_heads: whether each head of the queries and keys has an RMS norm.
    """

    architecture: str
    defaults: Settings
    biased: Callable[[Settings], tuple[str, ...]]
    window: Callable[[Settings, int], int | None] | None = None
    has_layer_types: bool = False
    normalizes_heads: bool = False


def _if_set(settings: Settings, key: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return names if settings.get(key) else ()


def _qwen_window(settings: Settings, layer: int) -> int | None:
    kinds = settings.get("layer_types")
    is_late = layer >= settings["max_window_layers"]
    slides = kinds[layer] == "sliding_attention" if kinds else is_late
    enabled = settings.get("use_sliding_window")
    return settings["sliding_window"] if enabled and slides else None


LLAMA_DEFAULTS: Settings = {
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
_MISTRAL_DEFAULTS: Settings = {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN_DEFAULTS: Settings = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        defaults={},
        biased=lambda settings: (
            _if_set(settings, "attention_bias", ATTENTION)
            + _if_set(settings, "mlp_bias", MLP)
        ),
    ),
    "mistral": Family(
        "MistralForCausalLM",
        defaults=_MISTRAL_DEFAULTS,
        biased=lambda settings: (),
        window=lambda settings, layer: settings["sliding_window"],
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        defaults=_QWEN_DEFAULTS,
        biased=lambda settings: ("q_proj", "k_proj", "v_proj"),
        window=_qwen_window,
        has_layer_types=True,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        biased=lambda settings: _if_set(settings, "attention_bias", ATTENTION),
        window=_qwen_window,
        has_layer_types=True,
        normalizes_heads=True,
    ),
}
