"""The command from start to end: checks, learning, the checkpoint and the table."""

import argparse
import functools
import sys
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


def run(arguments: argparse.Namespace, **ablation: bool) -> None:
    source, out, rounding = arguments.model, arguments.out, _rounding(arguments)
    _output.check_path(out, source)
    config = _config.read(source)
    measured, held_out = _windows(arguments, config)
    companions = _files.fetch_optional(source, _files.COMPANIONS)
    model = Checkpoint(source, config)
    keep_tied = config.tied if arguments.keep_tied is None else arguments.keep_tied
    recipe = Recipe(rounding, arguments.steps, not keep_tied, **ablation)
    _output.check_space(out, model, unties=model.is_tied and not keep_tied)

    # An accelerator's default precision would round what has to be exact.
    with jax.default_matmul_precision("highest"):
        judge = Judge(model, held_out)
        moments = _statistics.measure(model, measured[:, :-1], recipe.rotates_residual)
        with _output.Draft(out) as draft:
            written, kind = _write_faithful(
                draft, companions, judge, model, _candidates(model, moments, recipe)
            )
            print("Scoring the rounded models.", file=sys.stderr)
            scores = {
                "unquantised": judge.unquantised,
                "source": judge.score(model, rounding),
                "output": judge.score(written, rounding),
            }
            folder = draft.publish()

    taken = "" if folder == out else f", since {out} was made meanwhile"
    print(f"Wrote {folder} with {kind}{taken}.")
    sizes = (
        f"{written.bytes / 1e6:,.1f} MB, and the source's {model.bytes / 1e6:,.1f} MB"
    )
    print(f"Its weights take {sizes}.")
    _print(scores, rounding, held_out[:, 1:].size)


def _rounding(arguments: argparse.Namespace) -> Format:
    given = {"bits": arguments.weight_bits, "group_size": arguments.group_size}
    given = {name: value for name, value in given.items() if value is not None}
    rounding = FORMATS[arguments.format or ("int" if given else "q4_0")]
    if not rounding.is_adjustable and rounding._replace(**given) != rounding:
        raise SystemExit(
            f"--format {rounding.name} has {rounding.bits} bits in groups of "
            f"{rounding.group_size}. Drop --weight-bits and --group-size, or use "
            "--format int or int-symmetric."
        )
    if (arguments.activation_bits or 8) < 8:
        print(
            f"Warning: {arguments.activation_bits}-bit activations may ruin the model. "
            "The down projection's input has outliers that only a rotation at run time "
            "can spread, and an ordinary checkpoint has none. Use 8 bits or more.",
            file=sys.stderr,
        )
    return rounding._replace(**given, activation_bits=arguments.activation_bits)


def _windows(arguments: argparse.Namespace, config: _config.Config) -> Any:
    tokenizer = _text.tokenizer(arguments.model)
    length = min(LENGTH, config.context)
    training, held_out = _text.split(arguments.text, tokenizer, length)
    vocabulary = config.shapes[_config.HEAD][0]
    if (largest := np.concatenate([training, held_out]).max()) >= vocabulary:
        raise SystemExit(
            f"The tokenizer of {arguments.model} gives the token {largest}, but the "
            f"model has only {vocabulary}. Use the tokenizer that it was trained with."
        )
    return training[:MEASURED], held_out[:HELD_OUT]


# What a transformation is called, the transformation, and whether to fold it exactly.
_Candidate = tuple[str, Transformation, bool]


def _candidates(
    model: Checkpoint, moments: Any, recipe: Recipe
) -> Iterator[_Candidate]:
    """From the most useful transformation to the one that any dtype can hold."""
    kind = "learned rotations and scales" if recipe.steps else "closed-form scales"
    yield kind, _training.learn(model, moments, recipe), False
    yield "scales that are powers of two", _training.unrotated(model, moments), True
    yield "the source's own scales", _training.unrotated(model), True


def _write_faithful(
    draft: _output.Draft,
    companions: Path,
    judge: Judge,
    model: Checkpoint,
    candidates: Iterator[_Candidate],
) -> tuple[Checkpoint, str]:
    """Writes the first candidate that computes the source's logits when read back."""
    for kind, transformation, exact in candidates:
        stored = model.config.stored
        if transformation.shared:
            stored = stored | {"tie_word_embeddings": False}
        fold = functools.partial(_folding.fold, model, transformation, exact)
        if draft.write(companions, stored, fold):
            written = Checkpoint(str(draft.folder), _config.read(str(draft.folder)))
            if judge.is_faithful(written):
                return written, kind
        print(
            f"Warning: with {kind}, {model.dtype} cannot hold the model to within its "
            "rounding. Trying a smaller change.",
            flush=True,
        )
    raise SystemExit(
        f"No output in {model.dtype} computes the source's logits, so nothing was "
        "written. Save the source in float32, and run the command on that."
    )


def _print(scores: dict[str, Score], rounding: Format, tokens: int) -> None:
    print(f"\nOn {tokens:,} held-out tokens, with {rounding.describe()}:")
    print(f"  {'':<12}{'perplexity':>12}{'KL divergence':>16}")
    for name, score in scores.items():
        print(f"  {name:<12}{score.perplexity:>12,.2f}{score.divergence:>16.5f}")
    if not scores["output"].divergence <= scores["source"].divergence:
        print(
            "\nWARNING: rounded this way, the output is WORSE than the source. "
            "Quantise the source instead, or try more --steps or another --text."
        )
