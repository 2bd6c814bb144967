"""Time sampling from a small and a large replay buffer of HalfCheetah's shapes, and the saving of a large one."""

import tempfile
import time
import timeit
from typing import Any

import numpy as np
import torch
from lightning import Trainer

import lit_rl
from lit_rl_datamodules.replay.n_step import NStep

ENVS, BATCH = 100, 256


class Fill(lit_rl.SAC):
    """Fills its buffer at random, and makes no update."""

    def __init__(self, size: int, prioritized_replay: bool) -> None:
        sizes = {"total_timesteps": size, "buffer_size": size, "learning_starts": size}
        super().__init__(prioritized_replay=prioritized_replay, **sizes)  # type: ignore[arg-type]


def sampling_microseconds(minibatches: NStep) -> float:
    """For a minibatch, and its new priorities if there are any."""
    generator, errors = np.random.default_rng(0), torch.rand(BATCH)

    def once() -> None:
        minibatches.sample(BATCH, generator)
        minibatches.feed_back(errors)

    return min(timeit.repeat(once, number=2000, repeat=5)) / 2000 * 1e6


if __name__ == "__main__":
    quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    rows = []
    for prioritized in (False, True):
        for size in (10_000, 1_000_000):
            trainer, model = Trainer(accelerator="cpu", enable_model_summary=False, **quiet), Fill(size, prioritized)
            trainer.fit(model, lit_rl.EnvDataModule("HalfCheetah-v5", ENVS, eval_episodes=0))
            with tempfile.TemporaryDirectory() as folder:
                started = time.perf_counter()
                trainer.save_checkpoint(f"{folder}/last.ckpt", weights_only=False)
                seconds = time.perf_counter() - started
            rows.append(
                f"| {'Prioritised' if prioritized else 'Uniform'} | {size:,} | {model.replay.nbytes / 1e6:.0f} "
                f"| {sampling_microseconds(model.minibatches):.0f} | {seconds:.2f} |"
            )
    print("| Sampling | Steps | Memory (MB) | Minibatch (µs) | Save (s) |\n|---|---|---|---|---|", *rows, sep="\n")
