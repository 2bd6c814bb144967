"""What a run logs, aggregated over ranks."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import torch
from lightning import LightningModule, Trainer
from torch import Tensor, distributed

from lit_rl_datamodules import Episode
from lit_rl_datamodules.support.ranks import connected, gather, sum_over_ranks

SUCCESS_KEYS = ("is_success", "success")


def summarise(
    episodes: Sequence[Episode], prefix: str, taken: Collection[str] = (), spread: bool = False
) -> dict[str, float]:
    """Means over the episodes of all ranks. An `info` value is averaged over the episodes that have it.

    A key of `info` that is one of our names, or is `taken`, becomes `info_<key>`. With `spread`, there is also the
    returns' standard deviation.
    """
    episodes = gather(episodes)
    if not episodes:
        return {}
    infos: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        for key, value in episode.info.items():
            infos[key].append(value)
    columns: dict[str, Sequence[float]] = {
        "return": [episode.total_reward for episode in episodes],
        "length": [episode.length for episode in episodes],
    }
    if spread:
        columns["return_std"] = [float(np.std(columns["return"]))]
    if success := next((key for key in SUCCESS_KEYS if key in infos), None):
        columns["success_rate"] = [episode.info.get(success, 0.0) for episode in episodes]
    if any(episode.capped for episode in episodes):
        columns["capped"] = [episode.capped for episode in episodes]
    ours = {*columns, *taken, "capped"}
    for key, values in infos.items():
        name = key
        while name in ours or (name != key and name in infos):
            name = f"info_{name}"
        columns[name] = values
    return {f"{prefix}/{key}": sum(values) / len(values) for key, values in columns.items()}


def log_evaluation(module: LightningModule, episodes: Sequence[Episode], env_steps: int) -> None:
    metrics = summarise(episodes, "test" if module.trainer.testing else "val", spread=True)
    if module.trainer.state.fn == "fit":
        publish(module.trainer, metrics, env_steps)
    else:  # `validate` and `test` return only what goes through `log`, and take the x-axis from "step"
        module.log_dict(metrics | {"step": float(env_steps)}, batch_size=1, rank_zero_only=True)


def publish(trainer: Trainer, metrics: dict[str, float], env_steps: int) -> None:
    """Show values to loggers, monitors and the bar. `self.log` is slow, and has another x-axis."""
    # A share of episodes that was logged before is zero if none of the latest ones has it.
    prefixes = [name.removesuffix("return") for name in metrics if name.endswith("/return")]
    shares = (prefix + share for prefix in prefixes for share in ("success_rate", "capped"))
    metrics = {name: 0.0 for name in shares if name in trainer.callback_metrics} | metrics
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=env_steps)
    trainer.callback_metrics.update(zip(metrics, torch.tensor([*metrics.values()]), strict=True))
    trainer.progress_bar_metrics.update({name: metrics[name] for name in metrics if name.endswith("/return")})


class Report:
    """Training metrics. Recording keeps only references, so a cycle that is not logged costs nothing.

    Episodes add up until the next `flush`. All else describes the latest cycle.

    Args:
        names: Those that will be logged under `train/`, as far as the first cycle may not show them.
        updates: The optimiser steps, and
        env_steps: the environment steps, from which the first entry counts.
    """

    def __init__(self, names: Iterable[str], updates: int, env_steps: int) -> None:
        self._last = updates, env_steps, time.perf_counter()
        self._names = {*names, "steps_per_second"}
        self.episodes: list[Episode] = []
        self._means: dict[str, list[Tensor]] = {}
        self._spreads: dict[str, Tensor] = {}

    def means(self, rows: Sequence[Mapping[str, Tensor]]) -> None:
        """Log each scalar's mean over the `rows` that have it. Every rank must give the same names."""
        columns = defaultdict(list)
        for row in rows:
            for name, value in row.items():
                columns[name].append(value)
        self._means.update(columns)

    def spreads(self, **tensors: Tensor) -> None:
        """Log each tensor's mean, deviation, minimum and maximum."""
        self._spreads.update(tensors)

    def log_cycle(self, trainer: Trainer, env_steps: int, scheduled: dict[str, float], every: int) -> None:
        """Publish an entry at the end of an epoch, or if `every` optimiser steps have passed."""
        updates, steps, then = self._last
        if not (trainer.is_last_batch or trainer.should_stop) and trainer.global_step - updates < every:
            return
        self._last = trainer.global_step, env_steps, time.perf_counter()
        rates = {g["schedule"]: g["lr"] for o in trainer.optimizers for g in o.param_groups if "schedule" in g}
        own = scheduled | rates | {"steps_per_second": (env_steps - steps) / (self._last[2] - then)}
        publish(trainer, self.flush() | {f"train/{name}": value for name, value in own.items()}, env_steps)

    def flush(self) -> dict[str, float]:
        """Everything recorded, by name. Every rank must call this together."""
        self._names.update(self._means)
        logged = summarise(self.episodes, "train", self._names)
        if self._means:
            own = torch.stack([torch.stack(rows).float().mean() for rows in self._means.values()])
            means = (sum(ranks) / len(ranks) for ranks in zip(*_of_each_rank(own), strict=True))
            logged |= zip((f"train/{name}" for name in self._means), means, strict=True)
        for name, tensor in self._spreads.items():
            logged |= {f"{name}/{key}": value for key, value in _spread(tensor.flatten().float()).items()}
        self.episodes, self._means, self._spreads = [], {}, {}
        return logged


def _of_each_rank(values: Tensor) -> list[list[float]]:
    """Every rank's 1-D `values`. They travel as a sum, which on one machine is far quicker than gathering them."""
    if not connected():
        return [values.tolist()]
    table = values.new_zeros(distributed.get_world_size(), len(values))
    table[distributed.get_rank()] = values
    return sum_over_ranks(table).tolist()


def _spread(values: Tensor) -> dict[str, float]:
    """The mean, deviation, minimum and maximum of all ranks' 1-D `values`. Nothing if there are none."""
    own = values.new_zeros(5)
    if len(values):
        own = torch.stack([own[0] + len(values), *torch.std_mean(values, correction=0), *values.aminmax()])
    if not (parts := [part for part in _of_each_rank(own) if part[0]]):
        return {}
    counts, deviations, means, lows, highs = np.array(parts).T
    with np.errstate(invalid="ignore"):
        mean = counts @ means / counts.sum()
        variance = counts @ (deviations**2 + (means - mean) ** 2) / counts.sum()
    return {"mean": float(mean), "std": float(variance**0.5), "min": float(lows.min()), "max": float(highs.max())}
