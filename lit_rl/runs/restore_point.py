"""A copy of a run between two cycles, to which it goes back when it is stopped inside one."""

from typing import Any

from lightning import Trainer
from torch import Tensor

from lit_rl.checkpoints.format import RankState
from lit_rl.checkpoints.resume import REPLAY, rank_state
from lit_rl.checkpoints.trainer_state import TrainerState
from lit_rl.runs.learner import learner
from lit_rl_datamodules import Replay
from lit_rl_datamodules.support.packing import map_tensors


class RestorePoint:
    """This rank's part. Only the latest one of a run can be gone back to, since the replay buffer is not copied.

    Args:
        trainer: During `fit`.
        snapshot: The datamodule's.
    """

    def __init__(self, trainer: Trainer, snapshot: dict[str, Any]) -> None:
        model = learner(trainer.lightning_module)
        self.spent, self.snapshot = model.budget.spent, snapshot
        self.trainer = TrainerState(trainer, copied=True)
        self._weights = map_tensors(Tensor.clone, dict(trainer.lightning_module.state_dict()))
        self._state = rank_state(model, snapshot, trainer.lightning_module.device)
        replay = getattr(model, REPLAY, None)
        self._replay = replay if isinstance(replay, Replay) and self._state["model"].pop(REPLAY, None) else None
        self._state["model"] = map_tensors(Tensor.clone, self._state["model"])
        if self._replay is not None:
            self._replay.remember()

    def go_back(self, trainer: Trainer) -> RankState:
        """Reset the Trainer and its model, and return what the rank's state was."""
        trainer.lightning_module.load_state_dict(self._weights)
        self.trainer.load_optimizers(trainer)
        self.trainer.load_position(trainer, savers=False)  # their files stay as they are
        if self._replay is not None:
            self._replay.roll_back()
            self._state["model"][REPLAY] = self._replay.state_dict()
        return self._state
