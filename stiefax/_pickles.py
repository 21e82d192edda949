"""Keeps old pickles loading. A pickle names the module that defined each class."""

import sys

# The first release's modules. The package itself exports what pickles took from them.
for _name in "constrain diagnostics layout optimizers orthogonalize transforms".split():
    sys.modules[f"stiefax._{_name}"] = sys.modules["stiefax"]
