"""The command `lit-rl tune`."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import entry_points
from itertools import count
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from lit_rl.commands import COMMANDS
from lit_rl.commands.loading import algorithm_named
from lit_rl.tuning.search import METHODS, tune
from lit_rl.tuning.trials import Objective, Trial
from lit_rl_datamodules.checks import Count, InputError
from lit_rl_datamodules.support.names import import_named


def main(args: Sequence[str]) -> None:
    options = _parser().parse_args(list(args))
    keywords = options.objective_kwargs or {}
    objective = _objective(options.objective, keywords)
    name = f"{options.objective} {json.dumps(keywords, sort_keys=True)}".removesuffix(" {}")
    passed = {key: options[key] for key in ("space", "trials", "method", "initial", "output", "resume", "seed")}
    passed |= {key: options[key] for key in ("episode_length", "reward") if options[key] is not None}
    passed |= {"algorithm": options.model and algorithm_named(options.model), "algorithm_kwargs": options.model_kwargs}
    chosen = options.log or (_default_log(max(_latest_number(), 1)) if options.resume else None)
    with nullcontext(chosen) if chosen else _new_log() as log:
        search = tune(objective, name=name, log=log, on_trial=_show, **passed)
    best, failed = search.best, sum(trial.loss is None for trial in search.trials)
    found = {"settings": best.settings, "loss": best.loss, "test_loss": search.test_loss, "trial": best.number}
    print(json.dumps(found | {**search.report, "trials": len(search.trials), "failed": failed, "log": str(log)}))


def _default_log(number: int) -> Path:
    return Path("trials.jsonl" if number == 1 else f"trials_{number}.jsonl")


def _latest_number() -> int:
    """The highest number among the default logs in the working folder, or 0 if there is none."""
    suffixes = [path.stem.removeprefix("trials_") for path in Path().glob("trials_*.jsonl")]
    return max([int(_default_log(1).exists()), *map(int, filter(str.isdecimal, suffixes))])


@contextmanager
def _new_log() -> Iterator[Path]:
    """The next default log. It is made at once, so that a search that starts at the same time takes another."""
    for number in count(_latest_number() + 1):
        with suppress(FileExistsError):
            (path := _default_log(number)).touch(exist_ok=False)
            break
    try:
        yield path
    finally:
        if path.exists() and path.read_bytes().count(b"\n") < 2:  # `--resume` must not pick a log without trials
            path.unlink()


def _objective(name: str, keywords: dict[str, Any]) -> Objective:
    plugins = {entry.name: entry.value for entry in entry_points(group="lit_rl.objectives")}
    found: Objective = import_named("objective", plugins.get(name, name))
    if not isinstance(found, type):
        if keywords:
            raise InputError("--objective_kwargs go to a class's constructor, but the objective is no class.")
        return found
    try:
        return found(**keywords)  # type: ignore[no-any-return]
    except TypeError as error:
        raise InputError(f"{name} cannot be made: {error}") from error


def _show(trial: Trial, best: Trial | None) -> None:
    outcome = f"failed, {trial.error}" if trial.loss is None else f"loss {trial.loss:.6g}"
    print(f"trial {trial.number}: {outcome}" + (f" (best {best.loss:.6g})" if best else ""), file=sys.stderr)


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lit-rl tune", description=COMMANDS["tune"].description)
    add = parser.add_argument
    table: dict[str, Any] = {"type": dict[str, Any], "metavar": "YAML"}
    names = ", ".join(entry.name for entry in entry_points(group="lit_rl.objectives"))
    add("--config", "-c", action="config", help="A YAML file with any of these options.")
    add("--objective", required=True, help=f"A function or class as module:name, or one of: {names}.")
    add("--objective_kwargs", **table, help="Keywords for a class.")
    add("--space", **table, help="Such as {rate: {low: 1e-5, high: 0.1, log: true}}. By default the objective's own.")
    add("--trials", type=Count, default=100, metavar="N", help="The budget, which includes the trials in the log.")
    add("--log", metavar="FILE", help="Keeps the trials. By default trials.jsonl, then trials_2.jsonl and so on.")
    add("--resume", action="store_true", help="Continue the search in --log, or in the latest default log.")
    add("--initial", **table, help="The first trial's settings.")
    add("--method", help=f"{', '.join(METHODS)}. By default gp, or ppo with any of the four flags for an agent.")
    add("--output", metavar="FOLDER", help="Where the objective writes its winner, if it has a `report` method.")
    add("--model", help="The agent, in place of PPO: SAC, TD3, DDPG, or a subclass as module:Class.")
    add("--model_kwargs", **table, help="Its arguments.")
    add("--episode_length", type=Count, metavar="N", help="Trials in an agent's episode. By default 4.")
    add("--reward", choices=("rank", "inverse"), help="An agent's: by default from the loss's rank, or 1 / (1 + loss).")
    add("--seed", "--seed_everything", type=Count, default=0, metavar="N", help="Seeds the method and the trials.")
    return parser
