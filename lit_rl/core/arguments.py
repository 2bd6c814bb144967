"""The arguments of algorithms: which ones were given, and which name code."""

import annotationlib
import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType, ModuleType
from typing import Any, NamedTuple, Self

from lightning import LightningModule
from torch import nn, optim

from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.names import find_imported, import_named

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

_COLLECTING = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_ASSIGNING = ("is_own_code", "__setattr__", "__setitem__", "_assign_hyperparameter")
"""The functions between an assignment and `is_own_code`."""


def settle_annotations(cls: type) -> None:
    """Turn its methods' annotations into text where they name what only a type checker imports.

    Lightning reads the signatures of hooks, and the command line's parser those of constructors. Both can take text.
    """
    owners = [owner for owner in cls.__mro__ if owner not in LightningModule.__mro__]
    methods = [value for owner in owners for value in vars(owner).values() if inspect.isfunction(value)]
    for method in (*methods, *map(inspect.unwrap, methods)):
        try:
            annotationlib.get_annotations(method)
        except NameError:
            method.__annotations__ = annotationlib.get_annotations(method, format=annotationlib.Format.STRING)


def parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The named parameters of a constructor, with those that it passes up through `**kwargs`."""
    found: dict[str, inspect.Parameter] = {}
    for owner in cls.__mro__:
        if "__init__" in vars(owner):
            own = [*inspect.signature(vars(owner)["__init__"]).parameters.values()][1:]
            found |= {each.name: each for each in own if each.kind not in _COLLECTING and each.name not in found}
            if all(each.kind != each.VAR_KEYWORD for each in own):
                break
    return found


def keywords(cls: type) -> set[str]:
    return set(parameters(cls))


class Call(NamedTuple):
    """The arguments of an object's constructors."""

    values: dict[str, Any]
    """Of the whole chain of constructors. Where several have a name, the outermost counts."""
    own: list[str]
    """The names with which the outermost one can be called again."""
    given: set[str]
    """Those of them that the caller passed."""

    @classmethod
    def of(cls, instance: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Self:
        """During the construction of `instance`, whose class was called with `args` and `kwargs`."""
        declared = parameters(type(instance))
        positional = [name for name, each in declared.items() if each.kind != each.KEYWORD_ONLY]
        given = dict(zip(positional, args, strict=False)) | dict(kwargs)
        own = [name for name in inspect.signature(type(instance).__init__).parameters if name in declared]
        # A constructor may have changed its variables by now, and would do so again on loading.
        defaults = {name: declared[name].default for name in own if declared[name].default is not None}
        defaults = {name: value for name, value in defaults.items() if value is not inspect.Parameter.empty}
        return cls(cls.in_progress(instance) | defaults | given, [*dict.fromkeys([*own, *given])], set(given))

    @staticmethod
    def in_progress(instance: object) -> dict[str, Any]:
        """The present values of the parameters of the constructors that are running."""
        values: dict[str, Any] = {}
        for frame in running_constructors(instance):
            call = inspect.getargvalues(frame)
            values |= {name: call.locals[name] for name in call.args[1:] if name in call.locals}
            values |= call.locals.get(call.keywords or "", {})
        return values


def running_constructors(instance: object) -> list[FrameType]:
    """Their frames, innermost first."""
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__" and _receiver(frame) is instance:
            frames.append(frame)
    return frames


def is_own_code(instance: object) -> bool:
    """Whether the assignment that is under way comes from a method of `instance`."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in _ASSIGNING:
        frame = frame.f_back
    return frame is not None and _receiver(frame) is instance


def _receiver(frame: FrameType) -> object:
    """The `self` of a method's frame."""
    code = frame.f_code
    is_method = code.co_argcount and code.co_qualname.split(".")[-2:-1] not in ([], ["<locals>"])
    return frame.f_locals.get(code.co_varnames[0]) if is_method else None


def spelt(name: str, value: Any) -> Any:
    """Equal for the several spellings of one class or list."""
    if name in CODE:
        return find_imported(value, *CODE[name]) or value
    if isinstance(value, dict):
        return {key: spelt(name, item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple) else value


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
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"`{name}_kwargs` must be a dict of keywords, not {kwargs!r}.")
    return partial(found, **(kwargs or {}))


def optional_factory(name: str, given: Code | None, kwargs: Mapping[str, Any] | None) -> partial[Any] | None:
    if given is None and kwargs:
        raise InputError(f"`{name}_kwargs` is given without `{name}`.")
    return None if given is None else factory(name, given, kwargs)
