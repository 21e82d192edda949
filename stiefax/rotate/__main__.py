"""Rotates a Llama so that it quantises better, and writes an ordinary checkpoint.

The written weights are not quantised, so any quantiser can follow.
"""

import argparse
import signal
from collections.abc import Callable, Sequence
from pathlib import Path


def _whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m stiefax.rotate", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    add("out", metavar="OUT", type=Path, help="a new folder for the checkpoint")
    add(
        "--text",
        metavar="FILE",
        type=Path,
        help="UTF-8 text to learn and test on (default: State of the Union addresses)",
    )
    for flag, name, kind, default, meaning in (
        ("--steps", "N", _whole(0), 800, "training steps; 0 keeps Hadamard's rotation"),
        ("--weight-bits", "B", _whole(2, 16), 4, "the bits of a weight"),
        ("--activation-bits", "B", _whole(2, 16), None, "those of an activation"),
        ("--group-size", "G", _whole(3), 64, "how many weights share a scale"),
    ):
        described = f"{meaning} (default: {default or 'unquantised'})"
        add(flag, metavar=name, type=kind, default=default, help=described)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parse(argv)
    try:
        from stiefax.rotate import _command
    except ImportError as error:
        raise SystemExit(
            f"This command needs the extra stiefax[llm] ({error}). "
            'Run: pip install "stiefax[llm]"'
        ) from error
    try:
        _command.run(arguments)
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. No partial checkpoint is left.") from None


if __name__ == "__main__":
    # So that a termination cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
