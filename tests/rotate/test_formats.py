"""Each rounding, against its owner's code or its published construction."""

import gguf
import numpy as np
import pytest
import scipy.stats

from stiefax.rotate._formats import FORMATS, NF4_LEVELS, round_activations
from tests import oracle
from tests.helpers import ROOT, assert_close


@pytest.fixture
def weight():
    """Noise, outliers, zeros, one sign, equal entries, and ties between levels."""
    rows = oracle.normal((12, 128))
    rows[1, ::37] *= 100
    rows[2], rows[3], rows[4], rows[5] = 0, abs(rows[3]), -abs(rows[4]), 0.3
    rows[6], rows[7] = np.arange(128) % 32 / 2 - 8, np.arange(128) % 31 - 15
    rows[8] = np.where(np.arange(128) % 32, np.arange(128) - 63.5, 127)
    return rows


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0"])
def test_gguf_agrees_bit_for_bit(name, weight):
    kind = gguf.GGMLQuantizationType[name.upper()]
    expected = gguf.dequantize(gguf.quantize(weight, kind), kind)
    assert_close(FORMATS[name].round(weight), expected, 0)


def test_nf4_has_the_papers_quantiles_and_takes_the_nearest(weight):
    """QLoRA spaces quantiles evenly, 8 below zero and 9 above, and shares the zero."""
    last = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (
        scipy.stats.norm.ppf(np.linspace(0.5, last, count)) for count in (8, 9)
    )
    levels = np.concatenate([-below[:0:-1], above]) / above[-1]
    assert_close(NF4_LEVELS, levels)
    blocks = weight.reshape(-1, 64, 1)
    grids = abs(blocks).max(1, keepdims=True) * levels
    nearest = np.take_along_axis(
        grids, abs(blocks - grids).argmin(-1, keepdims=True), -1
    )
    assert_close(
        FORMATS["nf4"].round(weight), nearest.reshape(weight.shape), 1e-6, 1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int", "int-symmetric"])
@pytest.mark.parametrize(("bits", "size"), [(4, 64), (3, 32), (8, 128)])
def test_compressed_tensors_agrees(name, bits, size, weight):
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("compressed_tensors.quantization")
    options = theirs.QuantizationArgs(
        num_bits=bits, group_size=size, strategy="group", symmetric=name != "int"
    )
    matrix = torch.tensor(weight)
    extremes = matrix.reshape(len(matrix), -1, size).aminmax(dim=-1)
    grid = theirs.utils.calculate_qparams(*extremes, options)
    expected = theirs.fake_quantize(matrix, *grid, options).numpy()
    found = FORMATS[name]._replace(bits=bits, group_size=size).round(weight)
    assert_close(found, expected, 0)


@pytest.mark.slow
def test_activations_have_compressed_tensors_grid_for_each_token():
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("compressed_tensors.quantization")
    options = theirs.preset_name_to_scheme("W8A8", ["Linear"]).input_activations
    tokens = torch.tensor(oracle.normal((1, 12, 128)) + 1)
    grid = theirs.utils.compute_dynamic_scales_and_zp(
        tokens, options, torch.nn.Identity()
    )
    expected = theirs.fake_quantize(tokens, *grid, options).numpy()
    assert_close(round_activations(tokens.numpy(), 8), expected)


def test_iq4_nl_agrees_with_llama_cpp_bit_for_bit():
    """The file holds what `quantize_iq4_nl` of llama.cpp b9222 made of these rows."""
    stored = np.load(ROOT / "tests" / "rotate" / "iq4_nl.npz")
    groups = stored["weight"].reshape(12, -1, 32)
    for name, importance in (("plain", None), ("weighted", stored["importance"])):
        expected = gguf.dequantize(stored[name], gguf.GGMLQuantizationType.IQ4_NL)
        found = FORMATS["iq4_nl"].round_groups(groups, 4, importance)
        assert_close(found.reshape(12, -1), expected, 0)


def test_nf4_gives_a_short_last_block_its_own_grid():
    weight = np.array([[100.0] * 64 + [1, 0.44]], "float32")
    assert_close(
        FORMATS["nf4"].round(weight)[0, 63:], np.array([100, 1, NF4_LEVELS[12]])
    )
