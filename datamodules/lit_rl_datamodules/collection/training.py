"""A rank's training environments over a run: their seeds, what callbacks do to them, and what checkpoints keep."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lit_rl_datamodules.adapters.base import TRAINING_SEEDS, Envs, seed_globals
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.collection.collector import Collector
from lit_rl_datamodules.support.packing import pack, unpack


def training_seed(entropy: int) -> int:
    return TRAINING_SEEDS[entropy % len(TRAINING_SEEDS)]


class Training:
    """The `envs` of the task `name`. They can be reached at once, and have episodes after `begin`."""

    def __init__(self, envs: Envs, name: str) -> None:
        self.envs, self._name = envs, name
        self._collector: Collector | None = None
        self._attributes: dict[str, Any] = {}
        """The latest value that `set_attr` gave each name, packed."""
        self._called: set[str] = set()
        """The methods that `call` has reached. A resumed run warns that it does not repeat them."""

    def begin(self, collector: Collector, entropy: int, rank: int) -> None:
        self._collector, self._seed = collector, training_seed(entropy)
        if rank:  # one seed for the whole job would give the ranks' environments the same draws
            seed_globals(self._seed)
        collector.reset(self._seed)

    @property
    def has_begun(self) -> bool:
        return self._collector is not None

    def restart(self, entropy: int) -> None:
        """Begin new episodes."""
        assert self._collector is not None
        self._collector.reset(training_seed(entropy))

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        self._called.add(name)
        return self.envs.call(name, *args, **kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        self.envs.set_attr(name, value)
        try:
            self._attributes[name] = pack(value)
        except TypeError as error:
            self._attributes.pop(name, None)
            rank_zero_warn(f"A resumed run will not have this value of `{name}`, because {error}.")

    def snapshot(self, whole: bool) -> dict[str, Any]:
        """As plain data. The environments are left alone unless they are `whole`."""
        assert self._collector is not None
        collector = self._collector.state_dict() if whole else None
        return {"attributes": dict(self._attributes), "called": sorted(self._called), "collector": collector}

    def restore(self, snapshot: Mapping[str, Any], same_ranks: bool) -> str | None:
        """Go on from a `snapshot`. If new episodes have to begin, return why."""
        assert self._collector is not None
        for name, packed in snapshot["attributes"].items():
            with suppress(AttributeError):  # the environment's code may have changed
                self.set_attr(name, unpack(packed))
        try:
            if snapshot["collector"] is None:
                raise NotRestored("the checkpoint was saved after an error")
            if snapshot["called"] and not snapshot["collector"]["envs"][0]["own"]["layers"]:
                rank_zero_warn(
                    f"What `call` changed in {self._name} through {', '.join(snapshot['called'])} is not "
                    "restored. Give the environment `state_dict` and `load_state_dict`, or use `set_attr`."
                )
            obstacle = None if same_ranks else "the number of ranks has changed"
            self._collector.load_state_dict(snapshot["collector"], obstacle)
        except NotRestored as problem:
            self._collector.reset(self._seed)
            return f"those of {self._name} cannot go on, because {problem}"
        return None
