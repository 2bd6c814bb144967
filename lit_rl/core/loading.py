"""From a checkpoint to a model: its class, its arguments and its weights. None of that imports or runs saved code."""

import inspect
from collections.abc import Mapping
from typing import Any

from lit_rl.checkpoints.arguments import differ, plain, unavailable
from lit_rl.checkpoints.format import Checkpoint
from lit_rl.core.arguments import Kind, flags, keywords, parameters
from lit_rl.core.configurable import Configurable
from lit_rl.networks.sets.attention import Sizes
from lit_rl_datamodules import InputError
from lit_rl_datamodules.support.checkpoint_file import Source, check_format
from lit_rl_datamodules.support.names import find_imported, load_plugins, name_of
from lit_rl_datamodules.support.plain import supply_again

BUNDLED: dict[str, type] = {}
"""The algorithms that a checkpoint knows by a bare name. `lit_rl.algorithms` enters them."""


def saved_name(cls: type) -> str:
    return cls.__name__ if BUNDLED.get(cls.__name__) is cls else name_of(cls)


def _family(cls: type) -> type | None:
    """The nearest bundled algorithm. DDPG is built on TD3, but is another algorithm."""
    return next((base for base in cls.__mro__ if base in BUNDLED.values()), None)


def _other_algorithm(name: str, wanted: type) -> InputError:
    return InputError(f"The checkpoint holds a {name}, not a {wanted.__name__}. Use `lit_rl.load`.")


def saved_class(checkpoint: Checkpoint) -> Any:
    """The class that trained it, or None if that is not imported."""
    load_plugins()
    name = checkpoint.header["algorithm"]
    return BUNDLED.get(name) or find_imported(name, Configurable)


def class_to_load[M: Configurable](checkpoint: Checkpoint, wanted: type[M]) -> type[M]:
    """The saved class, or `wanted` if that is a subclass of it or the saved class is unknown."""
    name, saved = checkpoint.header["algorithm"], saved_class(checkpoint)
    if saved is None and inspect.isabstract(wanted):
        raise InputError(
            f"The checkpoint was trained with {name}, which is not imported, and a checkpoint never imports "
            "code. Import it first, or name it with --model."
        )
    if saved is None or issubclass(wanted, saved):
        return wanted
    if not issubclass(saved, wanted) or _family(wanted) not in (None, _family(saved)):
        raise _other_algorithm(name, wanted)
    found: type[M] = saved
    return found


def training_only(cls: type[Configurable]) -> set[str]:
    """The arguments without which a loaded model can still act."""
    return {name for name, each in cls.declared.items() if each.training_only or each.kind is Kind.SCHEDULE}


def of_kind(model: Configurable, kind: Kind) -> list[str]:
    return [name for name, each in model.declared.items() if each.kind is kind]


def rebuild[M: Configurable](wanted: type[M], source: Source, given: Mapping[str, Any], new_run: bool = False) -> M:
    """The model in a checkpoint, with the `given` arguments in place of the saved ones.

    A `new_run` may also change those that set only the first weights.
    """
    checkpoint = Checkpoint.read(source)
    cls = class_to_load(checkpoint, wanted)
    _migrate(checkpoint, cls)
    model, saved = _construct(cls, checkpoint, given), checkpoint.arguments
    if new_run:
        chosen = (given.keys() & model.arguments.keys()).difference(of_kind(model, Kind.WEIGHTS))
        checkpoint.arguments = saved | {name: model.arguments[name] for name in chosen}
        kept = {key: value for key, value in checkpoint.weights.items() if not key.startswith(cls.run_modules)}
        checkpoint.weights = kept | {k: v for k, v in model.state_dict().items() if k.startswith(cls.run_modules)}
    with model.setting_up():
        model.on_load_checkpoint(checkpoint.entries)
    model.load_state_dict(checkpoint.weights)
    for name in _changed(model, saved, Kind.FIRST_WEIGHTS):
        if not model.reinitialise(name):
            raise too_late(name)
    return model


def _former_defaults(cls: type[Configurable]) -> dict[str, Any]:
    return {name: each.former for name, each in cls.declared.items() if each.init and each.former is not None}


def _migrate(checkpoint: Checkpoint, cls: type[Configurable]) -> None:
    checkpoint.migrate(flags(parameters(cls)), _former_defaults(cls))


def _keep_former_defaults(model: Configurable, saved: Mapping[str, Any]) -> None:
    """A run that was saved under an earlier default goes on with it, unless the user gives a value."""
    record = model.argument_record
    for name, former in _former_defaults(type(model)).items():
        if saved[name] == former and name not in record.given and record.holds(name, model.declared[name].default):
            model.use_former(name, former)


def _construct[M: Configurable](cls: type[M], checkpoint: Checkpoint, given: Mapping[str, Any]) -> M:
    """Call `cls` with the saved arguments and those `given`. One that only training needs may be missing."""
    saved, header = checkpoint.arguments, checkpoint.header
    accepted = header["own_arguments"] if header["algorithm"] == saved_name(cls) else keywords(cls)
    names = [name for name in saved if name in accepted and name not in given]
    missing = unavailable(saved, names)
    if needed := [name for name in missing if name not in training_only(cls)]:
        raise supply_again(needed, saved, "model")
    restored = {name: saved[name] for name in names if name not in missing}
    inherited = {*restored, *(name for name, value in given.items() if plain(name, value) == saved.get(name))}
    model = cls.construct((), restored | dict(given), inherited)
    for name in missing:
        model.argument_record.missing[name] = saved[name]
        model.record_argument(name, saved[name])
    return model


def check_arguments(model: Configurable, checkpoint: Checkpoint) -> None:
    """Refuse arguments under which the saved weights would mean something else, or which the weights would override."""
    check_format(checkpoint.entries)
    _migrate(checkpoint, type(model))
    _keep_former_defaults(model, checkpoint.arguments)
    saved, algorithm = checkpoint.arguments, checkpoint.header["algorithm"]
    if algorithm in BUNDLED and BUNDLED[algorithm] is not _family(type(model)):
        raise _other_algorithm(algorithm, type(model))
    if changed := _changed(model, saved, Kind.WEIGHTS):
        name, new = changed[0], model.arguments[changed[0]]
        raise InputError(f"`{name}` is {new!r}, but the checkpoint's weights fit only {saved[name]!r}.")
    for name in _changed(model, saved, Kind.FIRST_WEIGHTS):
        keep_saved(model, name, saved[name])


def _changed(model: Configurable, saved: Mapping[str, Any], kind: Kind) -> list[str]:
    """The arguments of one kind that have an effect, and are known to differ from the `saved` ones."""

    def differs(name: str, old: Any, new: Any) -> bool:
        if name == "attention" and old != new and all(isinstance(value, dict | None) for value in (old, new)):
            return Sizes.of(old) != Sizes.of(new)  # None stands for known sizes, of which some change no weight's shape
        return differ(name, old, new)

    names = (name for name in of_kind(model, kind) if name in saved and name not in model.argument_record.unused)
    return [name for name in names if differs(name, saved[name], model.arguments.get(name))]


def keep_saved(model: Configurable, name: str, saved: Any) -> None:
    """For an argument that set the first weights: record the value that did, unless the user asks for another."""
    if name in model.argument_record.given:
        raise too_late(name)
    model.record_argument(name, saved)


def too_late(name: str) -> InputError:
    return InputError(
        f"`{name}` sets only the first weights, which the checkpoint's replace. Leave it out. `init_from` "
        "(--init_from) can start a new run with another `log_std_init` or `ent_coef`."
    )


def assign_again(model: Configurable, checkpoint: Checkpoint) -> None:
    """Repeat a stopped run's assignments on a model that has the arguments with which that run began."""
    for name, first in checkpoint.header["assigned"].items():
        if name in model.arguments and model.arguments[name] in (first, latest := checkpoint.arguments[name]):
            setattr(model, name, latest)
            model.argument_record.assigned_in_run[name] = first
