"""How many of the RL Baselines3 Zoo's entries convert and begin to train, and what a few of them learn."""

import argparse
import logging
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import gymnasium as gym
import yaml
from learning import train
from lightning import Trainer

from lit_rl import EnvDataModule, InputError
from lit_rl.algorithms import BUNDLED
from lit_rl.importing.settings import DEFAULTS
from lit_rl.importing.zoo import from_zoo

PUBLISHED = {
    ("ppo", "CartPole-v1"): 500,
    ("ppo", "Pendulum-v1"): -172.2,
    ("a2c", "Acrobot-v1"): -83.4,
    ("a2c", "MountainCarContinuous-v0"): 91.2,
}
"""Mean returns in the Zoo's `benchmark.md`, each from one run."""


def outcome(path: Path, env: str, trains: bool) -> str:
    try:
        config = from_zoo(path, {"atari": "ALE/Pong-v5", "default": "Unlisted-v0"}.get(env, env))
    except InputError as error:
        return "refused for " + str(error).split("`")[1]
    if not (trains and env in gym.registry):
        return "converted"
    cls, arguments = BUNDLED[config["model"]["class_path"]], config["model"]["init_args"]
    # A few steps and updates, with everything else as it was converted.
    short = (
        {"n_steps": 4}
        if "n_epochs" in cls.declared or "gae_lambda" in cls.declared
        else {"learning_starts": 0, "train_freq": 1}
    )
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    try:
        data = EnvDataModule(**config["data"], eval_episodes=0, num_workers=0)
        Trainer(max_steps=1, **off).fit(cls(**arguments | short, compile=False), data)
    except (InputError, ImportError) as error:
        return f"converted, but cannot run: {str(error)[:100]}"
    return "converted and trained"


def print_returns(folder: Path, seeds: list[int]) -> None:
    for (name, env), published in PUBLISHED.items():
        with tempfile.TemporaryDirectory() as scratch:
            (config := Path(scratch, "zoo.yaml")).write_text(yaml.safe_dump(from_zoo(folder / f"{name}.yml", env)))
            returns = [f"{train([f'--config={config}'], seed)[0]:.1f}" for seed in seeds]
        print(f"{name} on {env}: {', '.join(returns)}, published {published}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="`hyperparams` of the package rl-zoo3")
    parser.add_argument("--train", action="store_true", help="make one update where the environment is registered")
    parser.add_argument("--seeds", nargs="+", type=int, help="also train a few entries to their end")
    args, counts = parser.parse_args(), Counter[str]()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for file in (args.folder / f"{name.lower()}.yml" for name in DEFAULTS):
        counts.update(outcome(file, entry, args.train) for entry in yaml.safe_load(file.read_text()))
    for text, count in counts.most_common():
        print(count, text)
    if args.seeds:
        print_returns(args.folder, args.seeds)
