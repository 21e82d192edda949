"""A tiny Llama checkpoint, and its forward pass in NumPy float64, a token at a time."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import scipy.special

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 12,
    "intermediate_size": 24,
    "head_dim": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 16,
    "rms_norm_eps": 1e-2,
    "rope_theta": 100,
    "tie_word_embeddings": False,
}
WORDS = "? the of and to in a we our that is for this will have I".split()
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[ \n]"}}
    | {"behavior": "Removed", "invert": False},
    "model": {
        "type": "WordLevel",
        "vocab": {word: index for index, word in enumerate(WORDS)},
        "unk_token": "?",
    },
}
WINDOWS = np.random.default_rng(0).integers(0, 16, (2, 7))
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_SHAPES = {
    "input_layernorm": (12,),
    "self_attn.q_proj": (16, 12),
    "self_attn.k_proj": (8, 12),
    "self_attn.v_proj": (8, 12),
    "self_attn.o_proj": (12, 16),
    "post_attention_layernorm": (12,),
    "mlp.gate_proj": (24, 12),
    "mlp.up_proj": (24, 12),
    "mlp.down_proj": (12, 24),
}


def tensors(dtype="float32", without=None):
    shapes = {"model.embed_tokens": (16, 12), "model.norm": (12,), "lm_head": (16, 12)}
    for layer in range(2):
        shapes |= {f"model.layers.{layer}.{k}": shape for k, shape in _SHAPES.items()}
    random = np.random.default_rng(0)
    found = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.4, shape).astype(dtype)
        for name, shape in shapes.items()
    }
    found.pop(without, None)
    return found


def write(folder, weights=None, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    safetensors.numpy.save_file(
        weights or tensors(), folder / "model.safetensors", {"format": "pt"}
    )
    return str(folder)


def write_shards(folder, weights):
    files = {name: f"{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        part = {name: weights[name] for name in weights if files[name] == file}
        safetensors.numpy.save_file(part, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def stored(folder):
    return safetensors.numpy.load_file(Path(folder) / "model.safetensors")


def nearest(vector, bits):
    half = 2 ** (bits - 1)
    levels = np.arange(-half, half) * abs(vector).max() / (half - 0.5)
    # The most negative entry lies between two levels, and goes to the even one.
    return levels[abs(vector[:, None] * (1 + 1e-9) - levels).argmin(-1)]


def quantized(weights, rounding):
    return {
        name: rounding.round(weight) if "proj" in name else weight
        for name, weight in weights.items()
    }


def logits(weights, tokens, activation_bits=None):
    weights = {k.removesuffix(".weight"): np.float64(v) for k, v in weights.items()}

    def rounded(vector):
        return nearest(vector, activation_bits) if activation_bits else vector

    def unit(vector):
        return vector / np.sqrt(np.mean(vector**2) + 1e-2)

    def turned(heads, position):
        pairs = heads[:, :2] + 1j * heads[:, 2:]
        pairs = pairs * np.exp(1j * position * np.array([1, 0.1]))
        return np.hstack([pairs.real, pairs.imag])

    streams = [weights["model.embed_tokens"][token] for token in tokens]
    for layer in range(2):
        first, q, k, v, o, second, gate, up, down = (
            weights[f"model.layers.{layer}.{name}"] for name in _SHAPES
        )
        keys, values = [], []
        for position, stream in enumerate(streams):
            inputs = rounded(first * unit(stream))
            keys.append(turned((k @ inputs).reshape(2, 4), position))
            values.append((v @ inputs).reshape(2, 4))
            attended = [
                scipy.special.softmax(np.array(keys)[:, head // 2] @ query / 2)
                @ np.array(values)[:, head // 2]
                for head, query in enumerate(
                    turned((q @ inputs).reshape(4, 4), position)
                )
            ]
            stream = stream + o @ rounded(np.concatenate(attended))
            inputs = rounded(second * unit(stream))
            inner = gate @ inputs * scipy.special.expit(gate @ inputs) * (up @ inputs)
            streams[position] = stream + down @ rounded(inner)
    head = weights.get("lm_head", weights["model.embed_tokens"]) * weights["model.norm"]
    return np.array([head @ unit(stream) for stream in streams])


def log_chances(weights, windows):
    """Of every next token, for each position but a window's last."""
    scores = np.array([logits(weights, window[:-1]) for window in windows])
    return scipy.special.log_softmax(scores, -1)
