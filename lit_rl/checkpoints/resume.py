"""What a run needs beside its weights and optimisers to go on as if it had never stopped."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rl.checkpoints.trainer_state import TrainerState
from lit_rl_datamodules import InputError
from lit_rl_datamodules.adapters.fingerprints import TRAINING
from lit_rl_datamodules.support.packing import global_generators, set_global_generators
from lit_rl_datamodules.support.ranks import gather, send_to_first

if TYPE_CHECKING:
    from lit_rl.core.algorithm import Algorithm

REPLAY = "replay"
"""The name of an algorithm's `Replay`, as an attribute and in its `run_state_dict`."""
FAILED = "failed"
"""The entry that marks the state of a rank whose episodes led to an error, and would do so again."""


class Diverged(InputError):
    """The weights are no longer finite. Those of just before are no better, so a run that ends so is not saved."""


def own_state(model: Algorithm, task: dict[str, Any]) -> dict[str, Any]:
    """What this rank has for itself, given the datamodule's `snapshot`. Its tensors are shared with the model."""
    return {
        "task": task,
        "globals": global_generators(model.device),
        "model": model.run_state_dict(),
        "generators": {"torch": model.generator.get_state(), "numpy": model.rng.bit_generator.state},
        "schedules": model.schedule_state(),
    }


class Left(NamedTuple):
    """What a `fit` leaves for the model's next one."""

    trainer: TrainerState
    stopped: bool
    """Whether it was cut short, so that the next one is the same run."""
    arguments: dict[str, Any]
    assigned: dict[str, Any]
    setting: dict[str, Any]


def _setting(model: Algorithm) -> dict[str, Any]:
    """What must stay the same for optimisers and replay to be of use, by the name that a message gives it."""
    optimizers, task = model.trainer.optimizers, model.task
    return {
        # Nobody has asked for the old replay, so a task that cannot be compared with the last one counts as another.
        "task": [task.factory.name, task.factory.identity, *map(task.fingerprints.get, TRAINING)],
        "step count": model.budget.spent,
        "number of ranks": model.trainer.world_size,
        "optimiser": [type(optimizer) for optimizer in optimizers],
        "network": [[p.shape for p in group["params"]] for optimizer in optimizers for group in optimizer.param_groups],
    }


class Progress:
    """Takes and restores the state that each rank has for itself."""

    def __init__(self) -> None:
        self.saved: Sequence[dict[str, Any]] | None = None
        """Each rank's state in the checkpoint that is being resumed, until the run starts."""
        self.new_options = False
        """Whether the optimisers' arguments differ from that checkpoint's."""
        self.left: Left | None = None
        """From the end of a run to the start of the next."""
        self.continues = False
        """Whether this `fit` goes on from what the last one left in memory."""
        self.running = False
        self.before_step: Callable[[int], None] | None = None
        """For an algorithm that could go on from between any two steps to call there, with its count of them."""
        self._last: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of a model has no run

    def prepare(self, model: Algorithm) -> None:
        """Decide what the run goes on from. Call this once the optimisers exist, and before a seed is drawn."""
        left, self.continues = self.left, False
        if left is not None and not model.trainer.ckpt_path and not model.is_dev_run:
            changed = [name for name, value in _setting(model).items() if value != left.setting[name]]
            if changed:
                rank_zero_info(f"The {changed[0]} has changed since the last `fit`, so only the weights carry over.")
            self.continues = not changed
        if (state := self._source(model)) and state.get(FAILED):
            set_global_generators(state["globals"])  # or one seed would give each attempt the same new episodes

    def _source(self, model: Algorithm) -> dict[str, Any] | None:
        if self.saved:
            return self.saved[model.global_rank % len(self.saved)]
        return self._last if self.continues else None

    def start(self, model: Algorithm) -> None:
        state, saved, left = self._source(model), self.saved, self.left
        self.saved, self.running = None, True
        if state is None:
            if saved is not None:
                rank_zero_warn("The checkpoint has no episodes, replay or generators, so these start afresh.")
        elif not saved and left and not left.stopped:  # its environments are as the user wants them now
            model.load_run_state(state["model"], continues=False)
        else:
            others = saved[model.global_rank :: model.trainer.world_size][1:] if saved else ()
            self._restore(model, state, others, not saved or len(saved) == model.trainer.world_size)

    def _restore(
        self, model: Algorithm, state: Mapping[str, Any], others: Sequence[Mapping[str, Any]], same_ranks: bool
    ) -> None:
        """Go on from `state`, and take in the replay of the `others`, whose ranks are gone."""
        exact = same_ranks and not state.get(FAILED)
        problem, own = model.task.restore(state["task"], exact), state["model"]
        if state.get(FAILED):
            problem = "the checkpoint was saved after an error"
        if others and REPLAY in own:
            own = own | {REPLAY: own[REPLAY] | {"others": [other["model"][REPLAY] for other in others]}}
        model.load_run_state(own, continues=problem is None)
        if not self.new_options:  # so that a value which a callback or scheduler took over stays
            model.load_schedule_state(state["schedules"])
        if exact:  # or two ranks would draw the same numbers, or one the numbers that led to an error
            model.generator.set_state(state["generators"]["torch"].clone())
            model.rng.bit_generator.state = state["generators"]["numpy"]
            set_global_generators(state["globals"])
        if problem := next(filter(None, gather([problem])), None):
            rank_zero_info(f"New episodes begin, so the run is not quite the one that stopped: {problem}.")

    def forget_last(self) -> None:
        """Free what the last run left, once this one is under way."""
        self.left = self._last = None

    def end(self, state: dict[str, Any]) -> None:
        """Keep this rank's `own_state` for a save after the run."""
        self._last, self.running, self.before_step = state, False, None

    def leave(self, model: Algorithm, stopped: bool) -> None:
        """After `end`, keep what the model's next `fit` needs to go on."""
        if model.is_dev_run:  # its counters skip the warm-up
            return
        arguments = dict(model.arguments), dict(model.assigned_in_run)
        self.left = Left(TrainerState.of(model.trainer), stopped, *arguments, _setting(model))

    def states(self, model: Algorithm) -> list[dict[str, Any]]:
        """On rank 0, the states of all ranks. There are none before the model's first run in this process."""
        if self.saved:
            return list(self.saved)
        state = own_state(model, model.task.snapshot(True)) if self.running else self._last
        return [] if state is None else send_to_first(state)
