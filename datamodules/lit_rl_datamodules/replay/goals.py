"""What a goal-conditioned environment would have answered if a step's goal had been another."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from lightning.pytorch.utilities import rank_zero_warn
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.adapters.base import Envs
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces.conversion import numeric

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
MAX_INFO_NUMBERS = 256
"""A larger array in `info`, such as a picture, is not kept."""


def note_of(info: Mapping[Any, Any]) -> str:
    """The numbers, arrays, text and dicts in a step's `info`, as one line of JSON. Equal lines share their memory."""
    return sys.intern(json.dumps(info if type(info) is dict else dict(info), skipkeys=True, default=_plain))


def _plain(value: Any) -> Any:
    array = value.numpy(force=True) if isinstance(value, Tensor) else value
    if (
        not isinstance(array, np.ndarray | np.generic)
        or array.size > MAX_INFO_NUMBERS
        or array.dtype.kind not in "biuf"
    ):
        return None
    return {"ndarray": array.tolist(), "dtype": array.dtype.name} if array.ndim else array.item()


def _restored(entries: dict[str, Any]) -> Any:
    return np.array(entries["ndarray"], entries["dtype"]) if entries.keys() == {"ndarray", "dtype"} else entries


class Info(Mapping[str, Any]):
    """The `info` in a note. It is parsed only if it is read, which most rewards never do."""

    def __init__(self, note: str) -> None:
        self._note = note

    @cached_property
    def entries(self) -> dict[str, Any]:
        return dict(json.loads(self._note, object_hook=_restored))

    def __getitem__(self, key: str) -> Any:
        return self.entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class Goals:
    """Judges [B, ...] achieved goals against desired ones, given the notes of the steps that achieved them."""

    def __init__(self, envs: Envs) -> None:
        space, self._envs = envs.observation_space, envs
        parts = [space.get(key) for key in (ACHIEVED, DESIRED)] if isinstance(space, spaces.Dict) else [None, None]
        if any(part is None or part.shape is None or part.shape != parts[0].shape for part in parts):  # type: ignore[union-attr]
            raise InputError(
                f"`hindsight` needs a Dict observation whose {ACHIEVED!r} and {DESIRED!r} are arrays of one shape, "
                f"but {envs.name} has {space}."
            )
        if not envs.has("compute_reward"):
            raise InputError(f"`hindsight` needs a method `compute_reward(achieved, desired, info)` in {envs.name}.")
        self._dtypes = [part.dtype for part in parts if part is not None]
        self._says_when_it_ends = envs.has("compute_terminated")
        self._takes_batches: dict[str, bool] = {}
        self._has_compared = False
        self._ends_on_success = True
        """Assumed, until a real episode goes on from a step that reached its goal."""

    def reward(self, achieved: NDArray[Any], desired: NDArray[Any], notes: Sequence[str]) -> NDArray[np.float64]:
        return self._ask("compute_reward", achieved, desired, notes)

    def ends(self, achieved: NDArray[Any], desired: NDArray[Any], notes: Sequence[str], reward: Any = None) -> Any:
        """Whether each goal would have ended its episode. `reward` is its reward, where that is known already."""
        if self._says_when_it_ends:
            return self._ask("compute_terminated", achieved, desired, notes) != 0
        if not self._ends_on_success:
            return np.zeros(len(notes), bool)
        # A goal counts as reached where the reward is as high as for standing exactly on it.
        reward = self.reward(achieved, desired, notes) if reward is None else reward
        return reward >= self.reward(desired, desired, notes)

    def ended_by_goal(self, achieved: NDArray[Any], desired: NDArray[Any], notes: Sequence[str]) -> Any:
        """For steps that really terminated: whether their own goal was the cause, and not a crash, say."""
        ended = self.ends(achieved, desired, notes)
        if self._says_when_it_ends or not self._ends_on_success:
            return ended
        return ended | [any(map(numeric(Info(note)).get, ("is_success", "success"))) for note in notes]

    def learn_from(self, achieved: NDArray[Any], desired: NDArray[Any], notes: Sequence[str], reward: Any) -> None:
        """Take in real steps that did not terminate."""
        if not self._has_compared and not np.allclose(self.reward(achieved, desired, notes), reward, 1e-3, 1e-5):
            rank_zero_warn(
                f"{self._envs.name}.compute_reward() differs from the rewards of its steps, so `hindsight` mixes two "
                "kinds of reward. A wrapper that changes rewards or goals needs a `compute_reward` of its own."
            )
        self._has_compared = True
        if self._ends_on_success and not self._says_when_it_ends:
            self._ends_on_success = not self.ends(achieved, desired, notes).any()

    def state_dict(self) -> dict[str, Any]:
        return {"ends_on_success": self._ends_on_success, "takes_batches": dict(self._takes_batches)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ends_on_success, self._takes_batches = state["ends_on_success"], dict(state["takes_batches"])

    def _ask(self, method: str, achieved: Any, desired: Any, notes: Sequence[str]) -> NDArray[np.float64]:
        """A method's [B] answers. It gets whole batches once it has shown that it answers these as it does each row."""
        goals = achieved.astype(self._dtypes[0]), desired.astype(self._dtypes[1])
        if len(notes) > 1 and self._takes_batches.get(method):
            return self._ask_together(method, goals, notes)
        rows = zip(*goals, (Info(note).entries for note in notes), strict=True)
        answers = np.array([self._envs.call_first(method, *row) for row in rows], np.float64)
        if answers.size != len(notes) or not np.isfinite(answers).all():
            raise InputError(f"{self._envs.name}.{method}() must return one finite number for a pair of goals.")
        answers = answers.reshape(len(notes))
        if method not in self._takes_batches and len(notes) > 1 and np.ptp(answers):
            self._takes_batches[method] = False
            with suppress(Exception):
                together = self._ask_together(method, goals, notes)
                self._takes_batches[method] = together.shape == answers.shape and np.allclose(together, answers)
        return answers

    def _ask_together(self, method: str, goals: tuple[Any, Any], notes: Sequence[str]) -> NDArray[np.float64]:
        infos = np.fromiter(map(Info, notes), object, len(notes))
        return np.array(self._envs.call_first(method, *goals, infos), np.float64)
