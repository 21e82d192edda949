import functools
import pickle
import sys
from pathlib import Path

import flax.serialization
import jax
import orbax.checkpoint

import stiefax
from tests.released import FOLDERS, STEPS, advance, layers, solutions, start

folder = Path(sys.argv[1]).resolve()
folder.mkdir()
saved = {name: advance(name, start(name), 0) for name in FOLDERS[folder.name]}
continued = {name: advance(name, run, STEPS) for name, run in saved.items()}
(folder / "saved.msgpack").write_bytes(flax.serialization.to_bytes(saved))
(folder / "continued.msgpack").write_bytes(flax.serialization.to_bytes(continued))
(folder / "saved.pickle").write_bytes(pickle.dumps(jax.device_get(saved)))
with orbax.checkpoint.StandardCheckpointer() as checkpointer:
    checkpointer.save(folder / "orbax", saved)
# Orbax notes the absolute path here, and never reads it.
(folder / "orbax" / "commit_success.txt").write_bytes(b"")

# What a pickled configuration or log may hold beside the state.
others = [
    stiefax.Layout(columns=0, batch=(1,)),
    stiefax.StepInfo(0.5, 0.0, 2),
    functools.partial(stiefax.cayley_sgd, momentum=0.9),
    stiefax.gram_schmidt,
]
if folder.name == "format_1_additions":
    solution = stiefax.minimize(lambda x: -x[1, 0], jax.numpy.eye(2, 1))
    others += [
        jax.device_get(solution),
        functools.partial(stiefax.cayley_muon, momentum=0.9),
        stiefax.minimize,
        stiefax.cayley_lbfgs,
        stiefax.on_manifold,
        stiefax.tangent_momentum,
    ]
(folder / "others.pickle").write_bytes(pickle.dumps(others))

if folder.name in layers.FOLDERS:
    layers.save(folder)
    solutions.save(folder)
