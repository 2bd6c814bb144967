"""One timed run of one library, in a process of its own. It prints a line of JSON."""

import argparse
import importlib
import json
import resource
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

from workloads import WORKLOADS, Workload

Predict = Callable[[Any], Any]


class Clock:
    """Notes the time at which each number of steps has been collected and learned from."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.marks: dict[int, float] = {}

    def mark(self, steps: int) -> None:
        self.marks[steps] = time.perf_counter()


def run_ours(work: Workload, total: int, clock: Clock, compile: bool, device: str, ranks: int) -> Predict:
    from lightning import Callback, Trainer, seed_everything

    import lit_rl

    class Marks(Callback):
        def on_train_batch_end(self, trainer: Trainer, module: Any, *args: Any) -> None:
            clock.mark(module.env_steps)

    seed_everything(0)
    plain = {"normalize_observations": False, "normalize_rewards": False, **work.own_settings}
    model = getattr(lit_rl, work.algorithm)(total_timesteps=total, compile=compile, **plain, **work.settings)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(accelerator=device, devices=ranks, default_root_dir=folder, callbacks=[Marks()])
        trainer.fit(model, lit_rl.EnvDataModule(work.env, work.num_envs, eval_episodes=0))
    return model.predict  # type: ignore[no-any-return]


def peer_settings(settings: dict[str, Any], action_space: Any) -> dict[str, Any]:
    """Our arguments as the peers take them."""
    import numpy as np
    from stable_baselines3.common.noise import NormalActionNoise

    converted = dict(settings)
    converted["policy_kwargs"] = {"net_arch": converted.pop("net_arch")}
    if noise := settings.get("action_noise"):
        zeros = np.zeros(action_space.shape)
        converted["action_noise"] = NormalActionNoise(zeros, zeros + noise["sigma"])
    return converted


def run_peer(work: Workload, total: int, clock: Clock, package: str, threads: int, device: str) -> Predict:
    import torch
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    class Marks(BaseCallback):
        def _on_rollout_start(self) -> None:
            clock.mark(self.model.num_timesteps)

        _on_training_end = _on_rollout_start

        def _on_step(self) -> bool:
            return True

    torch.set_num_threads(threads)
    algorithm = getattr(importlib.import_module(package), work.algorithm)
    env = make_vec_env(work.env, work.num_envs, seed=0)
    model = algorithm("MlpPolicy", env, seed=0, device=device, **peer_settings(work.settings, env.action_space))
    model.learn(total, callback=Marks())
    return lambda observation: model.predict(observation, deterministic=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("library", choices=("compiled", "eager", "stable_baselines3", "sbx"))
    parser.add_argument("--threads", type=int, default=1, help="a peer's PyTorch threads")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the timed steps")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=1, help="lit_rl's processes, each of which does the workload")
    args = parser.parse_args()
    work, clock = WORKLOADS[args.workload], Clock()
    total = args.ranks * (work.warm_up + args.scale * work.steps)
    if args.library in ("compiled", "eager"):
        predict = run_ours(work, total, clock, args.library == "compiled", args.device, args.ranks)
    else:
        predict = run_peer(work, total, clock, args.library, args.threads, args.device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    import gymnasium

    observation, _ = gymnasium.make(work.env).reset(seed=0)
    first = min(steps for steps in clock.marks if steps >= args.ranks * work.warm_up)
    rate = (total - first) / (clock.marks[total] - clock.marks[first])
    learned = first - work.settings.get("learning_starts", 0)
    result = {
        "steps_per_second": rate,
        "start_up_seconds": clock.marks[first] - clock.started - learned / rate,
        "peak_megabytes": peak / 1024,
        "predict_microseconds": min(timeit.repeat(lambda: predict(observation), number=1000, repeat=5)) * 1e3,
    }
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
