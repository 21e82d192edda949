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


# Two layers of SmolLM2-135M, with its grouped keys and values and its gated MLP.
LLAMA = "4*576x576+4*576x192+4*576x1536+2*1536x576"


def resnet50() -> list[tuple[int, ...]]:
    """The shapes of its 53 kernels (He and others, arXiv 1512.03385)."""
    shapes: list[tuple[int, ...]] = [(7, 7, 3, 64)]
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        inputs = shapes[-1][-1]
        shapes.append((1, 1, inputs, 4 * width))
        for channels in [inputs] + [4 * width] * (blocks - 1):
            shapes += [(1, 1, channels, width), (3, 3, width, width)]
            shapes.append((1, 1, width, 4 * width))
    return shapes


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
