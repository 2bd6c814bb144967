"""The layout of a checkpoint, format 1. Other code reaches its entries through `Checkpoint`.

All of it is plain data. `EnvDataModule` opens checkpoints too, so the key and number that mark the format are defined
beside its reader.
"""

from collections.abc import Collection, Mapping
from typing import Any, NotRequired, Self, TypedDict

from lightning import LightningModule
from lightning.pytorch.utilities import rank_zero_warn

from lit_rl_datamodules import DataSource
from lit_rl_datamodules.support.checkpoint_file import DATA_KEY, FORMAT, KEY, Source, read_checkpoint
from lit_rl_datamodules.support.packing import pack
from lit_rl_datamodules.support.plain import UNSAVED, to_plain

NOTE_DEFAULTS = {"grids": False, "reward_unit": 1.0}
"""What the `WeightsNote` of lit_rl 0.1.0 leaves out: small grids had a CNN, and values were in plain rewards."""


class Header(TypedDict):
    """What trained the weights."""

    algorithm: str
    """The name of a bundled algorithm, or `module:Class`."""
    own_arguments: list[str]
    assigned: dict[str, Any]
    """These two are `ArgumentRecord.own` and `assigned_in_run`."""
    seed: int | None
    precision: str
    accelerator: str
    devices: int
    num_nodes: int
    threads: int | None
    compiled: bool
    metrics: dict[str, float]
    """The latest logged values."""
    task: NotRequired[Any]
    fingerprints: NotRequired[dict[str, Any]]
    """These two are the datamodule's `description`."""


class WeightsNote(TypedDict):
    """The state dict's extra state, so that weights alone can rebuild their networks."""

    spaces: list[dict[str, Any]]
    needs_mask: bool
    double: bool
    """Whether the weights are float64."""
    grids: bool
    """See `Architecture.grids`."""
    team: NotRequired[dict[str, Any]]
    """See `Team.describe`."""


class RankState(TypedDict):
    """What one rank has for itself."""

    task: dict[str, Any]
    """The datamodule's `snapshot`."""
    model: dict[str, Any]
    """The algorithm's `run_state_dict`."""
    globals: Any
    generators: dict[str, Any]
    """These two are the process's random generators, and the algorithm's."""
    schedules: dict[str, Any]
    failed: NotRequired[bool]
    """Whether its episodes led to an error, and would do so again."""


class _Entry[T]:
    """One key of the dict, as an attribute. If the key is absent, it reads as an empty dict."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __get__(self, checkpoint: Checkpoint, owner: type) -> T:
        value: T = checkpoint.entries.get(self._key, {})
        return value

    def __set__(self, checkpoint: Checkpoint, value: T) -> None:
        checkpoint.entries[self._key] = value


class Checkpoint:
    """A view of the dict that Lightning saves. Assigning to an attribute changes that dict."""

    header = _Entry[Header](KEY)
    arguments = _Entry[dict[str, Any]](LightningModule.CHECKPOINT_HYPER_PARAMS_KEY)
    data_arguments = _Entry[dict[str, Any]](DATA_KEY)
    weights = _Entry[dict[str, Any]]("state_dict")
    """With a `WeightsNote`, which also has the algorithm's `saved_counts`."""
    record = _Entry[dict[str, Any]]("lit_rl_record")
    """Which run of a folder this is, and how far its logs reach."""

    # A checkpoint of weights alone lacks these.
    optimizers = _Entry[list[dict[str, Any]]]("optimizer_states")
    loops = _Entry[dict[str, Any]]("loops")
    callbacks = _Entry[dict[str, Any]]("callbacks")
    ranks = _Entry[list[RankState] | None]("lit_rl_run")
    """None once resuming has dropped them on purpose."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries

    @classmethod
    def read(cls, source: Source) -> Self:
        """From a path, a URL, an open file or a dict, which is left as it is."""
        return cls(read_checkpoint(source))

    @property
    def env_steps(self) -> int:
        return int(self.weights["_extra_state"]["env_steps"])

    def migrate(self, flags: Collection[str], former: Mapping[str, Any]) -> None:
        """Update a file of lit_rl 0.1.0, which has format 1 too.

        Args:
            flags: The arguments for which it took any value, and used its truth.
            former: How it behaved, in terms of arguments that it may lack.
        """
        saved = {**former, **self.arguments}
        self.header = {"assigned": {}, **self.header}
        self.arguments = saved | {name: bool(saved[name]) for name in flags if saved.get(name) not in (None, UNSAVED)}

    def complete(self, header: Header, arguments: Mapping[str, Any], source: DataSource) -> None:
        """Add our entries to what Lightning has gathered, and leave nothing in it that a safe load would refuse."""
        self.entries[KEY] = {"format": FORMAT, **header, **source.description()}
        # A subclass's own `save_hyperparameters` brings objects back.
        self.arguments = to_plain(self.arguments, ()) | dict(arguments)
        self.data_arguments = to_plain(self.data_arguments, ()) | source.arguments
        for name, state in list(self.callbacks.items()):
            try:
                self.callbacks[name] = pack(state)
            except TypeError as error:
                del self.callbacks[name]
                rank_zero_warn(f"The state of {name} is left out of checkpoints, because {error}.")
