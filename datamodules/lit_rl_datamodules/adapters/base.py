"""The interface through which environments are stepped."""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.masks import MASK_KEY, MaskFormat
from lit_rl_datamodules.spaces import LEAF_SPACES, Space, is_float, leaves, storage_dtype
from lit_rl_datamodules.values import has_fractions

type Array = Any
"""A NumPy array or a tensor."""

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
    """

    pauses_after_end = False
    """Whether the step after an episode's end only resets that environment."""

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
        """The type in which floating-point observations are stored. Set it before the first reset."""
        self.device = torch.device("cpu")
        """Where the actor is. Environments that can run anywhere run there."""
        self.mask_source: str | None = None
        self.seen: list[Tensor] = []
        """[N, ...] for each leaf of the observation, then [N, choices] if there are masks."""

    @property
    def step_cap(self) -> int:
        """Where an episode that must end is given up, by default."""
        return max(MAX_STEPS, self.time_limit or 0)

    @abstractmethod
    def reset(self, seed: int, only: Sequence[int] | None = None) -> None:
        """Start new episodes, with the seed `seed + row`. This may replace the tensors in `seen`.

        With `only`, the caller wants one episode from each of these rows and ignores all else.
        """

    @abstractmethod
    def step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        """Apply [N, ...] actions, update `seen` in place and return the rewards and the endings by row."""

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
        if not self.masks.width:
            return None
        if self.masks.is_in(self.observation_space):
            return "observation"
        if MASK_KEY in info:
            return "info"
        return "method" if has_method else None

    def _mask_from(self, info: Mapping[str, Any]) -> Any:
        if self.mask_source != "info" or MASK_KEY not in info:
            raise InputError(
                f"{self.name} gives info[{MASK_KEY!r}] only at times. Return it from `reset` and every `step`."
            )
        return info[MASK_KEY]

    def _allocate(self, device: torch.device) -> None:
        fields = [(leaf.shape, storage_dtype(leaf.space, self.dtype)) for leaf in self.leaves]
        if self.mask_source:
            fields.append(((self.masks.width,), torch.bool))
        self.seen = [torch.zeros(self.num_envs, *shape, dtype=dtype, device=device) for shape, dtype in fields]

    def _check_reset(self, result: Any, batch: tuple[int, ...] = ()) -> None:
        """Refuse a result of `reset` that storing would silently broadcast or round."""
        if isinstance(result, tuple) and isinstance(result[-1], list):
            raise InputError(f"{self.name} returns `info` as a list. Leave out `DictInfoToList`.")
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise InputError(
                f"{self.name}.reset() has the old Gym form. Gymnasium's is "
                "`reset(self, *, seed=None, options=None)`, returning `(observation, info)`."
            )
        for leaf in self.leaves:
            value = leaf.of(result[0])
            value = value if isinstance(value, Tensor) else np.asarray(value)
            if value.shape != batch + leaf.shape and (batch or {*value.shape, *leaf.shape} - {1}):
                raise InputError(f"{self.name}: {leaf.name} has shape {tuple(value.shape)}; its space is {leaf.space}.")
            if not is_float(leaf.space) and has_fractions(value):
                raise InputError(f"{self.name}: {leaf.name} holds fractions; its space is {leaf.space}.")


def writable(tensor: Tensor) -> Array:
    """The fastest handle on a tensor's memory: small NumPy writes cost a tenth of PyTorch's."""
    return tensor.numpy() if tensor.is_cpu else tensor


def as_tensor(array: Array) -> Tensor:
    """The inverse of `writable`."""
    tensor: Tensor = torch.from_numpy(array) if type(array) is np.ndarray else array
    return tensor


def like(array: Array, other: Array) -> Array:
    """`array` as the same kind of array as `other`, on its device. It is copied only if it must be."""
    if type(other) is np.ndarray:
        return array if type(array) is np.ndarray else array.numpy(force=True)
    tensor = as_tensor(array)
    if tensor.dtype is torch.float64 and other.is_floating_point():
        tensor = tensor.to(other.dtype)  # before the move, since Apple's GPUs have no float64
    # CUDA stages the memory at once. Other devices may read it after it has been freed.
    return tensor.to(other.device, non_blocking=other.is_cuda)


def on_host(array: Array, dtype: DTypeLike | None) -> NDArray[Any]:
    """A copy as a NumPy array."""
    return np.array(array.numpy(force=True) if isinstance(array, Tensor) else array, dtype)


def numeric(info: Mapping[Any, Any]) -> dict[str, float]:
    """The scalar numbers and flags in an `info`."""
    values = {str(key): value.item() if getattr(value, "ndim", None) == 0 else value for key, value in info.items()}
    return {key: float(value) for key, value in values.items() if isinstance(value, Real)}


def seed_globals(seed: int) -> None:
    """Seed the global generators, which some environments draw from in place of `np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
