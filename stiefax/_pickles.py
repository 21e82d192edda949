"""Opens stored data: a pickle names the module that defined each of its classes."""

import sys

from stiefax._solver import state

# The first release's modules. The package itself exports what pickles took from them.
for _name in "constrain diagnostics layout optimizers orthogonalize transforms".split():
    sys.modules[f"stiefax._{_name}"] = sys.modules["stiefax"]
for _name in "iteration", "memory":
    sys.modules[f"stiefax._solver.{_name}"] = state
