"""Time lit_rl beside its peers, and print the tables of ratios. Run nothing else meanwhile."""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from processes import HERE, Result, machine, run, run_script
from trained import GOALS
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


def turns(name: str, args: argparse.Namespace) -> dict[str, list[Result]]:
    """Each library's runs of one workload. They take turns, so that the machine's drift reaches all alike."""
    if name in POMO:
        jobs = [(library, "pomo_runners.py", [library, POMO[name]]) for library in ("compiled", "rl4co")]
    else:
        peers = [peer for peer in WORKLOADS[name].peers if args.device == "cpu" or peer == SB3]
        variants = [[library] for library in ("compiled", *["eager"] * (name in REFERENCE), *peers)]
        variants += [[SB3, "--threads=2"], ["environments"]] * (SB3 in peers)
        jobs = [(variant[0], "runners.py", [name, *variant, f"--device={args.device}"]) for variant in variants]
    runs: dict[str, list[Result]] = {library: [] for library, _, _ in jobs}
    with TemporaryDirectory() as cache:
        # The second compiled run finds a warm cache.
        for library, script, arguments in jobs * args.repeats + jobs[:1] * (args.repeats == 1 and name not in SURVEY):
            python = args.rl4co_python if library == "rl4co" else sys.executable
            runs[library].append(run_script(script, arguments, cache, python))
    return runs


def training(args: argparse.Namespace) -> Iterator[list[str]]:
    yield [
        "Workload",
        "Steps/s",
        "vs SB3",
        "vs other peer",
        "Eager vs SB3",
        "In environments",
        "Start (s): cold, warm",
        "Peak (MB), SB3's",
    ]
    cartpole = math.nan
    for name in args.workloads:
        runs = turns(name, args)
        rates = {library: max(result["rate"] for result in results) for library, results in runs.items()}
        if args.repeats == 1:  # It would be unfair to take the better of two runs on one side.
            rates["compiled"] = runs["compiled"][0]["rate"]
        cartpole = rates[SB3] if name == "ppo-cartpole" else cartpole
        sb3 = rates.get(SB3, cartpole if "rejax" in rates else math.nan)
        others = [f"{rates['compiled'] / rates[peer]:.2f} {label}" for peer, label in NAMES.items() if peer in rates]
        peaks = [f"{runs[library][-1]['peak_megabytes']:,.0f}" for library in ("compiled", SB3) if library in runs]
        compiled, eager = (f"{rates[m] / sb3:.2f}" if m in rates and sb3 > 0 else "" for m in ("compiled", "eager"))
        share = f"{rates['compiled'] / rates['environments']:.0%}" if "environments" in rates else ""
        starts = ", ".join(f"{result['start_up_seconds']:.0f}" for result in runs["compiled"][:2])
        yield [name, f"{rates['compiled']:,.0f}", compiled, ", ".join(others), eager, share, starts, ", ".join(peaks)]


def bfloat16(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Workload", "float32 (steps/s)", "`bf16-mixed`", "Ratio"]
    for name in ("sac-cheetah", "td3-cheetah", "ppo-wide", "ppo-atari", "ppo-cartpole"):
        with TemporaryDirectory() as cache:
            flags = ([name, "compiled", f"--precision={precision}"] for precision in ("32-true", "bf16-mixed"))
            full, mixed = (run_script("runners.py", each, cache)["rate"] for each in flags)
        yield [name, f"{full:,.0f}", f"{mixed:,.0f}", f"{mixed / full:.2f}"]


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
        for flags in ("--help", "fit --help"):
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


TABLES: dict[str, Any] = {table.__name__: table for table in (training, bfloat16, tasks, waits, trained, auto)}

if __name__ == "__main__":
    everything = [*REFERENCE, *POMO, *SURVEY]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--workloads", nargs="+", choices=everything, default=everything, help="for `training`")
    parser.add_argument("--repeats", type=int, default=1, help="for `training`: the best of this many runs counts")
    parser.add_argument("--seeds", type=int, default=5, help="for `trained`")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for `training`")
    parser.add_argument("--rl4co-python", default=sys.executable, help="an interpreter that has rl4co")
    options = parser.parse_args()
    print(machine(), end="\n\n")
    for table in options.tables:
        for index, row in enumerate(TABLES[table](options)):
            print(f"| {' | '.join(row)} |" + ("" if index else "\n|" + "---|" * len(row)), flush=True)
        print()
