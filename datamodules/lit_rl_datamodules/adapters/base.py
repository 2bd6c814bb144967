"""The interface through which environments are stepped."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.layers import seed_host
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import LEAF_SPACES, Leaf, Space, leaves
from lit_rl_datamodules.spaces.conversion import BadValue
from lit_rl_datamodules.spaces.masks import MASK_KEY, MaskFormat
from lit_rl_datamodules.spaces.precision import exact_dtype
from lit_rl_datamodules.support.arrays import Array

MAX_ENVS = 1_000_000
TRAINING_SEEDS = range(2**30, 2**31 - MAX_ENVS)
"""Above every evaluation seed."""
MASK_METHOD = "action_masks"
MAX_STEPS = 10_000
"""How long an episode without a time limit is waited for."""


class Ending(NamedTuple):
    """The end of an episode in one environment."""

    row: int
    terminated: bool
    final: list[Array]
    """The last observation's leaves and the mask's flags, in the order of `Envs.seen`."""
    info: dict[str, float]


class Envs(ABC):
    """A batch of environments that write what the policy sees into the tensors `seen`.

    Observations, masks and actions stay on the environments' own device. Rewards and endings come to the
    host, where episodes are counted.

    A row is live while an episode runs in it, and idle otherwise. A row becomes idle when its episode ends if the
    caller wants no more than that one, or if the adapter `pauses_after_end`. It is for `_step` to bring it back.
    """

    pauses_after_end = False
    """Whether a row is idle for a step or more after each episode, and shows its last observation meanwhile."""
    harmless = False
    """Whether it is known that any number of copies can run, and that its seed alone decides an episode."""
    ignores_seed = False
    """Whether the latest `reset` is known to have taken no notice of its seed."""
    unscaled: NDArray[np.float64] | None = None
    """The latest step's rewards before wrappers rescaled them for the learner. None where none do."""

    def __init__(self, name: str, num_envs: int, observation_space: Space, action_space: Space) -> None:
        if not isinstance(action_space, LEAF_SPACES):
            raise InputError(
                f"{name} has the action space {action_space}, which is not supported. "
                "Use a wrapper to turn it into Box, Discrete, MultiDiscrete or MultiBinary."
            )
        self.name, self.num_envs = name, num_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.leaves = leaves(observation_space)
        self.masks = MaskFormat(action_space)
        self.time_limit: int | None = None
        self.dtype = torch.float32
        """The type in which floats other than float64 are stored. Set it before the first reset."""
        self.device = torch.device("cpu")
        """Where the actor is. Environments that can run anywhere run there."""
        self.mask_source: str | None = None
        self.seen: list[Tensor] = []
        """[N, ...] for each leaf of the observation, then [N, choices] if there are masks."""
        self.idle: list[int] = []
        """The rows whose next step counts for nothing. A change makes a new list, so callers may keep the old one."""
        self.restarts = True
        """Whether a row gets another episode after its first."""

    @property
    def live(self) -> Sequence[int]:
        """The rows that are not `idle`, in order."""
        return sorted(set(range(self.num_envs)).difference(self.idle)) if self.idle else range(self.num_envs)

    @property
    def step_cap(self) -> int:
        """Where an episode that must end is given up, by default."""
        return max(MAX_STEPS, self.time_limit or 0)

    def reset(self, seed: int, only: Sequence[int] | None = None) -> None:
        """Start new episodes, with the seed `seed + row`. This may replace the tensors in `seen`.

        With `only`, the caller wants one episode from each of these rows, and the others are idle.
        """
        self.restarts = only is None
        self.idle = [] if only is None else sorted(set(range(self.num_envs)).difference(only))
        self._reset(seed)

    def step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        """Apply [N, ...] actions, update `seen` in place and return the [N] rewards and the live rows' endings.

        Raises:
            BadValue: Storing would change something that an environment returned. `reset` does the same.
        """
        idle = self.idle
        rewards, endings = self._step(actions)
        if endings and (self.pauses_after_end or not self.restarts):
            ignored = set(idle)
            endings = [ending for ending in endings if ending.row not in ignored]
            self.idle = self.idle + [ending.row for ending in endings]
        return rewards, endings

    @abstractmethod
    def _reset(self, seed: int) -> None:
        """The work of `reset`. It may leave out the idle rows."""

    @abstractmethod
    def _step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        """The work of `step`. It may leave out the idle rows, and takes those that begin an episode out of `idle`."""

    @abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each environment."""

    @abstractmethod
    def get_attr(self, name: str) -> list[Any]:
        """Read an attribute of each environment."""

    @abstractmethod
    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute of each environment."""

    @abstractmethod
    def state(self) -> list[Any]:
        """Plain data for each environment, or for the whole if it cannot be taken apart."""

    @abstractmethod
    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        """After a reset, load what the environments saved of themselves and, with `episodes`, go on with these.

        Returns:
            The return so far of each row whose episode was played again. `seen` is current only in these.

        Raises:
            NotRestored: The environments are in no defined state, and need a reset.
        """

    @abstractmethod
    def close(self) -> None:
        """Release what this object created."""

    def _find_mask(self, info: Mapping[str, Any], has_method: bool) -> str | None:
        """Where the masks come from, given the `info` of a reset."""
        if not self.masks.width:
            return None
        if self.masks.is_in(self.observation_space):
            return "observation"
        if MASK_KEY in info:
            return "info"
        return "method" if has_method else None

    def _mask_from(self, info: Mapping[str, Any]) -> Any:
        if self.mask_source != "info" or MASK_KEY not in info:
            raise BadValue(f"it gives info[{MASK_KEY!r}] only at times. Return it from `reset` and every `step`")
        return info[MASK_KEY]

    def _allocate(self, device: torch.device) -> None:
        fields = [(leaf.shape, exact_dtype(leaf.space, self.dtype, self.device)) for leaf in self.leaves]
        if self.mask_source:
            fields.append(((self.masks.width,), torch.bool))
        self.seen = [torch.zeros(self.num_envs, *shape, dtype=dtype, device=device) for shape, dtype in fields]

    def _check_reset(self, result: Any) -> None:
        """Refuse a result of `reset` that has another form, or parts that would be dropped."""
        if isinstance(result, tuple) and isinstance(result[-1], list):
            raise InputError(f"{self.name} returns `info` as a list. Leave out `DictInfoToList`.")
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise InputError(
                f"{self.name}.reset() has the old Gym form. Gymnasium's is "
                "`reset(self, *, seed=None, options=None)`, returning `(observation, info)`."
            )
        _check_parts(self.observation_space, result[0], "observation")


def _check_parts(space: Space, value: Any, field: str) -> None:
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        given, known = dict(value), space.spaces
    elif isinstance(space, spaces.Tuple) and isinstance(value, tuple | list):
        given, known = dict(enumerate(value)), dict[Any, Space](enumerate(space))
    else:
        return
    for key, part in given.items():
        if key not in known:
            raise BadValue(f"{field}[{key!r}] is in the data but not in the observation space")
        _check_parts(known[key], part, f"{field}[{key!r}]")


def part_of(observation: Any, leaf: Leaf) -> Any:
    """`leaf.of`, with an error to which the collector adds the place."""
    try:
        return leaf.of(observation)
    except InputError as error:
        raise BadValue(str(error).removesuffix(".")) from None


def seed_globals(seed: int) -> None:
    """Seed the global generators of every device."""
    seed_host(seed)
    torch.manual_seed(seed)
