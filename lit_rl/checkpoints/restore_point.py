"""A copy of a run between two cycles, to which it goes back when it is stopped inside one."""

from typing import Any

from torch import Tensor

from lit_rl.checkpoints.resume import REPLAY, own_state
from lit_rl.checkpoints.trainer_state import TrainerState
from lit_rl_datamodules import Replay
from lit_rl_datamodules.support.packing import map_tensors


class RestorePoint:
    """This rank's part. Only the latest one of a run can be gone back to, since the replay buffer is not copied.

    Args:
        model: The algorithm, during `fit`.
        task: The datamodule's `snapshot`.
    """

    def __init__(self, model: Any, task: dict[str, Any]) -> None:
        self.spent: int = model.budget.spent
        self.task = task
        self.trainer = TrainerState.of(model.trainer)
        self.trainer.copy_optimizers()
        self._weights = map_tensors(Tensor.clone, dict(model.state_dict()))
        self._own = own_state(model, task)
        replay = getattr(model, REPLAY, None)
        self._replay = replay if isinstance(replay, Replay) and self._own["model"].pop(REPLAY, None) else None
        self._own["model"] = map_tensors(Tensor.clone, self._own["model"])
        if self._replay is not None:
            self._replay.remember()

    def go_back(self, model: Any) -> dict[str, Any]:
        """Reset the model and its Trainer, and return what `own_state` was."""
        model.load_state_dict(self._weights)
        self.trainer.load_optimizers(model.trainer)
        self.trainer.load_position(model.trainer, savers=False)  # their files stay as they are
        if self._replay is not None:
            self._replay.roll_back()
            self._own["model"][REPLAY] = self._replay.state_dict()
        return self._own
