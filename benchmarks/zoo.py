"""How many of the RL Baselines3 Zoo's entries convert, and how many of those begin to train."""

import argparse
import logging
import warnings
from collections import Counter
from pathlib import Path

import gymnasium as gym
import yaml
from lightning import Trainer

from lit_rl import EnvDataModule, InputError
from lit_rl.algorithms import BUNDLED
from lit_rl.importing.settings import DEFAULTS
from lit_rl.importing.zoo import from_zoo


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="`hyperparams` of the package rl-zoo3")
    parser.add_argument("--train", action="store_true", help="make one update where the environment is registered")
    args, counts = parser.parse_args(), Counter[str]()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for file in (args.folder / f"{name.lower()}.yml" for name in DEFAULTS):
        counts.update(outcome(file, entry, args.train) for entry in yaml.safe_load(file.read_text()))
    for text, count in counts.most_common():
        print(count, text)
