"""The commands `fit`, `validate` and `test`, which are methods of the Trainer."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import get_loader, set_loader
from lightning import Callback, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from lit_rl import algorithms, checkpoints
from lit_rl.algorithm import Algorithm
from lit_rl.callbacks.config import SaveResolvedConfig
from lit_rl.callbacks.episodes import SaveEpisodes
from lit_rl.callbacks.files import Best, Last, Snapshots
from lit_rl.callbacks.lock import claim
from lit_rl.callbacks.record import Record
from lit_rl.commands import COMMANDS
from lit_rl.commands.errors import as_message
from lit_rl.internals import PlainCLI
from lit_rl.run_dir import RunDir
from lit_rl_datamodules import EnvDataModule, InputError, checks
from lit_rl_datamodules.factory import different_tasks
from lit_rl_datamodules.files import DATA_KEY, KEY, MODEL_KEY, RUN_KEY, read_checkpoint
from lit_rl_datamodules.plain import UNSAVED

PRECISIONS = ("32-true", "64-true", "16-mixed", "bf16-mixed")


def main(args: Sequence[str] | None) -> None:
    """`args` begin with the command's name. None stands for the command line."""
    set_loader("lit_rl", _load_yaml, exceptions=(yaml.YAMLError,))
    method = (sys.argv[1:] if args is None else args)[0]
    page = {"description": COMMANDS[method].description, "usage": f"lit-rl {method} [options]"}
    CLI(
        method,
        subclass_mode_model=True,
        save_config_callback=SaveResolvedConfig,
        save_config_kwargs={"save_to_log_dir": False},
        parser_kwargs={"prog": "lit-rl", "parser_mode": "lit_rl", method: page},
        seed_everything_default=int(os.environ.get("PL_GLOBAL_SEED", 0)),
        auto_configure_optimizers=False,
        load_from_checkpoint_support=False,
        args=None if args is None else list(args),
    )


class CLI(PlainCLI):
    """LightningCLI, where a checkpoint supplies whatever the flags and configs leave out.

    A checkpoint's values never pass through the parser, which imports what strings name.
    """

    best: Best | None = None
    last: Last | None = None

    def __init__(self, method: str, **kwargs: Any) -> None:
        self._method = method
        super().__init__(Algorithm, EnvDataModule, **kwargs)

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that is to run, since each takes a while to describe."""
        return {self._method: LightningCLI.subcommands()[self._method] | {"weights_only"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--init_from", type=str | None, help="For fit: start a new run from this checkpoint's weights.")
        add("--run_dir", type=str | None, help="For fit: the run's folder. If it holds a run, that continues.")
        add("--best.monitor", type=str | None, help="The logged value that picks best.ckpt (val/return).")
        add("--best.mode", choices=("max", "min"), default="max", help="Whether more or less of it is better.")
        add("--snapshot_every", type=checks.Count | None, help="For fit: keep the weights every this many steps.")
        add("--episodes_file", type=str | None, help="For validate and test: write each episode's result as JSON.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert args is None or isinstance(args, list)
        given = sys.argv[1:] if args is None else args
        command, flags = given[:1], _with_exact_model(given[1:])
        found = _peek(flags)
        self.run_dir = RunDir(str(found["run_dir"])) if found.get("run_dir") and command == ["fit"] else None
        if self.run_dir and (last := self.run_dir.last):
            if given_source := found.get("ckpt_path") or found.get("init_from"):
                rank_zero_info(f"{self.run_dir.path} already holds a run, which continues in place of {given_source}.")
            found.update(ckpt_path=last, init_from=None)
            flags = [*flags, "--init_from=null"]
        if found.get("ckpt_path") and found.get("init_from"):
            raise InputError("Give --ckpt_path to continue a run or --init_from to start one, not both.")
        self.source = str(found.get("ckpt_path") or found.get("init_from") or "")
        if command in (["validate"], ["test"]):
            if not found.get("ckpt_path") and not {"-h", "--help", "--print_config"} & set(flags):
                raise InputError(f"`{command[0]}` needs --ckpt_path.")
            flags = ["--trainer.logger=false", *flags]
        if self.source:
            self.checkpoint, self.flags = read_checkpoint(self.source), flags
            self.checkpoint.pop(RUN_KEY, None)
            # The source comes last, where a config's null cannot cancel it.
            source = f"--{'ckpt_path' if found.get('ckpt_path') else 'init_from'}={self.source}"
            flags = [*_saved_flags(self.checkpoint, found, command == ["fit"]), *flags, source]
            self.explicit = parser.parse_args(command + flags, defaults=False)[command[0]]
        self.config = parser.parse_args(command + flags)
        self.options = self.config[self.config.subcommand]
        if command == ["fit"] and self.options.episodes_file:
            raise InputError("--episodes_file is for `validate` and `test`. Run one of them after `fit`.")

    def before_instantiate_classes(self) -> None:
        self.parser.add_instantiator(self._make_model, Algorithm)
        if self.source:
            self.parser.add_instantiator(self._load_task, EnvDataModule)

    @as_message()  # before the parser can bury the error in one of its own
    def _make_model(self, cls: type[Algorithm], **kwargs: Any) -> Algorithm:
        if not self.source:
            return cls(**kwargs)
        load = cls.init_from if self.options.init_from else cls.load_from_checkpoint
        return load(self.checkpoint, **self._chosen("model.init_args", kwargs, self.checkpoint[MODEL_KEY]))

    def _load_task(self, cls: type[EnvDataModule], **kwargs: Any) -> EnvDataModule:
        saved = self.checkpoint[DATA_KEY]
        chosen = self._chosen("data", kwargs, saved)
        if "env" in chosen and self.options.init_from:
            return cls(**chosen)
        task = cls.load_from_checkpoint(self.checkpoint, **chosen)
        changed = "env_kwargs" in chosen or different_tasks(self.checkpoint[KEY]["task"], task.factory.identity)
        for name in ("eval_env", "eval_env_kwargs"):
            if changed and self.subcommand != "fit" and saved[name] and name not in chosen:
                raise InputError(f"The saved `{name}` would override your flags. Set --data.{name}, if only to null.")
        return task

    def _chosen(self, section: str, parsed: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """The arguments that the user gave. A flag for one key of a dict leaves its other saved keys."""
        chosen = {}
        for name in vars(self.explicit.get(section) or argparse.Namespace()).keys() & parsed.keys():
            one_key = re.compile(rf"--{section.split('.')[0]}(\.init_args)?\.{name}\.")
            if isinstance(saved.get(name), dict) and any(map(one_key.match, self.flags)):
                chosen[name] = saved[name] | parsed[name]
            elif parsed[name] != UNSAVED:
                chosen[name] = parsed[name]
        return chosen

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self.config_init[self.subcommand].trainer
        callbacks: list[Callback] = []
        folder = self.run_dir.checkpoints if self.run_dir else None
        if self.run_dir:
            if settings.enable_checkpointing is False or settings.barebones:
                raise InputError("--run_dir needs checkpoints, but the Trainer's settings turn them off.")
            _refuse_if_busy(self.run_dir)
            kwargs["default_root_dir"] = self.run_dir.path
            if settings.logger in (None, True):
                kwargs["logger"] = self.run_dir.logger()
        record = Record(self.run_dir.path if self.run_dir else None)
        self.save_config_kwargs["record"] = record
        if self.subcommand == "fit" and not settings.barebones:
            callbacks.append(record)
            if self.options.snapshot_every is not None:
                callbacks.append(Snapshots(self.options.snapshot_every, record))
        if self.options.episodes_file:
            callbacks.append(SaveEpisodes(self.options.episodes_file))
        if self.subcommand == "fit" and settings.enable_checkpointing is not False and not settings.barebones:
            best = self.options.best
            if (best.monitor or "").startswith("val/") and not self.datamodule.validates:
                raise InputError(f"--best.monitor is {best.monitor}, but validation is off.")
            if best.monitor or self.datamodule.validates:
                self.best = Best(best.monitor or "val/return", best.mode, folder)
            self.last = Last(folder)
            callbacks += filter(None, (self.best, self.last))  # in this order, last.ckpt knows the best score
        given = settings.callbacks or []
        callbacks = [*(given if isinstance(given, list) else [given]), *callbacks]
        try:
            trainer = super().instantiate_trainer(callbacks=callbacks, **kwargs)
        except (TypeError, ValueError) as error:
            raise InputError(f"The Trainer refuses its settings: {error}") from error
        if record in callbacks and not (folder or trainer.loggers):  # or each run would overwrite the one before
            record.folder = str(Path(CSVLogger(trainer.default_root_dir).log_dir).resolve())
            for callback in filter(None, (self.last, self.best)):
                callback.dirpath = f"{record.folder}/checkpoints"
        return trainer

    def fit(self, **kwargs: Any) -> None:
        self.checkpoint = {}  # which would keep the old file open
        self.trainer.fit(weights_only=True, **kwargs)

    def validate(self, ckpt_path: str, **kwargs: Any) -> None:
        self.trainer.validate(**kwargs)

    def test(self, ckpt_path: str, **kwargs: Any) -> None:
        self.trainer.test(**kwargs)

    @rank_zero_only
    def after_fit(self) -> None:
        metrics = self.trainer.callback_metrics
        shown = [f"{name} {metrics[name]:.6g}" for name in ("val/return", "train/return") if name in metrics]
        print(", ".join([f"Finished at {self.model.env_steps:,} steps", *shown]))
        if self.best and self.best.best_model_score is not None:
            print(f"best: {self.best.best_model_path} ({self.best.monitor} {self.best.best_model_score:.6g})")
        if self.last and self.last.best_model_path:
            print(f"last: {self.last.best_model_path}")
        if self.best and metrics and self.best.monitor not in metrics:
            raise InputError(f"There is no best.ckpt, because {self.best.monitor} was never logged.")


@rank_zero_only
def _refuse_if_busy(run_dir: RunDir) -> None:
    """`Record` would do so too, but only after the other ranks have started and the logger has written."""
    claim(run_dir.path).close()


def _exact(name: Any) -> Any:
    """An algorithm's name as the parser wants it: a bundled one in its own letter case, and with no colon."""
    if isinstance(name, str) and re.fullmatch(r"[\w.]+:[\w.]+", name):
        return name.replace(":", ".")
    return next((known for known in algorithms.__all__ if known.lower() == str(name).lower()), name)


def _with_exact_model(flags: Sequence[str]) -> list[str]:
    names, exact = ("--model", "--model.class_path", "--model.help"), []
    for before, flag in zip(["", *flags], flags, strict=False):
        name, equals, value = flag.partition("=")
        exact.append(
            _exact(flag) if before in names else f"{name}={_exact(value)}" if equals and name in names else flag
        )
    return exact


def _load_yaml(text: str) -> Any:
    """The parser's own reader, which then spells a config's algorithm exactly."""
    config = get_loader("yaml")(text)
    if isinstance(config, dict) and isinstance(model := config.get("model"), dict) and "class_path" in model:
        model["class_path"] = _exact(model["class_path"])
    elif isinstance(config, dict) and "model" in config and "data" in config:  # not a flag's own dict
        config["model"] = _exact(config["model"])
    return config


def _peek(flags: Sequence[str]) -> dict[str, Any]:
    """The checkpoint and the model that flags and configs name, before the real parser can run."""
    found: dict[str, Any] = {}

    class Note(argparse.Action):
        def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
            if self.dest != "config":
                found[self.dest] = None if value == "null" else value
                return
            try:
                config = yaml.safe_load(Path(value).read_bytes())
            except OSError, yaml.YAMLError:
                return  # the real parser reports it
            found.update({key: item for key, item in config.items() if item} if isinstance(config, dict) else {})

    parser = argparse.ArgumentParser("lit-rl", add_help=False, allow_abbrev=False)
    for names in (("--config", "-c"), ("--ckpt_path",), ("--init_from",), ("--run_dir",), ("--model",)):
        parser.add_argument(*names, action=Note)
    parser.parse_known_args(flags)
    return found


def _saved_flags(checkpoint: dict[str, Any], found: dict[str, Any], fits: bool) -> list[str]:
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
