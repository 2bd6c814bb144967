"""The return and the length of each row's episode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.collection.rollout import Episode
from lit_rl_datamodules.spaces.conversion import BadValue


class Ledger:
    """Counts from a reset of the `rows` copies of the environment that is called `name`."""

    def __init__(self, name: str, rows: int) -> None:
        self._name, self.steps = name, 0
        self._starts = [0] * rows
        """The value of `steps` at which each episode began."""
        self._returns = np.zeros(rows)
        self._unscaled: NDArray[np.float64] | None = None
        """The returns to report, if wrappers rescale the rewards for the learner."""

    def add(self, rewards: NDArray[np.float64], unscaled: NDArray[np.float64] | None) -> None:
        """Take in one step's [N] rewards. The caller has counted it in `steps` already, so that an error names it."""
        if unscaled is not None:
            self._unscaled = unscaled + (self._returns if self._unscaled is None else self._unscaled)
        self._returns += rewards

    def add_many(
        self, rewards: NDArray[np.float64], done: NDArray[np.bool_], infos: Mapping[str, Sequence[float]]
    ) -> list[Episode]:
        """Count [T, N] steps at once, and return the episodes that they ended. `infos` has a value for each."""
        totals, lengths, starts = list[float](), list[int](), np.array(self._starts)
        for reward, ended in zip(rewards, done, strict=True):
            self.steps += 1
            self._returns += reward
            if (rows := ended.nonzero()[0]).size:
                totals += self._returns[rows].tolist()
                lengths += (self.steps - starts[rows]).tolist()
                self._returns[rows], starts[rows] = 0.0, self.steps
        self._starts = starts.tolist()
        last_infos = ({key: values[index] for key, values in infos.items()} for index in range(len(totals)))
        return [Episode(*fields) for fields in zip(totals, lengths, last_infos, strict=True)]

    def finish(self, row: int, info: dict[str, float]) -> Episode:
        """Return the episode in `row`, and count the next one from here."""
        returns = self._returns if self._unscaled is None else self._unscaled
        episode = Episode(float(returns[row]), self.steps - self._starts[row], info)
        returns[row] = self._returns[row] = 0.0
        self._starts[row] = self.steps
        return episode

    def located(self, error: BadValue) -> InputError:
        """The error for the user, which names the environment and the step."""
        step = 0 if error.at_reset else self.steps - self._starts[error.row]
        place = f"{self._name} (environment {error.row}), at step {step} of its episode"
        return InputError(f"{place}: {str(error).removesuffix('.')}.")

    def state_dict(self) -> dict[str, Any]:
        state = {"returns": self._returns.tolist(), "ages": [self.steps - start for start in self._starts]}
        return state if self._unscaled is None else state | {"unscaled": self._unscaled.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._returns[:], self._starts = state["returns"], [self.steps - age for age in state["ages"]]
        self._unscaled = np.array(state["unscaled"]) if "unscaled" in state else None
