"""Ordinary Gymnasium environments, stepped in turn in this process."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters import restoring
from lit_rl_datamodules.adapters.base import MASK_METHOD, Ending, Envs
from lit_rl_datamodules.adapters.journal import MAX_STEPS, Journal
from lit_rl_datamodules.adapters.layers import copy_spaces, facts_of, reward_tap, seed_generators
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import Leaf
from lit_rl_datamodules.spaces.conversion import BadValue, as_flag, as_info, as_reward, numeric, storable
from lit_rl_datamodules.spaces.masks import MASK_KEY
from lit_rl_datamodules.support.arrays import Array

_NUMBER_TYPES = [np.dtype(code) for code in "?bhilqBHILQefd"]


class _Slot(NamedTuple):
    """Where a leaf of the observations goes, and what can go there without a closer look."""

    leaf: Leaf
    field: str
    store: Array
    cells: list[Array]
    """A view of each row, which is faster to write to."""
    shape: tuple[int, ...] | None
    fits: frozenset[Any]
    """The `dtype` of such an array, or the type of such a single number."""

    @staticmethod
    def of(leaf: Leaf, store: NDArray[Any]) -> _Slot:
        dtypes = [dtype for dtype in _NUMBER_TYPES if store.dtype.kind == "f" or np.can_cast(dtype, store.dtype)]
        scalars = [*(dtype.type for dtype in dtypes), *([int] if store.dtype == np.int64 else [])]
        cells = [store[row, ...] for row in range(len(store))]
        return _Slot(leaf, leaf.name, store, cells, leaf.shape, frozenset([*dtypes, *(() if leaf.shape else scalars)]))


class LocalEnvs(Envs):
    """Each environment resets within the step that ends its episode.

    Args:
        name: What errors call the environment.
        envs: Distinct instances with equal spaces.
        owned: Whether `close` closes them.
    """

    def __init__(self, name: str, envs: Sequence[gym.Env[Any, Any]], owned: bool = True) -> None:
        super().__init__(name, len(envs), *[(env.observation_space, env.action_space) for env in envs])
        for env in envs:
            copy_spaces(env)
        self._envs, self._owned = envs, owned
        self._take_facts(map(facts_of, envs))
        self.harmless = all(map(restoring.is_harmless, envs))
        self._taps = {row: tap for row, env in enumerate(envs) if (tap := reward_tap(env))}
        self._direct = _Slot(self.leaves[0], "", None, [], None, frozenset())
        """The only slot, where an observation is one array and there is no mask. Otherwise nothing fits it."""
        self._journal: Journal | None = None
        self._infos: list[Mapping[str, Any]] = [{}] * len(envs)

    @property
    def envs(self) -> Sequence[gym.Env[Any, Any]]:
        """The environments themselves."""
        return self._envs

    def _reset(self, seed: int) -> None:
        replays = self.restarts and restoring.not_saved(self._envs[0]) and not restoring.not_replayable(*self._envs)
        self._journal = Journal(self._envs) if replays else None
        for row in self.live:
            try:
                self._start(row, seed + row)
            except BadValue as error:
                raise error.at(row, reset=True) from None
        self._clear_taps()

    def _start(self, row: int, seed: int) -> None:
        env = self._envs[row]
        if self._journal:
            self._journal.note_reset(row, seed)
        generator = seed_generators(env, seed)
        try:
            result: Any = env.reset(seed=seed)
        except TypeError as error:
            if "reset() got an unexpected keyword argument" not in str(error):
                raise
            result = None
        self._check_reset(result)
        if not self.seen:
            source = self.mask_source = self._find_mask(result[1], env.has_wrapper_attr(MASK_METHOD))
            self._allocate(torch.device("cpu"))
            self.write_into(self.seen, source)
        self._write(row, *result)
        self.ignores_seed = env.unwrapped.np_random is generator

    def write_into(self, seen: list[Tensor], mask_source: str | None) -> None:
        """Move `seen` to other memory."""
        for new, old in zip(seen, self.seen, strict=False):
            new.copy_(old)
        self.seen, self.mask_source = seen, mask_source
        self._arrays: list[Array] = [tensor.numpy() for tensor in seen]
        self._slots = [_Slot.of(leaf, array) for leaf, array in zip(self.leaves, self._arrays, strict=False)]
        if len(seen) == 1 and not self.leaves[0].path:
            self._direct = self._slots[0]

    def _step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        batch = self.actions.batch(actions)
        rewards, endings = np.zeros(self.num_envs), list[Ending]()
        if journal := self._journal:
            journal.note_step(batch)
        self._step_rows(self.live, self.actions.members(batch), rewards, endings)
        if self._taps:
            self.unscaled = rewards.copy()
            for row, tap in self._taps.items():
                self.unscaled[row : row + 1] = tap.take()
        return rewards, endings

    def _step_rows(self, rows: Sequence[int], batch: Any, rewards: NDArray[np.float64], endings: list[Ending]) -> None:
        """Step some environments with their rows of `batch`, and add their results to the other two."""
        envs, infos, ndarray, (_, _, store, cells, shape, fits) = self._envs, self._infos, np.ndarray, self._direct
        try:
            for row in rows:
                result = envs[row].step(batch[row])
                try:
                    observation, reward, terminated, truncated, info = result
                except TypeError, ValueError:
                    raise self._wrong_step(result) from None
                infos[row] = info
                rewards[row] = reward if isinstance(reward, float) else as_reward(reward)
                if terminated is not False or truncated is not False:
                    terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
                    if terminated or truncated:
                        endings.append(self._end(row, observation, terminated, info))
                        continue
                # The commonest cases are worth a short cut: this runs for every single step.
                if type(info) is not dict or MASK_KEY in info:
                    self._write(row, observation, info)
                elif type(observation) is ndarray and observation.shape == shape and observation.dtype in fits:
                    cells[row][...] = observation
                elif type(observation) in fits:
                    store[row] = observation
                else:
                    self._write(row, observation, info)
        except BadValue as error:
            raise error.at(row) from None
        except Exception as error:
            error.add_note(f"This happened while stepping {self.name}.")
            raise

    def _wrong_step(self, result: Any) -> InputError:
        given = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        return InputError(
            f"{self.name}.step() returned {given}{', as in old Gym' if given == '4 values' else ''}. Gymnasium's "
            "returns `(observation, reward, terminated, truncated, info)`."
        )

    def _end(self, row: int, observation: Any, terminated: bool, info: Mapping[str, Any]) -> Ending:
        self._write(row, observation, info, last=True)
        ending = Ending(row, terminated, [array[row, ...].copy() for array in self._arrays], numeric(info))
        self._infos[row] = dict(info)  # the reset may reuse the dict
        if self._journal:
            self._journal.note_reset(row)
        if self.restarts:
            try:
                self._write(row, *self._envs[row].reset())
            except BadValue as error:
                raise error.at(row, reset=True) from None
        return ending

    def _clear_taps(self) -> None:
        for tap in self._taps.values():
            tap.take()

    def _write(self, row: int, observation: Any, info: Mapping[str, Any], last: bool = False) -> None:
        if type(info) is not dict:
            as_info(info)
        for leaf, field, store, cells, shape, fits in self._slots:
            value = leaf.of(observation) if leaf.path else observation
            if type(value) is np.ndarray and value.shape == shape and value.dtype in fits:
                cells[row][...] = value
            elif type(value) in fits:
                store[row] = value
            else:
                cells[row][...] = storable(value, leaf.shape, store.dtype, field)
        if self.mask_source == "observation":
            self.masks.write(observation[MASK_KEY], self._arrays[-1][row])
        elif self.mask_source == "method":
            self.masks.write(self._envs[row].get_wrapper_attr(MASK_METHOD)(), self._arrays[-1][row])
        elif last and MASK_KEY not in info:
            if self.mask_source:
                self._arrays[-1][row] = True
        elif self.mask_source or (MASK_KEY in info and self.masks.width):
            self.masks.write(self._mask_from(info), self._arrays[-1][row])

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [env.get_wrapper_attr(name)(*args, **kwargs) for env in self._envs]

    def call_first(self, name: str, *args: Any) -> Any:
        return self._envs[0].get_wrapper_attr(name)(*args)

    def step_infos(self) -> Sequence[Mapping[str, Any]]:
        return self._infos

    def set_attr(self, name: str, value: Any) -> None:
        if not all(env.has_wrapper_attr(name) for env in self._envs):
            raise AttributeError(f"{self.name} has no attribute {name!r}.")
        if self._journal:
            self._journal.note_change(name)
        for env in self._envs:
            env.set_wrapper_attr(name, value)

    def state(self) -> list[Any]:
        episodes = self._journal.episodes() if self._journal else [None] * self.num_envs
        return [{"own": restoring.own_state(env), "episode": episodes[row]} for row, env in enumerate(self._envs)]

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        """Environments that cannot save an episode play it again from the journal."""

        def load() -> None:
            for env, state in zip(self._envs, states, strict=True):
                restoring.load_own_state(env, state["own"])

        load()
        if not episodes or not (unsaved := restoring.not_saved(*self._envs)):
            return {}
        if self._journal is None:
            unsafe = restoring.not_replayable(*self._envs)
            raise NotRestored(f"{unsaved} has no `state_dict`, and {unsafe} is not known to be safe to replay")
        if not all(state["episode"] for state in states):
            raise NotRestored(f"one is longer than {MAX_STEPS:,} steps, or was not recorded")
        try:
            ends = self._journal.replay([state["episode"] for state in states])
        finally:
            load()  # the replay has moved on what some layers saved
            self._clear_taps()
        for row, (observation, info, _) in enumerate(ends):
            self._write(row, observation, info)
        return {row: total for row, (_, _, total) in enumerate(ends)}

    def close(self) -> None:
        for tap in self._taps.values():
            tap.remove()
        if self._owned:
            for env in self._envs:
                env.close()
