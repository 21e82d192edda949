"""Trees of matrices as text: leaves `SHAPE` or `COUNT*SHAPE`, joined by `+`."""


def transformer(layers: int, width: int) -> str:
    """Each layer's four attention matrices, and the two of its MLP."""
    square, inner = f"{width}x{width}", 4 * width
    return f"{4 * layers}*{square}+{layers}*{width}x{inner}+{layers}*{inner}x{width}"


# Thin leaves, square leaves and transformers, from 20 leaves to 300.
TREES = [
    "80*1536x24",
    "40*768x96",
    "20*384x384",
    transformer(6, 192),
    "20*4096x64",
    "100*1024x32",
    "300*1024x32",
    "48*256x256",
    "200*128x128",
    transformer(6, 256),
    transformer(24, 128),
]


def shapes_of(case: str) -> list[tuple[int, ...]]:
    shapes = []
    for part in case.split("+"):
        count, _, shape = part.rpartition("*")
        shapes += [tuple(map(int, shape.split("x")))] * int(count or 1)
    return shapes


def checked(text: str) -> str:
    """The type of a case on the command line."""
    if any(len(shape) < 2 or min(shape) < 1 for shape in shapes_of(text)):
        raise ValueError(text)
    return text
