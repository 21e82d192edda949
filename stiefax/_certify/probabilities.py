"""Finds the logits under a final softmax, or the one logit under a final sigmoid."""

from typing import Any

import numpy as np

from stiefax._certify.program import Program, Variable

# These pass on their one variable, for a value that is the same for all classes.
_COPIES = "broadcast_in_dim", "reshape", "squeeze", "stop_gradient"


def without_probabilities(program: Program) -> Program:
    """The program up to the logits, or else the program itself."""
    makers = {result: each for each in program.operations for result in each.results}

    def operands(value: Any, name: str) -> list[Any]:
        maker = makers.get(value) if isinstance(value, Variable) else None
        return list(maker.operands) if maker and maker.name == name else [None, None]

    def reduced(value: Any, name: str) -> Any:
        """What this value reduces along the class axis, through any copies."""
        while isinstance(value, Variable) and (maker := makers.get(value)):
            variables = [x for x in maker.operands if isinstance(x, Variable)]
            starts_low = maker.name == "max" and any(
                np.all(x == -np.inf) for x in maker.operands
            )
            if maker.name == name and tuple(maker.equation.params["axes"]) == (1,):
                return variables[0]
            keeps_rows = all(
                x.shape[:1] == program.input.shape[:1] for x in (value, *variables)
            )
            if not keeps_rows or (maker.name not in _COPIES and not starts_low):
                break
            value = variables[0]
        return None

    (output,) = program.outputs
    last = makers.get(output) if isinstance(output, Variable) else None
    while last and last.name in _COPIES:
        last = makers.get(last.operands[0])
    if last and last.name == "logistic":
        is_single = np.prod(output.shape) == program.input.shape[0]
        return program.returning(last.operands) if is_single else program
    powers, total = operands(output, "div")
    if powers is not None and reduced(total, "reduce_sum") is powers:
        shifted = operands(powers, "exp")[0]
    else:
        # A log-softmax is z − log(sum(exp(z))).
        shifted, logarithm = operands(output, "sub")
        powers = reduced(operands(logarithm, "log")[0], "reduce_sum")
        if operands(powers, "exp")[0] is not shifted:
            return program
    if not isinstance(shifted, Variable):
        return program
    if shifted.shape != output.shape or len(output.shape) != 2:
        return program
    logits, largest = operands(shifted, "sub")
    is_shifted = logits is not None and reduced(largest, "reduce_max") is logits
    return program.returning([logits if is_shifted else shifted])
