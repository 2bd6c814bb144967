"""What a run needs beside its weights and optimisers to go on as if it had never stopped."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rl_datamodules import InputError
from lit_rl_datamodules.packing import global_generators, set_global_generators
from lit_rl_datamodules.ranks import gather, send_to_first

if TYPE_CHECKING:
    from lit_rl.algorithm import Algorithm


class Diverged(InputError):
    """The weights are no longer finite. Those of just before are no better, so a run that ends so is not saved."""


class Progress:
    """Takes and restores the state that each rank has for itself."""

    def __init__(self) -> None:
        self.saved: Sequence[dict[str, Any]] | None = None
        """Each rank's state in the checkpoint that is being resumed, until the run starts."""
        self.new_options = False
        """Whether the optimisers' arguments differ from that checkpoint's."""
        self._running = False
        self._last: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of a model has no run

    def start(self, model: Algorithm) -> None:
        saved, self.saved, self._running = self.saved, None, True
        if not saved:
            if saved is not None:
                rank_zero_warn("The checkpoint has no episodes, replay or generators, so these start afresh.")
            return
        state, same_ranks = saved[model.global_rank % len(saved)], len(saved) == model.trainer.world_size
        problem = model.task.restore(state["task"], same_ranks)
        model.load_run_state(state["model"], continues=problem is None)
        if not self.new_options:  # so that a value which a callback or scheduler took over stays
            model.load_schedule_state(state["schedules"])
        if same_ranks:  # or two ranks would draw the same numbers
            model.generator.set_state(state["generators"]["torch"].clone())
            model.rng.bit_generator.state = state["generators"]["numpy"]
            set_global_generators(state["globals"])
        if problem := next(filter(None, gather([problem])), None):
            rank_zero_info(f"New episodes begin, so the run is not quite the one that stopped: {problem}.")

    def end(self, model: Algorithm, whole: bool) -> None:
        """Keep the environments' state for a save after the run. It is not `whole` after an exception."""
        if self._running:
            self._last, self._running = self._surroundings(model, whole), False

    def states(self, model: Algorithm) -> list[dict[str, Any]]:
        """On rank 0, the states of all ranks. There are none before the model's first run in this process."""
        if self.saved:
            return list(self.saved)
        surroundings = self._surroundings(model, True) if self._running else self._last
        if surroundings is None:
            return []
        generators = {"torch": model.generator.get_state(), "numpy": model.rng.bit_generator.state}
        own = {"model": model.run_state_dict(), "generators": generators, "schedules": model.schedule_state()}
        return send_to_first(surroundings | own)

    def _surroundings(self, model: Algorithm, whole: bool) -> dict[str, Any]:
        return {"task": model.task.snapshot(whole), "globals": global_generators()}
