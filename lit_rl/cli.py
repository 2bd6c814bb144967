"""The command `lit-rl`."""

import argparse
import copy
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec
import yaml
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lit_rl import checkpoints
from lit_rl.algorithm import Algorithm
from lit_rl.internals import PlainCLI
from lit_rl_datamodules import EnvDataModule, InputError, checks
from lit_rl_datamodules.files import KEY, read_checkpoint
from lit_rl_datamodules.plain import UNSAVED

PRECISIONS = ("32-true", "64-true", "16-mixed", "bf16-mixed")


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line, with the working folder importable."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        CLI(
            Algorithm,
            EnvDataModule,
            subclass_mode_model=True,
            save_config_callback=SaveResolvedConfig,
            save_config_kwargs={"save_to_log_dir": False},
            parser_kwargs={"prog": "lit-rl", "description": "Reinforcement learning with PyTorch Lightning."},
            seed_everything_default=int(os.environ.get("PL_GLOBAL_SEED", 0)),
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=None if args is None else list(args),
        )
    except (ValueError, MisconfigurationException) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError | MisconfigurationException):
            cause = cause.__cause__  # the parser wraps what a constructor raises
        if cause is None:
            raise
        sys.exit(f"lit-rl: error: {cause}")


class Parser(LightningArgumentParser):
    def print_usage(self, file: Any = None) -> None:
        """Keep a mistake's message in view: the usage runs to a hundred lines."""
        print("For the options, add --help.", file=file)


class CLI(PlainCLI):
    """LightningCLI, where a checkpoint supplies whatever the flags and configs leave out.

    A checkpoint's values never pass through the parser, which imports what strings name.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.best: ModelCheckpoint | None = None
        self.last: ModelCheckpoint | None = None
        super().__init__(*args, **{"parser_class": Parser, **kwargs})

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        stock = LightningCLI.subcommands()
        return {name: stock[name] | {"weights_only"} for name in ("fit", "validate", "test")}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--init_from", type=str | None, help="For fit: start a new run from this checkpoint's weights.")
        add("--best.monitor", type=str | None, help="The logged value that picks best.ckpt (val/return).")
        add("--best.mode", choices=("max", "min"), default="max", help="Whether more or less of it is better.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert args is None or isinstance(args, list)
        given = sys.argv[1:] if args is None else args
        command, flags = given[:1], given[1:]
        found = _peek(flags)
        if found.get("ckpt_path") and found.get("init_from"):
            raise InputError("Give --ckpt_path to continue a run or --init_from to start one, not both.")
        self.source = str(found.get("ckpt_path") or found.get("init_from") or "")
        if command in (["validate"], ["test"]):
            if not found.get("ckpt_path") and not {"-h", "--help", "--print_config"} & set(flags):
                raise InputError(f"`{command[0]}` needs --ckpt_path.")
            flags = ["--trainer.logger=false", *flags]
        if self.source:
            flags = _saved_flags(self.source, found) + flags
            self.explicit = parser.parse_args(command + flags, defaults=False)[command[0]]
        self.config = parser.parse_args(command + flags)
        self.options = self.config[self.config.subcommand]

    def before_instantiate_classes(self) -> None:
        if self.source:
            self.parser.add_instantiator(self._load_model, Algorithm)
            self.parser.add_instantiator(self._load_task, EnvDataModule)

    def _load_model(self, cls: type[Algorithm], **kwargs: Any) -> Algorithm:
        chosen = {name: kwargs[name] for name in _keys(self.explicit.get("model.init_args"))}
        load = cls.init_from if self.options.init_from else cls.load_from_checkpoint
        return load(self.source, **chosen)

    def _load_task(self, cls: type[EnvDataModule], **kwargs: Any) -> EnvDataModule:
        chosen = {name: kwargs[name] for name in _keys(self.explicit.get("data")) if kwargs[name] != UNSAVED}
        if "env" in chosen and self.options.init_from:
            return cls(**chosen)
        return cls.load_from_checkpoint(self.source, **chosen)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self.config_init[self.subcommand].trainer
        callbacks = settings.callbacks or []
        callbacks = list(callbacks) if isinstance(callbacks, list) else [callbacks]
        if self.subcommand == "fit" and settings.enable_checkpointing is not False and not settings.barebones:
            best = self.options.best
            common: dict[str, Any] = {"enable_version_counter": False}
            if best.monitor or self.datamodule.validates:
                monitor = best.monitor or "val/return"
                self.best = Best(filename="best", monitor=monitor, mode=best.mode, save_weights_only=True, **common)
            self.last = Last(filename="last", save_on_train_epoch_end=True, **common)
            callbacks += filter(None, (self.last, self.best))
        trainer = super().instantiate_trainer(callbacks=callbacks, **kwargs)
        if self.last and not trainer.loggers:  # or each run would overwrite the one before
            folder = Path(CSVLogger(trainer.default_root_dir).log_dir) / "checkpoints"
            for callback in filter(None, (self.last, self.best)):
                callback.dirpath = str(folder.resolve())
        return trainer

    def fit(self, **kwargs: Any) -> None:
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


class Best(ModelCheckpoint):
    """Keeps `best.ckpt`."""


class Last(ModelCheckpoint):
    """Keeps `last.ckpt`. A class of its own, since Lightning allows one unmonitored callback of each."""


class SaveResolvedConfig(SaveConfigCallback):
    """Writes `config.yaml`, from which `--config` repeats the run."""

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or not trainer.loggers or trainer.log_dir is None:
            return
        config = yaml.safe_load(self.parser.dump(copy.deepcopy(self.config), skip_none=False))
        assert isinstance(pl_module, Algorithm)
        for section, saved in ((config["model"]["init_args"], pl_module), (config["data"], pl_module.task)):
            section.update({name: v for name, v in saved.hparams.items() if name in section and v != UNSAVED})
        with fsspec.open(f"{trainer.log_dir}/{self.config_filename}", "w", encoding="utf-8") as file:
            yaml.safe_dump(config, file, sort_keys=False)


def _keys(section: Any) -> list[str]:
    return [name for name in vars(section) if not name.startswith("__")] if section else []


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
            except (OSError, yaml.YAMLError):
                return  # the real parser reports it
            found.update(config if isinstance(config, dict) else {})

    parser = argparse.ArgumentParser("lit-rl", add_help=False, allow_abbrev=False)
    for names in (("--config", "-c"), ("--ckpt_path",), ("--init_from",), ("--model",)):
        parser.add_argument(*names, action=Note)
    parser.parse_known_args(flags)
    return found


def _saved_flags(source: str, found: dict[str, Any]) -> list[str]:
    """Flags for the few saved settings that the parser needs. The user's own come later, and win."""
    checkpoint = read_checkpoint(source)
    header = checkpoint[KEY]
    flags = [f"--data.env={UNSAVED}"]
    model = found.get("model")
    if not (isinstance(model, str) or (isinstance(model, dict) and "class_path" in model)):
        cls = checkpoints.algorithm_class(checkpoint, Algorithm, Algorithm)  # type: ignore[type-abstract]
        flags.append(f"--model={cls.__module__}.{cls.__qualname__}")
    if found.get("ckpt_path"):
        flags.append(f"--trainer.precision={checks.choice('precision', header['precision'], *PRECISIONS)}")
        if header["seed"] is not None:
            flags.append(f"--seed_everything={int(header['seed'])}")
    return flags
