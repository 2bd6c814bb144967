"""Each evaluation episode's result, in a file."""

import os
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lit_rl.checkpoints.writing import write_whole
from lit_rl.runs.layout import strict_json
from lit_rl.runs.outputs import check_writable
from lit_rl_datamodules import Episode
from lit_rl_datamodules.support.ranks import gather


class SaveEpisodes(Callback):
    """After a validation or test, writes the seed, return, length, `capped` and `info` of each episode, by seed.

    Args:
        path: The file, which is replaced. It gets one JSON object a line, or one array if its name ends in `.json`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero:
            check_writable(self.path)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        dataset: Any = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        seeds = range(dataset.seed, dataset.seed + dataset.episodes)[dataset.rank :: dataset.world_size]
        played = dict(gather([*zip(seeds, batch, strict=True)]))
        if trainer.is_global_zero:
            rows = [_row(seed, played[seed]) for seed in sorted(played)]
            as_array = self.path.lower().endswith(".json")
            write_whole(self.path, strict_json(rows, indent=2) if as_array else b"".join(map(strict_json, rows)))

    on_test_batch_end = on_validation_batch_end


def _row(seed: int, episode: Episode) -> dict[str, Any]:
    totals = {"return": float(episode.total_reward), "length": int(episode.length), "capped": episode.capped}
    return {"seed": seed, **totals, "info": episode.info}
