"""Reads a file of calibration text by its suffix, and keeps an even sample of it."""

import csv
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

# A passage fills a few windows of tokens. Between half this many and this many are
# kept, which is several times the text that the command uses.
_PASSAGE_CHARACTERS, _MOST_PASSAGES = 4096, 64
_FIELD, _CHAT = "text", "messages"
_Reader = Callable[[TextIO], Iterable[Any]]
# These are containers, which must not be read as plain text.
_REFUSED = ".arrow .bz2 .docx .gz .ods .parquet .pdf .xls .xlsx .xz .zip .zst".split()


def passages(file: Path) -> list[str]:
    """The whole text as one passage, or else passages from all through it, in order."""
    suffix = file.suffix.lower()
    if suffix in _REFUSED:
        raise SystemExit(
            f"{file} is not read, being a {suffix} file. Save its text as .txt, or its "
            f"records as {', '.join(_READERS)}."
        )
    try:
        with file.open(encoding="utf-8-sig") as opened:
            if "\0" in opened.read(_PASSAGE_CHARACTERS):
                raise UnicodeError("it holds zero bytes, as UTF-16 does")
            opened.seek(0)
            if suffix not in _READERS:
                return _sample(iter(lambda: opened.read(_PASSAGE_CHARACTERS), ""))
            return _records(_READERS[suffix], opened)
    except UnicodeError as error:
        raise SystemExit(f"{file} is not UTF-8 ({error}). Save it as UTF-8.") from error
    except ValueError as error:
        raise SystemExit(
            f"Cannot read {file} as {suffix}: {error}. Each record needs a string "
            f"called {_FIELD!r}, or chat {_CHAT!r}. Correct the file, or give plain "
            "text the suffix .txt."
        ) from error
    except OSError as error:
        raise SystemExit(f"Cannot read the text: {error}") from error


def _records(readers: Iterable[_Reader], opened: TextIO) -> list[str]:
    """A suffix can name two formats, and the second is tried if the first fails."""
    faults = []
    for reader in readers:
        opened.seek(0)
        try:
            return _sample(_texts(reader(opened)))
        except UnicodeError:
            raise
        except (ValueError, csv.Error) as error:
            faults.append(str(error))
    raise ValueError("; and in its other format, ".join(dict.fromkeys(faults)))


def _json(opened: TextIO) -> Iterable[Any]:
    if not isinstance(records := json.load(opened), list):
        raise ValueError("it is not a list of records")
    return records


def _json_lines(opened: TextIO) -> Iterator[Any]:
    for number, line in enumerate(opened, 1):
        try:
            yield from [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is no JSON value ({error.msg})") from error


def _table(delimiter: str, opened: TextIO, **dialect: Any) -> Iterator[Any]:
    # The default limit would refuse a long document.
    csv.field_size_limit(2**31 - 1)
    reader = csv.DictReader(opened, delimiter=delimiter, strict=True, **dialect)
    for row in reader:
        if None in row or _FIELD not in row:
            raise ValueError(
                f"with {delimiter!r} between the columns, line {reader.line_num} does "
                f"not fit the header {reader.fieldnames}"
            )
        yield row


_tabs = functools.partial(_table, "\t")
_READERS: dict[str, list[_Reader]] = {
    ".jsonl": [_json_lines],
    ".ndjson": [_json_lines],
    ".json": [_json, _json_lines],
    ".csv": [functools.partial(_table, ",")],
    ".tsv": [_tabs, functools.partial(_tabs, quoting=csv.QUOTE_NONE)],
}


def _texts(records: Iterable[Any]) -> Iterator[str]:
    for number, record in enumerate(records, 1):
        for text in _contents(record):
            if not isinstance(text, str):
                raise ValueError(f"record {number} is {ascii(record)[:80]}")
            if text:
                # JSON can hold half of a surrogate pair, which no tokenizer takes.
                whole = text.encode("utf-16", "surrogatepass").decode(
                    "utf-16", "replace"
                )
                yield whole + "\n\n"


def _contents(record: Any) -> list[Any]:
    match record:
        case {"text": str(text)}:
            return [text]
        case {"messages": [*turns]}:
            return [text for turn in turns for text in _contents(turn)]
        case {"role": _, "content": [*parts]}:
            return [x for part in parts if _is_text(part) for x in _contents(part)]
        case {"role": _, "content": text} if text is not None:
            return [text]
        case {"role": _} if record.keys() & {"content", "tool_calls", "function_call"}:
            # This turn only calls a tool.
            return []
    return [record]


def _is_text(part: Any) -> bool:
    """An image, a sound or a tool's call says so by its type."""
    return not isinstance(part, dict) or str(part.get("type", "text")).endswith("text")


def _sample(pieces: Iterable[str]) -> list[str]:
    """Whenever too many passages have gathered, it drops every other one."""
    kept: list[str] = []
    rest, seen, spacing = "", 0, 1
    for piece in pieces:
        text = rest + piece
        whole = len(text) - len(text) % _PASSAGE_CHARACTERS
        for start in range(0, whole, _PASSAGE_CHARACTERS):
            if seen % spacing == 0:
                kept.append(text[start : start + _PASSAGE_CHARACTERS])
            if len(kept) > _MOST_PASSAGES:
                kept, spacing = kept[::2], 2 * spacing
            seen += 1
        rest = text[whole:]
    return ["".join([*kept, rest])] if spacing == 1 else kept
