"""The forward pass and the folding, against NumPy's model and against transformers."""

import json

import numpy as np
import pytest

from stiefax.rotate import _config, _model, _scoring
from stiefax.rotate.__main__ import main
from stiefax.rotate._checkpoint import Checkpoint
from tests.helpers import assert_close
from tests.rotate import llama_oracle
from tests.rotate.llama_oracle import WINDOWS


def logits(source, activation_bits=None):
    model = Checkpoint(str(source), _config.read(str(source)))
    *_, last = _model.streams(model, WINDOWS, activation_bits=activation_bits)
    return np.array(list(map(_model.head_of(model), last)))


@pytest.mark.parametrize("bits", [None, 4])
def test_the_forward_pass_with_and_without_rounded_activations(source, bits):
    weights = llama_oracle.tensors()
    expected = [llama_oracle.logits(weights, window, bits) for window in WINDOWS]
    assert_close(logits(source, bits), np.array(expected), 1e-4)


CONTEXT = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, CONTEXT: 4}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 0.1, "high_freq_factor": 1.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
FAMILIES = [
    ("llama", {"tie_word_embeddings": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("mistral", {"sliding_window": 3}),
    ("qwen2", SLIDING),
    ("qwen3", {"attention_bias": True}),
]
SETTINGS = [
    ("llama", {"rope_scaling": LLAMA3}),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"rope_scaling": YARN}),
    ("qwen2", {"rope_scaling": YARN | {"attention_factor": 1.5, "truncate": False}}),
    (
        "qwen3",
        {"rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 2, CONTEXT: 300}},
    ),
    ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}),
]


def written_by_transformers(folder, family, changes):
    """Saves a tiny random model. Returns the function from a folder to its logits."""
    torch, transformers = map(pytest.importorskip, ["torch", "transformers"])
    settings = llama_oracle.CONFIG | changes
    del settings["architectures"], settings["model_type"]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings)
    )
    for name, weight in model.named_parameters():
        weight.data.normal_("norm" in name, 0.4)
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(json.dumps(llama_oracle.TOKENIZER))

    def their_logits(folder):
        load = transformers.AutoModelForCausalLM.from_pretrained
        model, problems = load(folder, output_loading_info=True)
        assert not any(problems.values())
        return model(torch.tensor(WINDOWS)).logits.detach().numpy()

    return their_logits


@pytest.mark.slow
@pytest.mark.parametrize(("family", "changes"), FAMILIES + SETTINGS)
def test_the_forward_pass_is_that_of_transformers(family, changes, tmp_path):
    theirs = written_by_transformers(tmp_path, family, changes)
    assert_close(logits(tmp_path), theirs(tmp_path), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "changes"), FAMILIES)
def test_transformers_gets_the_same_logits_from_the_output(
    family, changes, tmp_path, text, capsys, monkeypatch
):
    source, out = tmp_path / "source", tmp_path / "out"
    theirs = written_by_transformers(source, family, changes)
    # Ten steps on random weights need not round better, but must be written.
    monkeypatch.setattr(_scoring.Judge, "score", lambda judge, *_: judge.unquantised)
    main([str(source), str(out), "--text", str(text), "--steps=10", "--format=nf4"])
    assert f"Wrote {out} with learned" in capsys.readouterr().out
    assert_close(theirs(out), theirs(source), 1e-4)
