"""Tensor tasks: simulators written as pure functions over a batch, which run and compile with the policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from random import Random
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import Space, Tree, tree_map
from lit_rl_datamodules.tasks.effort import Effort

if TYPE_CHECKING:
    import matplotlib.figure

type Figure = matplotlib.figure.Figure
"""Lets a task annotate its `plot` without importing Matplotlib, which is slow."""

type Batch = dict[str, Tensor]
"""Tensors that share their first axis."""

type Rule = Callable[[int, Batch], Tensor]
"""From a step's number and the state to the actions to take."""

MAX_STARTS = 100


class Problem(NamedTuple):
    """One instance of a user's file."""

    name: str
    instance: Batch
    """A batch of one, scaled for the network. It is empty if only the classical methods can solve the problem."""
    source: Any
    """The instance in the file's own units, in whatever form the task's `check` and `plot` read."""


class TensorTask(ABC):
    """An `instance` is what stays the same during an episode, and a `state` is what changes.

    `reset`, `step`, `observe` and `info` must not change their arguments or draw random numbers: whatever is random
    belongs in the instance. They take device, floating-point type and sizes from their arguments. They are only
    given legal actions, and never step a state that has ended.

    The methods from `baseline` on are optional. `lit-rl solve` needs `read`, `solution` and `check`.
    """

    observation_space: Space
    action_space: Space
    """The spaces of one generated instance. A mask goes in the observation, under `action_mask`."""
    max_steps: int | None = None
    """Where an episode is truncated."""
    distinct_starts: bool = False
    """Whether every legal first action can lead to the best return, so that it pays to try them all."""
    generator_keywords: tuple[str, ...] = ()
    """The constructor's keywords that only shape generated instances. Solving refuses new values for them."""
    is_causal: bool = False
    """Whether a plan may use only what its observations show. Solving then plays one episode, and refuses samples."""
    formats: Mapping[str, Callable[[Problem, Any, float], str]] = MappingProxyType({})
    """For each suffix of the field's own files, what makes their text from a problem, its solution and the cost."""
    objectives: tuple[str, ...] = ()
    """The two keys of `details` between which `trade_offs` moves."""
    render_fps: float = 30
    """How many steps a video shows in a second."""

    @abstractmethod
    def generate(self, count: int, rng: np.random.Generator) -> Batch:
        """Random instances, on the CPU."""

    @abstractmethod
    def reset(self, instance: Batch) -> Batch:
        """The first state."""

    @abstractmethod
    def step(self, instance: Batch, state: Batch, action: Tensor) -> tuple[Batch, Tensor, Tensor]:
        """The next state, the [B] rewards, and [B] flags that are true where the episode has terminated."""

    @abstractmethod
    def observe(self, instance: Batch, state: Batch) -> Tree:
        """A batch of observations."""

    def info(self, instance: Batch, state: Batch) -> Batch:
        """[B] numbers about a last state, which validation logs. A `cost` is compared with the baseline's."""
        return {}

    def baseline(self, instance: Batch) -> Rule | None:
        """A classical method's way through these instances."""
        return None

    def held_out(self) -> TensorTask:
        """The task to validate and test on, where some of its data must stay out of training."""
        return self

    def notes(self) -> dict[str, Any]:
        """Plain data for a checkpoint to keep: what must be known of the training files to read others alike."""
        return {}

    def recall(self, notes: dict[str, Any]) -> None:  # noqa: B027
        """Take the `notes` of training, before solving, evaluating on other data or training on from a checkpoint."""

    def migrate(self, instance: Batch) -> Batch:
        """Instances from a checkpoint, with the fields that the task has gained since it was saved."""
        return instance

    def augment(self, instance: Batch) -> Sequence[Batch]:
        """Versions of the instances in which the same actions earn the same rewards, beginning with themselves."""
        return [instance]

    def render(self, instance: Batch, state: Batch) -> NDArray[np.uint8] | Tensor:
        """An [H, W, 3] picture in bytes of a batch of one, on the CPU. `lit-rl play` shows these."""
        raise NotImplementedError

    def read(self, path: Path) -> Sequence[Problem]:
        """The problems in a file. A malformed or infeasible one raises `InputError`."""
        raise NotImplementedError

    def read_all(self, paths: Sequence[Path]) -> Sequence[Problem]:
        """The problems in several files. A task whose problems may span files overrides this."""
        return [problem for path in paths for problem in self.read(path)]

    def starts_to_try(self, instance: Batch) -> int:
        """From at most how many different first actions solving plays each version of a batch of one."""
        return MAX_STARTS if self.distinct_starts else 1

    def solution(self, problem: Problem, actions: Tensor) -> Any:
        """What one episode's [T, ...] actions stand for, as JSON data."""
        raise NotImplementedError

    def check(self, problem: Problem, solution: Any) -> float:
        """A solution's cost in the file's units, found without the simulator. An invalid one raises `InputError`."""
        raise NotImplementedError

    def baselines(self, problem: Problem) -> dict[str, Any]:
        """The solutions of classical methods, by name. By default that of `baseline`."""
        rule = self.baseline(problem.instance)
        return {} if rule is None else {"baseline": self.solution_by(problem, rule)}

    def solution_by(self, problem: Problem, rule: Rule) -> Any:
        """The solution that a rule leads to."""
        return self.solution(problem, follow(self, problem.instance, rule).action[:, 0])

    def improve(self, problem: Problem, solution: Any, effort: Effort, rng: Random) -> Any:
        """Search on from a solution until the `effort` is spent. A result that costs no less is dropped."""
        return solution

    def carry_over(self, problem: Problem, previous: Problem, solution: Any) -> Problem:
        """The problem as it stands after the `solution` of the one before it."""
        return problem

    def trade_offs(self, problem: Problem) -> Sequence[Problem]:
        """Versions of a problem whose costs weigh the `objectives` differently, from one extreme to the other."""
        raise NotImplementedError

    def details(self, problem: Problem, solution: Any) -> dict[str, Any]:
        """Further JSON data to report with a solution."""
        return {}

    def table(self, problem: Problem, solution: Any) -> Sequence[Mapping[str, Any]]:
        """A solution as the rows of a spreadsheet, with the file's own names."""
        raise NotImplementedError

    def plot(self, problem: Problem, solution: Any, figure: Figure) -> None:
        """Draw a solution."""
        raise NotImplementedError


class Followed(NamedTuple):
    """One episode of each of `B` instances."""

    action: Tensor
    """[T, B, ...] The actions past an episode's end mean nothing."""
    length: Tensor
    """[B]"""
    info: Batch


def follow(task: TensorTask, instance: Batch, rule: Rule) -> Followed:
    """Play each instance to its end by a rule."""
    state = last = task.reset(instance)
    over = torch.zeros(rows_of(instance), dtype=torch.bool, device=device_of(instance))
    actions: list[Tensor] = []
    length = over.long()
    while not over.all() and len(actions) != task.max_steps:
        actions.append(rule(len(actions), state))
        stepped, _, terminated = task.step(instance, state, actions[-1])
        last, length = choose(over, last, stepped), length + ~over
        over = over | terminated
        state = choose(over, state, stepped)
    return Followed(torch.stack(actions), length, task.info(instance, last))


def check_outcome(task: TensorTask, rows: int, reward: Tensor, terminated: Tensor) -> None:
    """Refuse results of `step` that would be broadcast. In a compiled step this costs nothing."""
    for field, value in (("reward", reward), ("terminated", terminated)):
        if not isinstance(value, Tensor) or value.shape != (rows,):
            given = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else "is no tensor"
            raise InputError(f"{type(task).__name__}.step(): {field} {given}. It needs the shape ({rows},).")


def choose(flags: Tensor, if_true: Tree, if_false: Tree) -> Tree:
    """Take each row from one tree of [B, ...] tensors or from the other, as the [B] `flags` say."""
    return tree_map(lambda a, b: torch.where(flags.view(-1, *[1] * (a.ndim - 1)), a, b), if_true, if_false)


def moved(instance: Batch, device: torch.device, dtype: torch.dtype) -> Batch:
    """A batch on `device`, with its floats as `dtype`."""
    return {key: part.to(device, dtype if part.is_floating_point() else None) for key, part in instance.items()}


def column_major(tensor: Tensor) -> Tensor:
    """The same values with the batch axis innermost in memory, so that it fills the processor's vector registers."""
    return reversed_axes(stored(reversed_axes(tensor)))


def reversed_axes(tensor: Tensor) -> Tensor:
    return tensor.permute(list(range(tensor.ndim))[::-1])


def stored(tensor: Tensor) -> Tensor:
    """Make the compiler store a tensor contiguously. It would otherwise pick a layout, and recompute it at each use."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


def columns(parts: Sequence[Tensor]) -> Tensor:
    """`torch.stack(parts, -1)`, column-major."""
    return reversed_axes(torch.stack([reversed_axes(part) for part in parts]))


def joined(batches: Sequence[Tree]) -> Tree:
    """One batch with the rows of all."""
    return tree_map(lambda *parts: torch.cat(parts), *batches)


def seeded(task: TensorTask, seeds: Sequence[int]) -> Batch:
    """One instance for each seed: the one that `reset(seed=...)` gives through Gymnasium."""
    batch: Batch = joined([task.generate(1, np.random.default_rng(seed)) for seed in seeds])
    return batch


def rows_of(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def device_of(batch: Batch) -> torch.device:
    return next(iter(batch.values())).device
