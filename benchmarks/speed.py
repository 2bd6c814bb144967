"""Time lit_rl beside its peers, and print the tables of ratios. Run nothing else meanwhile."""

import argparse
import json
import math
import operator
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from processes import HERE, machine, run, run_script
from trained import GOALS
from turns import take_turns
from workloads import POMO, REFERENCE, SURVEY, WORKLOADS

SB3 = "stable_baselines3"
NAMES = {"sbx": "SBX", "rejax": "rejax", "rl4co": "RL4CO"}
WITHOUT_PEER = {
    "ppo/workflow.yaml": "--model.total_timesteps=1.5e5",
    "pomo/coalition.yaml": "--model.total_instances=960",
}
LIT_RL = [sys.executable, "-m", "lit_rl"]
AUTO = [
    "--model PPO --data.env CartPole-v1 --model.total_timesteps 2e5",
    "--model PPO --data.env CartPole-v1 --model.total_timesteps 4e5",
    "--model PPO --data.env lit_rl/Pendulum-v0 --model.total_timesteps 3e5",
    "--model SAC --data.env Pendulum-v1 --model.total_timesteps 6e3",
]
"""Runs near the length from which compiling pays, where the choice is hardest."""


def job(name: str, library: str, *flags: str, python: str = sys.executable) -> list[str]:
    """The command that trains in turns, for longer than it will be timed."""
    if name in POMO:
        return [python, "pomo_runners.py", library, POMO[name], "--batches=2000"]
    return [python, "runners.py", name, library, "--scale=40", *flags]


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(map(operator.truediv, ours, theirs, strict=True))


def training(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Workload", "Steps/s", "vs SB3", "vs other peer", "Eager vs SB3", "In environments"]
    with TemporaryDirectory() as cache:
        for name in args.workloads:
            peers = ("rl4co",) if name in POMO else WORKLOADS[name].peers if args.device == "cpu" else (SB3,)
            variants = ["compiled", *peers, *[f"{SB3} --threads=2", "environments"] * (SB3 in peers)]
            variants += ["eager"] * (SB3 in peers and name in REFERENCE)
            pythons = [args.rl4co_python if each == "rl4co" else sys.executable for each in variants]
            flags = ([*each.split(), f"--device={args.device}"] for each in variants)
            jobs = [job(name, *each, python=python) for each, python in zip(flags, pythons, strict=True)]
            rates = dict(zip(variants, take_turns(jobs, cache, args.rounds), strict=True))
            print(name, {key: [round(rate) for rate in each] for key, each in rates.items()}, file=sys.stderr)
            ours, sb3 = rates["compiled"], max((rates[k] for k in rates if SB3 in k), key=statistics.median, default=[])
            yield [
                name,
                f"{statistics.median(ours):,.0f}",
                f"{median_ratio(ours, sb3):.2f}" if sb3 else "",
                ", ".join(f"{median_ratio(ours, rates[peer]):.2f} {NAMES[peer]}" for peer in peers if peer != SB3),
                f"{median_ratio(rates['eager'], sb3):.2f}" if "eager" in rates else "",
                f"{median_ratio(ours, rates['environments']):.0%}" if sb3 else "",
            ]


def starts(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Workload", "Cold (s)", "Warm", "Eager", "SB3", "Peak (MB)", "SB3's", "Ratio"]
    for name in ("ppo-cartpole", "sac-cheetah", "dqn-cartpole"):
        with TemporaryDirectory() as cache:
            runs = [run_script("runners.py", [name, each], cache) for each in ("compiled", "compiled", "eager", SB3)]
        ours, theirs = (each["peak_megabytes"] for each in runs[1::2])
        seconds = (f"{each['start_up_seconds']:.1f}" for each in runs)
        yield [name, *seconds, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]


def bfloat16(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Workload", "`bf16-mixed` over float32"]
    with TemporaryDirectory() as cache:
        for name in ("sac-cheetah", "ppo-wide", "ppo-atari", "ppo-cartpole"):
            jobs = [job(name, "compiled", f"--precision={precision}") for precision in ("bf16-mixed", "32-true")]
            yield [name, f"{median_ratio(*take_turns(jobs, cache, args.rounds)):.2f}"]


def tasks(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Config", "Compiled (steps/s)", "Eager", "Ratio"]

    def rate(config: str, choice: str) -> float:
        flags = [f"--config={HERE.parent}/configs/{config}", WITHOUT_PEER[config], f"--model.compile={choice}"]
        flags += ["--data.eval_every=1e12", "--trainer.log_every_n_steps=1", "--run_dir=run"]
        with TemporaryDirectory() as cache:
            run([*LIT_RL, "fit", *flags], cache)
            rows = map(json.loads, Path(cache, "run/metrics.jsonl").read_text().splitlines())
        return float(statistics.median(row["train/steps_per_second"] for row in rows))

    for config in WITHOUT_PEER:
        compiled, eager = rate(config, "true"), rate(config, "false")
        yield [f"`{config}`", f"{compiled:,.0f}", f"{eager:,.0f}", f"{compiled / eager:.2f}"]


def waits(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Wait", "lit_rl (ms)", "SB3 (ms)", "Ratio"]
    with TemporaryDirectory() as cache:
        ours, theirs = (run_script("waits.py", [library], cache) for library in ("lit_rl", SB3))
        for flags in ("--help", "fit --help-all"):
            ours[name := f"`lit-rl {flags}`, against importing SB3"] = run([*LIT_RL, *flags.split()], cache)[0]
            theirs[name] = run([sys.executable, "-c", f"import {SB3}"], cache)[0]
    for name in (name for name in ours if name != "seconds"):
        times = (f"{float(f'{1e3 * side[name]:.3g}'):,g}" for side in (ours, theirs))
        yield [name, *times, f"{theirs[name] / ours[name]:.2f}"]


def trained(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Goal", "lit_rl (s)", "By seed", "SB3 (s)", "By seed", "Ratio"]

    def seconds(goal: str, library: str, seed: int) -> float:
        with TemporaryDirectory() as cache:
            result = run_script("trained.py", [goal, library, str(seed)], cache)
        return result["seconds"] - result["evaluating_seconds"] if result["reached"] else math.inf

    for goal in GOALS:
        pairs = [[seconds(goal, library, seed) for library in ("lit_rl", SB3)] for seed in range(args.seeds)]
        sides = [(statistics.median(side), ", ".join(f"{s:.0f}" for s in side)) for side in zip(*pairs, strict=True)]
        cells = [cell for median, each in sides for cell in (f"{median:.1f}", each)]
        yield [goal, *cells, f"{sides[1][0] / sides[0][0]:.2f}"]


def auto(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["`lit-rl fit`", "Eager (s)", "Compiled (s)", '`"auto"` (s)', "Over the better"]

    def seconds(flags: str, choice: str) -> float:
        with TemporaryDirectory() as cache:
            return run([*LIT_RL, "fit", *flags.split(), f"--model.compile={choice}"], cache)[0]

    for flags in AUTO:
        times = [seconds(flags, choice) for choice in ("false", "true", "auto")]
        short = ", ".join(flags.split()[1::2]) + " steps"
        yield [short, *(f"{time:.0f}" for time in times), f"{times[2] / min(times[:2]) - 1:+.0%}"]


TABLES: dict[str, Any] = {table.__name__: table for table in (training, starts, bfloat16, tasks, waits, trained, auto)}

if __name__ == "__main__":
    everything = [*REFERENCE, *POMO, *SURVEY]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--workloads", nargs="+", choices=everything, default=everything, help="for `training`")
    parser.add_argument("--rounds", type=int, default=7, help="for `training` and `bfloat16`: each library's turns")
    parser.add_argument("--seeds", type=int, default=5, help="for `trained`")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for `training`")
    parser.add_argument("--rl4co-python", default=sys.executable, help="an interpreter that has rl4co")
    options = parser.parse_args()
    print(machine(), end="\n\n")
    for table in options.tables:
        for index, row in enumerate(TABLES[table](options)):
            print(f"| {' | '.join(row)} |" + ("" if index else "\n|" + "---|" * len(row)), flush=True)
        print()
