"""The flags of `fit`, `validate` and `test`, as far as they must be known before the real parser can run."""

import argparse
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from lit_rl import algorithms
from lit_rl.checkpoints import models as checkpoints
from lit_rl.commands.configs import peek_config
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import CODE
from lit_rl.runs.earlier import changed_arguments
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.support.checkpoint_file import KEY
from lit_rl_datamodules.support.plain import UNSAVED

PRECISIONS = ("32-true", "64-true", "16-mixed", "bf16-mixed")
PLACES = ("ckpt_path", "init_from", "run_dir")

_FOR_FIT = re.compile(
    r"run_dir|init_from|snapshot_every|best(\..*)?|data\.eval_every"
    r"|trainer\.((max|min)_(epochs|steps|time)|limit_train_batches|val_check_interval|check_val_every_n_epoch)"
)


def names_of(flags: Sequence[str]) -> list[str]:
    """Such as `model.gamma`, also for `--model.init_args.gamma=0.9`."""
    return [flag[2:].partition("=")[0].replace(".init_args.", ".", 1) for flag in flags if flag.startswith("--")]


def refuse_training_flags(command: str, flags: Sequence[str], arguments: Collection[str] = ()) -> None:
    """For `validate` and `test`. A config may have such keys, since one config serves all three commands.

    Args:
        command: The one that runs.
        flags: Those that the user gave.
        arguments: The model's that are refused too.
    """
    for name in names_of(flags):
        section, argument, *_ = f"{name}.".split(".")
        if _FOR_FIT.fullmatch(name) or (section == "model" and argument in arguments):
            raise InputError(f"--{name} is for `fit`, and would change nothing in `{command}`.")


def changed_in_vain(model: Algorithm, saved: Mapping[str, Any]) -> set[str]:
    """The arguments that differ from the `saved` ones and have no part in how the model acts."""
    changed = changed_arguments(saved, model.arguments)
    if model.compile_choice is not True:  # evaluation compiles nothing, as such a flag asks
        changed.discard("compile")
    if type(model) not in vars(algorithms).values():  # only its author knows what else it uses
        return changed & {*model.training_arguments, model.budget.argument}
    networks = (name for code in CODE.keys() - {"optimizer"} for name in (code, f"{code}_kwargs"))
    return changed - {*model.fixed_arguments, *networks, "num_threads"}


def peek(flags: Sequence[str]) -> dict[str, Any]:
    """The checkpoint, the folder and the model that flags and configs name."""
    found: dict[str, Any] = {}

    class Note(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
            if self.dest == "config":
                found.update({key: item for key, item in peek_config(value).items() if item})
            elif not value:
                raise InputError(f"{option_string} is empty.")  # as an unset shell variable leaves it
            else:
                found[self.dest] = None if value == "null" else value

    parser = argparse.ArgumentParser("lit-rl", add_help=False, allow_abbrev=False)
    for names in (("--config", "-c"), ("--model",), *((f"--{name}",) for name in PLACES)):
        parser.add_argument(*names, action=Note)
    parser.parse_known_args(flags)
    return found


def saved_flags(checkpoint: dict[str, Any], found: dict[str, Any], fits: bool) -> list[str]:
    """Flags for the few saved settings that the parser needs. The user's own come later, and win."""
    header = checkpoint[KEY]
    flags = [f"--data.env={UNSAVED}"]
    model = found.get("model")
    if not (isinstance(model, str) or (isinstance(model, dict) and "class_path" in model)):
        cls = checkpoints.algorithm_class(checkpoint, Algorithm, Algorithm)  # type: ignore[type-abstract]
        flags.append(f"--model={cls.__module__}.{cls.__qualname__}")
    if found.get("ckpt_path"):
        flags.append(f"--trainer.precision={checks.choice('precision', header['precision'], *PRECISIONS)}")
        if fits:
            flags += _device_flags(header)
        if header["seed"] is not None:
            flags.append(f"--seed_everything={int(header['seed'])}")
        for state in checkpoint.get("callbacks", {}).values():
            choice = state.get("choice", {}) if isinstance(state, dict) else {}
            if choice.get("monitor", "val/return") != "val/return" or choice.get("mode") == "min":
                flags += [f"--best.monitor={choice['monitor']}", f"--best.mode={choice['mode']}"]
            if fits and isinstance(state, dict) and "snapshot_every" in state:
                flags.append(f"--snapshot_every={int(state['snapshot_every'])}")
    return flags


def _device_flags(header: dict[str, Any]) -> list[str]:
    """The saved run's devices, if this machine has them. Several machines need their launcher's flags."""
    kind, devices = header.get("accelerator", "cpu"), int(header["devices"])
    available = {"cpu": os.cpu_count() or 1, "cuda": torch.cuda.device_count()}.get(kind, 0)
    if header["num_nodes"] > 1 or devices > available:
        return []
    return [f"--trainer.accelerator={kind}", f"--trainer.devices={devices}"]
