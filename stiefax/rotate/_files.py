"""Finds a model's files, in a folder or on the hub."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
import huggingface_hub.constants
import huggingface_hub.errors

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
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


def locate(model: str, revision: str | None) -> str:
    """The model's folder. From the hub, it holds all files but the weights so far."""
    folder = Path(model)
    if not folder.is_dir():
        # Offline, the client would refuse a cached model for the lack of its licence.
        optional = [] if _is_offline() else [INDEX, _ADAPTER, *COMPANIONS]
        folder = _download(model, revision, ["config.json", *optional])
    elif revision is not None:
        raise SystemExit(
            f"{model} is a folder, which has no revisions. Drop --revision."
        )
    if (folder / _ADAPTER).is_file():
        raise SystemExit(
            f"{model} holds an adapter ({_ADAPTER}), and this command needs a whole "
            "model. Merge it first, with merge_and_unload in peft, and pass the folder "
            "that save_pretrained then writes."
        )
    return str(folder)


def fetch_weights(model: str, folder: str) -> None:
    """Completes the folder from `locate`, at the commit whose name it has."""
    if Path(model).is_dir():
        return
    if not _is_offline():
        _download(model, Path(folder).name, [SINGLE, *weight_files(folder)])
    present = [Path(folder, name).is_file() for name in weight_files(folder)]
    if not all(present):
        raise _unreachable(model) if _is_offline() else pickled_weights(model)


def weight_files(folder: str) -> list[str]:
    """As in transformers, the single file wins over an index of shards."""
    if Path(folder, SINGLE).is_file() or not Path(folder, INDEX).is_file():
        return [SINGLE]
    with reading(folder, INDEX) as path:
        index = json.loads(path.read_text(encoding="utf-8"))
        return sorted(set(index["weight_map"].values()))


def pickled_weights(model: str) -> SystemExit:
    return SystemExit(
        f"{model} has no safetensors weights, and pickled ones (.bin) are not read, "
        "since loading them can run code. To convert them, load the model and its "
        "tokenizer in transformers, and call save_pretrained on both."
    )


def _is_offline() -> bool:
    return huggingface_hub.constants.HF_HUB_OFFLINE


def _unreachable(model: str) -> SystemExit:
    return SystemExit(
        f"{model!r} is no folder, its files are not all cached, and the hub is offline "
        "or out of reach. Connect and unset HF_HUB_OFFLINE, or pass a folder."
    )


def _download(model: str, revision: str | None, patterns: Sequence[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model, revision=revision, allow_patterns=[*patterns]
            )
        )
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        raise _unreachable(model) from error
    # The hub's client raises many kinds of error, its HTTP library's among them.
    except Exception as error:
        raise SystemExit(
            f"{model!r} is no folder, and the hub did not give a model of that name: "
            f"{error}"
        ) from error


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
    with explained(source, name):
        yield Path(source, name)
