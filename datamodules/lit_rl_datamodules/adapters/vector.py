"""A user's Gymnasium vector environment, in any autoreset mode, returning arrays or tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.base import MASK_METHOD, Ending, Envs
from lit_rl_datamodules.adapters.layers import facts_of, reward_tap
from lit_rl_datamodules.adapters.members import Members
from lit_rl_datamodules.adapters.reaper import HUNG_SECONDS
from lit_rl_datamodules.adapters.restoring import NotRestored, load_own_state, not_saved, own_state
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import Leaf, tree_map
from lit_rl_datamodules.spaces.conversion import BadValue, as_array, as_info, numeric, storable
from lit_rl_datamodules.spaces.masks import MASK_KEY
from lit_rl_datamodules.support.arrays import Array, as_tensor


class VectorEnvs(Envs):
    """Actions go in as the kind of array that observations come out as.

    Args:
        name: What errors call the environment.
        env: The vector environment.
        owned: Whether `close` closes it.
    """

    def __init__(self, name: str, env: VectorEnv[Any, Any, Any], owned: bool) -> None:
        super().__init__(name, env.num_envs, (env.single_observation_space, env.single_action_space))
        if "autoreset_mode" not in env.metadata:
            raise InputError(
                f"{name} does not say when it resets. "
                "Set its `metadata['autoreset_mode']` to a `gymnasium.vector.AutoresetMode`."
            )
        self.env, self._owned = env, owned
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        self.pauses_after_end = self._mode == AutoresetMode.NEXT_STEP
        self._tensors, self._tap = False, reward_tap(env)
        inner = env.unwrapped
        self.members = Members(inner) if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else None
        self._take_facts([facts_of(env), *(self.members.facts if self.members else ())])
        self._delegates = hasattr(inner, "call")
        """Whether there are single environments inside, as in Gymnasium's Sync and Async classes."""

    def _reset(self, seed: int) -> None:
        result = self.env.reset(seed=seed)
        self._check_reset(result)
        observation, info = result
        first = self.leaves[0].of(observation)
        self._tensors = isinstance(first, Tensor)
        self.mask_source = self._find_mask(info, self.has(MASK_METHOD))
        self._allocate(first.device if self._tensors else torch.device("cpu"))
        self._write(observation, info)
        self._take_unscaled(np.zeros(self.num_envs))

    def _step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        device = self.seen[0].device
        if self._tensors:
            given = tree_map(lambda part: part.to(device, copy=True), as_tensor(actions))
        else:
            given = self.actions.nested(self.actions.batch(actions))
        result = self.env.step(given)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise InputError(f"{self.name}.step() must return `(observation, reward, terminated, truncated, info)`.")
        observation, info = result[0], as_info(result[4])
        rewards = self._column(result[1], np.float64, "reward")
        terminated = self._column(result[2], np.bool_, "terminated")
        done = terminated | self._column(result[3], np.bool_, "truncated")
        if self._mode == AutoresetMode.SAME_STEP and done.any():
            self._check_finals(observation, info, int(done.argmax()))
        self._latest = info, done
        self._write(observation, info)
        self._take_unscaled(rewards)
        if self.restarts:
            self.idle = []  # in next-step mode, this step has reset the rows that were idle
        endings = []
        for row in np.flatnonzero(done).tolist():
            try:
                endings.append(self._ending(row, bool(terminated[row]), info))
            except BadValue as error:
                raise error.at(row) from None
        if endings and self._mode == AutoresetMode.DISABLED:
            reset_mask = torch.as_tensor(done, device=device) if self._tensors else done
            try:
                self._write(*self.env.reset(options={"reset_mask": reset_mask}), rows=done)
            except BadValue as error:
                raise error.at(error.row, reset=True) from None
        return rewards, endings

    def _column(self, values: Any, dtype: type[np.generic], field: str) -> NDArray[Any]:
        """A copy of one number for each environment."""
        array = as_array(values, field)
        array = array[:, 0] if array.shape == (self.num_envs, 1) else array
        return storable(array, (self.num_envs,), np.dtype(dtype), field).astype(dtype)

    def _take_unscaled(self, rewards: NDArray[np.float64]) -> None:
        """Find the rewards from before any wrapper rescaled them, be it around the vector or around its members."""
        if self._tap:
            self.unscaled = rewards = np.zeros(self.num_envs) + self._tap.take()
        if self.members and self.members.rescale_rewards:
            pairs = zip(self.members.unscaled(), rewards, strict=True)
            self.unscaled = np.array([outer if inner is None else inner for inner, outer in pairs])

    def _write(self, observation: Any, info: Mapping[str, Any], rows: Any = ...) -> None:
        if self.members:
            self.members.check(info)
        for leaf, tensor in zip(self.leaves, self.seen, strict=False):
            tensor[rows] = _like(leaf.of(observation), tensor, leaf)[rows]
        if self.mask_source == "observation":
            mask = observation[MASK_KEY]
        elif self.mask_source == "method":
            mask = self._flags(self.call(MASK_METHOD)) if self._delegates else self._own(MASK_METHOD)()
        elif MASK_KEY in info and self.masks.width:
            mask = self._mask_from(info)
            mask = self._flags(mask) if getattr(mask, "dtype", None) == np.dtype(object) else mask
        else:
            if self.mask_source:  # only an episode that has ended may lack a mask, which the collector checks
                self.seen[-1][rows] = False
            return
        if isinstance(mask, Tensor) and mask.is_floating_point():
            mask = as_array(mask, "the action mask")  # its values are checked on the host
        flags = torch.empty_like(self.seen[-1])
        self.masks.write(mask, flags)
        self.seen[-1][rows] = flags[rows]

    def _flags(self, masks: Sequence[Any]) -> NDArray[np.bool_]:
        """Flags from one mask for each environment, or None where it gave none."""
        flags = np.zeros((self.num_envs, self.masks.width), bool)
        for row, mask in enumerate(masks):
            try:
                if mask is not None:
                    self.masks.write(mask, flags[row])
            except BadValue as error:
                raise error.at(row) from None
        return flags

    def _check_finals(self, observation: Any, info: Mapping[str, Any], row: int) -> None:
        """Refuse a last observation that the reset has overwritten. One that never changes may share its memory."""
        if "final_obs" not in info:
            raise InputError(f"{self.name} resets in the same step but gives no info['final_obs'].")
        for leaf, before in zip(self.leaves, self.seen, strict=False):
            final = _final_part(info["final_obs"], leaf, row)
            shared = _same_memory(final, leaf.of(observation)[row])
            if shared and not torch.equal(_like(final, before[row], leaf), before[row]):
                raise BadValue(f"info['final_obs'] shares its memory with the next {leaf.name}. Copy it").at(row)

    def _ending(self, row: int, terminated: bool, info: Mapping[str, Any]) -> Ending:
        final = [tensor[row].clone() for tensor in self.seen]
        if self._mode != AutoresetMode.SAME_STEP:
            return Ending(row, terminated, final, numeric(self._row_of(info, row)))
        last, info = info["final_obs"], self._final_info(info, row)
        for index, leaf in enumerate(self.leaves):
            final[index] = _like(_final_part(last, leaf, row), final[index], leaf).clone()
        if self.mask_source == "observation":
            self.masks.write(last[row][MASK_KEY] if _is_listed(last) else last[MASK_KEY][row], final[-1])
        elif self.mask_source and MASK_KEY in info:
            self.masks.write(info[MASK_KEY], final[-1])
        elif self.mask_source:
            final[-1][...] = True
        return Ending(row, terminated, final, numeric(info))

    def _final_info(self, info: Mapping[str, Any], row: int) -> Mapping[str, Any]:
        """The last `info` of an episode whose row has been reset in the same step."""
        infos = info.get("final_info", {})
        return self._row_of(infos, row) if isinstance(infos, Mapping) else infos[row] or {}

    def step_infos(self) -> Sequence[Mapping[str, Any]]:
        info, done = self._latest
        own = {key: value for key, value in info.items() if key not in ("final_obs", "final_info")}
        was_reset = done & (self._mode == AutoresetMode.SAME_STEP)
        return [self._final_info(info, row) if reset else self._row_of(own, row) for row, reset in enumerate(was_reset)]

    def _row_of(self, info: Mapping[str, Any], row: int) -> dict[str, Any]:
        """One environment's `info`. The entry `_key` says which environments gave `key`."""
        own = {}
        for key, values in info.items():
            if str(key).startswith("_") or (f"_{key}" in info and not info[f"_{key}"][row]):
                continue
            if isinstance(values, Mapping):
                own[key] = self._row_of(values, row)
                continue
            shape = (len(values),) if isinstance(values, list | tuple) else tuple(getattr(values, "shape", ()))
            own[key] = values[row] if shape[:1] == (self.num_envs,) else values  # else one value for all rows
        return own

    def _own(self, name: str) -> Any:
        return getattr(self.env if hasattr(self.env, name) else self.env.unwrapped, name)

    def has(self, name: str) -> bool:
        if self._delegates:
            return all(self.call("has_wrapper_attr", name))
        return hasattr(self.env, name) or hasattr(self.env.unwrapped, name)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        if self._delegates:
            return list(self._own("call")(name, *args, **kwargs))
        return [self._own(name)(*args, **kwargs)] * self.num_envs

    def get_attr(self, name: str) -> list[Any]:
        return super().get_attr(name) if self._delegates else [self._own(name)] * self.num_envs

    def set_attr(self, name: str, value: Any) -> None:
        if not self.has(name):
            raise AttributeError(f"{self.name} has no attribute {name!r}.")
        if self._delegates:
            self._own("set_attr")(name, [value] * self.num_envs)
        else:
            setattr(self.env.unwrapped if hasattr(self.env.unwrapped, name) else self.env, name, value)

    def state(self) -> list[Any]:
        return [{"own": own_state(self.env), "episode": None}]

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        load_own_state(self.env, states[0]["own"])
        if episodes and (unsaved := not_saved(self.env)):
            raise NotRestored(f"the vector environment {unsaved} has no `state_dict`")
        return {}

    def close(self) -> None:
        if self._tap:
            self._tap.remove()
        if self._owned:
            if isinstance(inner := self.env.unwrapped, AsyncVectorEnv):
                inner.close(timeout=HUNG_SECONDS)  # it would wait for ever for a step that hangs
            self.env.close()
        elif self.members:
            self.members.leave()


def _is_listed(finals: Any) -> bool:
    """Gymnasium lists whole observations by environment, where tensor environments batch each leaf."""
    return isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object)


def _final_part(finals: Any, leaf: Leaf, row: int) -> Array:
    return leaf.of(finals[row]) if _is_listed(finals) else leaf.of(finals)[row]


def _like(array: Array, model: Tensor, leaf: Leaf) -> Tensor:
    """`array` with the type and device of `model`, if that changes nothing in it."""
    if isinstance(array, Tensor) and array.shape == model.shape and not array.is_complex():
        tensor = array.detach().to(model.device, model.dtype)
        if array.dtype == model.dtype or model.is_floating_point() or (tensor.to(array.device) == array).all():
            return tensor
    dtype = np.dtype(np.float64 if model.is_floating_point() else str(model.dtype).removeprefix("torch."))
    checked = storable(array, tuple(model.shape), dtype, leaf.name)
    return torch.from_numpy(np.array(checked, order="C")).to(model.dtype).to(model.device)


def _same_memory(first: Array, second: Array) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.data_ptr() == second.data_ptr() != 0
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.shares_memory(first, second)
