"""What a `fit` goes on from: nothing, a checkpoint, or what the model's last `fit` left in memory."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rl.checkpoints.format import Checkpoint, RankState
from lit_rl.checkpoints.resume import prepare_resume, rank_state, restore_rank
from lit_rl.checkpoints.trainer_state import TrainerState
from lit_rl.runs.learner import Learner, learner
from lit_rl_datamodules.support.packing import set_global_generators
from lit_rl_datamodules.support.ranks import send_to_first


class LastFit(NamedTuple):
    """What a `fit` leaves for the model's next one, beside its `RankState`."""

    trainer: TrainerState
    stopped: bool
    """Whether it was cut short, so that the next one is the same run."""
    arguments: dict[str, Any]
    assigned: dict[str, Any]
    conditions: dict[str, Any]


class Continuation:
    """Carries a run's state from one `fit` to the next. Its methods are in the order in which `fit` calls them."""

    def __init__(self) -> None:
        self.running = False
        """Whether the state is that of a run in progress."""
        self._ended: RankState | None = None
        self._last_fit: LastFit | None = None
        self.begin()

    def begin(self) -> None:
        self.saved: Sequence[RankState] | None = None
        """The state of each rank in the checkpoint, until the run starts."""
        self.loops: dict[str, Any] | None = None
        """The state from which the Trainer's fit loop was restored."""
        self.threads: int | None = None
        """Those of the checkpoint's run, since rounding depends on their number."""
        self._has_new_options = self._from_memory = False

    def load(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        """Go on from a checkpoint, before the Trainer restores its part."""
        model = learner(trainer.lightning_module)
        prepare_resume(checkpoint, trainer, model.data_source, model.argument_record.values)
        argument, unit, _, total = model.budget
        if (old := checkpoint.arguments[argument]) != total:
            rank_zero_info(
                f"The run now ends at {total:,} {unit}, not {int(old):,}. Its schedules are read against the new total."
            )
        self.saved, self.loops = checkpoint.ranks, checkpoint.loops.get("fit_loop")
        self._has_new_options = _options_differ(checkpoint.arguments, model)
        if len(self.saved or ()) == trainer.world_size:
            self.threads = checkpoint.header["threads"]

    def prepare(self, trainer: Trainer) -> None:
        """Call this once the optimisers exist, and before the run's seed is drawn."""
        model, last = learner(trainer.lightning_module), self._last_fit
        self._options = [
            [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ]
        if last and not trainer.ckpt_path and not is_dev_run(trainer):
            if changed := [name for name, value in _conditions(trainer).items() if value != last.conditions[name]]:
                rank_zero_info(f"The {changed[0]} has changed since the last `fit`, so only the weights carry over.")
            else:
                self._take_from_memory(trainer, model, last)
        if (states := self._own_states(trainer)) and states[0].get("failed"):
            set_global_generators(states[0]["globals"])  # or one seed would give each attempt the same new episodes

    def _take_from_memory(self, trainer: Trainer, model: Learner, last: LastFit) -> None:
        """What the Trainer does with a checkpoint. After a run that ended by itself, its limits count anew."""
        last.trainer.load_optimizers(trainer)
        self._from_memory, self._has_new_options = True, not last.stopped or _options_differ(last.arguments, model)
        if last.stopped:
            last.trainer.load_position(trainer, savers=True)
            self.loops, model.argument_record.assigned_in_run = last.trainer.loops, dict(last.assigned)

    def _own_states(self, trainer: Trainer) -> Sequence[RankState]:
        """The state that this rank goes on from, then those of the ranks whose place it also takes."""
        if self.saved:
            rank = trainer.global_rank
            return self.saved[rank :: trainer.world_size] or [self.saved[rank % len(self.saved)]]
        return [self._ended] if self._from_memory and self._ended else []

    def start(self, trainer: Trainer) -> None:
        """Restore this rank's state, once the algorithm has made the parts that hold it."""
        model, states, saved = learner(trainer.lightning_module), self._own_states(trainer), self.saved
        self.saved, self.running = None, True
        if self._has_new_options:  # restoring an optimiser has brought back its old ones
            for optimizer, options in zip(trainer.optimizers, self._options, strict=True):
                for group, wanted in zip(optimizer.param_groups, options, strict=True):
                    group.update(wanted)
        model.schedules.start(model.policy.anchor)
        if not states:
            if saved is not None:
                rank_zero_warn("The checkpoint has no episodes, replay or generators, so these start afresh.")
        elif not saved and self._last_fit and not self._last_fit.stopped:  # the user may have changed the environments
            model.load_run_state(states[0]["model"], continues=False)
        else:
            restore_rank(model, model.data_source, states, same_ranks=not saved or len(saved) == trainer.world_size)
            if not self._has_new_options:  # so that a value which a callback or scheduler took over stays
                model.schedules.load_state_dict(states[0]["schedules"])

    def forget_last_fit(self) -> None:
        """Free its memory, once this run is under way."""
        self._last_fit = self._ended = None

    def all_states(self, trainer: Trainer) -> list[RankState]:
        """On rank 0, the states of all ranks. There are none before the model's first run in this process."""
        if self.saved:
            return list(self.saved)
        state = present_state(trainer) if self.running else self._ended
        return [] if state is None else send_to_first(state)

    def end(self, state: RankState) -> None:
        """Keep this rank's state for a save after the run."""
        self._ended, self.running = state, False

    def leave(self, trainer: Trainer, stopped: bool) -> None:
        """After `end`, keep what the model's next `fit` needs to go on."""
        if not is_dev_run(trainer):  # whose counters skip the warm-up
            record = learner(trainer.lightning_module).argument_record
            arguments = dict(record.values), dict(record.assigned_in_run)
            self._last_fit = LastFit(TrainerState(trainer), stopped, *arguments, _conditions(trainer))


def is_dev_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def present_state(trainer: Trainer, whole: bool = True) -> RankState:
    """See `DataSource.snapshot` for `whole`."""
    model = learner(trainer.lightning_module)
    return rank_state(model, model.data_source.snapshot(whole), trainer.lightning_module.device)


def _conditions(trainer: Trainer) -> dict[str, Any]:
    """What must stay the same for optimisers and replay to be of use, by the name that a message gives it."""
    model, optimizers = learner(trainer.lightning_module), trainer.optimizers
    return {
        "task": model.data_source.training_signature(),
        "step count": model.budget.spent,
        "number of ranks": trainer.world_size,
        "optimiser": [type(optimizer) for optimizer in optimizers],
        "network": [[p.shape for p in group["params"]] for optimizer in optimizers for group in optimizer.param_groups],
    }


def _options_differ(saved: Mapping[str, Any], model: Learner) -> bool:
    """Whether the arguments that set the optimisers' options have changed."""
    now = model.argument_record.values
    return any(saved.get(name) != now[name] for name in now if name.endswith(("learning_rate", "optimizer_kwargs")))
