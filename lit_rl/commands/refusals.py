"""The flags of `fit`, `validate` and `test` that the parser takes, but that would go unused or cannot work."""

import re
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lit_rl.checkpoints.arguments import CODE, changed_arguments
from lit_rl.commands.configs import flag_values, peek_config
from lit_rl.core.advice import AS_FLAGS, instead_of
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import Kind, keywords
from lit_rl.core.loading import BUNDLED, of_kind, training_only
from lit_rl_datamodules import InputError, checks

_FOR_FIT = re.compile(
    r"run_dir|init_from|snapshot_every|best(\..*)?|data\.(eval_every|opponent_every|train_wrappers\+?)"
    r"|trainer\.((max|min)_(epochs|steps|time)|limit_train_batches|val_check_interval|check_val_every_n_epoch)"
)
_UNUSED = {
    "num_sanity_val_steps": "there is no sanity check. Run `lit-rl validate`, or `--trainer.fast_dev_run true`",
    "gradient_clip_algorithm": "the algorithm clips its own gradients, by `max_grad_norm`",
}
"""Settings of the Trainer that lit_rl passes over in Python, where it cannot tell them from their defaults."""


def refuse_training_flags(command: str, flags: Sequence[str], arguments: Collection[str] = ()) -> None:
    """For `validate` and `test`. A config may have such keys, since one config serves all three commands.

    Args:
        command: The name of the command that runs.
        flags: The flags that the user gave.
        arguments: The model's arguments whose flags are refused too.
    """
    for name in (flag[2:].partition("=")[0].replace(".init_args.", ".", 1) for flag in flags if flag.startswith("--")):
        section, argument, *_ = f"{name}.".split(".")
        if _FOR_FIT.fullmatch(name) or (section == "model" and argument in arguments):
            raise InputError(f"--{name} is for `fit`, and would change nothing in `{command}`.")


def refuse_unknown_arguments(cls: type[Algorithm], flags: Sequence[str]) -> None:
    """Say in one line what to write for a flag or a config's key that a bundled algorithm lacks."""
    given = []
    for flag, value in flag_values(flags):
        if flag.startswith("--model."):
            given.append(re.split(r"[.+]", flag.removeprefix("--model.").removeprefix("init_args."))[0])
        elif value and flag in ("--config", "-c") and isinstance(model := peek_config(value).get("model"), dict):
            given += [*map(str, model["init_args"])] if isinstance(model.get("init_args"), dict) else []
    known = keywords(cls)
    for name in given:
        if name not in (*known, "help", "class_path", "dict_kwargs", "init_args"):
            advice = instead_of(name, known, AS_FLAGS) or f"`--model.help {cls.__name__}` lists those that it has."
            raise InputError(f"{cls.__name__} has no argument `{name}`. {advice}")


def changed_in_vain(model: Algorithm, saved: Mapping[str, Any]) -> set[str]:
    """The arguments that differ from the `saved` ones and have no part in how the model acts."""
    changed = changed_arguments(saved, model.arguments)
    if model.compile_choice is not True:  # a flag that turns compilation off is obeyed, as evaluation has none
        changed.discard("compile")
    if type(model) not in BUNDLED.values():  # a user's own class may act by any other argument
        return changed & {*training_only(type(model)), model.budget.argument}
    networks = (name for code in CODE.keys() - {"optimizer"} for name in (code, f"{code}_kwargs"))
    return changed - {*of_kind(model, Kind.WEIGHTS), *networks, "num_threads"}


def check_options(options: Any) -> None:
    """Check the parsed options, before anything is made from them."""
    for name in ("trainer", "data", "best"):
        if not isinstance(options[name], Namespace):
            raise InputError(f"`{name}` in a config takes keys with their values, not {options[name]!r}.")
    for name in ("best.monitor", "episodes_file"):
        if options[name] == "":
            raise InputError(f"--{name} is empty.")
    if type(options.seed_everything) is int:
        checks.count("seed_everything", options.seed_everything, 0, 2**32 - 1)
    for name, reason in _UNUSED.items():
        if options.trainer[name]:
            raise InputError(f"--trainer.{name} would change nothing: {reason}.")


def check_fit_options(options: Any, folder: str | None) -> None:
    """Check what only `fit` asks of the options. `folder` is that of `--run_dir`."""
    if options.episodes_file:
        raise InputError("--episodes_file is for `validate` and `test`. Run one of them after `fit`.")
    if not saves_checkpoints(options) and (folder or chooses_best(options)):
        flag = "--run_dir" if folder else "--best"
        raise InputError(f"{flag} needs checkpoints, but the Trainer's settings turn them off.")
    if options.trainer.barebones and options.snapshot_every is not None:
        raise InputError("--snapshot_every needs a run's folder, which --trainer.barebones goes without.")
    if folder and options.trainer.default_root_dir is not None:
        raise InputError("--run_dir takes the place of --trainer.default_root_dir. Give only one.")


def saves_checkpoints(options: Any) -> bool:
    return options.trainer.enable_checkpointing is not False and not options.trainer.barebones


def chooses_best(options: Any) -> bool:
    """Whether the user has said how best.ckpt is picked."""
    return bool(options.best.monitor is not None or options.best.mode != "max")
