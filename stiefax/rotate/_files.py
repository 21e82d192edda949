"""Finds a model's files, in a folder or on the hub."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub

# What a rotated model takes over unchanged: the tokenizer's files, and a few more.
COMPANIONS = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
    "generation_config.json",
    "LICENSE*",
    "NOTICE*",
)
REMEDY = (
    "A model is a folder with config.json, tokenizer.json and .safetensors weights, "
    "as save_pretrained in transformers writes it. To fetch one again, run: "
    "hf download NAME --force-download --local-dir FOLDER"
)


def fetch(source: str, patterns: Sequence[str]) -> Path:
    """The folder that holds those of the source's files that match."""
    if Path(source).is_dir():
        return Path(source)
    try:
        return Path(
            huggingface_hub.snapshot_download(source, allow_patterns=[*patterns])
        )
    # The hub's client raises many kinds of error, its HTTP library's among them.
    except Exception as error:
        raise SystemExit(
            f"{source!r} is no folder, and the hub did not give a model of that name: "
            f"{error}"
        ) from error


@contextlib.contextmanager
def reading(source: str, name: str) -> Iterator[Path]:
    """Turns a failure to find or parse a file into a message with the remedy."""
    path = fetch(source, [name]) / name
    try:
        yield path
    # tokenizers raises the bare Exception.
    except Exception as error:
        raise SystemExit(
            f"Cannot read {name} of {source} ({type(error).__name__}: {error}). "
            + REMEDY
        ) from error
