"""Trials per hour of `lit-rl sweep` and of the RL Baselines3 Zoo. Run nothing else meanwhile.

Both start from the Zoo's entry for PPO on CartPole, and have a process on each core. lit_rl searches its default space
with an empty compiler cache, and the Zoo is then given the very same trials. Neither prunes, since they would stop
different trials.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import processes

ENV, EVALUATIONS, EPISODES = "CartPole-v1", 10, 10
JOBS = os.process_cpu_count() or 1


def run_ours(folder: str, entries: Path, trials: int, steps: int) -> float:
    """The seconds of the whole command, with the winner's further run."""
    command = [sys.executable, "-m", "lit_rl"]
    processes.run([*command, "import", f"--zoo={entries}", f"--env={ENV}", "--output=zoo.yaml"], folder)
    search = [f"--trials={trials}", "--seeds=1", f"--jobs={JOBS}", "--no_pruning", "--run_dir=sweep"]
    evaluation = [f"--data.eval_every={steps // EVALUATIONS}", f"--data.eval_episodes={EPISODES}"]
    fit = ["--config=zoo.yaml", f"--model.total_timesteps={steps}", *evaluation]
    return processes.run([*command, "sweep", *search, *fit], folder)[0]


def run_zoo(folder: str, python: str, trials: int, steps: int) -> float:
    flags = ["--algo=ppo", f"--env={ENV}", f"--n-timesteps={steps}", "--optimize-hyperparameters", "--pruner=none"]
    flags += [f"--max-total-trials={trials}", "--storage=./zoo.log", "--study-name=zoo", "--no-optim-plots"]
    flags += [f"--n-evaluations={EVALUATIONS}", f"--eval-episodes={EPISODES}", f"--n-eval-envs={EPISODES}"]
    command, started = [python, __file__, "--zoo-worker", *flags, "--num-threads=1"], time.perf_counter()
    with ThreadPoolExecutor(JOBS) as pool:
        list(pool.map(processes.run, [command] * JOBS, [folder] * JOBS))
    return time.perf_counter() - started


def work_for_zoo() -> None:
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
    from rl_zoo3.train import train

    with Path("sweep/trials.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))

    def same_as_ours(trial: Any, *_: Any) -> dict[str, Any]:
        row = rows[trial.number % len(rows)]
        return {key.removeprefix("model."): json.loads(row[key]) for key in row if key.startswith("model.")}

    HYPERPARAMS_SAMPLER["ppo"] = same_as_ours
    train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has rl-zoo3, which holds Pillow back")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    find = "import importlib.util as u; print(u.find_spec('rl_zoo3').submodule_search_locations[0])"
    entries = Path(subprocess.check_output([args.python, "-c", find], text=True).strip(), "hyperparams", "ppo.yml")
    with tempfile.TemporaryDirectory() as folder:
        ours = run_ours(folder, entries, args.trials, args.steps)
        theirs = run_zoo(folder, args.python, args.trials, args.steps)
    print(processes.machine())
    print(f"Trials per hour: {3600 * args.trials / ours:.0f}, and {3600 * args.trials / theirs:.0f} in the Zoo")
    print(f"Ratio: {theirs / ours:.2f}")


if __name__ == "__main__":
    if "--zoo-worker" in sys.argv:
        sys.argv.remove("--zoo-worker")
        work_for_zoo()
    else:
        main()
