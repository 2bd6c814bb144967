"""Train through the command line, and print the mean return of each seed's final weights over 50 episodes."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIGS = Path(__file__).resolve().parents[1] / "configs"

DEFAULTS = [
    (("PPO", "DQN", "QRDQN", "SAC"), ("CartPole-v1", "Acrobot-v1"), 100_000),
    (("A2C",), ("CartPole-v1", "Acrobot-v1"), 500_000),
    (("PPO", "DQN"), ("LunarLander-v3",), 500_000),
    (("PPO",), ("Pendulum-v1",), 200_000),
    (("SAC", "TQC", "CrossQ", "TD3", "DDPG"), ("Pendulum-v1",), 20_000),
    (("SAC",), ("Taxi-v4",), 30_000),
]
"""Runs with no setting but the environment and the steps."""

TASKS = {
    **{
        f"default-{model}-{env}": [f"--model={model}", f"--data.env={env}", f"--model.total_timesteps={steps}"]
        for models, envs, steps in DEFAULTS
        for model in models
        for env in envs
    },
    **{
        f"{path.parent.name}-{path.stem.replace('_', '-')}": [f"--config={path}"]
        for path in sorted(CONFIGS.glob("*/*.yaml"))
        if path.parent.name != "pomo"
        and path.stem not in ("tsp20", "workflow", "workflow_mixed", "energy")  # see solving.py and energy.py
        and path.stem != "tuner"  # see tuning.py
        and path.stem != "atari"  # which takes hours for each seed
    },
}


def train(flags: list[str], seed: int) -> tuple[float, float]:
    """The final return, and the seconds that the whole process took."""
    # A period longer than the run leaves one validation, at its end.
    evaluation = ["--data.eval_episodes=50", "--data.eval_every=1e12", f"--seed_everything={seed}"]
    command = [sys.executable, "-m", "lit_rl", "fit", *evaluation, *flags]
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{flags} failed:\n{done.stderr}")
    return float(done.stdout.split("val/return ")[1].split()[0].rstrip(",")), time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `lit-rl fit`.")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args, others = parser.parse_known_args()
    print("| Task | Mean return | By seed | Seconds a run |\n|---|---|---|---|")
    for name in args.tasks:
        returns, seconds = zip(*(train([*TASKS[name], *others], seed) for seed in args.seeds), strict=True)
        by_seed = ", ".join(f"{value:.1f}" for value in returns)
        print(f"| {name} | {statistics.mean(returns):.1f} | {by_seed} | {statistics.mean(seconds):.0f} |", flush=True)
