"""The commands `fit`, `validate` and `test`, which are methods of the Trainer."""

import argparse
import copy
import math
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import yaml
from jsonargparse import set_loader
from lightning import Callback, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from lit_rl import algorithms
from lit_rl.commands import COMMANDS
from lit_rl.commands.errors import as_message
from lit_rl.commands.flags import PLACES, changed_in_vain, peek, refuse_training_flags, saved_flags
from lit_rl.commands.model_name import ModelName
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import keywords
from lit_rl.internals import PlainCLI
from lit_rl.runs.callbacks.config import SaveConfig, beginning_of
from lit_rl.runs.callbacks.episodes import SaveEpisodes
from lit_rl.runs.callbacks.keepers import Best, Last, Snapshots
from lit_rl.runs.callbacks.record import Record, run_folder
from lit_rl.runs.earlier import Earlier, same_file
from lit_rl.runs.layout import BEST, LAST, read_status
from lit_rl.runs.lock import claim
from lit_rl.runs.run_dir import RunDir
from lit_rl.runs.versions import reserve_version, reserve_versions
from lit_rl_datamodules import EnvDataModule, InputError, checks
from lit_rl_datamodules.adapters.factory import different_tasks
from lit_rl_datamodules.support.checkpoint_file import DATA_KEY, KEY, MODEL_KEY, RUN_KEY, read_checkpoint
from lit_rl_datamodules.support.paths import local_path
from lit_rl_datamodules.support.plain import UNSAVED

_UNUSED = {
    "num_sanity_val_steps": "there is no sanity check. Run `lit-rl validate`, or `--trainer.fast_dev_run true`",
    "gradient_clip_algorithm": "the algorithm clips its own gradients, by `max_grad_norm`",
}
"""Settings of the Trainer that `Run` passes over, because in Python it cannot tell them from defaults."""
_OTHER_SAVERS = r"""Be aware that when using `ckpt_path`.*: \[("(Best|Last|ModelCheckpoint)\{[^}]*\}"(, )?)+\]"""
"""Lightning asks for the callbacks that wrote a checkpoint, whose place ours take. It may ask for any others."""


def main(args: Sequence[str] | None) -> None:
    """`args` begin with the command's name. None stands for the command line."""
    method, *flags = sys.argv[1:] if args is None else args
    name = ModelName(flags)
    set_loader("lit_rl", name.load_config, exceptions=(yaml.YAMLError,))
    page = {"description": COMMANDS[method].description, "usage": f"lit-rl {method} [options]"}
    CLI(
        method,
        name.in_flags(flags),
        subclass_mode_model=True,
        save_config_callback=None,
        parser_kwargs={"prog": "lit-rl", "parser_mode": "lit_rl", "allow_abbrev": False, method: page},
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
    _folder: str | None = None

    def __init__(self, method: str, flags: list[str], **kwargs: Any) -> None:
        self._method, self.flags = method, flags
        super().__init__(Algorithm, EnvDataModule, **kwargs)

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that is to run, since each takes a while to describe."""
        return {self._method: LightningCLI.subcommands()[self._method] | {"weights_only"}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._subparser, add = parser, parser.add_argument
        add("--init_from", type=str | None, help="For fit: start a new run from this checkpoint's weights.")
        add("--run_dir", type=str | None, help="For fit: the run's folder. If it holds a run, that continues.")
        add("--best.monitor", type=str | None, help="The logged value that picks best.ckpt (val/return).")
        add("--best.mode", choices=("max", "min"), default="max", help="Whether more or less of it is better.")
        add("--snapshot_every", type=checks.Count | None, help="For fit: keep the weights every this many steps.")
        add("--episodes_file", type=str | None, help="For validate and test: write each episode's result as JSON.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        command, flags = [self._method], self.flags
        found, fits = peek(flags), command == ["fit"]
        self.run_dir = None
        if not fits:
            refuse_training_flags(command[0], flags)
            if not found.get("ckpt_path") and not {"-h", "--help", "--print_config"} & set(flags):
                raise InputError(f"`{command[0]}` needs --ckpt_path.")
            found.update(init_from=None, run_dir=None)
            flags = ["--trainer.logger=false", *flags, "--init_from=null", "--run_dir=null"]
        if found.get("ckpt_path") and found.get("init_from"):
            raise InputError("Give --ckpt_path to continue a run or --init_from to start one, not both.")
        if found.get("run_dir"):
            self.run_dir = RunDir(str(found["run_dir"]))
            if last := self.run_dir.last:
                _check_beginning(self.run_dir.path, last, found)
                found.update(ckpt_path=last, init_from=None)
                flags = [*flags, "--init_from=null"]
            elif not found.get("ckpt_path"):
                Earlier(self.run_dir.path).check_room()  # `Record` would, but only once all has been set up
        self.source = str(found.get("ckpt_path") or found.get("init_from") or "")
        if self.source:
            self.checkpoint = read_checkpoint(self.source)
            self.checkpoint.pop(RUN_KEY, None)
            # The source comes last, where a config's null cannot cancel it.
            source = f"--{'ckpt_path' if found.get('ckpt_path') else 'init_from'}={self.source}"
            flags = [*saved_flags(self.checkpoint, found, fits), *flags, source]
            self.explicit = parser.parse_args(command + flags, defaults=False)[command[0]]
        self.config = parser.parse_args(command + flags)
        self.options = self.config[self.config.subcommand]
        self._check_options(found, fits)

    def _check_options(self, found: dict[str, Any], fits: bool) -> None:
        options = self.options
        for name in ("trainer", "data", "best"):
            if not isinstance(options[name], argparse.Namespace):
                raise InputError(f"`{name}` in a config takes keys with their values, not {options[name]!r}.")
        for name in ("best.monitor", "episodes_file"):
            if options[name] == "":
                raise InputError(f"--{name} is empty.")
        if type(options.seed_everything) is int:
            checks.count("seed_everything", options.seed_everything, 0, 2**32 - 1)
        if fits and options.episodes_file:
            raise InputError("--episodes_file is for `validate` and `test`. Run one of them after `fit`.")
        for name in PLACES:
            if options[name] is not None and not found.get(name):
                raise InputError(f"`{name}` cannot be read from there, or is empty. Give it as --{name}.")
        for name, reason in _UNUSED.items():
            if options.trainer[name]:
                raise InputError(f"--trainer.{name} would change nothing: {reason}.")
        if fits and options.ckpt_path:
            self._keep_seed()

    def _keep_seed(self) -> None:
        """A run that continues takes its generators from the checkpoint."""
        saved, given = self.checkpoint[KEY]["seed"], self.explicit.get("seed_everything")
        if type(given) is int and given != saved:
            began = "without a known seed" if saved is None else f"with the seed {saved}"
            raise InputError(
                f"The run in {self.source} began {began}, so --seed_everything {given} would change nothing. "
                "Give each seed a folder of its own, or start a new run from these weights with --init_from."
            )
        if saved is not None:
            self.options.seed_everything = saved

    def instantiate_classes(self) -> None:
        makers = [
            (self._make_model, Algorithm, True),
            *([(self._load_task, EnvDataModule, True)] if self.source else []),
        ]
        self.config_init = self.parser.instantiate(self.config, instantiators=makers)
        made = self.config_init[self.subcommand]
        self.model, self.datamodule = made.model, made.data
        if self.subcommand != "fit":
            refuse_training_flags(self._method, self.flags, changed_in_vain(self.model, self.checkpoint[MODEL_KEY]))
        self.trainer = self.instantiate_trainer()

    @as_message()  # before the parser can bury the error in one of its own
    def _make_model(self, cls: type[Algorithm], **kwargs: Any) -> Algorithm:
        if unknown := kwargs.keys() - keywords(cls) if cls in vars(algorithms).values() else None:
            raise InputError(f"{cls.__name__} has no argument `{min(unknown)}`.")  # `dict_kwargs` are not checked
        if not self.source:
            return cls(**kwargs)
        load = cls.init_from if self.options.init_from else cls.load_from_checkpoint
        chosen = self._chosen("model.init_args", kwargs, self.checkpoint[MODEL_KEY])
        return load(self.checkpoint, **chosen | (self.options.model.get("dict_kwargs") or {}))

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
        record = Record(self.run_dir.path if self.run_dir else None)
        if self.subcommand == "fit":
            callbacks = self._keepers(record, settings)
        else:
            callbacks = [SaveEpisodes(self.options.episodes_file)] if self.options.episodes_file else []
        if self.run_dir:
            if settings.default_root_dir is not None:
                raise InputError("--run_dir takes the place of --trainer.default_root_dir. Give only one.")
            _refuse_if_busy(self.run_dir)
            kwargs["default_root_dir"] = f"{self.run_dir.path}/"
            if settings.logger in (None, True):
                kwargs["logger"] = self.run_dir.logger()
        given = settings.callbacks or []
        callbacks = [*(given if isinstance(given, list) else [given]), *callbacks]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "GPU available but not used")  # a flag or the checkpoint chose that
                trainer = super().instantiate_trainer(callbacks=callbacks, **kwargs)
        except (TypeError, ValueError) as error:
            raise InputError(f"The Trainer refuses its settings: {error}") from error
        if record in callbacks and not settings.fast_dev_run:
            self._choose_folder(trainer, record)
        return trainer

    def _keepers(self, record: Record, settings: Any) -> list[Callback]:
        """The callbacks that write a run's folder."""
        best, every = self.options.best, self.options.snapshot_every
        chooses = best.monitor is not None or best.mode != "max"
        saves = settings.enable_checkpointing is not False and not settings.barebones
        if not saves and (self.run_dir or chooses):
            flag = "--run_dir" if self.run_dir else "--best"
            raise InputError(f"{flag} needs checkpoints, but the Trainer's settings turn them off.")
        if settings.barebones:
            if every is not None:
                raise InputError("--snapshot_every needs a run's folder, which --trainer.barebones goes without.")
            return []
        config = yaml.safe_load(self._subparser.dump(copy.deepcopy(self.options), skip_unset=False))
        config["data"].pop("task_changed", None)  # or the config would allow every later change
        callbacks = [record, SaveConfig(record, config), *([] if every is None else [Snapshots(every, record)])]
        if saves:
            monitor, folder = best.monitor or "val/return", self.run_dir.checkpoints if self.run_dir else None
            if chooses and monitor.startswith("val/") and not self.datamodule.validates:
                raise InputError(f"--best.monitor is {monitor}, but validation is off.")
            if chooses or self.datamodule.validates:
                self.best = Best(monitor, best.mode, folder)
            self.last = Last(folder)
            callbacks += filter(None, (self.best, self.last))  # in this order, last.ckpt knows the best score
        return callbacks

    @rank_zero_only
    def _choose_folder(self, trainer: Trainer, record: Record) -> None:
        """Before the other ranks start, which are told where the checkpoints go."""
        reserve_versions(trainer)
        if not (self.run_dir or trainer.loggers):  # or each run would overwrite the one before
            reserve_version(numbered := CSVLogger(trainer.default_root_dir))
            record.folder = str(local_path(numbered.log_dir) or numbered.log_dir)
        self._folder = record.folder = run_folder(trainer)
        for callback in filter(None, (self.last, self.best)):
            callback.dirpath = callback.dirpath or f"{record.folder}/checkpoints"

    def fit(self, **kwargs: Any) -> None:
        self.checkpoint = {}  # which would keep the old file open
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _OTHER_SAVERS)
            self.trainer.fit(weights_only=True, **kwargs)

    def validate(self, ckpt_path: str, verbose: bool, **kwargs: Any) -> None:
        self._show(self.trainer.validate(verbose=False, **kwargs), verbose)

    def test(self, ckpt_path: str, verbose: bool, **kwargs: Any) -> None:
        self._show(self.trainer.test(verbose=False, **kwargs), verbose)

    @rank_zero_only
    def _show(self, results: Sequence[Mapping[str, float]], verbose: bool) -> None:
        """A line for each value, with no digits that float32 made up."""
        if not results:
            raise InputError("No episode was played, because the Trainer's limit on batches is 0.")
        for name, value in sorted(results[0].items()) if verbose else ():
            if name != "step":
                print(name, single if float(single := np.float32(value)) == value else value)

    @rank_zero_only
    def after_fit(self) -> None:
        metrics = self.trainer.callback_metrics
        shown = [f"{name} {metrics[name]:.6g}" for name in ("val/return", "train/return") if name in metrics]
        print(", ".join([f"Finished at {self.model.env_steps:,} steps", *shown]))
        status = self._folder and read_status(self._folder)  # under `ddp_spawn`, the callbacks here know nothing
        if status and (best := status["best"]):
            score = math.nan if best["score"] is None else best["score"]
            print(f"best: {self._folder}/{BEST} ({best['monitor']} {score:.6g})")
        if status and status["last"]:
            print(f"last: {self._folder}/{LAST}")
        if self.best and metrics and self.best.monitor not in metrics:
            raise InputError(f"There is no best.ckpt, because {self.best.monitor} was never logged.")


@rank_zero_only
def _refuse_if_busy(run_dir: RunDir) -> None:
    """`Record` would do so too, but only after the other ranks have started and the logger has written."""
    claim(run_dir.path).close()


def _check_beginning(folder: str, last: str, found: dict[str, Any]) -> None:
    """The command that began a run may be given again to continue it. Any other source would go unused."""
    for name in ("ckpt_path", "init_from"):
        if not (given := str(found.get(name) or "")) or (name == "ckpt_path" and same_file(given, last)):
            continue
        if not same_file(given, str(beginning_of(folder)[name])):
            raise InputError(
                f"{folder} already holds a run, which did not begin with --{name} {given}. "
                "Leave that out to continue the run, or use another folder."
            )
        rank_zero_info(f"{folder} already holds the run that began from {given}, and it continues.")
