"""From instance files to checked solutions: a policy's, the baselines' and a search's, whichever costs least."""

import math
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple

import torch

from lit_rl.algorithms import load
from lit_rl.checkpoints.format import Checkpoint
from lit_rl.core.algorithm import Algorithm
from lit_rl.runs.outputs import PathLike
from lit_rl.solving import outputs
from lit_rl.solving.decoding import Decoder, Decoding
from lit_rl.solving.loading import saved_task
from lit_rl.solving.results import Result
from lit_rl_datamodules import Effort, InputError, Problem, TensorTask, checks
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.support.checkpoint_file import Source

MAX_SAMPLES = 10**7
DEFAULT_ITERATIONS = 100


class Plan(NamedTuple):
    cost: float
    solution: Any
    found_by: Literal["policy", "baseline", "search"]


class Solver:
    """A model and the task whose problems it solves."""

    def __init__(self, model: Algorithm, task: TensorTask) -> None:
        model.check_built()
        _require(task, "read", "it cannot solve instance files")
        self.policy, self.task = model.policy.eval(), task
        self._decoder = Decoder(task, self.policy)
        self._policy_fits = self.policy.acts_in(task.observation_space, task.action_space)

    @classmethod
    def load(
        cls, checkpoint_path: Source, device: str | torch.device = "cpu", model: Algorithm | None = None, **data: Any
    ) -> Solver:
        """The model and the task in a checkpoint.

        Args:
            checkpoint_path: Of a model that was trained on a tensor task, such as one from `lit_rl.pretrained`.
            device: Where the policy runs.
            model: The checkpoint's model, if you have loaded it yourself, as one with your own encoder needs.
            data: `env` and `wrappers` replace the saved ones, and `env_kwargs` update the saved ones.
        """
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"The device {device} cannot be used: {error}") from None
        checkpoint = Checkpoint.read(checkpoint_path)
        task = saved_task(checkpoint, data)
        return cls((model or load(checkpoint.entries)).to(device), task)

    def read(self, *paths: PathLike) -> list[Problem]:
        """The problems in these files. A malformed or infeasible one raises `InputError`."""
        problems = [*self.task.read_all([*map(Path, paths)])]
        if unread := [each.name for each in problems if not (self._policy_fits and each.instance)]:
            more = f" and {len(unread) - 1} more" if unread[1:] else ""
            note = f"The policy was built for other sizes, so classical methods alone solve {unread[0]}{more}."
            warnings.warn(note, stacklevel=2)
        return problems

    def solve(
        self,
        problem: Problem,
        samples: Count = 0,
        decoding: Decoding = "augmented",
        seed: Count = 0,
        seconds: float | None = None,
        iterations: Count | None = None,
    ) -> Result:
        """The cheapest solution found.

        Args:
            problem: One of those that `read` returns.
            samples: Sampled episodes to try as well.
            decoding: "greedy" is one episode of the most likely actions. "starts" has one for each first action, as
                far as the task's `starts_to_try`. "augmented" does that in each symmetric version.
            seed: Decides the samples, the starts where not all are tried, and the search.
            seconds: The most time that the search may spend on improving the best solution.
            iterations: The most iterations of that search, which alone make it repeatable. Without either limit, 100.
        """
        samples, seed = checks.count("samples", samples, 0, MAX_SAMPLES), checks.count("seed", seed, 0, 2**32)
        checks.choice("decoding", decoding, "augmented", "starts", "greedy")
        limits, task, started = _limits(seconds, iterations), self.task, time.perf_counter()
        if samples and task.is_causal:
            raise InputError(f"Picking among `samples` would use the future, which {type(task).__name__} must not.")
        own, baselines = self._by_policy(problem, samples, decoding, seed), self._by_baselines(problem)
        if not (best := _cheapest([own, baseline := _cheapest(baselines.values())])):
            raise InputError(f"The policy was built for other spaces than {problem.name}'s, and there is no baseline.")
        if all(limits):
            improved = task.improve(problem, best.solution, Effort(*limits), Random(seed))
            best = _cheapest([best, Plan(task.check(problem, improved), improved, "search")]) or best
        spent = time.perf_counter() - started
        details = {f"{name}_cost": plan.cost for name, plan in baselines.items() if len(baselines) > 1}
        details |= task.details(problem, best.solution)
        baseline_cost, policy_cost = (plan.cost if plan else None for plan in (baseline, own))
        return Result(problem.name, best.cost, baseline_cost, spent, best.solution, details, best.found_by, policy_cost)

    def solve_all(self, problems: Iterable[Problem], *args: Any, **kwargs: Any) -> Iterator[tuple[Problem, Result]]:
        """`solve` each in turn, with what the one before has left, such as a battery's charge."""
        previous = None
        for given in problems:
            problem = self.task.carry_over(given, *previous) if previous else given
            yield problem, (result := self.solve(problem, *args, **kwargs))
            previous = problem, result.solution

    def front(self, problem: Problem, seconds: float | None = None, **options: Any) -> list[tuple[Problem, Result]]:
        """The solved `trade_offs` that no other beats in both objectives. They share the `seconds`."""
        self.check_can("trade_offs")
        versions = self.task.trade_offs(problem)
        each = seconds and checks.number("seconds", seconds) / len(versions)
        solved = [(version, self.solve(version, seconds=each, **options)) for version in versions]
        kept, (first, second) = list[tuple[Problem, Result]](), self.task.objectives
        for version, result in sorted(solved, key=lambda pair: (pair[1].details[first], pair[1].details[second])):
            if not kept or _is_below(result.details[second], kept[-1][1].details[second]):
                kept.append((version, result))
        return kept

    def baseline_cost(self, problem: Problem) -> float | None:
        """The checked cost of the task's best classical method."""
        return min((plan.cost for plan in self._by_baselines(problem).values()), default=None)

    def plot(self, problem: Problem, result: Result, path: PathLike) -> None:
        """Draw a solution into a file, whose suffix chooses the format."""
        self.check_can("plot")
        outputs.plot_solution(self.task, problem, result, path)

    def plot_front(self, problem: Problem, results: Sequence[Result], path: PathLike) -> None:
        """Draw the results of `front` beside the baseline's."""
        pairs = ((each, _cheapest(self._by_baselines(each).values())) for each in self.task.trade_offs(problem))
        baseline = [self.task.details(each, plan.solution) for each, plan in pairs if plan]
        outputs.plot_front(self.task, problem.name, [result.details for result in results], baseline, path)

    def write(self, solved: Sequence[tuple[Problem, Result]], path: PathLike) -> None:
        """Write solutions in the format that the suffix chooses: JSON, CSV, or one of the task's own."""
        outputs.write(self.task, solved, path)

    def check_can(self, method: Literal["plot", "trade_offs"]) -> None:
        """Refuse a task that lacks an optional method."""
        _require(self.task, method, "its solutions cannot be drawn" if method == "plot" else "it has no front")

    def _by_policy(self, problem: Problem, samples: int, decoding: Decoding, seed: int) -> Plan | None:
        if not (self._policy_fits and problem.instance):
            return None
        episodes = self._decoder.finalists(problem.instance, samples, decoding, seed)
        found = (self.task.solution(problem, actions) for actions in episodes)
        return _cheapest(Plan(self.task.check(problem, each), each, "policy") for each in found)

    def _by_baselines(self, problem: Problem) -> dict[str, Plan]:
        found = self.task.baselines(problem).items()
        return {name: Plan(self.task.check(problem, each), each, "baseline") for name, each in found}


def _require(task: TensorTask, method: str, consequence: str) -> None:
    if getattr(type(task), method) is getattr(TensorTask, method):
        raise InputError(f"{type(task).__name__} has no `{method}`, so {consequence}.")


def _limits(seconds: float | None, iterations: Count | None) -> tuple[float, float]:
    if seconds is None and iterations is None:
        return math.inf, DEFAULT_ITERATIONS
    return (
        math.inf if seconds is None else checks.number("seconds", seconds),
        math.inf if iterations is None else checks.count("iterations", iterations, 0),
    )


def _is_below(value: float, other: float) -> bool:
    """By more than rounding."""
    return value < other and not math.isclose(value, other, rel_tol=1e-12)


def _cheapest(plans: Iterable[Plan | None]) -> Plan | None:
    """The one that costs least. An earlier one keeps the credit if they differ only in rounding."""
    found = [plan for plan in plans if plan]
    best = min(found, key=attrgetter("cost"), default=None)
    return best and best._replace(found_by=next(each.found_by for each in found if not _is_below(best.cost, each.cost)))


def solve(
    checkpoint_path: Source,
    instances: PathLike | Sequence[PathLike],
    samples: Count = 0,
    decoding: Decoding = "augmented",
    seed: Count = 0,
    seconds: float | None = None,
    iterations: Count | None = None,
    **data: Any,
) -> list[Result]:
    """A result for each problem in one or more files. See `Solver.solve` and `Solver.load`."""
    solver = Solver.load(checkpoint_path, **data)
    problems = solver.read(*([instances] if isinstance(instances, str | os.PathLike) else instances))
    return [result for _, result in solver.solve_all(problems, samples, decoding, seed, seconds, iterations)]
