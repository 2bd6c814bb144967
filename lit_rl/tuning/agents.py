"""An algorithm of lit_rl's proposes a search's settings, and learns from their losses."""

import signal
import threading
import warnings
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rl.algorithms.ppo import PPO
from lit_rl.core.algorithm import Algorithm
from lit_rl.core.arguments import keywords
from lit_rl.notices import without_notes
from lit_rl.off_policy import OffPolicy
from lit_rl.tuning.env import SearchEnv
from lit_rl.tuning.history import BudgetSpent
from lit_rl_datamodules import EnvDataModule, InputError
from lit_rl_datamodules.adapters.base import seed_globals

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


def arguments_for(algorithm: type[Algorithm], given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's arguments, over those of `SETTINGS`."""
    bases = [base for base in SETTINGS if isinstance(algorithm, type) and issubclass(algorithm, base)]
    if not bases:
        raise InputError(f"`algorithm` must be PPO, SAC, TD3 or DDPG, not {algorithm!r}.")
    if unknown := set(given).difference(keywords(algorithm)):
        raise InputError(f"{algorithm.__name__} has no argument `{min(unknown)}`.")
    if "total_timesteps" in given:
        raise InputError("A step is a trial, so give `trials` in place of the algorithm's `total_timesteps`.")
    arguments = {key: value for key, value in SETTINGS[bases[0]].items() if key in keywords(algorithm)}
    # The objective runs inside `fit`, and keeps the caller's threads.
    return arguments | {"compile": False, "num_threads": torch.get_num_threads(), **given}


def search(env: SearchEnv, algorithm: type[Algorithm], arguments: Mapping[str, Any], is_default: bool) -> None:
    """Spend the budget. With default arguments, a search may end within the agent's random trials without a warning."""
    history = env.history
    with isolate_rng(), closing(_KeepSignals()) as signals, suppress(BudgetSpent):
        seed_globals(history.seed)
        model, trainer = algorithm(total_timesteps=history.budget, **arguments), _silent_trainer(signals)
        if not history.is_spent:
            with warnings.catch_warnings():
                if is_default:
                    warnings.filterwarnings("ignore", rf"This run will make no update.* ends at {history.budget}\b")
                trainer.fit(model, EnvDataModule(env, eval_episodes=0))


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
    with without_notes(), warnings.catch_warnings(action="ignore"):
        return Trainer(accelerator="cpu", devices=1, callbacks=[callback], **off)
