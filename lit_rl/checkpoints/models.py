"""Our part of a checkpoint: what goes in, and how it is checked on the way out."""

import copy
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rl.core.arguments import CODE, keywords, parameters, spelt
from lit_rl.networks.sets.attention import Sizes
from lit_rl_datamodules import EnvDataModule, InputError
from lit_rl_datamodules.adapters.factory import different_tasks
from lit_rl_datamodules.adapters.fingerprints import EVALUATION, PYTHON, TRAINING, changes, fingerprints
from lit_rl_datamodules.support.checkpoint_file import DATA_KEY, FORMAT, KEY, MODEL_KEY, RUN_KEY
from lit_rl_datamodules.support.names import find_imported, load_plugins, name_of
from lit_rl_datamodules.support.packing import pack, unpack
from lit_rl_datamodules.support.plain import UNSAVED, supply_again, to_plain

if TYPE_CHECKING:
    from lit_rl.core.algorithm import Algorithm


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
    cls, trainer = type(model), model.trainer
    return {
        "format": FORMAT,
        "algorithm": _class_name(cls),
        "own_arguments": model.own_arguments,
        "task": model.task.factory.identity,
        "fingerprints": model.task.fingerprints,
        "assigned": dict(model.assigned_in_run),
        "seed": model.run_seed,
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
    saved = checkpoint[MODEL_KEY]
    if fresh:  # a new run may start under other arguments than those that made the weights
        chosen = {name: model.arguments[name] for name in given.keys() & model.arguments.keys()}
        chosen = {name: value for name, value in chosen.items() if name not in model.fixed_arguments}
        checkpoint = checkpoint | {MODEL_KEY: saved | chosen}
    else:
        checkpoint = dict(checkpoint)  # the model may put another state dict in it
    model.on_load_checkpoint(checkpoint)
    state = checkpoint["state_dict"]
    if fresh:
        kept = {key: value for key, value in state.items() if not key.startswith(model.run_state)}
        state = kept | {key: value for key, value in model.state_dict().items() if key.startswith(model.run_state)}
    model.load_state_dict(state)
    for name in model.initial_arguments if fresh else ():
        if name not in model.unused_arguments and _differ(name, saved.get(name), model.arguments.get(name)):
            model.reinitialise(name)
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
    restored = {name: value for name, value in restored.items() if name not in missing}
    for name, parameter in parameters(cls).items():
        if parameter.annotation is bool and restored.get(name) is not None:
            restored[name] = bool(restored[name])  # earlier versions took any value, and acted on its truth
    inherited = {*restored, *(name for name, value in to_plain(given, CODE).items() if value == saved.get(name))}
    model = cls.with_inherited(inherited, restored | dict(given))
    model.missing_arguments = {name: saved[name] for name in missing}
    for name, value in model.missing_arguments.items():
        model.record_argument(name, value)
    return model


def check_arguments(model: Algorithm, checkpoint: Mapping[str, Any]) -> None:
    """Refuse arguments under which the saved weights would mean something else, or which these would override."""
    saved, name = checkpoint[MODEL_KEY], checkpoint[KEY]["algorithm"]
    if name in vars(import_module("lit_rl.algorithms")) and name != _family(type(model)):
        raise InputError(f"The checkpoint holds a {name}, not a {type(model).__name__}. Use `lit_rl.load`.")
    for name in (*model.fixed_arguments, *model.initial_arguments):
        old, new = saved.get(name), model.arguments.get(name)
        if name in model.unused_arguments or not _differ(name, old, new):
            continue
        if name in model.fixed_arguments:
            raise InputError(f"`{name}` is {new!r}, but the checkpoint's weights fit only {old!r}.")
        if name in model.given_arguments:
            raise too_late(name)
        model.record_argument(name, old)


def too_late(name: str) -> InputError:
    return InputError(
        f"`{name}` sets only the first weights, which the checkpoint's replace. Leave it out. `init_from` "
        "(--init_from) can start a new run with another `log_std_init` or `ent_coef`."
    )


def task_changes(checkpoint: Mapping[str, Any], task: EnvDataModule) -> list[str]:
    """The arguments by which `task` is known to train or evaluate on something else than the checkpoint's run."""
    header = checkpoint[KEY]
    old = header.get("fingerprints", {})
    if old.get(PYTHON) != task.fingerprints[PYTHON]:
        old = fingerprints(checkpoint[DATA_KEY])
    changed = changes(old, task.fingerprints, (*TRAINING, *EVALUATION))
    if "env" not in changed and different_tasks(header["task"], task.factory.identity):
        changed.insert(0, "env")
    return changed


def prepare_resume(model: Algorithm, checkpoint: dict[str, Any]) -> None:
    """Refuse to continue a run from weights alone, on another environment or with another optimiser."""
    advice = "Start a new run from its weights with --init_from, or `init_from` in Python."
    if not checkpoint.get("optimizer_states"):
        raise InputError(f"The checkpoint holds only weights, so its run cannot continue. {advice}")
    saved = checkpoint[MODEL_KEY]
    # The checkpoint describes rank 0's task. Another rank's may differ, as in the port of its simulator.
    changed = model.trainer.strategy.broadcast(task_changes(checkpoint, model.task))
    if new_task := [name for name in changed if name in TRAINING]:
        if not model.task.task_changed:
            raise _other_task(new_task[0], checkpoint, model.task, advice)
        rank_zero_info(f"`{new_task[0]}` has changed, so replay, episodes and the best score start anew.")
        checkpoint[RUN_KEY] = None  # stored rewards and episodes are those of the old task
    old, new = saved.get("optimizer"), model.arguments.get("optimizer")
    if _differ("optimizer", old, new):
        raise InputError(f"`optimizer` is {new}, but the checkpoint's run used {old}. {advice}")
    argument, unit, _, total = model.budget
    if saved[argument] != total:
        rank_zero_info(
            f"The run now ends at {total:,} {unit}, not {int(saved[argument]):,}. "
            "Its schedules are read against the new total."
        )
    _assign_again(model, checkpoint)
    states = unpack(checkpoint["callbacks"])
    checkpoint["callbacks"] = {name: state for name, state in states.items() if not (changed and _has_score(state))}
    checkpoint["optimizer_states"] = copy.deepcopy(checkpoint["optimizer_states"])  # or they stay mapped to the file


def _other_task(name: str, checkpoint: Mapping[str, Any], task: EnvDataModule, advice: str) -> InputError:
    old, new = checkpoint[DATA_KEY].get(name), task.arguments[name]
    values = "" if UNSAVED in (old, new) else f": it is {new!r}, and was {old!r}"
    return InputError(
        f"`{name}` is not that of the checkpoint's run{values}. {advice} To continue the run on the changed task, "
        "give the datamodule `task_changed=True` (--data.task_changed true)."
    )


def _has_score(state: Any) -> bool:
    """Whether a callback's state is that of a `ModelCheckpoint` with a monitor, or of `EarlyStopping`."""
    return isinstance(state, dict) and ("best_score" in state or bool(state.get("monitor")))


def _assign_again(model: Algorithm, checkpoint: Mapping[str, Any]) -> None:
    """Repeat the stopped run's assignments on a model that has the arguments with which that run began."""
    for name, first in checkpoint[KEY].get("assigned", {}).items():
        latest = checkpoint[MODEL_KEY][name]
        if name in model.settings and model.arguments.get(name) in (first, latest):
            setattr(model, name, latest)
            model.assigned_in_run[name] = first


def options_differ(model: Algorithm, checkpoint: Mapping[str, Any]) -> bool:
    """Whether the arguments that set the optimisers' options have changed."""
    names = [name for name in model.arguments if name.endswith(("learning_rate", "optimizer_kwargs"))]
    return any(checkpoint[MODEL_KEY].get(name) != model.arguments[name] for name in names)


def _family(cls: type) -> str:
    """The name of the nearest class that lit_rl exports. DDPG is built on TD3, but is another algorithm."""
    return next((base.__name__ for base in cls.__mro__ if _class_name(base) == base.__name__), "Algorithm")


def _differ(name: str, old: Any, new: Any) -> bool:
    """Whether two values are known to differ. None is a default, which may well stand for the other value."""
    if name == "attention" and old != new and all(isinstance(value, dict | None) for value in (old, new)):
        return Sizes.of(old) != Sizes.of(new)  # some of these change no weight's shape
    if isinstance(new, bool) and old not in (None, UNSAVED):
        old = bool(old)
    return all(value not in (None, UNSAVED) for value in (old, new)) and spelt(name, old) != spelt(name, new)
