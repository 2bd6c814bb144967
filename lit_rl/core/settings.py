"""A model's arguments after its constructor: each is saved, and a change to one is used or refused."""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Self

import torch
from lightning import LightningModule
from lightning.pytorch.utilities import AttributeDict
from torch import Tensor, nn

from lit_rl.core.arguments import CODE, Call, is_own_code, parameters, running_constructors, settle_annotations, spelt
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.support.plain import UNSAVED, to_plain


class Setting(NamedTuple):
    """How an argument can be assigned."""

    check: Callable[[Any], Any]
    during_fit: bool
    is_argument: bool
    """False if a subclass computed the value, so that the saved argument would bring back another."""
    default_size: int | None = None
    """What None stands for."""


class Hyperparameters(AttributeDict):
    """Lightning's `hparams`, whose changes go through `assign`."""

    def __init__(self, values: Mapping[str, Any], assign: Callable[[str, Any], None]) -> None:
        super().__init__(values)
        vars(self)["_assign"] = assign

    def __setitem__(self, name: str, value: Any) -> None:
        self._assign(name, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeDict, (dict(self),)  # a copy does not take the model along


class Configurable(LightningModule):
    """Saves the arguments of its subclasses' constructors, and keeps them true to what the model does."""

    _call: tuple[tuple[Any, ...], dict[str, Any]]
    inherited: Collection[str] = ()
    """The arguments that came from a checkpoint, and not from the user."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        settle_annotations(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        vars(model)["_call"] = args, kwargs  # before a constructor can change or pop any
        return model

    def __init__(self, leave_out: Collection[str] = ()) -> None:
        super().__init__()
        settle_annotations(type(self))  # a decorator, such as `dataclass`, may have made the constructor since
        call = Call.of(self, *vars(self).pop("_call"))
        values = {name: value for name, value in call.values.items() if name not in (*leave_out, "leave_out")}
        for name, parameter in parameters(type(self)).items():
            if parameter.annotation in (bool, "bool") and values.get(name, parameter.default) is not parameter.default:
                checks.flag(name, values[name])
        self.settings: dict[str, Setting] = {}
        self.default_sizes: dict[str, int] = {}
        """The sizes that the user left open, each with its value on a single rank."""
        self.own_arguments = call.own
        """The arguments that the class's own constructor takes. It may fix its parent's others."""
        self.given_arguments = call.given
        """Those that were not left to their defaults."""
        self.unused_arguments: set[str] = set()
        """Those that have no effect beside the others."""
        self.missing_arguments: dict[str, Any] = {}
        """Those that training needs and that a checkpoint could not provide, with what it holds for them."""
        self.assigned_in_run: dict[str, Any] = {}
        """For each argument that was assigned during the latest run, the value with which that began."""
        self.arguments = to_plain(values, CODE)
        """The constructors' arguments as a checkpoint holds them."""
        self._recorded = copy.deepcopy(self.arguments)
        self._shown = Hyperparameters(self.arguments, self._assign_hyperparameter)
        super().save_hyperparameters({})  # which only tells Lightning to log `hparams`

    @classmethod
    def with_inherited(cls, inherited: Collection[str], arguments: Mapping[str, Any]) -> Self:
        """Call the constructor with `arguments`, of which those named in `inherited` come from a checkpoint."""
        model = cls.__new__(cls, **arguments)
        vars(model)["inherited"] = set(inherited)
        cls.__init__(model, **arguments)
        return model

    # For constructors

    def setting[T](self, name: str, value: Any, check: Callable[..., T], during_fit: bool = True, **bounds: Any) -> T:
        """Return `check(name, value, **bounds)`, and let users assign the argument `name` under the same check.

        Keep the result in the attribute `name`, and derive nothing from it in the constructor. Without `during_fit`,
        it can be assigned only between runs.
        """
        stray = getattr(type(self), name, None)
        if isinstance(stray, Real) and stray != value and name not in self.given_arguments:
            raise InputError(
                f"The class attribute `{type(self).__name__}.{name}` has no effect. "
                f"Pass `{name}` to the parent's constructor."
            )
        is_argument = name in self.arguments and self.arguments[name] in (None, to_plain({name: value}, CODE)[name])
        self.settings[name] = Setting(partial(check, name, **bounds), during_fit, is_argument)
        return check(name, value, **bounds)

    def size_setting(self, name: str, value: Any, default: int, during_fit: bool = False, **bounds: Any) -> None:
        """The same for a size, where None stands for `default` on a single rank and for as much over several.

        It sets the attribute itself.
        """
        size = self.setting(name, value, checks.optional_count, during_fit, **bounds)
        self.settings[name] = self.settings[name]._replace(default_size=default)
        self.use_setting(name, size)

    def share_size(self, name: str, ranks: float, least: int = 1) -> None:
        """Give this rank its part of a size that was left open. Rounding down never makes updates rarer."""
        if name in self.default_sizes:
            vars(self)[name] = max(least, int(self.default_sizes[name] / ranks))

    def refuse_unused(self, reasons: Mapping[str, str]) -> None:
        """Refuse each of these arguments, which have no effect, if the user moved it from its default."""
        self.unused_arguments.update(reasons)
        declared = parameters(type(self))
        for name in sorted(reasons.keys() & self.given_arguments - set(self.inherited)):
            if name in declared and not _same(name, self.arguments[name], declared[name].default):
                raise InputError(f"`{name}` has no effect {reasons[name]}. Leave it out.")

    # Assignment

    @property
    def is_fitting(self) -> bool:
        return False

    @property
    def is_starting(self) -> bool:
        """Whether `fit` is still making the parts that read the settings."""
        return False

    def __setattr__(self, name: str, value: Any) -> None:
        known = vars(self)
        if "_shown" not in known or not (name in known["arguments"] or name in known["settings"]):
            super().__setattr__(name, value)
        elif name not in self.settings:
            if not (self._is_state(name) or is_own_code(self) or running_constructors(self)):
                raise self._fixed(name)
            super().__setattr__(name, value)
        elif not is_own_code(self):
            self._assign(name, value)
        elif isinstance(value, Tensor | nn.Module):
            super().__setattr__(name, value)  # a subclass may use the name for a part of its own
        elif self.is_starting or running_constructors(self):  # which the subclass will do again after loading
            self.use_setting(name, self.settings[name].check(value))
        elif self.settings[name].is_argument and name in self.own_arguments:
            self._assign(name, value)
        else:
            self.use_setting(name, self._checked(name, value))

    def _is_state(self, name: str) -> bool:
        """Whether a subclass keeps something of its own under an argument's name, which others may change.

        A plain attribute counts only during a run. Before it, the saved argument would be untrue from the start.
        """
        if self._is_built_in(name):
            return False
        if name in vars(self):
            return self.is_fitting
        return hasattr(self, name)  # a property, buffer, parameter or module

    def _is_built_in(self, name: str) -> bool:
        return any(name in parameters(cls) for cls in type(self).__mro__ if cls.__module__.startswith("lit_rl."))

    def _fixed(self, name: str) -> InputError:
        cls = type(self).__name__
        return InputError(
            f"`{name}` cannot be assigned once the model exists. Pass it to the constructor, as in "
            f"`{cls}({name}=...)`, or for trained weights to `lit_rl.load` or `{cls}.init_from`."
            + (
                ""
                if self._is_built_in(name)
                else " A subclass can allow it with `self.setting` or `self.add_schedule`."
            )
        )

    def _checked(self, name: str, value: Any) -> Any:
        if self.is_fitting and not self.settings[name].during_fit:
            raise InputError(f"`{name}` cannot change during `fit`. Assign it before, or between two runs.")
        return self.settings[name].check(value)

    def use_setting(self, name: str, value: Any) -> None:
        """Put a checked value to use."""
        self.default_sizes.pop(name, None)
        if value is None and (default := self.settings[name].default_size):
            value = self.default_sizes[name] = default
        vars(self)[name] = value

    def _assign(self, name: str, value: Any) -> None:
        setting, plain, cls = self.settings.get(name), to_plain({name: value}, CODE)[name], type(self).__name__
        if setting and name not in self.arguments:
            raise InputError(f"`{name}` follows from other arguments of {cls}, and cannot be assigned. Give it those.")
        if not (setting and setting.is_argument):
            raise self._fixed(name)
        checked = self._checked(name, value)
        if self.is_fitting and plain == UNSAVED:
            raise InputError(f"During `fit`, `{name}` takes only what a checkpoint can hold, not {value!r}.")
        if name not in self.own_arguments:
            self._pass_on(name, value)
        if self.is_fitting:
            self.assigned_in_run.setdefault(name, self.arguments[name])
        self.given_arguments.add(name)
        self.missing_arguments.pop(name, None)
        self.record_argument(name, plain)
        self.use_setting(name, checked)

    def _pass_on(self, name: str, value: Any) -> None:
        """Make sure that loading can hand a parent's argument to the subclass, which may fix it instead."""
        own = {key: self.arguments[key] for key in self.own_arguments if key in self.arguments}
        try:
            with torch.random.fork_rng(devices=[]):
                self.with_inherited(own, {key: item for key, item in own.items() if item != UNSAVED} | {name: value})
        except TypeError as error:
            raise InputError(
                f"`{name}` cannot be assigned, because {type(self).__name__} could not be made with it again "
                f"({error}). Pass it in through its constructor."
            ) from error
        self.own_arguments.append(name)

    def record_argument(self, name: str, plain: Any) -> None:
        """Change what is saved and logged for an argument."""
        self.check_record()
        self.arguments[name] = plain
        dict.__setitem__(self._shown, name, plain)
        self._recorded = copy.deepcopy(self.arguments)

    def check_record(self) -> None:
        """Refuse a change that no assignment could see, such as one inside a dict of `hparams`."""
        if self.arguments != self._recorded and repr(self.arguments) != repr(self._recorded):  # NaN equals nothing
            raise InputError(
                "An argument was changed in place, inside `hparams` or `arguments`, where that has no effect. "
                "Assign a whole new value, or pass it to the constructor."
            )

    # Lightning's view

    @property
    def hparams(self) -> AttributeDict:
        """The arguments in use. Assigning to one is assigning to the model's attribute."""
        return self._shown

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers show."""
        return copy.deepcopy(self._shown)

    def save_hyperparameters(self, *args: Any, ignore: Any = None, frame: Any = None, logger: bool = True) -> None:
        """The arguments are saved in any case. This puts the objects themselves, or a dict's entries, in `hparams`."""
        super().save_hyperparameters({}, logger=logger)
        values = Call.in_progress(self)
        chosen = {} if args else values
        for entry in args:
            if isinstance(entry, str):
                chosen[entry] = values[entry]
            else:
                chosen |= entry if isinstance(entry, Mapping) else vars(entry)
        dict.update(self._shown, chosen)
        for name in [ignore] if isinstance(ignore, str) else ignore or ():
            self._shown.pop(name, None)

    def _assign_hyperparameter(self, name: str, value: Any) -> None:
        is_own = name not in self.settings and is_own_code(self)
        if is_own or name not in self.arguments:
            dict.__setitem__(self._shown, name, value)
        elif not _same(name, self.arguments[name], value):
            self._assign(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).pop("_call", None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._shown = Hyperparameters(self._shown, self._assign_hyperparameter)


def _same(name: str, saved: Any, value: Any) -> bool:
    """Whether `value` is known to be what was saved for the argument `name`."""
    return saved != UNSAVED and bool(spelt(name, saved) == spelt(name, to_plain({name: value}, CODE)[name]))
