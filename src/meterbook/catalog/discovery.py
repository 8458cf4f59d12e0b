"""Finds the classes of a package that has one in each file, so that no list names them."""

from importlib import import_module
from inspect import isabstract, isclass
from pkgutil import iter_modules
from typing import Any


def classes_by_file(package: str, base: type) -> dict[str, Any]:
    """The subclass of `base` in each file but `base.py`, by the file's name without `.py`.

    A file that is half written is a TypeError here, before anything can be billed with it.
    """
    files = sorted(module.name for module in iter_modules(import_module(package).__path__))
    return {name: _class_in(f"{package}.{name}", base) for name in files if name != "base"}


def _class_in(module: str, base: type) -> type:
    defined = [
        member
        for member in vars(import_module(module)).values()
        if isclass(member) and issubclass(member, base) and member.__module__ == module
    ]
    if len(defined) != 1:
        raise TypeError(f"{module} must define one subclass of {base.__name__}, not {len(defined)}")
    (subclass,) = defined
    if isabstract(subclass):
        missing = ", ".join(sorted(vars(subclass)["__abstractmethods__"]))
        raise TypeError(f"{module}.{subclass.__name__} must define {missing}")
    return subclass
