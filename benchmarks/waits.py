"""What a user waits for besides training, in one library. It prints the seconds as a line of JSON."""

import argparse
import io
import json
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import libraries
import numpy as np
import torch
from gymnasium.vector.utils import batch_space
from workloads import WORKLOADS, Workload

PREDICTED = {
    "ppo-cheetah": (1, 64, 1024),
    "sac-cheetah": (1, 64, 1024),
    "dqn-cartpole": (1,),
    "ppo-dict": (1, 64),
    "ppo-masks": (1,),
    "ppo-atari": (1, 64),
}
EPISODES, STORED = 10, 20_000
_SAC = WORKLOADS["sac-cheetah"]
REPLAY = replace(_SAC, num_envs=8, settings=_SAC.settings | {"learning_starts": STORED})
"""It only collects."""


def seconds(action: Callable[[], Any]) -> float:
    number = max(1, int(0.05 / timeit.timeit(action, number=1)))
    return min(timeit.repeat(action, number=number, repeat=3)) / number


class Ours:
    def __init__(self, work: Workload, steps: int) -> None:
        self.model, self.data = libraries.ours(work, steps, False)
        self.work, self.trainer = work, self.new_trainer()
        self.trainer.fit(self.model, self.data)

    def new_trainer(self) -> Any:
        from lightning import Trainer

        return Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False)

    def predict(self, observation: Any, mask: Any) -> Any:
        return self.model.predict(observation, action_mask=mask)

    def validate(self) -> None:
        self.new_trainer().validate(self.model, libraries.ours(self.work, 1, False, EPISODES)[1], verbose=False)

    def save(self) -> None:
        self.trainer.save_checkpoint("model.ckpt")

    def resume(self) -> None:
        self.new_trainer().fit(*libraries.ours(self.work, STORED, False), ckpt_path="model.ckpt")

    def export(self) -> None:
        import lit_rl

        lit_rl.export(self.model, "policy.onnx")


class Theirs:
    def __init__(self, work: Workload, steps: int) -> None:
        self.work, self.model = work, libraries.peer(work).learn(steps)

    def predict(self, observation: Any, mask: Any) -> Any:
        return self.model.predict(observation, deterministic=True, **{} if mask is None else {"action_masks": mask})

    def validate(self) -> None:
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.evaluation import evaluate_policy

        evaluate_policy(self.model, make_vec_env(self.work.env, EPISODES), EPISODES)

    def save(self) -> None:
        self.model.save("model.zip")
        self.model.save_replay_buffer("replay.pkl")

    def resume(self) -> None:
        from stable_baselines3.common.env_util import make_vec_env

        model = type(self.model).load("model.zip", make_vec_env(self.work.env, self.work.num_envs))
        model.load_replay_buffer("replay.pkl")

    def export(self) -> None:
        torch.distributions.Distribution.set_default_validate_args(False)  # or it does not trace
        example = torch.zeros(2, *self.model.observation_space.shape)
        with io.BytesIO() as file:
            torch.onnx.export(self.model.actor.eval(), (example, True), file, dynamic_shapes=({0: "batch"}, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=("lit_rl", "stable_baselines3"))
    agent, result = Ours if parser.parse_args().library == "lit_rl" else Theirs, {}
    for name, batches in PREDICTED.items():
        work = WORKLOADS[name]
        briefly = {"n_steps": 8, "batch_size": 8, "n_epochs": 1} if work.algorithm == "PPO" else {}
        trained, env = agent(replace(work, settings=work.settings | briefly), 1), libraries.make_env(work)
        for rows in batches:
            space = env.observation_space if rows == 1 else batch_space(env.observation_space, rows)
            mask = np.ones(env.action_space.n, np.int8) if work.masks else None
            result[f"`predict`, {name}, {rows:,} at once"] = seconds(partial(trained.predict, space.sample(), mask))
    trained = agent(REPLAY, STORED)
    result[f"Validating sac-cheetah, {EPISODES} episodes"] = seconds(trained.validate)
    result[f"Saving it with {STORED:,} steps of replay"] = seconds(trained.save)
    result["Resuming from that"] = seconds(trained.resume)
    result["Exporting it to ONNX, first call"] = timeit.timeit(trained.export, number=1)
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
