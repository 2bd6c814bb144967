"""The interface through which environments are stepped."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.layers import Facts, seed_host
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import Space, is_supported, leaves
from lit_rl_datamodules.spaces.conversion import BadValue, parts_of
from lit_rl_datamodules.spaces.masks import MASK_KEY, MaskFormat
from lit_rl_datamodules.spaces.mixed import HostActions
from lit_rl_datamodules.spaces.precision import exact_dtype
from lit_rl_datamodules.spaces.team import Team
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
    is_last: bool = True
    """False where the environment's episode goes on in its other rows."""


class Envs(ABC):
    """A batch of environments that write what the policy sees into the tensors `seen`.

    Observations, masks and actions stay on the environments' own device. Rewards and endings come to the
    host, where episodes are counted.

    A row is live while an episode runs in it, and idle otherwise. Usually the next episode begins within the step that
    ends one, so all rows stay live. There are two exceptions. In evaluation, which wants one episode from a row, the
    row is idle from its end until the next reset. And in an adapter that `pauses_after_end`, the row is idle until
    `_step` takes it out of `idle` again.
    """

    seats = 1
    """The adjacent rows that each environment has, one for each of its agents."""
    team: Team | None = None
    """The agents, if the environment is one for several."""
    pauses_after_end = False
    """Whether a row is idle for a step or more after each episode, and shows its last observation meanwhile."""
    harmless = False
    """Whether it is known that any number of copies can run, and that its seed alone decides an episode."""
    ignores_seed = False
    """Whether the latest `reset` is known to have taken no notice of its seed."""
    time_limit: int | None = None
    """A number of steps that no episode exceeds, if one is known."""
    normalizer: str | None = None
    """The name of a wrapper whose statistics keep changing what the policy sees, if there is one."""
    unscaled: NDArray[np.float64] | None = None
    """The latest step's rewards before wrappers rescaled them for the learner. None where none do."""

    def __init__(self, name: str, num_envs: int, *space_pairs: tuple[Space, Space]) -> None:
        """`space_pairs` has the observation and the action space of each part of the batch, which must agree."""
        if any(pair != space_pairs[0] for pair in space_pairs[1:]):
            raise InputError(f"The copies of {name} have different spaces.")
        self.name, self.num_envs = name, num_envs
        self.observation_space, self.action_space = space_pairs[0]
        _check_spaces(name, self.observation_space, self.action_space)
        self.leaves, self.actions = leaves(self.observation_space), HostActions(self.action_space)
        self.masks = MaskFormat(self.action_space)
        self.dtype = torch.float32
        """The type in which floats other than float64 are stored. Set it before the first reset."""
        self.device = torch.device("cpu")
        """Where the actor is. Environments that can run anywhere run there."""
        self.mask_source: str | None = None
        """Where the masks come from: "observation", "info" or "method". None if there are none."""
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
    def copies(self) -> int:
        """The number of environments, where `num_envs` is that of rows."""
        return self.num_envs // self.seats

    @property
    def step_cap(self) -> int:
        """Where an episode that must end is given up, by default."""
        return max(MAX_STEPS, self.time_limit or 0)

    def reset(self, seed: int, only: Sequence[int] | None = None) -> None:
        """Start new episodes, with the seed `seed + i` in environment `i`. This may replace the tensors in `seen`.

        With `only`, the caller wants one episode from each of these environments, and the others are idle.
        """
        self.restarts = only is None
        left_out = [] if only is None else sorted(set(range(self.copies)).difference(only))
        self.idle = [index * self.seats + seat for index in left_out for seat in range(self.seats)]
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

    def call_first(self, name: str, *args: Any) -> Any:
        """Call a method that changes nothing, and gives the same in each environment."""
        return self.call(name, *args)[0]

    def has(self, name: str) -> bool:
        """Whether the environments have this attribute."""
        return bool(self.call_first("has_wrapper_attr", name))

    def step_infos(self) -> Sequence[Mapping[str, Any]]:
        """Each row's `info` from the latest step."""
        return [{}] * self.num_envs

    def get_attr(self, name: str) -> list[Any]:
        """Read an attribute of each environment."""
        return self.call("get_wrapper_attr", name)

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

    def close(self) -> None:  # noqa: B027
        """Release what this object created."""

    def _take_facts(self, facts: Iterable[Facts]) -> None:
        """Take in what `facts_of` says of each environment, and of a vector environment around them."""
        limits, normalizers = zip(*facts, strict=True)
        self.time_limit = max(filter(None, limits), default=None)
        self.normalizer = next(filter(None, normalizers), None)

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
        # A row that is idle from the start is never written to, but it is checked and the policy reads it.
        for leaf, tensor in zip(self.leaves, self.seen, strict=False):
            if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
                tensor[:] = torch.tensor(leaf.space.start)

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


def _check_spaces(name: str, observation_space: Space, action_space: Space) -> None:
    if not (is_supported(action_space) and leaves(action_space)):
        raise InputError(
            f"{name} has the action space {action_space}, which is not supported. Use a wrapper to turn it into Box, "
            "Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of these."
        )
    parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {}
    kept = [key for key, part in parts.items() if is_supported(part)]
    if kept and (others := [key for key in parts if key not in kept]):
        raise InputError(
            f"{name}'s observation[{others[0]!r}] is a {type(parts[others[0]]).__name__}, which is not supported. To "
            f"go without it, add the wrapper FilterObservation: `wrappers=[{{'FilterObservation': {{'filter_keys': "
            f'{kept}}}}}]`, or `--data.wrappers "[FilterObservation: {{filter_keys: {kept}}}]"`.'
        )


def _check_parts(space: Space, value: Any, field: str) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple) and isinstance(value, Mapping | tuple | list):
        known = parts_of(space)
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            if key not in known:
                raise BadValue(f"{field}[{key!r}] is in the data but not in the observation space")
            _check_parts(known[key], part, f"{field}[{key!r}]")


def seed_globals(seed: int) -> None:
    """Seed the global generators of every device."""
    seed_host(seed)
    torch.manual_seed(seed)
