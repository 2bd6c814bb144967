"""Which checkpoint and folder `fit`, `validate` or `test` starts from, and what the checkpoint supplies.

This is found out before the real parser runs, because that needs the model's class, which a checkpoint may supply.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info

from lit_rl.checkpoints.format import Checkpoint, Header
from lit_rl.commands.configs import flag_values, peek_config
from lit_rl.commands.refusals import refuse_training_flags
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.loading import class_to_load, saved_class
from lit_rl.runs.callbacks.config import beginning_of
from lit_rl.runs.callbacks.keepers import DEFAULT_MONITOR
from lit_rl.runs.earlier import Earlier, same_file
from lit_rl.runs.run_dir import RunDir
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.support.names import import_named
from lit_rl_datamodules.support.plain import UNSAVED

PRECISIONS = ("32-true", "64-true", "16-mixed", "bf16-mixed")
PATH_FLAGS = ("ckpt_path", "init_from", "run_dir")


class Start:
    """Reads the checkpoint that the flags and configs name, or the last one of the run in `--run_dir`.

    Args:
        command: "fit", "validate" or "test".
        flags: The flags that the user gave.
    """

    def __init__(self, command: str, flags: list[str]) -> None:
        self._named = named = _peek(flags)
        self._fits, self.flags = command == "fit", flags
        """The flags for the parser: the saved settings that it needs, then the user's own, which beat them."""
        if not self._fits:
            refuse_training_flags(command, flags)
            if not named.get("ckpt_path") and not {"-h", "--help", "--print_config"} & set(flags):
                raise InputError(f"`{command}` needs --ckpt_path.")
            named.update(init_from=None, run_dir=None)  # a config may have them for `fit`
            self.flags = ["--trainer.logger=false", *flags, "--init_from=null", "--run_dir=null"]
        if named.get("ckpt_path") and named.get("init_from"):
            raise InputError("Give --ckpt_path to continue a run or --init_from to start one, not both.")
        self.folder = self._enter(RunDir(str(named["run_dir"]))) if named.get("run_dir") else None
        source = "ckpt_path" if named.get("ckpt_path") else "init_from"
        self.path = str(named.get(source) or "")
        """The checkpoint's path. It is empty if the run starts from nothing."""
        self.checkpoint = Checkpoint.read(self.path) if self.path else Checkpoint({})
        self.algorithm: Any = None
        """The model's class, if the checkpoint names it or it is a class of the user's."""
        if isinstance(model := _class_path(named.get("model")), str) and re.fullmatch(r"\w+([.:]\w+)+", model):
            with suppress(InputError):  # the parser reports it
                self.algorithm = import_named("model", ":".join(model.replace(":", ".").rsplit(".", 1)))
        if self.path:
            self.checkpoint.ranks = None  # the replay is large, and the Trainer reads the file again
            # The path comes last, where a config's null cannot cancel it.
            self.flags = [*self._saved_flags(), *self.flags, f"--{source}={self.path}"]

    @property
    def is_cloned(self) -> bool:
        """Whether the checkpoint's policy was learned from recorded steps."""
        return getattr(saved_class(self.checkpoint), "lends_policy", False)

    def _enter(self, run: RunDir) -> str:
        """Continue the folder's run if there is one, or else check that a new one can start there."""
        if last := run.last:
            self._check_beginning(run.path, last)
            self._named.update(ckpt_path=last, init_from=None)
            self.flags = [*self.flags, "--init_from=null"]
        elif not self._named.get("ckpt_path"):
            Earlier(run.path).check_room()  # `Record` checks this too, but only after the environments are made
        return run.path

    def _check_beginning(self, folder: str, last: str) -> None:
        """The command that began a run may be given again to continue it. Any other checkpoint would go unused."""
        for name in ("ckpt_path", "init_from"):
            if not (given := str(self._named.get(name) or "")) or (name == "ckpt_path" and same_file(given, last)):
                continue
            if not same_file(given, str(beginning_of(folder)[name])):
                raise InputError(
                    f"{folder} already holds a run, which did not begin with --{name} {given}. "
                    "Leave that out to continue the run, or use another folder."
                )
            rank_zero_info(f"{folder} already holds the run that began from {given}, and it continues.")

    def _saved_flags(self) -> list[str]:
        """Flags for the few saved settings that the parser needs."""
        checkpoint, header, model = self.checkpoint, self.checkpoint.header, self._named.get("model")
        flags = [f"--data.env={UNSAVED}"]  # the parser requires a value, and the saved one takes its place later
        if not (isinstance(model, str) or (isinstance(model, dict) and "class_path" in model)):
            cls = self.algorithm = class_to_load(checkpoint, Algorithm)
            flags.append(f"--model={cls.__module__}.{cls.__qualname__}")
        if not self._named.get("ckpt_path"):
            return flags
        flags.append(f"--trainer.precision={checks.choice('precision', header['precision'], *PRECISIONS)}")
        if self._fits:
            flags += _device_flags(header)
        if header["seed"] is not None:
            flags.append(f"--seed_everything={int(header['seed'])}")
        for state in checkpoint.callbacks.values():
            choice = state.get("choice", {}) if isinstance(state, dict) else {}
            if choice.get("monitor", DEFAULT_MONITOR) != DEFAULT_MONITOR or choice.get("mode") == "min":
                flags += [f"--best.monitor={choice['monitor']}", f"--best.mode={choice['mode']}"]
            if self._fits and isinstance(state, dict) and "snapshot_every" in state:
                flags.append(f"--snapshot_every={int(state['snapshot_every'])}")
        return flags

    def check_paths(self, options: Any) -> None:
        """Refuse a path that the real parser has found where `_peek` did not, such as in a config within a config."""
        for name in PATH_FLAGS:
            if options[name] is not None and not self._named.get(name):
                raise InputError(f"`{name}` cannot be read from there, or is empty. Give it as --{name}.")

    def keep_seed(self, options: Any, given: object) -> None:
        """A run that continues takes its generators from the checkpoint, so a seed that is `given` must be its own."""
        saved = self.checkpoint.header["seed"]
        if type(given) is int and given != saved:
            began = "without a known seed" if saved is None else f"with the seed {saved}"
            raise InputError(
                f"The run in {self.path} began {began}, so --seed_everything {given} would change nothing. "
                "Give each seed a folder of its own, or start a new run from these weights with --init_from."
            )
        if saved is not None:
            options.seed_everything = saved


def _class_path(model: Any) -> Any:
    return model.get("class_path") if isinstance(model, dict) else model


def _peek(flags: Sequence[str]) -> dict[str, Any]:
    """The checkpoint, the folder and the model that flags and configs name."""
    named: dict[str, Any] = {}
    for word, (flag, value) in zip(flags, flag_values(flags), strict=True):
        if word == flag:  # its value is the next word
            continue
        if flag in ("--config", "-c"):
            named.update({key: item for key, item in peek_config(value).items() if item})
        elif flag == "--model.class_path":
            named["model"] = value
        elif flag in (f"--{name}" for name in ("model", *PATH_FLAGS)):
            if not value:
                raise InputError(f"{flag} is empty.")  # as an unset shell variable leaves it
            named[flag[2:]] = None if value == "null" else value
    return named


def _device_flags(header: Header) -> list[str]:
    """The saved run's devices, if this machine has them. Several machines need their launcher's flags."""
    kind, devices = header.get("accelerator", "cpu"), int(header["devices"])
    available = {"cpu": os.cpu_count() or 1, "cuda": torch.cuda.device_count()}.get(kind, 0)
    if header["num_nodes"] > 1 or devices > available:
        return []
    return [f"--trainer.accelerator={kind}", f"--trainer.devices={devices}"]
