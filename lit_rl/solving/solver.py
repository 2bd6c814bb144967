"""From instance files to checked solutions, with a policy that was trained on a tensor task."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lit_rl.algorithms import load
from lit_rl.checkpoints.format import Checkpoint
from lit_rl.core.agent import Agent
from lit_rl.core.algorithm import Algorithm
from lit_rl.runs.outputs import PathLike
from lit_rl_datamodules import EnvDataModule, InputError, Problem, TensorTask, checks
from lit_rl_datamodules.adapters.tensor import TensorEnvs
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.collection.playing import Grouping, TaskPlayer
from lit_rl_datamodules.spaces.mixed import is_mixed
from lit_rl_datamodules.support.checkpoint_file import Source
from lit_rl_datamodules.tasks.base import Batch, follow, joined, moved

Decoding = Literal["augmented", "starts", "greedy"]

MAX_STARTS = 100
MAX_SAMPLES = 10**7
CHUNK_OUTPUTS = 2**17
"""The logits of one step of the episodes that are played at once."""
INSTANCE_SHARE = 256
"""Each episode has a copy of its instance, of which this many numbers count as one logit."""
FINALISTS = 8
"""The episodes with the highest returns are costed in the file's own terms, whose rounding may order them otherwise."""


class Result(NamedTuple):
    """Costs are in the file's units. `seconds` is the search and its check, without the baseline."""

    name: str
    cost: float
    baseline_cost: float | None
    seconds: float
    solution: Any
    details: dict[str, float]
    """What else the task reports."""


class Solver:
    """A model and the task whose problems it solves."""

    def __init__(self, model: Algorithm, task: TensorTask) -> None:
        model.check_built()
        if type(task).read is TensorTask.read:
            raise InputError(f"{type(task).__name__} has no `read`, so it cannot solve instance files.")
        self.policy, self.task = model.policy.eval(), task
        self._player = TaskPlayer(task, self.policy)

    @classmethod
    def load(
        cls, checkpoint_path: Source, device: str | torch.device = "cpu", model: Algorithm | None = None, **data: Any
    ) -> Solver:
        """The model and the task in a checkpoint.

        Args:
            checkpoint_path: Of a model that was trained on a tensor task.
            device: Where the policy runs.
            model: The checkpoint's model, if you have loaded it yourself, as one with your own encoder needs.
            data: `env` and `wrappers` replace the saved ones, and `env_kwargs` update the saved ones.
        """
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"The device {device} cannot be used: {error}") from None
        checkpoint = Checkpoint.read(checkpoint_path)
        task = _saved_task(checkpoint, data)
        return cls((model or load(checkpoint.entries)).to(device), task)

    def read(self, *paths: PathLike) -> list[Problem]:
        """The problems in these files. A malformed or infeasible one raises `InputError`."""
        return [*self.task.read_all([*map(Path, paths)])]

    def solve(self, problem: Problem, samples: Count = 0, decoding: Decoding = "augmented", seed: Count = 0) -> Result:
        """The cheapest solution found.

        Args:
            problem: One of those that `read` returns.
            samples: Sampled episodes to try as well.
            decoding: "greedy" is one episode of the most likely actions. "starts" has one for each first action, up
                to 100, if the task has `distinct_starts`. "augmented" does that in each symmetric version.
            seed: Decides the samples, and the starts where there are more than `MAX_STARTS`.
        """
        samples, seed = checks.count("samples", samples, 0, MAX_SAMPLES), checks.count("seed", seed, 0, 2**32)
        checks.choice("decoding", decoding, "augmented", "starts", "greedy")
        task, anchor, started = self.task, self.policy.anchor, time.perf_counter()
        instance = moved(problem.instance, anchor.device, anchor.dtype)
        Agent(self.policy).act(task.observe(instance, task.reset(instance)))  # refuses sizes that it cannot read
        versions = task.augment(instance) if decoding == "augmented" else [instance]
        mask = self._player.first_view(instance)[1]
        distinct = task.distinct_starts and decoding != "greedy" and mask is not None
        starts = min(int(mask.sum()), MAX_STARTS) if distinct and mask is not None else 1
        width = max(1 if mask is None else mask.shape[1], sum(map(Tensor.numel, instance.values())) // INSTANCE_SHARE)
        groupings = [(Grouping(starts, torch.Generator().manual_seed(seed), distinct, greedy=True), versions)]
        rounds = [groupings, _sampled(versions, samples, width, torch.Generator().manual_seed(seed))]
        found = [task.solution(problem, actions) for each in rounds for actions in self._finalists(each, width)]
        cost, index = min((task.check(problem, solution), index) for index, solution in enumerate(found))
        seconds = time.perf_counter() - started
        details = task.details(problem, found[index])
        return Result(problem.name, cost, self.baseline_cost(problem), seconds, found[index], details)

    def baseline_cost(self, problem: Problem) -> float | None:
        """The checked cost of the task's classical method."""
        if (rule := self.task.baseline(problem.instance)) is None:
            return None
        actions = follow(self.task, problem.instance, rule).action[:, 0]
        return self.task.check(problem, self.task.solution(problem, actions))

    def plot(self, problem: Problem, result: Result, path: PathLike) -> None:
        """Draw a solution into a file, whose suffix chooses the format."""
        from matplotlib.figure import Figure  # slow to import

        self.check_can_plot()
        figure = Figure(figsize=(7, 6), layout="constrained")
        self.task.plot(problem, result.solution, figure)
        baseline = "" if result.baseline_cost is None else f" (baseline {result.baseline_cost:,.6g})"
        figure.suptitle(f"{result.name[:60]}: cost {result.cost:,.6g}{baseline}", parse_math=False)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130)

    def check_can_plot(self) -> None:
        if type(self.task).plot is TensorTask.plot:
            raise InputError(f"{type(self.task).__name__} has no `plot`, so its solutions cannot be drawn.")

    @torch.inference_mode()
    def _finalists(self, groups: Sequence[tuple[Grouping, Sequence[Batch]]], width: int) -> list[Tensor]:
        """The [T, ...] actions of the best episodes, one for each return."""
        best: dict[float, Tensor] = {}
        for grouping, versions in groups:
            step = max(1, CHUNK_OUTPUTS // (width * max(width, grouping.size)))
            for first in range(0, len(versions), step):
                best |= self._best_episodes(joined(versions[first : first + step]), grouping)
                best = dict(sorted(best.items(), key=lambda item: -item[0])[:FINALISTS])
        return [*best.values()]

    def _best_episodes(self, instance: Batch, grouping: Grouping) -> Iterator[tuple[float, Tensor]]:
        """The highest returns that differ in their first five digits, each with the actions that earn it."""
        kept = [(turn.action, turn.reward, turn.live) for turn in self._player.play(instance, grouping)]
        actions, rewards, live = map(torch.stack, zip(*kept, strict=True))
        totals, order = rewards.sum(0).sort(stable=True)
        rows = {float(f"{total:.5g}"): row for total, row in zip(totals.tolist(), order.tolist(), strict=True)}
        for total, row in [*rows.items()][-FINALISTS:]:
            yield total, actions[live[:, row], row].cpu()


def _saved_task(checkpoint: Checkpoint, data: dict[str, Any]) -> TensorTask:
    """The checkpoint's task, with the changes in `data`."""
    if unused := data.keys() - {"env", "env_kwargs", "wrappers"}:
        raise InputError(f"Solving has no use for `{min(unused)}`. It takes `env`, `env_kwargs` and `wrappers`.")
    saved, given = checkpoint.data_arguments.get("env_kwargs"), data.get("env_kwargs") or {}
    saved = saved if isinstance(saved, dict) else {}
    if "env_kwargs" in data:
        data = data | {"env_kwargs": saved | given}
    left_out = dict.fromkeys(("eval_env", "eval_env_kwargs", "train_wrappers"))
    datamodule = EnvDataModule.load_from_checkpoint(checkpoint.entries, **left_out, **data)
    envs = datamodule.factory.open(1, 0)
    envs.close()
    if not isinstance(envs, TensorEnvs):
        raise InputError(f"Solving needs a tensor task without wrappers, which {envs.name} is not.")
    if is_mixed(envs.action_space):
        raise InputError(f"Solving cannot take the mixed actions of {envs.name}. Use `play` or `model.agent()`.")
    for name in envs.task.generator_keywords:
        if name in given and given[name] != saved.get(name):
            raise InputError(
                f"`{name}` in `env_kwargs` only shapes generated instances. When solving, the files decide."
            )
    return envs.task


def _sampled(
    versions: Sequence[Batch], samples: int, width: int, generator: torch.Generator
) -> list[tuple[Grouping, Sequence[Batch]]]:
    """Groups that share exactly `samples` episodes among the versions."""
    each, rest = divmod(samples, len(versions))
    most = max(1, CHUNK_OUTPUTS // (width * len(versions)))
    groups = [(Grouping(min(most, each - drawn), generator), versions) for drawn in range(0, each, most)]
    return [*groups, (Grouping(1, generator), versions[:rest])]


def solve(
    checkpoint_path: Source,
    instances: PathLike | Sequence[PathLike],
    samples: Count = 0,
    decoding: Decoding = "augmented",
    seed: Count = 0,
    **data: Any,
) -> list[Result]:
    """A result for each problem in one or more files. See `Solver.solve` and `Solver.load`."""
    solver = Solver.load(checkpoint_path, **data)
    paths = [instances] if isinstance(instances, str | os.PathLike) else instances
    return [solver.solve(problem, samples, decoding, seed) for problem in solver.read(*paths)]
