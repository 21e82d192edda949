"""The command from start to end: checks, training, the checkpoint and the table."""

import argparse
import sys
from typing import Any

import numpy as np

import stiefax
from stiefax.rotate import (
    _config,
    _files,
    _model,
    _output,
    _tensors,
    _text,
    _training,
    _weights,
)
from stiefax.rotate._quantizer import Bits
from stiefax.rotate._weights import Model, Rotations

# Tokens in a window, and windows held out.
LENGTH, HELD_OUT = 256, 32


def run(arguments: argparse.Namespace) -> None:
    source, out = arguments.model, arguments.out
    bits = Bits(arguments.weight_bits, arguments.group_size, arguments.activation_bits)
    _output.check_path(out, source)
    config = _config.read(source)
    training, held_out = _windows(arguments, config)
    companions = _files.fetch(source, _files.COMPANIONS)
    if (bits.activations or 8) < 8:
        print(
            f"Warning: {bits.activations}-bit activations may ruin the model. "
            "The down projection's input has outliers that only a rotation at run time "
            "can spread, and a stock Llama has none. Use 8 bits or more.",
            file=sys.stderr,
        )
    model, dtype = _tensors.read(source, config)
    _output.check_space(out, config, dtype)
    model = _weights.folded(model)

    def score(model: Model, bits: Bits = bits) -> float:
        return _model.perplexity(model, Rotations(), held_out, bits)

    start = _weights.drawn(stiefax.initializers.hadamard("stack", dense=True), model)
    chosen, scores = start, {}
    if arguments.steps:
        learned = _training.learn(model, start, training, bits, arguments.steps)
        for name, rotations in (("Hadamard", start), ("learned", learned)):
            scores[name] = score(_weights.rotated(model, rotations, dtype))
        if scores["learned"] < scores["Hadamard"]:
            chosen = learned
        else:
            print("Learning did not beat its start, so the start is written.")

    model = _weights.rotated(model, chosen, dtype)
    written = _output.write(out, companions, config, model, chosen)
    taken = "" if written == out else f", since {out} was made meanwhile"
    kind = "Hadamard" if chosen is start else "learned"
    print(f"Wrote {written} with the {kind} rotations{taken}.", flush=True)

    scores = scores or {"Hadamard": score(model)}
    # Read again rather than kept, to spare the memory during training.
    model, _ = _tensors.read(source, config)
    plain = {"unquantised": score(model, Bits()), "no rotation": score(model)}
    _print(plain | scores, bits, held_out[:, 1:].size)
    if plain["no rotation"] < scores[kind]:
        print("For this rounding, the model is better left as it was.")


def _windows(arguments: argparse.Namespace, config: _config.Config) -> Any:
    tokenizer = _text.tokenizer(arguments.model)
    length = min(LENGTH, config.context)
    training, held_out = _text.split(arguments.text, tokenizer, length)
    vocabulary = config.shapes["lm_head"][0]
    if (largest := np.concatenate([training, held_out]).max()) >= vocabulary:
        raise SystemExit(
            f"The tokenizer of {arguments.model} gives the token {largest}, but the "
            f"model has only {vocabulary}. Use the tokenizer that it was trained with."
        )
    return training, held_out[:HELD_OUT]


def _print(scores: dict[str, float], bits: Bits, tokens: int) -> None:
    print(
        f"\nPerplexity on {tokens:,} held-out tokens, with {bits.weights}-bit weights "
        f"in groups of {bits.group_size}"
        + (f" and {bits.activations}-bit activations:" if bits.activations else ":")
    )
    for name, value in scores.items():
        print(f"  {name:<12}{value:>10,.2f}")
