"""How many bytes the kernels of a compiled GPU program read and write."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)", re.M
)
# These launch no kernel of their own. A short step runs no loop's body.
_FREE = "parameter constant tuple get-tuple-element bitcast opt-barrier while".split()
_SLICES = "slice", "dynamic-slice"


class Instruction(NamedTuple):
    size: int
    operation: str
    operands: list[str]
    attributes: str


def size_of(types: str) -> int:
    """The bytes of an HLO result, such as `(f32[8,4]{1,0}, pred[])`."""
    arrays = re.findall(r"\b[a-z]+(\d*)\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in arrays
    )


def _instructions(body: str) -> dict[str, Instruction]:
    found = {}
    for name, types, operation, inside, attributes in _INSTRUCTION.findall(body):
        # A parameter has its number in the place of operands.
        operands = (
            [inside] if operation == "parameter" else re.findall(r"%[^\s,]+", inside)
        )
        found[name] = Instruction(size_of(types), operation, operands, attributes)
    return found


def _bytes_read(fused: dict[str, Instruction], name: str) -> int:
    """How much of one value a fusion reads: all of it, unless it takes only slices."""
    read = sum(
        user.size
        if user.operation in _SLICES
        else _bytes_read(fused, result)
        if user.operation == "bitcast"
        else fused[name].size
        for result, user in fused.items()
        if name in user.operands
    )
    return min(read, fused[name].size)


def kernels(text: str) -> Iterator[tuple[str, int]]:
    """Each kernel outside the loops, with the bytes of its operands and its results.

    An operand counts once, as if the cache served a kernel's every further read of it.
    """
    computations = {
        entry or name: _instructions(body)
        for entry, name, body in _COMPUTATION.findall(text)
    }
    main = computations["ENTRY "]
    for name, kernel in main.items():
        if kernel.operation in _FREE:
            continue
        read = {operand: main[operand].size for operand in kernel.operands}
        if kernel.operation == "fusion":
            (callee,) = re.findall(r"calls=(%[^\s,]+)", kernel.attributes)
            fused = computations[callee]
            read = {
                kernel.operands[int(each.operands[0])]: _bytes_read(fused, inner)
                for inner, each in fused.items()
                if each.operation == "parameter"
            }
        yield name, kernel.size + sum(read.values())
