"""Our part of a checkpoint: what goes in, and how it is checked on the way out."""

import copy
import os
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rl.arguments import CODE, keywords
from lit_rl_datamodules import InputError
from lit_rl_datamodules.factory import different_tasks
from lit_rl_datamodules.files import DATA_KEY, FORMAT, KEY, MODEL_KEY
from lit_rl_datamodules.names import find_imported, load_plugins, name_of
from lit_rl_datamodules.packing import pack, unpack
from lit_rl_datamodules.plain import UNSAVED, supply_again, to_plain

if TYPE_CHECKING:
    from lit_rl.algorithm import Algorithm


def entries(model: Algorithm, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What to put in a checkpoint. The spaces and the step count are in the state dict, which travels further."""
    # A subclass's own `save_hyperparameters` brings back objects that a safe load would refuse.
    plain = {
        key: to_plain(checkpoint.get(key, {}), ()) | arguments
        for key, arguments in ((MODEL_KEY, model.arguments), (DATA_KEY, model.task.arguments))
    }
    if "callbacks" in checkpoint:
        plain["callbacks"] = _packed_callbacks(checkpoint["callbacks"])
    return plain | {KEY: _header(model)}


def _packed_callbacks(states: Mapping[str, Any]) -> dict[str, Any]:
    """One NumPy number in a callback's state would otherwise keep the whole file from loading."""
    packed = {}
    for name, state in states.items():
        try:
            packed[name] = pack(state)
        except TypeError as error:
            rank_zero_warn(f"The state of {name} is left out of checkpoints, because {error}.")
    return packed


def _class_name(cls: type) -> str:
    return cls.__name__ if getattr(import_module("lit_rl.algorithms"), cls.__name__, None) is cls else name_of(cls)


def _header(model: Algorithm) -> dict[str, Any]:
    cls, trainer, seed = type(model), model.trainer, os.environ.get("PL_GLOBAL_SEED")
    return {
        "format": FORMAT,
        "algorithm": _class_name(cls),
        "own_arguments": model.own_arguments,
        "task": model.task.factory.identity,
        "seed": None if seed is None else int(seed),
        "precision": str(trainer.precision),
        "accelerator": trainer.strategy.root_device.type,
        "devices": trainer.num_devices,
        "num_nodes": trainer.num_nodes,
        "threads": model.threads,
        "compiled": model.compiled,
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1},
    }


def algorithm_class[A: Algorithm](checkpoint: Mapping[str, Any], wanted: type[A], base: type) -> type[A]:
    """The class to load as. An unknown class gives way to `wanted`, unless that is the abstract `base`."""
    load_plugins()
    name = checkpoint[KEY]["algorithm"]
    saved = find_imported(name, base, import_module("lit_rl.algorithms"))
    if saved is None and wanted is base:
        raise InputError(
            f"The checkpoint was trained with {name}, which is not imported, and a checkpoint never imports "
            "code. Import it first, or name it with --model."
        )
    if saved is None or issubclass(wanted, saved):
        return wanted
    if not issubclass(saved, wanted) or _family(wanted) not in (base.__name__, _family(saved)):
        raise InputError(f"The checkpoint holds a {name}, not a {wanted.__name__}. Use `lit_rl.load`.")
    return saved


def rebuild[A: Algorithm](
    wanted: type[A], base: type, checkpoint: dict[str, Any], given: Mapping[str, Any], fresh: bool = False
) -> A:
    """The model in a checkpoint. With `fresh`, its `run_state` is left as new."""
    model = _construct(algorithm_class(checkpoint, wanted, base), checkpoint, given)
    model.on_load_checkpoint(checkpoint)
    state = checkpoint["state_dict"]
    if fresh:
        kept = {key: value for key, value in state.items() if not key.startswith(model.run_state)}
        state = kept | {key: value for key, value in model.state_dict().items() if key.startswith(model.run_state)}
    model.load_state_dict(state)
    return model


def _construct[A: Algorithm](cls: type[A], checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> A:
    """Call `cls` with the saved arguments and those `given`. One that only training needs may be missing."""
    saved = checkpoint[MODEL_KEY]
    header = checkpoint[KEY]
    accepted = header["own_arguments"] if header["algorithm"] == _class_name(cls) else keywords(cls)
    restored = {name: value for name, value in saved.items() if name not in given and name in accepted}
    missing = [name for name, value in restored.items() if value == UNSAVED]
    for name, (base, library) in CODE.items():
        if restored.get(name) not in (None, UNSAVED) and not find_imported(restored[name], base, library):
            missing.append(name)
    if needed := [name for name in missing if name not in cls.training_arguments]:
        raise supply_again(needed, saved, "model")
    model = cls(**{name: value for name, value in restored.items() if name not in missing}, **given)
    model.missing_arguments = {name: saved[name] for name in missing}
    model.arguments.update(model.missing_arguments)
    return model


def check_arguments(model: Algorithm, checkpoint: Mapping[str, Any]) -> None:
    """Refuse arguments under which the saved weights would mean something else."""
    saved, name = checkpoint[MODEL_KEY], checkpoint[KEY]["algorithm"]
    if name in vars(import_module("lit_rl.algorithms")) and name != _family(type(model)):
        raise InputError(f"The checkpoint holds a {name}, not a {type(model).__name__}. Use `lit_rl.load`.")
    for name in model.fixed_arguments:
        old, new = saved.get(name), model.arguments.get(name)
        if _differ(name, old, new):
            raise InputError(f"`{name}` is {new!r}, but the checkpoint's weights fit only {old!r}.")


def prepare_resume(model: Algorithm, checkpoint: dict[str, Any]) -> None:
    """Refuse to continue a run from weights alone, on another environment or with another optimiser."""
    advice = "Start a new run from its weights with --init_from, or `init_from` in Python."
    if not checkpoint.get("optimizer_states"):
        raise InputError(f"The checkpoint holds only weights, so its run cannot continue. {advice}")
    saved = checkpoint[MODEL_KEY]
    old, new = checkpoint[KEY]["task"], model.task.factory.identity
    if different_tasks(old, new):
        raise InputError(f"`env` is {new}, but the checkpoint's run used {old}. {advice}")
    old, new = saved.get("optimizer"), model.arguments.get("optimizer")
    if _differ("optimizer", old, new):
        raise InputError(f"`optimizer` is {new}, but the checkpoint's run used {old}. {advice}")
    argument, unit, _, total = model.budget
    if saved[argument] != total:
        rank_zero_info(
            f"The run now ends at {total:,} {unit}, not {int(saved[argument]):,}. "
            "Its schedules are read against the new total."
        )
    checkpoint["callbacks"] = unpack(checkpoint["callbacks"])
    checkpoint["optimizer_states"] = copy.deepcopy(checkpoint["optimizer_states"])  # or they stay mapped to the file


def options_differ(model: Algorithm, checkpoint: Mapping[str, Any]) -> bool:
    """Whether the arguments that set the optimisers' options have changed."""
    names = [name for name in model.arguments if name.endswith(("learning_rate", "optimizer_kwargs"))]
    return any(checkpoint[MODEL_KEY].get(name) != model.arguments[name] for name in names)


def _family(cls: type) -> str:
    """The name of the nearest class that lit_rl exports. DDPG is built on TD3, but is another algorithm."""
    return next((base.__name__ for base in cls.__mro__ if _class_name(base) == base.__name__), "Algorithm")


def _differ(name: str, old: Any, new: Any) -> bool:
    """Whether two values are known to differ. None is a default, which may well stand for the other value."""
    return all(value not in (None, UNSAVED) for value in (old, new)) and _spelt(name, old) != _spelt(name, new)


def _spelt(name: str, value: Any) -> Any:
    """Equal for the several spellings of one class or list."""
    if name in CODE:
        return find_imported(value, *CODE[name]) or value
    if isinstance(value, dict):
        return {key: _spelt(name, item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple) else value
