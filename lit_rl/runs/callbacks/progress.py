"""Progress in environment steps: the line that opens a run, the bar, and the x-axis of logs."""

import logging
import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelSummary, ProgressBar, RichModelSummary, RichProgressBar, TQDMProgressBar
from lightning.pytorch.utilities import rank_zero_info
from tqdm.auto import tqdm

from lit_rl import internals
from lit_rl.notices import RANK_ZERO_LOGGERS
from lit_rl.runs.learner import learner


def in_place_of(callback: Callback) -> Callback:
    """Our replacement for the Trainer's default bar or model summary. Any other callback is returned as it is."""
    if type(callback) in (ModelSummary, RichModelSummary) and vars(type(callback)()).items() <= vars(callback).items():
        return Headline()
    return StepBar() if _is_stock_bar(callback) else callback


def _is_stock_bar(callback: Callback) -> bool:
    """Whether this is a bar as the Trainer adds it by default."""
    if type(callback) not in (TQDMProgressBar, RichProgressBar):
        return False
    return all(getattr(callback, name) == getattr(type(callback)(), name) for name in ("refresh_rate", "is_enabled"))


class Headline(Callback):
    """Says what trains where. Lightning's table is mostly modes and FLOPs, which mean nothing here."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        size = sum(parameter.numel() for parameter in pl_module.parameters() if parameter.requires_grad)
        ranks = f"{trainer.world_size} ranks of " if trainer.world_size > 1 else ""
        rank_zero_info(
            f"Training {type(pl_module).__name__} ({size:,} parameters) on {learner(pl_module).data_source.task_name}, "
            f"using {ranks}{trainer.strategy.root_device.type}"
        )


class StepAxis(Callback):
    """Puts what `self.log` and Lightning's own callbacks log at `env_steps`. It must precede those that log."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        internals.set_log_step(trainer, learner(pl_module).env_steps)

    on_train_batch_start = on_train_batch_end = on_train_epoch_start


class StepBar(ProgressBar):
    """Shows how much of the run's budget is spent, the time left and the latest returns."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm[Any] | None = None

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), **kwargs)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        """The bar opens here, because a continued run still prints messages after `on_train_start`."""
        if self._enabled and self._bar is None:
            budget = learner(pl_module).budget
            self._bar = tqdm(
                total=budget.total,
                initial=budget.spent,
                unit=f" {budget.unit}",
                unit_scale=True,
                dynamic_ncols=True,
                mininterval=0.2 if sys.stderr.isatty() else 10.0,
            )
            for name in RANK_ZERO_LOGGERS:
                logging.getLogger(name).addFilter(self._make_room)

    on_train_batch_start = on_train_epoch_start  # a run may continue in the middle of an epoch

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        if self._bar is not None:
            metrics = {name: f"{value:.5g}" for name, value in trainer.progress_bar_metrics.items()}
            self._bar.set_postfix(metrics, refresh=False)
            budget = learner(pl_module).budget
            self._bar.total = max(budget.total, budget.spent)
            self._bar.update(budget.spent - self._bar.n)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_batch_end(trainer, pl_module)
        self._close()

    def _make_room(self, record: logging.LogRecord) -> bool:
        """Wipe the bar before a message, which would otherwise begin at its end. The next update draws it again."""
        if self._bar is not None:
            self._bar.clear()
        return True

    def _close(self, *args: Any, **kwargs: Any) -> None:
        if self._bar is not None:
            for name in RANK_ZERO_LOGGERS:
                logging.getLogger(name).removeFilter(self._make_room)
            self._bar.close()
            self._bar = None

    on_exception = _close
