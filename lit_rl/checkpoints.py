"""Our part of a checkpoint: what goes in, and how it is checked on the way out."""

import inspect
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from lightning.pytorch.utilities import rank_zero_info

from lit_rl.arguments import CODE
from lit_rl_datamodules import InputError
from lit_rl_datamodules.files import FORMAT, KEY
from lit_rl_datamodules.names import find_imported, load_plugins, name_of
from lit_rl_datamodules.plain import UNSAVED, supply_again

if TYPE_CHECKING:
    from lit_rl.algorithm import Algorithm

A = TypeVar("A", bound="Algorithm")


def header(model: "Algorithm") -> dict[str, Any]:
    """The entry `KEY`. The spaces and the step count are in the state dict, which travels further."""
    cls, trainer, seed = type(model), model.trainer, os.environ.get("PL_GLOBAL_SEED")
    return {
        "format": FORMAT,
        "algorithm": cls.__name__ if getattr(sys.modules["lit_rl"], cls.__name__, None) is cls else name_of(cls),
        "data": dict(model.task.hparams),
        "seed": None if seed is None else int(seed),
        "precision": str(trainer.precision),
        "devices": trainer.num_devices,
        "num_nodes": trainer.num_nodes,
        "threads": torch.get_num_threads(),
        "compiled": model.compiled,
    }


def algorithm_class(checkpoint: Mapping[str, Any], wanted: type[A], base: type) -> type[A]:
    """The class to load as. An unknown class gives way to `wanted`, unless that is the abstract `base`."""
    load_plugins()
    name = checkpoint[KEY]["algorithm"]
    saved = find_imported(name, base, sys.modules["lit_rl"])
    if saved is None and wanted is base:
        raise InputError(
            f"The checkpoint was trained with {name}, which is not imported, and a checkpoint never imports "
            "code. Import it first, or name it with --model."
        )
    if saved is None or issubclass(wanted, saved):
        return wanted
    if not issubclass(saved, wanted):
        raise InputError(f"The checkpoint holds a {name}, not a {wanted.__name__}. Use `lit_rl.load`.")
    return saved


def construct(cls: type[A], checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> A:
    """Call `cls` with the saved arguments and those `given`. One that only training needs may be missing."""
    saved = checkpoint[cls.CHECKPOINT_HYPER_PARAMS_KEY]
    accepted = _accepted(cls)
    restored = {name: value for name, value in saved.items() if name not in given and name in accepted}
    missing = [name for name, value in restored.items() if value == UNSAVED]
    for name, (base, library) in CODE.items():
        if restored.get(name) not in (None, UNSAVED) and not find_imported(restored[name], base, library):
            missing.append(name)
    if needed := [name for name in missing if name not in cls.training_arguments]:
        raise supply_again(needed, saved, "model")
    model = cls(**{name: value for name, value in restored.items() if name not in missing}, **given)
    model.missing_arguments = {name: saved[name] for name in missing}
    model.hparams.update(model.missing_arguments)
    return model


def check_arguments(model: "Algorithm", checkpoint: Mapping[str, Any]) -> None:
    """Refuse arguments under which the saved weights would mean something else."""
    saved = checkpoint[model.CHECKPOINT_HYPER_PARAMS_KEY]
    for name in model.fixed_arguments:
        old, new = saved.get(name, UNSAVED), model.hparams.get(name, UNSAVED)
        if UNSAVED not in (old, new) and _comparable(name, old) != _comparable(name, new):
            raise InputError(f"`{name}` is {new!r}, but the checkpoint's weights fit only {old!r}.")


def prepare_resume(model: "Algorithm", checkpoint: Mapping[str, Any]) -> None:
    """Refuse to continue a run from weights alone, on another environment or with another optimiser."""
    advice = "Start a new run from its weights with --init_from, or `init_from` in Python."
    if "optimizer_states" not in checkpoint:
        raise InputError(f"The checkpoint holds only weights, so its run cannot continue. {advice}")
    saved = checkpoint[model.CHECKPOINT_HYPER_PARAMS_KEY]
    pairs = {
        "env": (checkpoint[KEY]["data"]["env"], model.task.hparams["env"]),
        "optimizer": (saved.get("optimizer"), model.hparams.get("optimizer")),
    }
    for name, (old, new) in pairs.items():
        if UNSAVED not in (old, new) and _comparable(name, old) != _comparable(name, new):
            raise InputError(f"`{name}` is {new!r}, but the checkpoint's run used {old!r}. {advice}")
    if saved["total_timesteps"] != model.total_timesteps:
        rank_zero_info(
            f"The run now ends at {model.total_timesteps:,} steps, not {int(saved['total_timesteps']):,}. "
            "Its schedules are read against the new total."
        )


def _comparable(name: str, value: Any) -> Any:
    """Equal for the several spellings of one class, id or list."""
    if isinstance(value, str):
        found = find_imported(value, *CODE[name]) if name in CODE else None
        return found or value.rpartition(":")[2]
    if isinstance(value, dict):
        return {key: _comparable(name, item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple) else value


def _accepted(cls: type) -> set[str]:
    """The keywords of a constructor, with those that it passes up through `**kwargs`."""
    names: set[str] = set()
    for owner in cls.__mro__:
        if "__init__" in vars(owner):
            parameters = inspect.signature(vars(owner)["__init__"]).parameters
            names.update(parameters)
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return names
