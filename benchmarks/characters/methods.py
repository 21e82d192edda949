"""The methods compared, and the three changes that each one tries in turn."""

from typing import Any, NamedTuple

from benchmarks.characters.training import Method


class Contender(NamedTuple):
    method: Method
    rate: float
    changes: tuple[dict[str, Any], ...]


_HALF, _QUARTER = (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)
_FREE = {"scales": _QUARTER}, {"weight_decay": 0.1}, {"momentum": 0.8}
_HELD = {"momentum": 0.8}, {"momentum": 0.95}, {"gains": True}
_SCALED = {"scales": (1, 1, 2)}, {"momentum": 0.8}, {"gains": True}

CONTENDERS = {
    "AdamW": Contender(Method("adamw", _HALF), 0.02, _FREE),
    "Optax's Muon": Contender(Method("muon", _HALF), 0.05, _FREE),
    "cayley_adam": Contender(Method("cayley_adam"), 0.4, _HELD),
    "cayley_muon, scaled": Contender(Method("cayley_muon", _HALF), 0.05, _SCALED),
    "released, scaled": Contender(
        Method("cayley_muon", _HALF, release=0.25),
        0.05,
        ({"release": 0.1}, {"weight_decay": 0.1}, {"momentum": 0.8}),
    ),
    "attention's matrices alone": Contender(
        Method("cayley_muon", (1, 1, 0.5), "attention"),
        0.05,
        ({"scales": _HALF}, {"momentum": 0.8}, {"gains": True}),
    ),
}
