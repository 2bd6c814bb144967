"""One run of `race.py`, on one core. It prints its evaluations as a line of JSON.

The clock is the processor time of the whole process and its children, less that of the evaluations. So it has the
imports and the compiler in it, and other work on the machine counts against neither side.
"""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from workloads import Workload

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
PEER_SECONDS, EPISODES = 1200, 10

_MUJOCO = {"learning_starts": 10_000}
_BOX2D = _MUJOCO | {"net_arch": [400, 300]}
_LANDER = _BOX2D | {"learning_rate": lambda remaining: 7.3e-4 * remaining, "tau": 0.01}
_WALKER = _BOX2D | {"learning_rate": 7.3e-4, "buffer_size": 300_000, "gamma": 0.98, "tau": 0.02, "use_sde": True}
_WALKER |= {"train_freq": 64, "gradient_steps": 64, "log_std_init": -3, "use_expln": True}
ZOO = {
    "HalfCheetah-v5": (_MUJOCO, 1_000_000),
    "Hopper-v5": (_MUJOCO, 1_000_000),
    "LunarLanderContinuous-v3": (_LANDER, 500_000),
    "BipedalWalker-v3": (_WALKER, 500_000),
    "Pendulum-v1": ({"learning_rate": 1e-3}, 20_000),
}
"""The settings and the steps of SAC in the RL Baselines3 Zoo 2.9."""
GOALS = {
    "LunarLanderContinuous-v3": 260.4,
    "BipedalWalker-v3": 297.7,
    "Pendulum-v1": -131.9,
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "MountainCar-v0": -110,
    "LunarLander-v3": 200,
    "Taxi-v4": 7,
}
"""Where lit_rl's run ends early. The first two are the Zoo's published results for SAC after all its steps."""


class Clock:
    """Keeps the (seconds, steps, return) of each evaluation."""

    def __init__(self) -> None:
        self.points: list[tuple[float, int, float]] = []
        self._paused = 0.0

    def now(self) -> float:
        return sum(os.times()[:4]) - self._paused

    @contextmanager
    def paused(self) -> Iterator[None]:
        before = self.now()
        yield
        self._paused += self.now() - before

    def note(self, steps: int, score: float) -> None:
        self.points.append((round(self.now(), 1), steps, score))


def run_ours(clock: Clock, task: str, seed: int, flags: list[str]) -> None:
    from lightning import Callback, Trainer

    from lit_rl.cli import main

    class Timer(Callback):
        def on_validation_start(self, trainer: Trainer, module: Any) -> None:
            self.pause = ExitStack()
            self.pause.enter_context(clock.paused())

        def on_validation_end(self, trainer: Trainer, module: Any) -> None:
            self.pause.close()
            clock.note(module.env_steps, score := float(trainer.callback_metrics["val/return"]))
            trainer.should_stop |= score >= GOALS.get(task, math.inf)

    vars(sys.modules[__name__])["Timer"] = Timer  # where the command line finds it
    recipe = CONFIGS / ("continuous.yaml" if task in ZOO else "discrete.yaml")
    own = [f"--config={recipe}", f"--data.env={task}", f"--seed_everything={seed}", f"--data.eval_episodes={EPISODES}"]
    sys.argv = ["lit-rl", "fit", *own, f"--trainer.callbacks+={__name__}.Timer", *flags]
    main()


def run_peer(clock: Clock, task: str, seed: int) -> None:
    import libraries
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    settings, steps = ZOO[task]
    work = Workload("SAC", task, 1, settings, 0, steps)
    envs = make_vec_env(partial(libraries.make_env, work), EPISODES)

    class Timer(BaseCallback):
        def _on_step(self) -> bool:
            is_over = clock.now() >= PEER_SECONDS
            if is_over or self.num_timesteps % min(10_000, steps // 10) == 0:
                with clock.paused():
                    envs.seed(0)  # the episodes of lit_rl's validation
                    score: Any = evaluate_policy(self.model, envs, EPISODES)[0]
                clock.note(self.num_timesteps, float(score))
            return not is_over

    libraries.peer(work, seed=seed).learn(steps, Timer())


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ["OMP_NUM_THREADS"] = "1"
    library, name, number, *further = sys.argv[1:]
    timing = Clock()
    if library == "lit_rl":
        run_ours(timing, name, int(number), further)
    else:
        run_peer(timing, name, int(number))
    print("\n" + json.dumps(timing.points))
