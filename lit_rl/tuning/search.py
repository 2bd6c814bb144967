"""The function `tune`: a search of an objective within a budget of trials."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lit_rl.algorithms.ppo import PPO
from lit_rl.core.algorithm import Algorithm
from lit_rl.runs.outputs import PathLike, check_writable
from lit_rl.tuning import agents, pretrained
from lit_rl.tuning.env import SearchEnv
from lit_rl.tuning.history import History
from lit_rl.tuning.trials import Objective, Trial, name_of, run
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.checks import Count

METHODS = ("gp", "tpe", "random", "pretrained", "ppo")
"""The first is the default."""
_FOR_AGENTS = ("episode_length", "reward")


class Search(NamedTuple):
    best: Trial
    trials: list[Trial]
    test_loss: float | None
    """What the objective's `test` method, if it has one, gives for the best settings."""
    report: Mapping[str, Any]
    """What its `report` method gives for them."""


def tune(
    objective: Objective,
    space: Mapping[str, Any] | None = None,
    trials: Count = 100,
    *,
    method: Any = None,
    output: PathLike | None = None,
    algorithm: type[Algorithm] | None = None,
    algorithm_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Search:
    """Look for the settings with the lowest loss.

    Args:
        objective: From a dict of settings to the loss. A trial that raises or gives NaN counts as bad.
        space: For each setting, `{low, high, log, integer}` or `{choices}`. By default the objective's own `space`.
        trials: The budget, which includes those in the log.
        method: One of `METHODS`, or a sampler of Optuna's. By default "gp", unless an argument that
            only an agent uses is given.
        output: A folder for the objective's `report` method to write to.
        algorithm: The agent, in place of PPO: SAC, TD3, DDPG or a subclass.
        algorithm_kwargs: Its arguments.
        options: `log`, `resume`, `initial`, `seed` and the other keywords of `SearchEnv`.
    """
    if not callable(objective):
        raise InputError(f"`objective` must be a function of the settings, not {objective!r}.")
    if output is not None:
        if not hasattr(objective, "report"):
            raise InputError("`output` is for an objective with a `report` method, which this one lacks.")
        check_writable(Path(output) / "report")
    options.setdefault("name", name_of(objective))
    space = getattr(objective, "space", {}) if space is None else space
    given = {"algorithm": algorithm, "algorithm_kwargs": algorithm_kwargs} | {
        key: options.get(key) for key in _FOR_AGENTS
    }
    if (method := _chosen(method, [key for key, value in given.items() if value is not None])) == "ppo":
        arguments = agents.arguments_for(algorithm or PPO, algorithm_kwargs or {})
        agents.search(
            env := SearchEnv(objective, space, trials, **options), algorithm or PPO, arguments, not algorithm_kwargs
        )
        return _outcome(env.history, output)
    history = History(objective, space, trials, **options)
    if method == "pretrained":
        pretrained.search(history)
    else:
        from lit_rl.tuning import samplers  # Optuna is slow to import

        samplers.search(history, method)
    return _outcome(history, output)


def _chosen(method: Any, for_agents: list[str]) -> Any:
    if method is None:
        return "ppo" if for_agents else METHODS[0]
    if not hasattr(method, "sample_relative"):
        method = checks.choice("method", str(method).lower(), *METHODS)
    if for_agents and method != "ppo":
        raise InputError(f"`{for_agents[0]}` is for the method 'ppo', and {method!r} would not use it.")
    return method


def _outcome(history: History, output: PathLike | None) -> Search:
    if (best := history.best) is None:
        raise history.failure()
    test, report = (getattr(history.objective, name, None) for name in ("test", "report"))
    tested = run(test, best.number, best.settings, history.seed) if callable(test) else None
    if tested and tested.error:
        warnings.warn(f"The objective's `test` failed: {tested.error}", stacklevel=3)
    reported = report(best.settings, None if output is None else Path(output)) if callable(report) else {}
    return Search(best, history.trials, tested.loss if tested else None, reported)
