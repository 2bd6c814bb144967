"""Write each file that is not here yet. Those of a released format never change, so run this before the release."""

import sys
from pathlib import Path

import torch
from lightning import seed_everything

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

import lit_rl  # noqa: E402
from helpers import rich, saved, task, task_for  # noqa: E402
from lit_rl import DDPG, DQN, POMO, PPO, SAC, TD3  # noqa: E402
from lit_rl_datamodules.spaces import leaves, nest  # noqa: E402
from toys import SEARCH_SPACE, Bytes, Doubles, bowl  # noqa: E402

RUNS = {cls.__name__.lower(): (cls, task_for(cls)) for cls in (PPO, DQN, DDPG, TD3, SAC, POMO)} | {
    "cartpole": (DQN, task("lit_rl/CartPole-v0")),
    "pendulum": (SAC, task("lit_rl/Pendulum-v0")),
    "tsp": (POMO, task("lit_rl/TSP-v0", env_kwargs={"cities": 5})),
    "cvrp": (PPO, task("lit_rl/CVRP-v0", env_kwargs={"customers": 4, "capacity": 12})),
    "coalition": (POMO, task("lit_rl/Coalition-v0", env_kwargs={"tasks": 3, "species": 2, "skills": 2})),
    "workflow": (PPO, task("lit_rl/Workflow-v0", env_kwargs={"tasks": 6})),
    "energy": (TD3, task("lit_rl/EnergyDispatch-v0")),
    "doubles": (SAC, task(Doubles)),
    "bytes": (PPO, task(Bytes)),
}


def first_observations(data):
    envs = data.factory.open(8, 0)
    envs.reset(0)
    return nest(envs.observation_space, envs.seen[: len(leaves(envs.observation_space))])


for name, (cls, data) in RUNS.items():
    if not (path := HERE / f"{name}.ckpt").exists():
        seed_everything(0)
        sizes = {"net_arch": None if cls is POMO else [4]}
        if name == "cvrp":
            sizes = {"attention": rich(POMO).attention}
        model = rich(cls, total_timesteps=48, encoder=None, encoder_kwargs=None, **sizes)
        saved(model, data, path)
        observation = first_observations(data)
        expected = {"observation": observation, "action": model.predict(observation)}
        torch.save(torch.load(path, weights_only=True) | {"expected": expected}, path)

if not (path := HERE / "trials.jsonl").exists():
    lit_rl.tune(bowl, SEARCH_SPACE, trials=20, log=path)
