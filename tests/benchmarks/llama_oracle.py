"""A tiny Llama checkpoint, and its forward pass in NumPy float64, a token at a time."""

import json

import numpy as np
import safetensors.numpy
import scipy.special

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 12,
    "intermediate_size": 24,
    "head_dim": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-2,
    "rope_theta": 100,
    "tie_word_embeddings": False,
}
WORDS = "? the of and to in a we our that is for this will have I".split()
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


def tensors():
    shapes = {"model.embed_tokens": (16, 12), "model.norm": (12,), "lm_head": (16, 12)}
    for layer in range(2):
        shapes |= {f"model.layers.{layer}.{k}": shape for k, shape in _SHAPES.items()}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": np.float32(random.normal(len(shape) == 1, 0.4, shape))
        for name, shape in shapes.items()
    }


def write(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    safetensors.numpy.save_file(tensors(), folder / "model.safetensors")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return str(folder)


def loss(tokens, tied=False, rounded=lambda vector: vector):
    """One window's mean cross-entropy. `rounded` acts on activations and values."""
    weights = {k.removesuffix(".weight"): np.float64(v) for k, v in tensors().items()}

    def unit(vector):
        return vector / np.sqrt(np.mean(vector**2) + 1e-2)

    def turned(heads, position):
        pairs = heads[:, :2] + 1j * heads[:, 2:]
        pairs = pairs * np.exp(1j * position * np.array([1, 0.1]))
        return np.hstack([pairs.real, pairs.imag])

    streams = [weights["model.embed_tokens"][token] for token in tokens[:-1]]
    for layer in range(2):
        first, q, k, v, o, second, gate, up, down = (
            weights[f"model.layers.{layer}.{name}"] for name in _SHAPES
        )
        keys, values = [], []
        for position, stream in enumerate(streams):
            inputs = first * rounded(unit(stream))
            keys.append(turned((k @ inputs).reshape(2, 4), position))
            values.append([rounded(head) for head in (v @ inputs).reshape(2, 4)])
            attended = [
                scipy.special.softmax(np.array(keys)[:, head // 2] @ query / 2)
                @ np.array(values)[:, head // 2]
                for head, query in enumerate(
                    turned((q @ inputs).reshape(4, 4), position)
                )
            ]
            stream = stream + o @ rounded(np.concatenate(attended))
            inputs = second * rounded(unit(stream))
            inner = gate @ inputs * scipy.special.expit(gate @ inputs) * (up @ inputs)
            streams[position] = stream + down @ rounded(inner)
    head = weights["model.embed_tokens" if tied else "lm_head"]
    logits = np.array([head @ (weights["model.norm"] * unit(s)) for s in streams])
    return -scipy.special.log_softmax(logits, -1)[
        range(len(streams)), tokens[1:]
    ].mean()
