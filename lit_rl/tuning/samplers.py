"""One of Optuna's samplers proposes a search's settings."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import optuna
import torch
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler

from lit_rl.tuning.history import History
from lit_rl.tuning.space import Range, SearchSpace
from lit_rl_datamodules import InputError

GP_TRIALS, GP_SETTINGS = 250, 50
"""Beyond either number TPE takes over from the Gaussian process, whose time grows with the cube of the trials."""


def sampler_for(method: str, number: int, settings: int, seed: int) -> BaseSampler:
    """A new sampler for each trial, so that what it proposes follows from the seed and the trials before it alone."""
    own = seed_from([seed, number])
    if method == "gp" and number < GP_TRIALS and settings <= GP_SETTINGS:
        return GPSampler(seed=own)
    return RandomSampler(own) if method == "random" else TPESampler(seed=own)


def seed_from(entropy: list[int]) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def suggest(trial: optuna.Trial, space: SearchSpace) -> dict[str, Any]:
    """The settings of a trial that is running already."""
    for name, each in space.ranges.items():
        if each.choices:
            trial.suggest_categorical(name, range(len(each.choices)))
        elif each.integer:
            trial.suggest_int(name, int(each.low), int(each.high), log=each.log)
        else:
            trial.suggest_float(name, each.low, each.high, log=each.log)
    return settings_of(space, trial.params)


def distributions(space: SearchSpace) -> dict[str, BaseDistribution]:
    """A choice is stored as its place, since Optuna takes only simple values."""

    def of(each: Range) -> BaseDistribution:
        if each.choices:
            return CategoricalDistribution(range(len(each.choices)))
        if each.integer:
            return IntDistribution(int(each.low), int(each.high), each.log)
        return FloatDistribution(each.low, each.high, each.log)

    return {name: of(each) for name, each in space.ranges.items()}


def settings_of(space: SearchSpace, params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each.choices[params[name]] if each.choices else params[name] for name, each in space.ranges.items()}


def params_of(space: SearchSpace, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each.number(name, settings[name]) for name, each in space.ranges.items()}


@contextmanager
def quiet() -> Iterator[None]:
    """Without Optuna's line for each trial, and its warnings about the infinite losses that stand for failures."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(before)


def search(history: History, method: str | BaseSampler) -> None:
    """Spend the budget. A failure counts as the worst loss, so that the sampler keeps away from it."""
    space, known = history.space, distributions(history.space)
    if isinstance(method, type | optuna.samplers.GridSampler | optuna.samplers.BruteForceSampler):
        raise InputError(f"`method` must be a name, or a sampler that is made already and tries no grid, not {method}.")
    if history.initial and not history.trials:
        history.attempt(history.initial)
    with quiet():
        study = optuna.create_study(sampler=None if isinstance(method, str) else method)
        for trial in history.trials:
            params = params_of(space, trial.settings)
            study.add_trial(optuna.create_trial(params=params, distributions=known, value=_value(trial.loss)))
    while not history.is_spent:
        with quiet(), _one_thread():
            if isinstance(method, str):
                study.sampler = sampler_for(method, len(history.trials), len(known), history.seed)
            asked = study.ask(known)
        loss = history.attempt(settings_of(space, asked.params)).loss
        with quiet():
            study.tell(asked, _value(loss))


def _value(loss: float | None) -> float:
    return math.inf if loss is None else loss


@contextmanager
def _one_thread() -> Iterator[None]:
    """The Gaussian process has small matrices, on which more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
