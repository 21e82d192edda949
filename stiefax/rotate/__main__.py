"""Rotates and scales a language model so that it quantises better.

The output is an ordinary checkpoint that computes the same function. Its weights are
not quantised, so any quantiser can follow.
"""

import argparse
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from stiefax.rotate._formats import FORMATS


def _whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m stiefax.rotate", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    add("out", metavar="OUT", type=Path, help="a new folder for the checkpoint")
    add("--revision", metavar="NAME", help="a branch, tag or commit on the hub")
    add(
        "--text",
        metavar="FILE",
        type=Path,
        help="UTF-8 text to learn and test on: plain, or the field `text` or "
        "`messages` of .jsonl, .json, .csv or .tsv (default: State of the Union "
        "addresses)",
    )
    add(
        "--format",
        choices=FORMATS,
        help="the rounding to learn for and to report (default: iq4_nl, or int if "
        "--weight-bits or --group-size is given)",
    )
    add(
        "--keep-tied",
        action=argparse.BooleanOptionalAction,
        help="leave the residual stream alone, so that a tied model keeps its size "
        "(default: for tied models)",
    )
    add(
        "--steps",
        metavar="N",
        type=_whole(0),
        default=800,
        help="training steps; 0 writes closed-form scales (default: 800)",
    )
    for flag, name, kind, meaning in (
        ("--weight-bits", "B", _whole(2, 16), "for the int formats (default: 4)"),
        ("--group-size", "G", _whole(3), "weights that share a grid (default: 64)"),
        ("--activation-bits", "B", _whole(2, 16), "8 or more (default: unquantised)"),
    ):
        add(flag, metavar=name, type=kind, help=meaning)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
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
    # A termination, or a closed terminal, then cleans up as Ctrl-C does. A signal that
    # is being ignored, as under nohup, stays ignored.
    for number in signal.Signals:
        if (
            number.name in ("SIGTERM", "SIGHUP")
            and signal.getsignal(number) != signal.SIG_IGN
        ):
            signal.signal(number, signal.default_int_handler)
    main()
