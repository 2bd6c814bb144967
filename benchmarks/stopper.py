"""The callback of `trained.py`. The command line imports it, so that its own imports are timed as they are."""

import time
from typing import Any, ClassVar

from lightning import Callback, Trainer


class Stopper(Callback):
    """Ends the run once `val/return` reaches `score`."""

    result: ClassVar[dict[str, float]] = {"evaluating_seconds": 0.0}

    def __init__(self, score: float) -> None:
        self.score = score

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        self.started = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop |= (reached := bool(trainer.callback_metrics["val/return"] >= self.score))
        self.result.update(steps=module.env_steps, reached=reached)
        self.result["evaluating_seconds"] += time.perf_counter() - self.started
