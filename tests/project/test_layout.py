"""Imports go only downward."""

import ast
import graphlib

from tests.helpers import ROOT

# From the bottom up. A module may import from its own layer and those before it.
LAYERS = [
    {"_base"},
    {"_step"},
    {"_leaves"},
    {"_certify", "_layers", "_optim"},
    {"_solver"},
    {"_pickles", "experts", "geometry", "initializers", "lipschitz", "reference"},
    {"__init__"},
    {"demo", "linen", "nnx", "plot", "rotate"},
]
MODULES = {
    path.relative_to(ROOT / "stiefax").with_suffix("").parts: path
    for path in ROOT.glob("stiefax/**/*.py")
}


def imported(path):
    """The package's modules that a file imports, wherever in it."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                name = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                package, *parts = name.split(".")
                if package == "stiefax":
                    # The name is a module, a package, or something within one.
                    owners = [tuple(parts), tuple(parts[:-1])]
                    modules = (
                        x for each in owners for x in (each, (*each, "__init__"))
                    )
                    yield next(filter(MODULES.__contains__, modules))


def test_imports_go_only_downward():
    height = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    graph = {module: set(imported(path)) for module, path in MODULES.items()}
    assert ("_step", "series") in graph["_step", "retractions", "cayley"]
    assert [
        (module, other)
        for module, others in graph.items()
        for other in others
        if height[other[0]] > height[module[0]]
    ] == []
    # Raises if modules of one layer import each other in a ring.
    graphlib.TopologicalSorter(graph).prepare()
