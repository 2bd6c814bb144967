"""An algorithm searches an objective within a budget of trials."""

import logging
import signal
import threading
import warnings
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl.algorithms.ppo import PPO
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import keywords
from lit_rl.off_policy import OffPolicy
from lit_rl.tuning.env import BudgetSpent, SearchEnv
from lit_rl.tuning.trials import Objective, Trial, name_of, run
from lit_rl_datamodules import EnvDataModule, InputError
from lit_rl_datamodules.adapters.base import seed_globals
from lit_rl_datamodules.checks import Count

SETTINGS: dict[type, dict[str, Any]] = {
    PPO: {
        "n_steps": 8,
        "batch_size": 8,
        "n_epochs": 20,
        "learning_rate": 5e-3,
        "clip_range": 0.4,
        "gamma": 0.0,
        "log_std_init": -0.5,
        "bounds_coef": 0.0,
        "net_arch": [8],
        "normalize_observations": False,
        "normalize_rewards": False,
    },
    OffPolicy: {
        "learning_starts": 16,
        "batch_size": 32,
        "gradient_steps": 16,
        "learning_rate": 3e-3,
        "gamma": 0.0,
        "net_arch": [32, 32],
        "action_noise": 0.2,
        "ent_coef": 0.02,
    },
}
"""Arguments for learning from only a few hundred steps. An algorithm gets those that its constructor takes."""


class Search(NamedTuple):
    best: Trial
    trials: list[Trial]
    test_loss: float | None
    """What the objective's `test` method, if it has one, gives for the best settings."""


def tune(
    objective: Objective,
    space: Mapping[str, Any] | None = None,
    trials: Count = 100,
    *,
    algorithm: type[Algorithm] = PPO,
    algorithm_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Search:
    """Look for the settings with the lowest loss.

    Args:
        objective: From a dict of settings to the loss. A trial that raises or gives NaN counts as bad.
        space: For each setting, `{low, high, log, integer}` or `{choices}`. By default the objective's own `space`.
        trials: The budget, which includes those in the log.
        algorithm: PPO, SAC, TD3, DDPG or a subclass.
        algorithm_kwargs: Its arguments, in place of `SETTINGS`.
        options: `log`, `resume`, `initial`, `seed` and the other keywords of `SearchEnv`.
    """
    if not callable(objective):
        raise InputError(f"`objective` must be a function of the settings, not {objective!r}.")
    bases = [base for base in SETTINGS if isinstance(algorithm, type) and issubclass(algorithm, base)]
    if not bases:
        raise InputError(f"`algorithm` must be PPO, SAC, TD3 or DDPG, not {algorithm!r}.")
    if unknown := set(algorithm_kwargs or ()).difference(keywords(algorithm)):
        raise InputError(f"{algorithm.__name__} has no argument `{min(unknown)}`.")
    if "total_timesteps" in (algorithm_kwargs or ()):
        raise InputError("A step is a trial, so give `trials` in place of the algorithm's `total_timesteps`.")
    options.setdefault("name", name_of(objective))
    space = getattr(objective, "space", {}) if space is None else space
    env = SearchEnv(objective, space, trials, **options)
    arguments = {key: value for key, value in SETTINGS[bases[0]].items() if key in keywords(algorithm)}
    # The objective runs inside `fit`, and keeps the caller's threads.
    arguments |= {"total_timesteps": env.budget, "compile": False, "num_threads": torch.get_num_threads()}
    with isolate_rng(), closing(_KeepSignals()) as signals, suppress(BudgetSpent):
        seed_globals(env.trial_seed)
        model = algorithm(**arguments | dict(algorithm_kwargs or {}))
        trainer = _silent_trainer(signals)
        if len(env.trials) < env.budget:
            with warnings.catch_warnings():
                if not algorithm_kwargs:  # a short search ends within the agent's random trials, which is no mistake
                    warnings.filterwarnings("ignore", rf"This run will make no update.* ends at {env.budget}\b")
                trainer.fit(model, EnvDataModule(env, eval_episodes=0))
    if (best := env.best) is None:
        advice = f" Once that is mended, start a new log: {env.log.path} keeps these failures." if env.log else ""
        raise InputError(f"All {len(env.trials)} trials failed. The last: {env.trials[-1].error}.{advice}")
    test = getattr(objective, "test", None)
    tested = run(test, best.number, best.settings, env.trial_seed) if callable(test) else None
    if tested and tested.error:
        warnings.warn(f"The objective's `test` failed: {tested.error}", stacklevel=2)
    return Search(best, env.trials, tested.loss if tested else None)


class _KeepSignals(Callback):
    """Lets a signal stop a search at once. `fit` would wait for the end of a rollout, but the log has every trial."""

    def __init__(self) -> None:
        self._handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def on_train_epoch_start(self, *args: Any) -> None:
        self.close()

    def close(self) -> None:
        """Put the caller's handlers back. After Ctrl-C, Lightning would leave it ignored."""
        for number, handler in self._handlers.items() if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, handler)


def _silent_trainer(callback: Callback) -> Trainer:
    """A Trainer that writes no file and prints nothing. Its notes would be taken to concern the objective."""
    outputs = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    off: dict[str, Any] = dict.fromkeys(outputs, False)
    before = logging.root.manager.disable
    logging.disable(max(before, logging.INFO))
    try:
        with warnings.catch_warnings(action="ignore"):
            return Trainer(accelerator="cpu", devices=1, callbacks=[callback], **off)
    finally:
        logging.disable(before)
