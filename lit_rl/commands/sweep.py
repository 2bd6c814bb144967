"""The command `lit-rl sweep`."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning import Callback

from lit_rl.commands import COMMANDS, trainer
from lit_rl.commands.configs import flag_values, peek_config
from lit_rl.commands.model_name import ModelName
from lit_rl.commands.refusals import refuse_unknown_arguments
from lit_rl.engine.compile.compiler import among_like_runs
from lit_rl.notices import without_notes
from lit_rl.runs.callbacks.keepers import DEFAULT_MONITOR
from lit_rl.runs.status import claim
from lit_rl.tuning.space import SearchSpace
from lit_rl.tuning.sweep.report import conclude
from lit_rl.tuning.sweep.runs import Runner
from lit_rl.tuning.sweep.spaces import default_space
from lit_rl.tuning.sweep.study import Sweep
from lit_rl.tuning.sweep.workers import run_side_by_side
from lit_rl_datamodules import InputError, checks

_OWN_KEYS = ("seed_everything", "run_dir", "ckpt_path", "best")
"""The keys of a config that a sweep sets or goes by, and so cannot search."""


def main(args: Sequence[str]) -> None:
    options, flags = _parser().parse_known_args(args)
    if not flags:
        raise InputError("Give the run to tune, as for `fit`: --config FILE, or --model and --data.env.")
    given, best = _space(options.space, flags), _section("best", flags)
    if str(_section("trainer", flags).get("devices", 1)) not in ("1", "auto") or "trainer.devices" in given:
        raise InputError(
            "A sweep's trial has one device. Leave `trainer.devices` out, and use --jobs for more at once."
        )
    counts = {name: checks.count(name, getattr(options, name), high=100_000) for name in ("trials", "seeds", "jobs")}
    folder, jobs = Path(options.run_dir).resolve(), counts.pop("jobs")
    sweep = Sweep(
        Runner(_fit, flags, best.get("monitor") or DEFAULT_MONITOR),
        SearchSpace(given),
        folder,
        **counts,
        seed=checks.count("seed", options.seed, 0, 2**31),
        maximize=best.get("mode") != "min",
        prunes=not options.no_pruning,
        storage=options.storage,
        name=options.study or (folder.name if options.storage else "sweep"),
    )
    with claim(str(folder)):
        signature = {"space": given, "config": _as_data(flags), "choice of seeds": [sweep.seed, sweep.seeds]}
        sweep.take_over(study := sweep.open(), json.loads(json.dumps(signature, default=str)))
        run_side_by_side(sweep.work, jobs)
        print(json.dumps(conclude(sweep, study)))


def _fit(words: Sequence[str], callbacks: Sequence[Callback]) -> None:
    """Without Lightning's notes, whose handlers would not follow the run's output to its log."""
    with without_notes(), among_like_runs():
        trainer.main(words, callbacks)


def _space(source: str | None, flags: list[str]) -> dict[str, Any]:
    algorithm = ModelName(flags).bundled
    if source is None and algorithm is None:
        raise InputError("Name one of lit_rl's algorithms with --model or in --config, or give a --space.")
    if not (space := peek_config(source) if source else default_space(algorithm)):
        raise InputError(f"--space must be a YAML file, or YAML, with a range for each key. {source} is neither.")
    own = [f"--{key}" for key in space]
    for flag in (*own, *(name for name, _ in flag_values(flags) if name in ("--ckpt_path", "--seed_everything"))):
        if flag.removeprefix("--").partition(".")[0] in _OWN_KEYS:
            raise InputError(f"A sweep decides `{flag[2:]}` itself. Use its --seed, and --init_from for first weights.")
    if algorithm and "model" not in space:
        refuse_unknown_arguments(algorithm, [*flags, *own])
    return space


def _section(name: str, flags: list[str]) -> dict[str, Any]:
    """The keys that the configs and flags give under `best` or `trainer`."""
    found: dict[str, Any] = {}
    for flag, value in flag_values(flags):
        if value and flag in ("--config", "-c") and isinstance(section := peek_config(value).get(name), dict):
            found |= section
        elif value and flag == f"--{name}":
            found |= peek_config(value)
        elif value and flag.startswith(f"--{name}."):
            found[flag.removeprefix(f"--{name}.")] = value
    return found


def _as_data(flags: list[str]) -> list[Any]:
    """The flags, with each config's content in place of its path."""
    return [
        [name, peek_config(value) if name in ("--config", "-c") else value]
        for name, value in flag_values(flags)
        if value
    ]


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        "lit-rl sweep",
        "lit-rl sweep --config FILE [options] [options of fit]",
        COMMANDS["sweep"].description,
        "Every other option is one of `lit-rl fit`, and goes to each run.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--space", metavar="FILE", help="Ranges by config key, as for `tune`. By default the algorithm's usual ones.")
    add("--trials", type=float, default=40, metavar="N", help="The budget, over all machines and restarts (40).")
    add("--seeds", type=float, default=3, metavar="N", help="Runs in a trial, whose scores are averaged (3).")
    add("--jobs", type=float, default=1, metavar="N", help="Trials at once, which share this machine's cores (1).")
    add("--run_dir", default="sweep", metavar="FOLDER", help="Where all goes. If it holds a sweep, that continues.")
    add(
        "--storage",
        metavar="URL",
        help="A database that several machines share, as postgresql+psycopg://user@host/name.",
    )
    add("--study", metavar="NAME", help="The study in that database. By default the name of --run_dir.")
    add("--seed", type=float, default=0, metavar="N", help="The first run's seed, and that of the search (0).")
    add("--no_pruning", action="store_true", help="Run every trial to its end.")
    return parser
