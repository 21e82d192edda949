"""Finds a model's files, in a folder or on the hub."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
import huggingface_hub.errors

# The files that the output takes over unchanged: the tokenizer's, with any code that
# `auto_map` names for it, the generation settings and the licence.
COMPANIONS = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "*.model",
    "*.tiktoken",
    "*.py",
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


def fetch_optional(source: str, patterns: Sequence[str]) -> Path:
    """Like `fetch`, but offline it settles for the files that the hub's cache holds."""
    try:
        return fetch(source, patterns)
    except SystemExit as stopped:
        if isinstance(
            stopped.__cause__, huggingface_hub.errors.LocalEntryNotFoundError
        ):
            return fetch(source, ["config.json"])
        raise


@contextlib.contextmanager
def explained(source: str, name: str) -> Iterator[None]:
    """Turns a failure to find or parse a file into a message with the remedy."""
    try:
        yield
    # tokenizers raises the bare Exception.
    except Exception as error:
        raise SystemExit(
            f"Cannot read {name} of {source} ({type(error).__name__}: {error}). "
            + REMEDY
        ) from error


@contextlib.contextmanager
def reading(source: str, name: str) -> Iterator[Path]:
    """The path of one file, with failures `explained`."""
    path = fetch(source, [name]) / name
    with explained(source, name):
        yield path
