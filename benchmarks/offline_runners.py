"""BC or IQL in one library, on random steps of Hopper's sizes. It trains in the turns of `turns.py`."""

import argparse
from typing import Any

import numpy as np
from turns import Turn

STEPS, EPISODE, BATCH, UPDATES = 100_000, 1000, 256, 100_000


def steps() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {
        "observations": rng.standard_normal((STEPS, 11), np.float32),
        "actions": rng.uniform(-1, 1, (STEPS, 3)).astype(np.float32),
        "rewards": rng.random(STEPS, np.float32),
        "terminations": np.arange(1, STEPS + 1) % EPISODE == 0,
    }


def run_ours(name: str, compile: bool, turn: Turn) -> None:
    from lightning import Callback, Trainer

    import lit_rl

    class Marks(Callback):
        def on_train_batch_end(self, trainer: Trainer, module: Any, *args: Any) -> None:
            turn.mark(module.env_steps)

    np.savez("steps.npz", **steps(), truncations=np.zeros(STEPS, bool))
    model = getattr(lit_rl, name)(total_updates=UPDATES, batch_size=BATCH, compile=compile)
    Trainer(callbacks=[Marks()]).fit(model, lit_rl.OfflineDataModule("steps.npz"))


def run_d3rlpy(name: str, threads: int, turn: Turn) -> None:
    import d3rlpy
    import torch

    torch.set_num_threads(threads)
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    model = getattr(d3rlpy.algos, f"{name}Config")(batch_size=BATCH, observation_scaler=scaler).create()
    data = d3rlpy.dataset.MDPDataset(*steps().values())
    model.fit(data, UPDATES, show_progress=False, callback=lambda _, epoch, updates: turn.mark(updates))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=("BC", "IQL"))
    parser.add_argument("library", choices=("compiled", "eager", "d3rlpy"))
    parser.add_argument("--threads", type=int, default=1, help="d3rlpy's")
    parser.add_argument("--turns", action="store_true", required=True)
    args = parser.parse_args()
    if args.library == "d3rlpy":
        run_d3rlpy(args.algorithm, args.threads, Turn())
    else:
        run_ours(args.algorithm, args.library == "compiled", Turn())
