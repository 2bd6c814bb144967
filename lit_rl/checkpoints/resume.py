"""What a run needs beside its weights and optimisers to go on as if it had never stopped."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rl.checkpoints.arguments import differ
from lit_rl.checkpoints.format import Checkpoint, RankState
from lit_rl_datamodules import DataSource, InputError
from lit_rl_datamodules.support.packing import global_generators, set_global_generators, unpack
from lit_rl_datamodules.support.plain import UNSAVED
from lit_rl_datamodules.support.ranks import gather

REPLAY = "replay"
"""The name of an algorithm's `Replay`, as an attribute and in its `run_state_dict`."""
_ADVICE = "Start a new run from its weights with --init_from, or `init_from` in Python."


class Resumable(Protocol):
    """The parts of an algorithm whose state differs between ranks."""

    generator: torch.Generator
    rng: np.random.Generator
    schedules: Any

    def run_state_dict(self) -> dict[str, Any]: ...

    def load_run_state(self, state: Mapping[str, Any], continues: bool) -> None: ...


def rank_state(model: Resumable, snapshot: dict[str, Any], device: torch.device) -> RankState:
    """This rank's state, given the datamodule's `snapshot`. Its tensors are shared with the model."""
    return {
        "task": snapshot,
        "globals": global_generators(device),
        "model": model.run_state_dict(),
        "generators": {"torch": model.generator.get_state(), "numpy": model.rng.bit_generator.state},
        "schedules": model.schedules.state_dict(),
    }


def restore_rank(model: Resumable, source: DataSource, states: Sequence[RankState], same_ranks: bool) -> None:
    """Go on from the first of `states`, and take in the replay of the others, whose ranks are gone."""
    state, *others = states
    exact = same_ranks and not state.get("failed")
    problem, own = source.restore(state["task"], exact), state["model"]
    if state.get("failed"):
        problem = "the checkpoint was saved after an error"
    if others and REPLAY in own:
        own = own | {REPLAY: own[REPLAY] | {"others": [other["model"][REPLAY] for other in others]}}
    model.load_run_state(own, continues=problem is None)
    if exact:  # otherwise two ranks would draw the same numbers, or one the numbers that led to an error
        model.generator.set_state(state["generators"]["torch"].clone())
        model.rng.bit_generator.state = state["generators"]["numpy"]
        set_global_generators(state["globals"])
    if problem := next(filter(None, gather([problem])), None):
        rank_zero_info(f"New episodes begin, so the run is not quite the one that stopped: {problem}.")


def prepare_resume(checkpoint: Checkpoint, trainer: Trainer, source: DataSource, arguments: Mapping[str, Any]) -> None:
    """Refuse to continue from weights alone, on another task or with another optimiser. Drop what no longer holds."""
    if not checkpoint.optimizers:
        raise InputError(f"The checkpoint holds only weights, so its run cannot continue. {_ADVICE}")
    # The checkpoint describes rank 0's task. Another rank's may differ, as in the port of its simulator.
    training, evaluation = trainer.strategy.broadcast(source.changes(checkpoint.header, checkpoint.data_arguments))
    if training:
        if not source.task_changed:
            raise _other_task(training[0], checkpoint.data_arguments, source.arguments)
        rank_zero_info(f"`{training[0]}` has changed, so replay, episodes and the best score start anew.")
        checkpoint.ranks = None
    old, new = checkpoint.arguments.get("optimizer"), arguments.get("optimizer")
    if differ("optimizer", old, new):
        raise InputError(f"`optimizer` is {new}, but the checkpoint's run used {old}. {_ADVICE}")
    states, scores_hold = unpack(checkpoint.callbacks), not (training or evaluation)
    checkpoint.callbacks = {name: state for name, state in states.items() if scores_hold or not _has_score(state)}
    checkpoint.optimizers = copy.deepcopy(checkpoint.optimizers)  # or their tensors stay mapped to the file


def _other_task(name: str, saved: Mapping[str, Any], arguments: Mapping[str, Any]) -> InputError:
    old, new = saved.get(name), arguments.get(name)
    values = "" if UNSAVED in (old, new) or old == new else f": it is {new!r}, and was {old!r}"
    return InputError(
        f"`{name}` is not that of the checkpoint's run{values}. {_ADVICE} To continue the run on the changed task, "
        "give the datamodule `task_changed=True` (--data.task_changed true)."
    )


def _has_score(state: Any) -> bool:
    """Whether a callback's state is that of a `ModelCheckpoint` with a monitor, or of `EarlyStopping`."""
    return isinstance(state, dict) and ("best_score" in state or bool(state.get("monitor")))
