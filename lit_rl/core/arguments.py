"""How an algorithm declares its arguments: each once, with its type, default, check and description.

    @takes_arguments
    class Mine(OffPolicy):
        kappa: float = argument(default=1.0, check=checks.number, kind=Kind.LIVE)
        '''The description.'''
        batch_size: Size = argument(default=32)  # another default for an inherited one

As with a dataclass, type checkers and editors derive the constructor from these lines.
"""

import annotationlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, dataclass_transform, get_args, get_origin

from docstring_parser.attrdoc import AttributeDocstrings

from lit_rl_datamodules.checks import Count


class Kind(Enum):
    """When an argument may get another value."""

    SCHEDULE = auto()
    """At any time. Unless it is None, it is a schedule, whose present value is in `model.scheduled`."""
    LIVE = auto()
    """At any time, also from a callback."""
    BETWEEN_RUNS = auto()
    ON_LOADING = auto()
    """Only in the constructor, `load` or `init_from`."""
    FIRST_WEIGHTS = auto()
    """It sets only the first weights, so only `init_from` can change it, by way of `reinitialise`."""
    WEIGHTS = auto()
    """Never: the weights would mean something else."""


class Converted[Given, Used]:
    """The annotation of an argument that takes `Given`, and whose check turns that into the attribute's `Used`."""

    if TYPE_CHECKING:

        def __get__(self, model: object, owner: type) -> Used: ...

        def __set__(self, model: object, value: Given) -> None: ...


Size = Converted[Count, int]
OptionalSize = Converted[Count | None, int | None]
SharedSize = Converted[Count | None, int]
"""None stands for the argument's `size` on a single rank, and for as much over several."""


def _unchecked(name: str, value: Any) -> Any:
    return value  # A lambda would keep a model from being pickled, as `ddp_spawn` does.


@dataclass(frozen=True)
class Argument:
    """One declaration. These are also the keywords of `argument`."""

    attribute: str
    """Where the checked value is kept. That is the argument's own name, unless it has an `alias`."""
    annotation: Any
    description: str = ""
    default: Any = None
    former: Any = None
    """The default with which a released version saved its runs, if that was another. Those runs keep it."""
    check: Callable[..., Any] = _unchecked
    """`check(name, value, **bounds)` returns the value to use, or raises an `InputError`."""
    bounds: Mapping[str, float] = field(default_factory=dict)
    kind: Kind = Kind.ON_LOADING
    training_only: bool = False
    """Whether a loaded model can act without it, as it can without any schedule."""
    size: int | None = None
    alias: str | None = None
    """The argument's name, where an attribute of that name would hide a method, ours or a subclass's."""
    init: bool = True
    """False takes an inherited argument out of the constructor. It then always has its default."""


class _Declaration(dict[str, Any]):
    """The fields of an `Argument` that one class sets."""


def argument(**fields: Any) -> Any:
    """Declare an argument, or change some fields of an inherited one. `low` and `high` are its `bounds`."""
    bounds = {key: fields.pop(key) for key in ("low", "high") if key in fields}
    return _Declaration(fields | ({"bounds": bounds} if bounds else {}))


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(argument,))
def takes_arguments[C: type[Any]](cls: C) -> C:
    """Give a class the constructor and the `Args` that follow from its declarations and its parents'."""
    annotations, docs = annotationlib.get_annotations(cls, eval_str=True), AttributeDocstrings().get_attr_docs(cls)
    cls.declarations = {name: value for name, value in vars(cls).items() if isinstance(value, _Declaration)}
    for name, declaration in cls.declarations.items():
        delattr(cls, name)
        kind: Any = annotations[name]
        declaration.update(attribute=name, annotation=get_args(kind)[0] if get_origin(kind) in (Converted,) else kind)
        declaration.update({"description": " ".join(docs[name][0].split())} if name in docs else {})
    merged: dict[str, dict[str, Any]] = {}
    for owner in reversed(cls.__mro__):
        for name, declaration in vars(owner).get("declarations", {}).items():
            merged[name] = merged.get(name, {}) | declaration
    cls.declared = {fields.get("alias", name): Argument(**fields) for name, fields in merged.items()}
    taken = {name: each for name, each in cls.declared.items() if each.init}
    cls.__init__ = _constructor(cls, taken)
    lines = "".join(f"\n    {name}: {each.description}" for name, each in taken.items())
    cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n\nArgs:{lines}"
    return cls


def _constructor(cls: type[Any], taken: Mapping[str, Argument]) -> Any:
    def __init__(self: Any, **given: Any) -> None:
        super(cls, self).__init__(**given)

    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.annotation)
        for name, each in taken.items()
    ]
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    vars(__init__)["__signature__"] = inspect.Signature([own, *keywords])
    __init__.__annotations__ = {name: each.annotation for name, each in taken.items()}
    __init__.__module__, __init__.__qualname__ = cls.__module__, f"{cls.__qualname__}.__init__"
    return __init__


def own_parameters(constructor: Callable[..., None]) -> dict[str, inspect.Parameter]:
    """The named parameters of one constructor, without `self`."""
    listed = [*inspect.signature(constructor).parameters.values()][1:]
    return {each.name: each for each in listed if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The named parameters of a class's constructor, with those that it passes up through `**kwargs`."""
    found: dict[str, inspect.Parameter] = {}
    for constructor in (vars(owner)["__init__"] for owner in cls.__mro__ if "__init__" in vars(owner)):
        found |= {name: each for name, each in own_parameters(constructor).items() if name not in found}
        if all(each.kind != each.VAR_KEYWORD for each in inspect.signature(constructor).parameters.values()):
            break
    return found


def keywords(cls: type) -> set[str]:
    return set(parameters(cls))


def flags(among: Mapping[str, inspect.Parameter | Argument]) -> list[str]:
    """The names of those that are True or False."""
    return [name for name, each in among.items() if each.annotation in (bool, "bool")]
