"""What a run needs beside its weights and optimisers to go on as if it had never stopped."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import rank_zero_info

from lit_rl_datamodules.packing import global_generators, set_global_generators
from lit_rl_datamodules.ranks import gather

if TYPE_CHECKING:
    from lit_rl.algorithm import Algorithm


class Progress:
    """Takes and restores the state that each rank has for itself."""

    def __init__(self) -> None:
        self.saved: Sequence[dict[str, Any]] = ()
        """Each rank's state in the checkpoint that is being resumed."""
        self._running = False
        self._last: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of a model has no run

    def start(self, model: "Algorithm") -> None:
        saved, self.saved, self._running = self.saved, (), True
        if not saved:
            return
        state, same_ranks = saved[model.global_rank % len(saved)], len(saved) == model.trainer.world_size
        problem = model.task.restore(state["task"], same_ranks)
        model.load_run_state(state["model"], continues=problem is None)
        if same_ranks:  # or two ranks would draw the same numbers
            model.load_generators(state["generators"])
            set_global_generators(state["globals"])
        if problem := next(filter(None, gather([problem])), None):
            rank_zero_info(f"New episodes begin, so the run is not quite the one that stopped: {problem}.")

    def end(self, model: "Algorithm", whole: bool) -> None:
        """Keep the environments' state for a save after the run. It is not `whole` after an exception."""
        if self._running:
            self._last, self._running = self._surroundings(model, whole), False

    def states(self, model: "Algorithm") -> list[dict[str, Any]]:
        """The states of all ranks, or none before the model's first run in this process."""
        surroundings = self._surroundings(model, True) if self._running else self._last
        if surroundings is None:
            return []
        return gather([surroundings | {"model": model.run_state_dict(), "generators": model.generators()}])

    def _surroundings(self, model: "Algorithm", whole: bool) -> dict[str, Any]:
        return {"task": model.task.snapshot(whole), "globals": global_generators()}
