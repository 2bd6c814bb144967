"""What recorded steps are worth, and how fast BC and IQL learn from them.

The experts and their recordings are kept in FOLDER, and are not made again.
"""

import argparse
import sys
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from jsonargparse import get_loader
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from stopper import Stopper
from turns import take_turns

import lit_rl
from lit_rl_datamodules.offline.steps import Steps

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
TEACHER_SEED, EPISODES, ROUNDS = 100, 50, 7
HOPPER_STEPS, HOPPER_STAGES = 140_000, 14
HOPPER_LEARNER = {"total_updates": 30_000, "net_arch": [128, 128]}
SPARSE_GOAL = 90


def trainer(*callbacks: Any) -> Trainer:
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(callbacks=list(callbacks), enable_checkpointing=saves, **quiet)


def fit(config: str, seed: int, *callbacks: Any, changes: Any = None, **data: Any) -> Any:
    """The model that a shipped config trains, with `changes` to its arguments. None leaves one out."""
    seed_everything(seed, verbose=False)
    settings = get_loader("yaml")((CONFIGS / config).read_text())
    arguments = settings["model"]["init_args"] | (changes or {})
    model = getattr(lit_rl, settings["model"]["class_path"])(**{k: v for k, v in arguments.items() if v is not None})
    trainer(*callbacks).fit(model, lit_rl.EnvDataModule(**settings["data"] | data))
    return model


def score(model: Any, env: str) -> float:
    task = lit_rl.EnvDataModule(env, eval_episodes=EPISODES)
    return trainer().validate(model, task, verbose=False)[0]["val/return"]


def learn_offline(name: str, path: Path, env: str, seed: int, **arguments: Any) -> float:
    seed_everything(seed, verbose=False)
    trainer().fit(model := getattr(lit_rl, name)(**arguments), lit_rl.OfflineDataModule(path, env, eval_episodes=0))
    return score(model, env)


def report(name: str, values: list[float]) -> None:
    print(f"{name}: {fmean(values):,.1f} ({', '.join(f'{value:,.1f}' for value in values)})", flush=True)


def cloning(folder: Path, seeds: list[int]) -> None:
    env, expert, path = "LunarLander-v3", folder / "lander.ckpt", folder / "lander.npz"
    if not path.exists():
        model = fit("ppo/lunar_lander.yaml", TEACHER_SEED, changes={"total_timesteps": 500_000}, eval_episodes=0)
        model.trainer.save_checkpoint(expert)
        lit_rl.record(expert, path, episodes=50)
    report("The expert", [score(lit_rl.PPO.load_from_checkpoint(expert), env)])
    report("BC", [learn_offline("BC", path, env, seed) for seed in seeds])


def mixed(folder: Path, seeds: list[int]) -> None:
    """The data has sampled episodes from each stage of one agent's training."""
    env, path = "Hopper-v5", folder / "hopper.npz"
    if not path.exists():
        keeper = ModelCheckpoint(folder / "hopper", save_top_k=-1, save_weights_only=True)
        stages = {"eval_every": HOPPER_STEPS // HOPPER_STAGES, "eval_episodes": 0}
        fit("continuous.yaml", TEACHER_SEED, keeper, changes={"total_timesteps": HOPPER_STEPS}, env=env, **stages)
        parts = []
        for seed, checkpoint in enumerate(sorted((folder / "hopper").glob("*.ckpt"))):
            lit_rl.record(
                checkpoint, part := checkpoint.with_suffix(".npz"), episodes=20, seed=seed, deterministic=False
            )
            parts.append(np.load(part))
        joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0] if key != "spaces"}
        np.savez(path, **joined, spaces=parts[0]["spaces"])
    returns = (steps := Steps(path)).returns()
    print(f"The data: {returns.mean():,.1f} ({returns.min():,.0f} to {returns.max():,.0f}) in {len(steps):,} steps")
    for name in ("BC", "IQL"):
        report(name, [learn_offline(name, path, env, seed, **HOPPER_LEARNER) for seed in seeds])


def sparse(folder: Path, seeds: list[int]) -> None:
    """The steps after which validation first reaches the goal. A run that never does counts with all of its own."""
    config, expert, path = "sac/mountain_car.yaml", folder / "car.ckpt", folder / "car.npz"
    if not path.exists():
        fit(config, TEACHER_SEED, Stopper(SPARSE_GOAL), eval_every=1000).trainer.save_checkpoint(expert)
        lit_rl.record(expert, path, episodes=20)
    for noise, changes in {"SAC's own noise": {"use_sde": None, "log_std_init": None}, "gSDE": {}}.items():
        for name, given in {"without": None, "with": path}.items():
            options = {"changes": changes, "eval_every": 500, "demonstrations": given}
            steps = [fit(config, seed, Stopper(SPARSE_GOAL), **options).env_steps for seed in seeds]
            report(f"{noise}, {name} demonstrations", steps)


def speed(folder: Path, python: str) -> None:
    print("| Algorithm | Updates/s | vs d3rlpy | Eager vs d3rlpy |\n|---|---|---|---|")
    for name in ("BC", "IQL"):
        commands = [[sys.executable, "offline_runners.py", name, mode] for mode in ("compiled", "eager")]
        commands += [[python, "offline_runners.py", name, "d3rlpy", f"--threads={threads}"] for threads in (1, 2)]
        compiled, eager, *peers = take_turns(commands, str(folder), ROUNDS)
        ratios = (median(np.divide(own, max(peers, key=median))) for own in (compiled, eager))
        print(f"| {name} | {median(compiled):,.0f} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    experiments = {each.__name__: each for each in (cloning, mixed, sparse)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--experiments", nargs="*", choices=experiments, default=list(experiments))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--d3rlpy-python", help="an interpreter that has d3rlpy, to time the updates against")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for chosen in args.experiments:
        experiments[chosen](args.folder.resolve(), args.seeds)
    if args.d3rlpy_python:
        speed(args.folder.resolve(), args.d3rlpy_python)
