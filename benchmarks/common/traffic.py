"""How many bytes the kernels of a compiled GPU program read and write."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)", re.M
)
# These launch no kernel of their own.
_FREE = "parameter constant tuple get-tuple-element bitcast opt-barrier".split()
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


def kernels(text: str, trips: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """Each kernel that runs, with the bytes of its operands and its results.

    An operand counts once, as if the cache served a kernel's every further read of it.
    `trips` says how often the loops in each named scope run, where data decide that.
    """
    computations = {
        entry or name: _instructions(body)
        for entry, name, body in _COMPUTATION.findall(text)
    }

    def called(kernel: Instruction, role: str) -> dict[str, Instruction]:
        (name,) = re.findall(rf"{role}=(%[^\s,]+)", kernel.attributes)
        return computations[name]

    def walk(body: dict[str, Instruction]) -> Iterator[tuple[str, int]]:
        for name, kernel in body.items():
            if kernel.operation == "while":
                known = re.search(r"known_trip_count\W+n\W+(\d+)", kernel.attributes)
                scope = re.search(r'(\w*)/while"', kernel.attributes)
                count = (
                    int(known[1]) if known else trips.get(scope[1] if scope else "", 0)
                )
                yield from (count + 1) * list(walk(called(kernel, "condition")))
                yield from count * list(walk(called(kernel, "body")))
            elif kernel.operation == "fusion":
                fused = called(kernel, "calls")
                read = {
                    kernel.operands[int(each.operands[0])]: _bytes_read(fused, inner)
                    for inner, each in fused.items()
                    if each.operation == "parameter"
                }
                yield name, kernel.size + sum(read.values())
            elif kernel.operation not in _FREE:
                yield name, kernel.size + sum(body[x].size for x in {*kernel.operands})

    return walk(computations["ENTRY "])
