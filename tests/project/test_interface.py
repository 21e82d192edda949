"""The public interface. Programs depend on every line of `interface.txt`."""

import enum
import importlib
import inspect
import pkgutil
import re

import numpy as np

import stiefax
from tests.helpers import ROOT


def described(function):
    """The signature, without annotations, and with defaults only if they are plain."""

    def plain(parameter):
        default = parameter.default
        if isinstance(default, np.floating):
            default = float(str(default))
        if not isinstance(default, bool | int | float | str | tuple | None):
            default = default if default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = map(plain, inspect.signature(function).parameters.values())
    return str(inspect.Signature(list(parameters))).replace("Ellipsis", "...")


def public():
    found = pkgutil.iter_modules(stiefax.__path__)
    names = [f"stiefax.{each.name}" for each in found if not each.name.startswith("_")]
    for module in [stiefax, *map(importlib.import_module, names)]:
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.ismodule(value):
                yield module.__name__, name, value


def interface():
    for module, name, value in public():
        # Calling an NNX class goes through its metaclass, which hides the arguments.
        function = value.__init__ if module == "stiefax.nnx" else value
        if not callable(value) or isinstance(value, enum.EnumType):
            members = getattr(value, "__members__", value)
            yield f"{module}.{name} = {dict(members)}"
        else:
            yield f"{module}.{name}{described(function)}"


def test_the_interface_is_the_pinned_one():
    pinned = (ROOT / "tests/project/interface.txt").read_text(encoding="utf-8")
    assert list(interface()) == pinned.splitlines()


def test_the_reference_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    named = set(re.findall(r"`([\w.]+)`", page))
    assert [name for _, name, _ in public() if name not in named] == []
