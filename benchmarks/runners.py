"""One timed run of one library, in a process of its own. It prints a line of JSON."""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from dataclasses import replace
from itertools import count
from typing import Any

import libraries
import psutil
from turns import Turn
from workloads import WORKLOADS, Workload


class Clock:
    """Notes the time at which each number of steps has been collected and learned from."""

    def __init__(self, turn: Turn | None, warm_up: int, total: int) -> None:
        self.started, self._turn = time.perf_counter(), turn
        self.marks: dict[int, float] = {}
        self.warm_up, self.total, self.children_bytes = warm_up, total, 0
        """The memory that child processes do not share with this one, as the last step is taken."""

    def mark(self, steps: int) -> None:
        self.marks[steps] = time.perf_counter()
        if steps >= self.total:
            self.children_bytes = sum(child.memory_full_info().uss for child in psutil.Process().children(True))
        if self._turn and steps >= self.warm_up:
            self._turn.mark(steps)


def run_ours(work: Workload, total: int, clock: Clock, compile: bool, **options: Any) -> None:
    from lightning import Callback, Trainer

    class Marks(Callback):
        def on_train_batch_end(self, trainer: Trainer, module: Any, *args: Any) -> None:
            clock.mark(module.env_steps)

    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(default_root_dir=folder, callbacks=[Marks()], **options)
        trainer.fit(*libraries.ours(work, total, compile))


def run_peer(work: Workload, total: int, clock: Clock, package: str, threads: int, device: str) -> None:
    import torch
    from stable_baselines3.common.callbacks import BaseCallback

    class Marks(BaseCallback):
        def _on_rollout_start(self) -> None:
            clock.mark(self.model.num_timesteps)

        _on_training_end = _on_rollout_start

        def _on_step(self) -> bool:
            return True

    torch.set_num_threads(threads)
    try:
        libraries.peer(work, package, device).learn(total, callback=Marks())
    finally:
        for child in multiprocessing.active_children():  # SuperSuit's workers would keep this process from ending
            child.kill()


def run_rejax(work: Workload, total: int, clock: Clock) -> None:
    import jax

    key = jax.random.PRNGKey(0)
    piece = replace(work, steps=work.steps // 8)  # Each call is a whole run, which cannot be stopped for a turn.
    train = jax.jit(libraries.rejax(piece).train).lower(key).compile()
    for steps in range(work.warm_up, total, piece.steps):
        clock.mark(steps)
        jax.block_until_ready(train(key))
    clock.mark(total)


def run_environments(work: Workload, clock: Clock) -> None:
    """Random actions in one process, with nothing else to do. It goes on for as long as it is given turns."""
    envs = [libraries.make_env(work) for _ in range(work.num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    if work.agents > 1:
        actions = [{name: env.action_space(name).sample() for name in env.agents} for _ in range(997)]
    else:
        actions = [env.action_space.sample() for _ in range(997)]
    for step in count(work.warm_up):
        if step % 256 == 0:
            clock.mark(step * work.agents)
        ends = (env := envs[step % len(envs)]).step(actions[step % len(actions)])[2:4]
        if not env.agents if work.agents > 1 else any(ends):
            env.reset()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("library", choices=("compiled", "eager", "stable_baselines3", "sbx", "rejax", "environments"))
    parser.add_argument("--threads", type=int, default=1, help="a peer's PyTorch threads")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the timed steps")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--precision", default="32-true", help="lit_rl's")
    parser.add_argument("--ranks", type=int, default=1, help="lit_rl's processes, each of which does the workload")
    parser.add_argument("--turns", action="store_true", help="wait after each cycle, as `turns.py` needs")
    args = parser.parse_args()
    if args.library == "environments" and not args.turns:
        parser.error("`environments` needs --turns")
    work = WORKLOADS[args.workload]
    total = args.ranks * (work.warm_up + args.scale * work.steps)
    clock = Clock(Turn() if args.turns else None, work.warm_up, total)
    if args.library in ("compiled", "eager"):
        options = {"accelerator": args.device, "devices": args.ranks, "precision": args.precision}
        run_ours(work, total, clock, args.library == "compiled", **options)
    elif args.library == "environments":
        run_environments(work, clock)
    elif args.library == "rejax":
        run_rejax(work, total, clock)
    else:
        run_peer(work, total, clock, args.library, args.threads, args.device)
    first, last = min(steps for steps in clock.marks if steps >= args.ranks * work.warm_up), max(clock.marks)
    rate = (last - first) / (clock.marks[last] - clock.marks[first])
    learned = first - work.settings.get("learning_starts", 0)
    result = {
        "rate": rate,
        "start_up_seconds": clock.marks[first] - clock.started - learned / rate,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10 + clock.children_bytes / 2**20,
    }
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
