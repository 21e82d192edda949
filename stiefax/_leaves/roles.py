"""The kinds of array that a state holds for a leaf."""

import enum


class Role(enum.Enum):
    """What a field of a state holds, which decides how it is created and checked."""

    MATRIX = "an array shaped like the leaf, in at least single precision"
    COPY = "a float32 copy of a half-precision leaf, and None for any other leaf"
    NUMBER = "one real number for each of the leaf's matrices"
    COUNTER = "one int32 for each of the leaf's matrices"
    STEP_COUNT = "one int32 for the whole tree, which counts the updates"
