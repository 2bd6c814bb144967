"""What `fit`, `validate` and `test` print when they have finished."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from lit_rl.runs.layout import BEST, LAST
from lit_rl.runs.status import read_status
from lit_rl_datamodules import InputError


@rank_zero_only
def print_evaluation(results: Sequence[Mapping[str, float]], verbose: bool) -> None:
    """Print a line for each value, without the further digits that a float32 gains in becoming a float."""
    if not results:
        raise InputError("No episode was played, because the Trainer's limit on batches is 0.")
    for name, value in sorted(results[0].items()) if verbose else ():
        if name != "step":
            print(name, single if float(single := np.float32(value)) == value else value)


def print_run(env_steps: int, metrics: Mapping[str, Tensor], folder: str | None) -> None:
    """Print the last returns, and the checkpoints in the run's `folder` if it has one."""
    shown = [f"{name} {metrics[name]:.6g}" for name in ("val/return", "train/return") if name in metrics]
    print(", ".join([f"Finished at {env_steps:,} steps", *shown]))
    status = folder and read_status(folder)  # under `ddp_spawn`, the callbacks in this process know nothing
    if status and (best := status["best"]):
        score = math.nan if best["score"] is None else best["score"]
        print(f"best: {folder}/{BEST} ({best['monitor']} {score:.6g})")
    if status and status["last"]:
        print(f"last: {folder}/{LAST}")
