"""A model's arguments after its constructor: each is saved, and a change to one is used or refused."""

import copy
import inspect
from abc import ABCMeta
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import partial, wraps
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import torch
from lightning import LightningModule
from lightning.pytorch.utilities import AttributeDict
from torch import Tensor, nn, optim

from lit_rl.checkpoints.arguments import CODE, ArgumentRecord, plain
from lit_rl.core.advice import IN_PYTHON, instead_of
from lit_rl.core.arguments import Argument, Kind, flags, own_parameters, parameters
from lit_rl.runs.learner import Phase
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.support.annotations import settle_annotations
from lit_rl_datamodules.support.plain import UNSAVED, to_plain


class _Rule(NamedTuple):
    """How an attribute can be assigned."""

    check: Callable[[Any], Any]
    during_fit: bool
    is_saved: bool
    """False if a subclass computed or fixed the value, so that loading would bring back another."""


class _Hyperparameters(AttributeDict):
    """Lightning's `hparams`, whose changes go through `assign`."""

    def __init__(self, values: Mapping[str, Any], assign: Callable[[str, Any], None]) -> None:
        super().__init__(values)
        vars(self)["_assign"] = assign

    def __setitem__(self, name: str, value: Any) -> None:
        self._assign(name, value)

    update = MutableMapping.update  # unlike that of a dict, it calls `__setitem__`

    def __ior__(self, other: Any) -> Self:  # type: ignore[misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeDict, (dict(self),)  # a copy does not take the model along


class _RecordsCalls(ABCMeta):
    """Only a metaclass sees both what a subclass is called with and when the last of its constructors returns."""

    def __call__[T](cls: type[T], *args: Any, **kwargs: Any) -> T:
        return cls.construct(args, kwargs)  # type: ignore[attr-defined, no-any-return]

    @property
    def __signature__(cls: Any) -> inspect.Signature:
        return inspect.signature(cls.__init__.__get__(cls))


def _by_name(taken: Mapping[str, inspect.Parameter], args: Iterable[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of one call of a constructor."""
    positional = [name for name, each in taken.items() if each.kind != each.KEYWORD_ONLY]
    return dict(zip(positional, args, strict=False)) | dict(kwargs)


def _recording(constructor: Callable[..., None]) -> Callable[..., None]:
    """A subclass's constructor that saves its arguments also when a further subclass calls it."""

    @wraps(constructor)
    def recorded(model: Configurable, /, *args: Any, **kwargs: Any) -> None:
        taken = own_parameters(constructor)
        _record_call(model.argument_record, _by_name(taken, args, kwargs), taken)
        constructor(model, *args, **kwargs)

    return recorded


def _record_call(
    record: ArgumentRecord, given: Mapping[str, Any], taken: Mapping[str, inspect.Parameter | Argument]
) -> None:
    """Add what one constructor of the chain was `given`, and the defaults of the others that it has `taken`."""
    for name in given.keys() & flags(taken):
        if given[name] is not taken[name].default:
            checks.flag(name, given[name])
    defaults = {name: each.default for name, each in taken.items() if each.default is not inspect.Parameter.empty}
    # A subclass's own value for a name is the one to save, unless it is a default of None that it has replaced.
    replaced = {name for name in given.keys() - record.given if record.values.get(name) is None}
    values = defaults | dict(given)
    record.write(to_plain({n: v for n, v in values.items() if n in replaced or n not in record.values}, CODE))


class Configurable(LightningModule, metaclass=_RecordsCalls):
    """Saves the arguments of its subclasses' constructors, and keeps them true to what the model does."""

    declared: ClassVar[dict[str, Argument]] = {}
    run_modules: ClassVar[tuple[str, ...]] = ()
    """Submodules whose state belongs to a run, so that `init_from` leaves them as new."""
    argument_record: ArgumentRecord
    trainer_phase = Phase.IDLE
    _hparams: _Hyperparameters
    _sets_itself_up = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        settle_annotations(cls, LightningModule)
        if "__init__" in vars(cls):
            cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]

    @classmethod
    def construct(cls, args: tuple[Any, ...], kwargs: Mapping[str, Any], inherited: Collection[str] = ()) -> Self:
        """Call the constructor. The arguments named in `inherited` come from a checkpoint."""
        settle_annotations(cls, LightningModule)  # a decorator, such as `dataclass`, may have made the constructor
        if args and not any(each.kind != each.KEYWORD_ONLY for each in inspect.signature(cls).parameters.values()):
            raise TypeError(
                f"{cls.__name__} takes keywords alone, and no policy or environment. "
                f"Write `Trainer().fit({cls.__name__}(), EnvDataModule(env))`."
            )
        model, given = cls.__new__(cls), _by_name(parameters(cls), args, kwargs)
        own = own_parameters(cls.__init__)
        model.argument_record = ArgumentRecord(own | given, given, inherited)
        _record_call(model.argument_record, given, own)
        with model.setting_up():
            cls.__init__(model, *args, **kwargs)
        return model

    def __init__(self, **given: Any) -> None:
        super().__init__()
        record, taken = self.argument_record, {name: each for name, each in self.declared.items() if each.init}
        if unknown := given.keys() - taken.keys():
            name, advice = min(unknown), instead_of(min(unknown), taken, IN_PYTHON)
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}. {advice}".rstrip())
        _record_call(record, given, taken)
        self._rules: dict[str, _Rule] = {}
        self.default_sizes: dict[str, int] = {}
        """The sizes that the user left open, each with its value on a single rank."""
        self._hparams = _Hyperparameters(record.values, self._assign_hyperparameter)
        self.save_hyperparameters({})  # with nothing to save, this only tells Lightning to log `hparams`
        for name, each in self.declared.items():
            self._take(name, each, given.get(name, each.default))
        self.use_arguments()
        for name in self.declared:
            if inspect.isfunction(getattr(type(self), name, None)):  # the argument must not hide a subclass's method
                vars(self).pop(name, None)

    def _take(self, name: str, declared: Argument, value: Any) -> None:
        check = partial(declared.check, **declared.bounds)
        if declared.size:
            self.argument_record.sizes[name] = declared.size
        if declared.init and declared.kind in (Kind.LIVE, Kind.BETWEEN_RUNS):
            self._store(name, self.setting(name, value, check, during_fit=declared.kind is Kind.LIVE))
        else:
            vars(self)[declared.attribute] = check(name, value)

    # For subclasses

    def use_arguments(self) -> None:
        """Make what follows from the declared arguments, which are attributes by now."""

    def setting[T](self, name: str, value: Any, check: Callable[..., T], during_fit: bool = True, **bounds: Any) -> T:
        """Return `check(name, value, **bounds)`, and let users assign the argument `name` under the same check.

        Keep the result in the attribute `name`, and derive nothing from it in the constructor. Without `during_fit`,
        it can be assigned only between runs.
        """
        record, stray = self.argument_record, getattr(type(self), name, None)
        if isinstance(stray, Real) and stray != value and name not in record.given:
            raise InputError(
                f"The class attribute `{type(self).__name__}.{name}` has no effect. "
                f"Pass `{name}` to the parent's constructor."
            )
        is_saved = name in record.values and record.values[name] in (None, plain(name, value))
        self._rules[name] = _Rule(partial(check, name, **bounds), during_fit, is_saved)
        return check(name, value, **bounds)

    def use_setting(self, name: str, value: Any) -> None:
        """Put a checked value to use after an assignment."""
        self._store(name, value)

    def use_former(self, name: str, value: Any) -> None:
        """Take an argument's former default in place of the present one, before saved weights are loaded."""
        declared = self.declared[name]
        self.record_argument(name, value)
        self.use_setting(declared.attribute, declared.check(name, value, **declared.bounds))

    def share_size(self, name: str, ranks: float, least: int = 1) -> None:
        """Give this rank its part of a size that was left open. Rounding down never makes updates rarer."""
        if name in self.default_sizes:
            vars(self)[name] = max(least, int(self.default_sizes[name] / ranks))

    def refuse_unused(self, reasons: Mapping[str, str]) -> None:
        """Refuse each of these arguments, which have no effect, if the user moved it from its default."""
        record, known = self.argument_record, parameters(type(self))
        record.unused.update(reasons)
        for name in sorted(reasons.keys() & known.keys() & record.given - record.inherited):
            if not record.holds(name, known[name].default):
                raise InputError(f"`{name}` has no effect {reasons[name]}. Leave it out.")

    def reinitialise(self, name: str) -> bool:
        """Apply a changed argument of the kind `FIRST_WEIGHTS` to loaded weights. Return whether that is possible."""
        return False

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """For code that runs again after loading. What it assigns is used, and the saved arguments stay as they are."""
        before, self._sets_itself_up = self._sets_itself_up, True
        try:
            yield
        finally:
            self._sets_itself_up = before

    # Assignment

    @property
    def arguments(self) -> dict[str, Any]:
        """The constructors' arguments as a checkpoint holds them."""
        return self.argument_record.values

    def __setattr__(self, name: str, value: Any) -> None:
        rules = vars(self).get("_rules")
        is_argument = rules is not None and (name in rules or name in self.arguments or name in self.declared)
        if not is_argument or self._is_own_attribute(name, value):
            super().__setattr__(name, value)
            if isinstance(value, nn.Module) and inspect.isfunction(getattr(type(self), name, None)):
                vars(self)[name] = value  # or a method of ours, such as `agent`, would hide a subclass's network
        elif self._sets_itself_up:
            self.use_setting(name, self._rules[name].check(value))
        else:
            self._assign(name, value)

    def _is_own_attribute(self, name: str, value: Any) -> bool:
        """Whether a subclass keeps something of its own under an argument's name, such as a part or a run's state.

        While the model is idle, a change to a plain attribute would make the saved argument untrue from the start.
        """
        at_work = self._sets_itself_up or self.trainer_phase is not Phase.IDLE
        if at_work and isinstance(value, Tensor | nn.Module | optim.Optimizer):
            return self._sets_itself_up or name not in self._rules
        if name in self._rules or name in self.declared:
            return self._sets_itself_up and name not in self._rules
        return at_work or (name not in vars(self) and hasattr(self, name))  # a property, buffer, parameter or module

    def _assign(self, name: str, value: Any) -> None:
        record, rule, cls = self.argument_record, self._rules.get(name), type(self).__name__
        if rule is None:
            raise self._not_assignable(name)
        if self.trainer_phase is Phase.TRAINING and not rule.during_fit:
            raise InputError(f"`{name}` cannot change during `fit`. Assign it before, or between two runs.")
        checked, in_fit = rule.check(value), self.trainer_phase in (Phase.STARTING, Phase.TRAINING)
        if rule.is_saved and (name in record.own or self._can_be_made_with(name, value)):
            if in_fit and plain(name, value) == UNSAVED:
                raise InputError(f"During `fit`, `{name}` takes only what a checkpoint can hold, not {value!r}.")
            if in_fit:
                record.assigned_in_run.setdefault(name, record.values[name])
            record.given.add(name)
            record.missing.pop(name, None)
            self.record_argument(name, plain(name, value))
        elif not in_fit and name not in record.values:
            raise InputError(f"`{name}` follows from other arguments of {cls}, and cannot be assigned. Give it those.")
        elif not in_fit:  # in a run, a value that the subclass decides on is its state
            raise self._not_assignable(name)
        self.use_setting(name, checked)

    def _can_be_made_with(self, name: str, value: Any) -> bool:
        """Whether loading could hand this argument of a parent to the subclass, which may fix it instead."""
        record = self.argument_record
        own = {key: item for key, item in record.values.items() if key in record.own and item != UNSAVED}
        try:
            with torch.random.fork_rng(devices=[]):
                self.construct((), own | {name: value}, inherited=own)
        except TypeError:
            self._rules[name] = self._rules[name]._replace(is_saved=False)
            return False
        record.own.append(name)
        return True

    def _not_assignable(self, name: str) -> InputError:
        cls = type(self).__name__
        return InputError(
            f"`{name}` cannot be assigned once the model exists. Pass it to the constructor, as in "
            f"`{cls}({name}=...)`, or for trained weights to `lit_rl.load` or `{cls}.init_from`."
            + ("" if name in self.declared else " A subclass can allow it with `self.setting` or `self.add_schedule`.")
        )

    def _store(self, name: str, value: Any) -> None:
        self.default_sizes.pop(name, None)
        if value is None and name in self.argument_record.sizes:
            value = self.default_sizes[name] = self.argument_record.sizes[name]
        vars(self)[name] = value

    def record_argument(self, name: str, saved: Any) -> None:
        """Change what is saved and logged for an argument."""
        self.argument_record.write({name: saved})
        dict.__setitem__(self._hparams, name, saved)

    # Lightning's view

    def _assign_hyperparameter(self, name: str, value: Any) -> None:
        if self._sets_itself_up or name not in self.arguments:  # as from a subclass's `save_hyperparameters`
            dict.__setitem__(self._hparams, name, value)
        elif not self.argument_record.holds(name, value):
            self._assign(name, value)

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers show."""
        return copy.deepcopy(self._hparams)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hparams = _Hyperparameters(self._hparams, self._assign_hyperparameter)
