"""The kinds of array that go with a leaf."""

import enum


class Role(enum.Enum):
    """What a field of a state holds, or an argument or a result of a leaf's step.

    The role decides how the array is created, checked, transposed, cast and sharded.
    """

    MATRIX = "an array shaped like the leaf, in at least single precision"
    COPY = "a float32 copy of a half-precision leaf, and None for any other leaf"
    NUMBER = "one real number for each of the leaf's matrices"
    COUNTER = "one int32 for each of the leaf's matrices"
    STEP_COUNT = "one int32 for the whole tree, which counts the updates"

    @property
    def is_shaped_like_leaf(self) -> bool:
        return self in (Role.MATRIX, Role.COPY)
