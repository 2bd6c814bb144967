"""The arguments of algorithms: which ones were given, and which name code."""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn, optim

from lit_rl_datamodules import InputError
from lit_rl_datamodules.names import import_named

Code = str | Callable[..., Any]
"""A class or function, or its name as `module:Name`."""

CODE: dict[str, tuple[type, ModuleType | None]] = {
    "activation_fn": (nn.Module, nn),
    "encoder": (nn.Module, None),
    "actor": (nn.Module, None),
    "critic": (nn.Module, None),
    "q_network": (nn.Module, None),
    "optimizer": (optim.Optimizer, optim),
}
"""For each such argument, the base class that a checkpoint may name, and where bare names are found."""


def outermost_arguments(instance: object) -> list[str]:
    """During construction, the keywords of the subclass's own constructor. It may fix its parent's others."""
    names: list[str] = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        call = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and call.args and call.locals.get(call.args[0]) is instance:
            names = [*call.args[1:], *call.locals.get(call.keywords or "", ())]
    return names


def keywords(cls: type) -> set[str]:
    """The keywords of a constructor, with those that it passes up through `**kwargs`."""
    names: set[str] = set()
    for owner in cls.__mro__:
        if "__init__" in vars(owner):
            parameters = inspect.signature(vars(owner)["__init__"]).parameters
            names.update(parameters)
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return names - {"self"}


def taken_by(cls: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a constructor's `locals()` that its parent `cls` takes."""
    return {name: arguments[name] for name in keywords(cls) & arguments.keys()}


def inherits_docs[C: type](cls: C) -> C:
    """Complete the `Args` of a class from those of its parents, so that `help` and `--help` explain them all."""
    entries: dict[str, str] = {}
    for owner in reversed(cls.__mro__):
        section = (vars(owner).get("__doc__") or "").partition("Args:\n")[2]
        entries |= {match[2]: match[0] for match in re.finditer(r"(?m)^( +)(\w+): .*\n(\1 +.*\n)*", section)}
    own = [entries[name] for name in inspect.signature(cls).parameters if name in entries]
    summary = inspect.cleandoc((cls.__doc__ or "").partition("Args:\n")[0])
    cls.__doc__ = f"{summary.rstrip()}\n\nArgs:\n{textwrap.indent(textwrap.dedent(''.join(own)), '    ')}"
    return cls


def factory(name: str, given: Code, kwargs: Mapping[str, Any] | None = None) -> partial[Any]:
    """The callable that the argument `name` stands for, with its keywords."""
    found = import_named(name, given, CODE[name][1])
    if isinstance(found, CODE[name][0]) or not callable(found):
        raise InputError(f"`{name}` takes a class or a function that makes the object, not {found!r}.")
    return partial(found, **(kwargs or {}))


def optional_factory(name: str, given: Code | None, kwargs: Mapping[str, Any] | None) -> partial[Any] | None:
    if given is None and kwargs:
        raise InputError(f"`{name}_kwargs` is given without `{name}`.")
    return None if given is None else factory(name, given, kwargs)
