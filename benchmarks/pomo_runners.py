"""One run of POMO on TSP20 or CVRP20 by one library, in a process of its own. It prints a line of JSON."""

import argparse
import json
import resource
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer, seed_everything
from turns import Turn

BATCH, WARM_UP = 64, 4
ADAM = {"lr": 1e-4, "weight_decay": 1e-6}


class Clock(Callback):
    """Notes when each batch ends."""

    def __init__(self, turn: Turn | None = None) -> None:
        self.started, self._turn = time.perf_counter(), turn
        self.marks: list[float] = []

    def on_train_batch_end(self, *args: Any) -> None:
        self.marks.append(time.perf_counter())
        if self._turn:
            self._turn.mark(BATCH * len(self.marks))


def run_ours(task: str, batches: int, clock: Clock, compile: bool) -> None:
    import lit_rl

    model = lit_rl.POMO(
        total_instances=batches * BATCH,
        batch_size=BATCH,
        learning_rate=ADAM["lr"],
        optimizer_kwargs={"weight_decay": ADAM["weight_decay"]},
        attention={"layers": 6, "width": 128, "heads": 8, "hidden": 512},
        compile=compile,
    )
    Trainer(accelerator="cpu", callbacks=[clock]).fit(model, lit_rl.EnvDataModule(f"lit_rl/{task}-v0", eval_episodes=0))


def run_rl4co(task: str, batches: int, clock: Clock, seconds: float | None) -> Any:
    """Its POMO has this workload's sizes by default."""
    from rl4co.envs import get_env
    from rl4co.models import POMO

    env = get_env(task.lower(), generator_params={"num_loc": 20})
    sizes = {"train_data_size": batches * BATCH, "val_data_size": BATCH, "test_data_size": BATCH}
    model = POMO(env, batch_size=BATCH, optimizer_kwargs=ADAM, **sizes)
    limits = {"max_epochs": 1, "limit_val_batches": 0, "max_time": seconds and {"seconds": seconds}}
    Trainer(accelerator="cpu", gradient_clip_val=1.0, callbacks=[clock], **limits).fit(model)
    return model


@torch.inference_mode()
def rl4co_gaps(model: Any, path: Path) -> dict[str, float]:
    from tensordict import TensorDict

    cases = json.loads(path.read_text())
    points, optimum = (torch.tensor([case[key] for case in cases]) for key in ("coords", "optimum"))
    state = model.augment(model.env.reset(TensorDict({"locs": points}, len(cases))))
    reward = model.policy.eval()(state, model.env, phase="test", num_starts=20)["reward"]
    gaps = -reward.view(20, 8, len(cases)).amax(0) / optimum - 1
    return {"gap_starts": float(gaps[0].mean()), "gap_augmented": float(gaps.amin(0).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=("compiled", "eager", "rl4co"))
    parser.add_argument("--task", choices=("TSP", "CVRP"), default="TSP")
    parser.add_argument("--batches", type=int, default=60, help="those that are timed")
    parser.add_argument("--threads", type=int, help="PyTorch's")
    parser.add_argument("--seconds", type=float, help="stop RL4CO after this long")
    parser.add_argument("--optima", type=Path, help="a JSON list of `coords` and `optimum` on which to score RL4CO")
    parser.add_argument("--turns", action="store_true", help="wait after each batch, as `turns.py` needs")
    args = parser.parse_args()
    clock, gaps = Clock(Turn() if args.turns else None), {}
    seed_everything(0)
    if args.threads:
        torch.set_num_threads(args.threads)
    if args.library == "rl4co":
        model = run_rl4co(args.task, WARM_UP + args.batches, clock, args.seconds)
        gaps = rl4co_gaps(model, args.optima) if args.optima else {}
    else:
        run_ours(args.task, WARM_UP + args.batches, clock, args.library == "compiled")
    marks = clock.marks[WARM_UP - 1 :]
    rate = (len(marks) - 1) * BATCH / (marks[-1] - marks[0])
    result = {
        "instances": len(clock.marks) * BATCH,
        "rate": rate,
        "start_up_seconds": marks[0] - clock.started - WARM_UP * BATCH / rate,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    print("\n" + json.dumps(result | gaps))


if __name__ == "__main__":
    main()
