"""The commands `fit`, `validate` and `test`, which are methods of the Trainer."""

import argparse
import copy
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import yaml
from jsonargparse import set_loader
from lightning import Callback, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only

from lit_rl.commands import COMMANDS, FULL_HELP, refusals, results
from lit_rl.commands.errors import as_message
from lit_rl.commands.model_name import ModelName
from lit_rl.commands.start import Start
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import keywords
from lit_rl.core.loading import BUNDLED
from lit_rl.internals import PlainCLI
from lit_rl.runs.callbacks.episodes import SaveEpisodes
from lit_rl.runs.callbacks.keepers import DEFAULT_MONITOR
from lit_rl.runs.callbacks.record import run_folder
from lit_rl.runs.status import claim
from lit_rl.runs.trainer import make_trainer
from lit_rl_datamodules import EnvDataModule, InputError, OfflineDataModule, checks
from lit_rl_datamodules.support.plain import UNSAVED

_OTHER_SAVERS = r"""Be aware that when using `ckpt_path`.*: \[("(Best|Last|ModelCheckpoint)\{[^}]*\}"(, )?)+\]"""
"""Lightning's warning that the callbacks which wrote a checkpoint are missing, where ours take their place."""


def main(args: Sequence[str] | None, callbacks: Sequence[Callback] = ()) -> None:
    """`args` begin with the command's name. None stands for the command line."""
    method, *flags = sys.argv[1:] if args is None else args
    name = ModelName(flags := ["--help" if flag == FULL_HELP else flag for flag in flags])
    if algorithm := name.bundled:
        refusals.refuse_unknown_arguments(algorithm, flags)
    set_loader("lit_rl", name.load_config, exceptions=(yaml.YAMLError,))
    page = {"description": COMMANDS[method].description, "usage": f"lit-rl {method} [options]"}
    CLI(
        method,
        name.in_flags(flags),
        algorithm,
        callbacks,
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

    def __init__(
        self, method: str, flags: list[str], algorithm: Any, callbacks: Sequence[Callback], **kwargs: Any
    ) -> None:
        self._method, self.flags, self._callbacks = method, flags, callbacks
        self.start = Start(method, flags)
        is_offline = hasattr(algorithm or self.start.algorithm, "learn_from")
        super().__init__(Algorithm, OfflineDataModule if is_offline else EnvDataModule, **kwargs)

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the command that is to run, since the parser takes a while to describe each."""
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
        start = self.start
        words, fits = [self._method, *start.flags], self._method == "fit"
        if start.path:
            self.given = parser.parse_args(words, defaults=False)[self._method]
            """The options without their defaults, which must not replace saved values."""
        self.config = parser.parse_args(words)
        self.options = self.config[self._method]
        start.check_paths(self.options)
        refusals.check_options(self.options)
        if fits:
            refusals.check_fit_options(self.options, start.folder)
        if fits and self.options.ckpt_path:
            start.keep_seed(self.options, self.given.get("seed_everything"))

    def instantiate_classes(self) -> None:
        makers = [(self._make_model, Algorithm, True), (self._make_datamodule, EnvDataModule, True)]
        self.config_init = self.parser.instantiate(self.config, instantiators=makers)
        made = self.config_init[self._method]
        self.model, self.datamodule = made.model, made.data
        if self._method != "fit":
            unused = refusals.changed_in_vain(self.model, self.start.checkpoint.arguments)
            refusals.refuse_training_flags(self._method, self.flags, unused)
        self.trainer = self.instantiate_trainer(**made.trainer)

    @as_message()  # the parser would bury the error in one of its own
    def _make_model(self, cls: type[Algorithm], **kwargs: Any) -> Algorithm:
        if unknown := kwargs.keys() - keywords(cls) if cls in BUNDLED.values() else None:
            raise InputError(f"{cls.__name__} has no argument `{min(unknown)}`.")  # the parser passes any `dict_kwargs`
        if not self.start.path:
            return cls(**kwargs)
        load = cls.init_from if self.options.init_from else cls.load_from_checkpoint
        chosen = self._chosen("model.init_args", kwargs, self.start.checkpoint.arguments)
        return load(self.start.checkpoint.entries, **chosen | (self.options.model.get("dict_kwargs") or {}))

    def _make_datamodule(self, cls: type[EnvDataModule], **kwargs: Any) -> EnvDataModule:
        if not self.start.path:
            return cls(**kwargs)
        checkpoint, saved = self.start.checkpoint, self.start.checkpoint.data_arguments
        chosen = self._chosen("data", kwargs, saved)
        if "env" in chosen and self.options.init_from:
            return cls(**chosen)
        left_out = {} if self._method == "fit" else {"train_wrappers": None}  # so their code need not be named again
        if self.options.init_from and cls is EnvDataModule and saved.get("demonstrations") and self.start.is_cloned:
            left_out = {"demonstrations": None}
        datamodule = cls.load_from_checkpoint(checkpoint.entries, **left_out | chosen)
        changed = "env_kwargs" in chosen or "env" in datamodule.changes(checkpoint.header, saved)[0]
        for name in ("eval_env", "eval_env_kwargs"):
            if changed and self._method != "fit" and saved[name] and name not in chosen:
                raise InputError(f"The saved `{name}` would override your flags. Set --data.{name}, if only to null.")
        return datamodule

    def _chosen(self, section: str, parsed: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """The arguments that the user gave. A flag for one key of a dict leaves its other saved keys."""
        chosen = {}
        for name in vars(self.given.get(section) or argparse.Namespace()).keys() & parsed.keys():
            one_key = re.compile(rf"--{section.split('.')[0]}(\.init_args)?\.{name}\.")
            if isinstance(saved.get(name), dict) and any(map(one_key.match, self.flags)):
                chosen[name] = saved[name] | parsed[name]
            elif parsed[name] != UNSAVED:
                chosen[name] = parsed[name]
        return chosen

    def instantiate_trainer(self, **settings: Any) -> Trainer:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "GPU available but not used")  # a flag or the checkpoint chose that
                if self._method == "fit" and not settings["barebones"]:
                    return self._trainer_with_folder(settings)
                given, file = settings.pop("callbacks") or [], self.options.episodes_file
                given = given if isinstance(given, list) else [given]
                return Trainer(callbacks=[*given, SaveEpisodes(file)] if file else given, **settings)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"The Trainer refuses its settings: {error}") from error

    def _trainer_with_folder(self, settings: dict[str, Any]) -> Trainer:
        options, folder = self.options, self.start.folder
        monitor = options.best.monitor or DEFAULT_MONITOR
        if refusals.chooses_best(options) and monitor.startswith("val/") and not self.datamodule.validates:
            raise InputError(f"--best.monitor is {monitor}, but validation is off.")
        if folder and rank_zero_only.rank == 0:  # type: ignore[attr-defined]
            claim(folder).close()  # `Record` refuses a busy folder too, but only after the other ranks have started
        config = yaml.safe_load(self._subparser.dump(copy.deepcopy(options), skip_unset=False))
        config["data"].pop("task_changed", None)  # in the saved config, it would allow every later change too
        if self._callbacks:
            given = settings["callbacks"] or []
            settings["callbacks"] = [*(given if isinstance(given, list) else [given]), *self._callbacks]
        return make_trainer(folder, config, monitor, options.best.mode, options.snapshot_every, **settings)

    def fit(self, **kwargs: Any) -> None:
        self.start.checkpoint.entries.clear()  # its tensors keep the old file open
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _OTHER_SAVERS)
            self.trainer.fit(weights_only=True, **kwargs)

    def validate(self, ckpt_path: str, verbose: bool, **kwargs: Any) -> None:
        results.print_evaluation(self.trainer.validate(verbose=False, **kwargs), verbose)

    def test(self, ckpt_path: str, verbose: bool, **kwargs: Any) -> None:
        results.print_evaluation(self.trainer.test(verbose=False, **kwargs), verbose)

    @rank_zero_only
    def after_fit(self) -> None:
        options, metrics = self.options, self.trainer.callback_metrics
        has_folder = not (options.trainer.barebones or options.trainer.fast_dev_run)
        results.print_run(self.model.env_steps, metrics, run_folder(self.trainer) if has_folder else None)
        monitor = options.best.monitor or DEFAULT_MONITOR
        expects_best = refusals.chooses_best(options) or self.datamodule.validates
        if expects_best and refusals.saves_checkpoints(options) and metrics and monitor not in metrics:
            raise InputError(f"There is no best.ckpt, because {monitor} was never logged.")
