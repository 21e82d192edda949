"""The command from start to end: checks, learning, the checkpoint and the table."""

import argparse
import functools
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from stiefax.rotate import (
    _config,
    _files,
    _folding,
    _output,
    _statistics,
    _text,
    _training,
)
from stiefax.rotate._checkpoint import Checkpoint
from stiefax.rotate._folding import Transformation
from stiefax.rotate._formats import FORMATS, Format
from stiefax.rotate._scoring import Judge, Score
from stiefax.rotate._training import Recipe

# Tokens in a window, windows on which the statistics are measured, and windows held
# out. Time grows in proportion to each.
LENGTH, MEASURED, HELD_OUT = 256, 16, 8


def run(arguments: argparse.Namespace, **ablation: Any) -> None:
    out, rounding = arguments.out, _rounding(arguments)
    _output.check_path(out, arguments.model)
    source = _files.locate(arguments.model, arguments.revision)
    config = _config.read(source)
    rounding.require_fit([x[1] for x in config.layer_shapes.values() if len(x) == 2])
    measured, held_out = _windows(source, arguments.text, config)
    _files.fetch_weights(arguments.model, source)
    model = Checkpoint(source, config)
    keep_tied = config.tied if arguments.keep_tied is None else arguments.keep_tied
    recipe = Recipe(rounding, arguments.steps, not keep_tied, **ablation)
    _output.check_space(out, model, unties=model.is_tied and not keep_tied)

    # An accelerator's default precision would round what has to be exact.
    with jax.default_matmul_precision("highest"):
        judge = Judge(model, held_out)
        moments = _statistics.measure(model, measured[:, :-1], recipe.rotates_residual)
        scores = {"unquantised": judge.unquantised}
        scores["source"] = judge.score(model, rounding, "scoring the source")
        with _output.Draft(out, Path(source)) as draft:
            kind, scores["output"] = _write_best(
                draft,
                judge,
                model,
                _candidates(model, moments, recipe),
                rounding,
                scores["source"],
            )
            size = draft.read().bytes
            folder = draft.publish()

    taken = "" if folder == out else f", since {out} was made meanwhile"
    print(f"Wrote {folder} with {kind}{taken}.")
    print(
        f"Its weights take {size / 1e6:,.1f} MB, and the source's "
        f"{model.bytes / 1e6:,.1f} MB."
    )
    _print(scores, rounding, held_out[:, 1:].size)
    print(f"\n{_next_step(folder, rounding)}")


def _rounding(arguments: argparse.Namespace) -> Format:
    given = {"bits": arguments.weight_bits, "group_size": arguments.group_size}
    given = {name: value for name, value in given.items() if value is not None}
    rounding = FORMATS[arguments.format or ("int" if given else "iq4_nl")]
    if not rounding.is_adjustable and rounding._replace(**given) != rounding:
        raise SystemExit(
            f"--format {rounding.name} has {rounding.bits} bits in groups of "
            f"{rounding.group_size}. Drop --weight-bits and --group-size, or use "
            "--format int or int-symmetric."
        )
    if (arguments.activation_bits or 8) < 8:
        raise SystemExit(
            f"{arguments.activation_bits}-bit activations would ruin the model. "
            "The down projection's input has outliers that only a rotation at run time "
            "can spread, and an ordinary checkpoint has none. Use 8 bits or more."
        )
    return rounding._replace(**given, activation_bits=arguments.activation_bits)


def _windows(source: str, text: Path | None, config: _config.Config) -> Any:
    tokenizer = _text.tokenizer(source)
    length = min(LENGTH, config.context)
    training, held_out = _text.split(text, tokenizer, length)
    vocabulary = config.shapes[_config.HEAD][0]
    if (largest := np.concatenate([training, held_out]).max()) >= vocabulary:
        raise SystemExit(
            f"The tokenizer of {source} gives the token {largest}, but the "
            f"model has only {vocabulary}. Use the tokenizer that it was trained with."
        )
    return training[:MEASURED], held_out[:HELD_OUT]


# What a transformation is called, the transformation, and whether to fold it exactly.
_Candidate = tuple[str, Transformation, bool]


def _candidates(
    model: Checkpoint, moments: Any, recipe: Recipe
) -> Iterator[_Candidate]:
    """The most useful transformation, and then one that any dtype holds exactly."""
    kind = "learned rotations and scales" if recipe.steps else "closed-form scales"
    yield kind, _training.learn(model, moments, recipe), False
    yield "scales that are powers of two", _training.unrotated(model, moments), True


def _write_best(
    draft: _output.Draft,
    judge: Judge,
    model: Checkpoint,
    candidates: Iterator[_Candidate],
    rounding: Format,
    to_beat: Score,
) -> tuple[str, Score]:
    """Writes the first candidate that is the same function, and rounds no worse."""
    for kind, transformation, exact in candidates:
        stored = model.config.stored
        if transformation.shared:
            stored = stored | {"tie_word_embeddings": False}
        fold = functools.partial(_folding.fold, model, transformation, exact)
        if not draft.write(stored, fold) or not judge.is_faithful(draft.read()):
            problem = f"{model.dtype} cannot hold the model to within its rounding"
        elif (
            score := judge.score(draft.read(), rounding, "scoring the output")
        ).divergence <= to_beat.divergence:
            return kind, score
        else:
            problem = (
                f"the model rounds worse than the source ({score.divergence:.5f} "
                f"against {to_beat.divergence:.5f})"
            )
        print(f"With {kind}, {problem}. Trying a smaller change.", flush=True)
    draft.write(model.config.stored, lambda _: model.tensors())
    return "the source's own weights, since nothing did better", to_beat


def _next_step(folder: Path, rounding: Format) -> str:
    if not rounding.is_gguf:
        tool = "llm-compressor" if rounding.is_adjustable else "bitsandbytes"
        return f"Next, quantise {folder} with {tool}."
    # An absolute path cannot be taken for a flag.
    full, matrix, small = (
        f"{folder.absolute()}{end}.gguf"
        for end in ("", "-imatrix", f"-{rounding.name}")
    )
    commands = (
        [
            "python",
            "convert_hf_to_gguf.py",
            str(folder.absolute()),
            "--outtype",
            "f32",
            "--outfile",
            full,
        ],
        ["llama-imatrix", "-m", full, "-f", "calibration.txt", "-o", matrix],
        ["llama-quantize", "--imatrix", matrix, full, small, rounding.name.upper()],
    )
    return "\n  ".join(["Next, in llama.cpp:", *map(shlex.join, commands)])


def _print(scores: dict[str, Score], rounding: Format, tokens: int) -> None:
    print(f"\nOn {tokens:,} held-out tokens, with {rounding.describe()}:")
    print(f"  {'':<12}{'perplexity':>12}{'KL divergence':>16}")
    for name, score in scores.items():
        print(f"  {name:<12}{score.perplexity:>12,.2f}{score.divergence:>16.5f}")
