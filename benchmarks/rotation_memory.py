"""How do the memory and the time of `python -m stiefax.rotate` grow with the model?

It runs the command on random Llamas in bfloat16, with the widths of Llama 3.2 1B and
several depths. The target is a peak of 4 bytes for each parameter, plus 2 GB.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from benchmarks.common import report
from stiefax.rotate import _config, _files

CONFIG = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M"


def write_random_model(folder: Path, settings: dict[str, Any]) -> int:
    """Returns its number of parameters."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    shutil.copy(Path(_files.locate(TOKENIZER, None), "tokenizer.json"), folder)
    config, random = _config.read(str(folder)), np.random.default_rng(0)
    shapes = {name: config.shapes[name] for name in (_config.EMBEDDING, _config.NORM)}
    for layer in range(config.depth):
        for name, shape in config.layer_shapes.items():
            shapes[_config.tensor_name(layer, name)] = shape

    def tensor(shape: tuple[int, ...]) -> np.ndarray:
        values = (len(shape) == 1) + 0.02 * random.standard_normal(shape, np.float32)
        return values.astype(jnp.bfloat16)

    tensors = {name: tensor(shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return sum(each.size for each in tensors.values())


# A small process starts the command, because a child's peak counts its parent's too.
_MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(settings: dict[str, Any], steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temporary:
        model, out = Path(temporary) / "model", Path(temporary) / "out"
        parameters = write_random_model(model, settings)
        command = ["-m", "stiefax.rotate", str(model), str(out), f"--steps={steps}"]
        start = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", _MEASURE, *command]))
        return {
            "parameters": parameters,
            "steps": steps,
            "seconds": time.perf_counter() - start,
            "peak_gigabytes": peak * (1 if sys.platform == "darwin" else 1024) / 1e9,
            "target_gigabytes": 4 * parameters / 1e9 + 2,
        }


def main(argv: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--depths", nargs="+", type=int, default=[3, 15])
    report.add_counts(parser, ("--steps-per-layer", 3, "the default run has 27"))
    arguments = parser.parse_args(argv)
    settings = CONFIG
    if arguments.quick:
        settings = CONFIG | {"hidden_size": 128, "intermediate_size": 128}
        arguments.depths, arguments.steps_per_layer = [1], 1
    rows = [
        measure(
            settings | {"num_hidden_layers": depth}, depth * arguments.steps_per_layer
        )
        for depth in arguments.depths
    ]
    report.print_table(list(rows[0]), (list(row.values()) for row in rows))
    report.record("rotation_memory", arguments, rows)


if __name__ == "__main__":
    main()
