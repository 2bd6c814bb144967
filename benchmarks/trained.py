"""One run until ten evaluation episodes reach a return. It prints a line of JSON.

lit_rl runs through its command line, with a shipped config or its defaults. Stable-Baselines3 has the settings of the
RL Baselines3 Zoo. Neither is charged for the evaluations, which Stable-Baselines3 would lose by.
"""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from workloads import Workload

CONFIGS = Path(__file__).resolve().parents[1] / "configs"


class Goal(NamedTuple):
    score: float
    every: int
    """Steps between evaluations."""
    config: str
    zoo: Workload
    threads: int
    """Those with which Stable-Baselines3 is faster."""


def _falling(start: float) -> Any:
    return lambda remaining: start * remaining


_CARTPOLE = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
_CARTPOLE_SCHEDULES = {"learning_rate": _falling(1e-3), "clip_range": _falling(0.2)}
_LANDER = {"n_steps": 1024, "batch_size": 64, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01}
GOALS = {
    "CartPole 475": Goal(
        475,
        2048,
        "ppo/cartpole.yaml",
        Workload("PPO", "CartPole-v1", 8, _CARTPOLE | _CARTPOLE_SCHEDULES, 0, 100_000),
        1,
    ),
    "Pendulum -200": Goal(
        -200, 500, "sac/pendulum_quick.yaml", Workload("SAC", "Pendulum-v1", 1, {"learning_rate": 1e-3}, 0, 20_000), 2
    ),
    "LunarLander 200": Goal(
        200, 16_384, "ppo/lunar_lander.yaml", Workload("PPO", "LunarLander-v3", 16, _LANDER, 0, 1_000_000), 1
    ),
}
RESULT = {"evaluating_seconds": 0.0, "steps": 0, "reached": False}


def run_ours(goal: Goal, seed: int, flags: list[str]) -> None:
    from lit_rl.cli import main

    stop = ["--trainer.callbacks+=stopper.Stopper", f"--trainer.callbacks.score={goal.score}"]
    own = [f"--config={CONFIGS / goal.config}", f"--seed_everything={seed}", f"--data.eval_every={goal.every}"]
    sys.argv = ["lit-rl", "fit", *own, *stop, *flags]
    main()
    RESULT.update(sys.modules["stopper"].Stopper.result)


def run_peer(goal: Goal, seed: int) -> None:
    import libraries
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    class Stopper(BaseCallback):
        def _on_rollout_start(self) -> None:  # just after an update
            if (steps := self.model.num_timesteps) and steps % goal.every == 0:
                started = time.perf_counter()
                envs.seed(0)  # the episodes of lit_rl's validation
                RESULT.update(steps=steps, reached=bool(evaluate_policy(self.model, envs, 10)[0] >= goal.score))
                RESULT["evaluating_seconds"] += time.perf_counter() - started

        def _on_step(self) -> bool:
            return not RESULT["reached"]

    torch.set_num_threads(goal.threads)
    envs = make_vec_env(partial(libraries.make_env, goal.zoo), 10)  # an id would make them ready to draw, and slow
    libraries.peer(goal.zoo, seed=seed).learn(goal.zoo.steps, Stopper()).save("agent.zip")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("goal", choices=GOALS)
    parser.add_argument("library", choices=("lit_rl", "stable_baselines3"))
    parser.add_argument("seed", type=int)
    args, further = parser.parse_known_args()
    if args.library == "lit_rl":
        run_ours(GOALS[args.goal], args.seed, further)
    else:
        run_peer(GOALS[args.goal], args.seed)
    print("\n" + json.dumps(RESULT))
