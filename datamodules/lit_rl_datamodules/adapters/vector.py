"""A user's Gymnasium vector environment, in any autoreset mode, returning arrays or tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.base import MASK_METHOD, Array, Ending, Envs, numeric, on_host
from lit_rl_datamodules.adapters.restoring import NotRestored, load_own_state, not_saved, own_state
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.masks import MASK_KEY


class VectorEnvs(Envs):
    """Actions go in as the kind of array that observations come out as.

    Args:
        name: What errors call the environment.
        env: The vector environment.
        owned: Whether `close` closes it.
    """

    def __init__(self, name: str, env: VectorEnv[Any, Any, Any], owned: bool) -> None:
        super().__init__(name, env.num_envs, env.single_observation_space, env.single_action_space)
        if "autoreset_mode" not in env.metadata:
            raise InputError(
                f"{name} does not say when it resets. "
                "Set its `metadata['autoreset_mode']` to a `gymnasium.vector.AutoresetMode`."
            )
        self.env, self._owned = env, owned
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        self.pauses_after_end = self._mode == AutoresetMode.NEXT_STEP
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        self._tensors = False

    def reset(self, seed: int, only: Sequence[int] | None = None) -> None:
        result = self.env.reset(seed=seed)
        self._check_reset(result, (self.num_envs,))
        observation, info = result
        first = self.leaves[0].of(observation)
        self._tensors = isinstance(first, Tensor)
        self.mask_source = self._find_mask(info, self._has_mask_method())
        self._allocate(first.device if self._tensors else torch.device("cpu"))
        self._write(observation, info)

    def step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        device = self.seen[0].device
        given = (
            torch.asarray(actions, device=device, copy=True)
            if self._tensors
            else on_host(actions, self.action_space.dtype)
        )
        observation, *outcome, info = self.env.step(given)
        if len(outcome) != 3:
            raise InputError(f"{self.name}.step() must return `(observation, reward, terminated, truncated, info)`.")
        rewards, terminated, truncated = (on_host(array, np.float64).reshape(self.num_envs) for array in outcome)
        done = np.logical_or(terminated, truncated)
        self._write(observation, info)
        endings = [self._ending(row, bool(terminated[row]), info) for row in np.flatnonzero(done).tolist()]
        if endings and self._mode == AutoresetMode.DISABLED:
            reset_mask = torch.as_tensor(done, device=device) if self._tensors else done
            self._write(*self.env.reset(options={"reset_mask": reset_mask}), rows=done)
        return rewards, endings

    def _write(self, observation: Any, info: Mapping[str, Any], rows: Any = ...) -> None:
        for leaf, tensor in zip(self.leaves, self.seen, strict=False):
            tensor[rows] = _like(leaf.of(observation), tensor)[rows]
        if self.mask_source == "observation":
            mask = observation[MASK_KEY]
        elif self.mask_source == "method":
            mask = self._each(self.call(MASK_METHOD)) if self._delegates else self._own(MASK_METHOD)()
        elif MASK_KEY in info and self.masks.width:
            mask = self._mask_from(info)
            mask = self._each(mask) if getattr(mask, "dtype", None) == np.dtype(object) else mask
        elif self.mask_source:
            self.seen[-1][rows] = False  # right where all episodes ended; elsewhere the collector objects
            return
        else:
            return
        flags = torch.empty_like(self.seen[-1])
        self.masks.write(mask, flags)
        self.seen[-1][rows] = flags[rows]

    def _each(self, masks: Sequence[Any]) -> NDArray[np.bool_]:
        """Flags from one mask for each environment, or None where it gave none."""
        flags = np.zeros((self.num_envs, self.masks.width), bool)
        for mask, out in zip(masks, flags, strict=True):
            if mask is not None:
                self.masks.write(mask, out)
        return flags

    def _ending(self, row: int, terminated: bool, info: Mapping[str, Any]) -> Ending:
        final = [tensor[row].clone() for tensor in self.seen]
        if self._mode != AutoresetMode.SAME_STEP:
            return Ending(row, terminated, final, numeric(self._row_of(info, row)))
        if "final_obs" not in info:
            raise InputError(f"{self.name} resets in the same step but gives no info['final_obs'].")
        # Gymnasium lists whole observations by environment; tensor environments batch each leaf.
        last, info = info["final_obs"], self._row_of(info.get("final_info", {}), row)
        by_env = isinstance(last, list) or getattr(last, "dtype", None) == np.dtype(object)
        for index, leaf in enumerate(self.leaves):
            final[index] = _like(leaf.of(last[row]) if by_env else leaf.of(last)[row], final[index]).clone()
        if self.mask_source == "observation" and by_env:
            self.masks.write(last[row][MASK_KEY], final[-1])
        elif self.mask_source == "observation":
            self.masks.write(last[MASK_KEY][row], final[-1])
        elif self.mask_source and MASK_KEY in info:
            self.masks.write(info[MASK_KEY], final[-1])
        elif self.mask_source:
            final[-1][...] = True
        return Ending(row, terminated, final, numeric(info))

    def _row_of(self, info: Mapping[str, Any], row: int) -> dict[str, Any]:
        """One environment's `info`. The entry `_key` says which environments gave `key`."""
        return {
            key: values[row]
            for key, values in info.items()
            if not str(key).startswith("_")
            and tuple(getattr(values, "shape", ()))[:1] == (self.num_envs,)
            and (f"_{key}" not in info or info[f"_{key}"][row])
        }

    @property
    def _delegates(self) -> bool:
        """Whether there are single environments inside, as in Gymnasium's Sync and Async classes."""
        return hasattr(self.env.unwrapped, "call")

    def _own(self, name: str) -> Any:
        return getattr(self.env if hasattr(self.env, name) else self.env.unwrapped, name)

    def _has_mask_method(self) -> bool:
        if self._delegates:
            return all(self.call("has_wrapper_attr", MASK_METHOD))
        return hasattr(self.env, MASK_METHOD) or hasattr(self.env.unwrapped, MASK_METHOD)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        if self._delegates:
            return list(self._own("call")(name, *args, **kwargs))
        return [self._own(name)(*args, **kwargs)] * self.num_envs

    def get_attr(self, name: str) -> list[Any]:
        return self.call("get_wrapper_attr", name) if self._delegates else [self._own(name)] * self.num_envs

    def set_attr(self, name: str, value: Any) -> None:
        if self._delegates:
            if not all(self.call("has_wrapper_attr", name)):
                raise AttributeError(f"{self.name} has no attribute {name!r}.")
            self._own("set_attr")(name, [value] * self.num_envs)
        else:
            getattr(self.env.unwrapped, name)  # a misspelt name must not pass
            setattr(self.env.unwrapped, name, value)

    def state(self) -> list[Any]:
        return [{"own": own_state(self.env), "episode": None}]

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        load_own_state(self.env, states[0]["own"])
        if episodes and (unsaved := not_saved(self.env)):
            raise NotRestored(f"the vector environment {unsaved} has no `state_dict`")
        return {}

    def close(self) -> None:
        if self._owned:
            self.env.close()


def _like(array: Array, model: Tensor) -> Tensor:
    tensor = array.detach() if isinstance(array, Tensor) else torch.from_numpy(np.array(array, order="C"))
    return tensor.to(model.device, model.dtype).reshape(model.shape)
