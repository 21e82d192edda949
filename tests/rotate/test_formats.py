"""Each rounding, against its owner's code or its published construction."""

import gguf
import numpy as np
import pytest
import scipy.stats

from stiefax.rotate._formats import FORMATS, NF4_LEVELS
from tests import oracle
from tests.helpers import assert_close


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


def test_a_short_last_group_has_its_own_grid():
    rounding = FORMATS["int"]._replace(bits=2, group_size=3)
    found = rounding.round(np.array([[0, 1.2, 3, 30, 18]]))
    assert_close(found, np.array([[0, 1, 3, 30, 20]]))
