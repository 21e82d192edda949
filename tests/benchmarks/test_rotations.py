"""The language model, its rotations and their benchmark, on a tiny checkpoint."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.flax
import safetensors.numpy

import stiefax
from benchmarks import rotations
from benchmarks.llama import checkpoint, model, text
from benchmarks.llama.model import Bits
from tests import oracle
from tests.benchmarks import llama_oracle
from tests.helpers import assert_close, run_quickly

WINDOWS = np.random.default_rng(0).integers(0, 16, (2, 7))


def expected_loss(**options):
    losses = [llama_oracle.loss(window, **options) for window in WINDOWS]
    return pytest.approx(np.mean(losses), rel=1e-5)


def loss(source, init=None, bits=(), fold=True):
    frozen = checkpoint.load_model(source)
    turns = model.rotations_from(init, frozen)
    return float(model.loss(frozen, turns, WINDOWS, Bits(*bits), fold))


@pytest.fixture
def source(tmp_path):
    return llama_oracle.write(tmp_path)


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize(
    "init",
    [None, rotations.HAAR, stiefax.initializers.hadamard("stack")],
    ids=["none", "random", "hadamard"],
)
def test_rotations_leave_the_full_precision_model_unchanged(source, init, fold):
    assert loss(source, init, fold=fold) == expected_loss()


def test_tied_embeddings_serve_as_the_head(tmp_path):
    source = llama_oracle.write(tmp_path, tie_word_embeddings=True)
    assert loss(source, rotations.HAAR) == expected_loss(tied=True)


def test_activations_and_values_are_rounded_token_by_token(source):
    def rounded(vector):
        levels = np.linspace(vector.min(), vector.max(), 16)
        return levels[abs(vector[:, None] - levels).argmin(-1)]

    assert loss(source, bits=[4]) == expected_loss(rounded=rounded)


def test_training_and_evaluation_round_the_same_things(source):
    folded = loss(source, rotations.HAAR, [4])
    assert loss(source, rotations.HAAR, [4], False) == pytest.approx(folded, rel=1e-5)
    assert loss(source, rotations.HAAR, [4, 4]) != pytest.approx(folded, rel=1e-3)


def test_rounding_follows_its_axis_and_keeps_a_constant():
    values = jnp.array([[0.0, 0.4, 1.8, 3.0], [5.0, 5.0, 5.0, 5.0]])
    expected = np.array([[0, 0, 2, 3], [5, 5, 5, 5]])
    assert_close(model.quantize(values, 2), expected)
    assert_close(model.quantize(values.T, 2, axis=0), expected.T)


def test_sharded_bfloat16_weights_load(source, tmp_path):
    whole = checkpoint.load_model(source)
    (tmp_path / "model.safetensors").unlink()
    tensors = llama_oracle.tensors()
    files = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {k: jnp.bfloat16(v) for k, v in tensors.items() if files[k] == file}
        safetensors.flax.save_file(part, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    assert_close(checkpoint.load_model(source), whole, 0.02)


# With a context of 20π, the two pairs turn ten times and once.
LLAMA3 = {"rope_type": "llama3", "original_max_position_embeddings": 20 * np.pi}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 16}}, [1, 0.25]),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, [0.5, 0.05]),
        (
            {
                "rope_scaling": LLAMA3
                | {"factor": 4, "low_freq_factor": 2, "high_freq_factor": 18}
            },
            [0.625, 0.025],
        ),
    ],
)
def test_rotary_scalings(changes, expected, tmp_path):
    frozen = checkpoint.load_model(llama_oracle.write(tmp_path, **changes))
    assert_close(frozen.frequencies, np.array(expected))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2Model"]}, "'gpt2' .GPT2Model"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "'yarn'"),
        ({"num_hidden_layers": 3}, "do not fit.*model.layers.2"),
    ],
)
def test_another_architecture_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        checkpoint.load_model(llama_oracle.write(tmp_path, **changes))


@pytest.mark.parametrize("missing", [True, False])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_bad_file_is_named_with_a_way_to_get_it(name, missing, source, tmp_path):
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:-5])
    if missing:
        path.unlink()
    with pytest.raises(SystemExit, match=f"(?s)Cannot read {name}.*hf download"):
        checkpoint.load_model(source), checkpoint.load_tokenizer(source)


def test_a_name_is_looked_up_on_the_hub(source, tmp_path, monkeypatch):
    def download(name, file):
        if name != "owner/model" or not (tmp_path / file).exists():
            raise OSError("404")
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert loss("owner/model") == expected_loss()
    with pytest.raises(SystemExit, match="'owner/modle' is no folder.*404"):
        checkpoint.load_model("owner/modle")


def test_windows_are_disjoint_and_stay_within_a_text():
    found = text.windows(["1234567", "89", "000"], lambda s: list(map(int, s)), 2)
    assert sorted(found.tolist()) == [[0, 0, 0], [1, 2, 3], [4, 5, 6]]


def test_saved_rotations_read_back(tmp_path):
    turns = model.Rotations(
        oracle.point((4, 4)).T, oracle.point((2, 3, 3)), 2 * np.eye(2)
    )
    assert rotations.save(turns, tmp_path / "new" / "file") == pytest.approx(3)
    assert_close(
        safetensors.numpy.load_file(tmp_path / "new" / "file"), turns._asdict(), 0
    )


def test_the_benchmark_learns_rotations_that_stay_rotations(source, monkeypatch):
    results = run_quickly(rotations, ["--model", source], monkeypatch)
    for setting, run in results["runs"].items():
        assert run["error"] <= 5e-6 and run["change"] <= 1e-4
        (learned,) = results["perplexity"][f"learned for {setting}"]
        assert learned[setting] != results["perplexity"]["random"][0][setting]
