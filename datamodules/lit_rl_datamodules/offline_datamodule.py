"""`OfflineDataModule`: recorded steps to train on, and perhaps an environment to evaluate on."""

from collections.abc import Iterable
from inspect import signature
from pathlib import Path
from typing import Any, NoReturn

from lit_rl_datamodules.adapters.factory import EnvLike
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.datamodule import NO_ENVIRONMENT, EnvDataModule
from lit_rl_datamodules.offline.steps import Steps
from lit_rl_datamodules.source import Spaces

_USUAL = signature(EnvDataModule).parameters
_FOR_ONLINE = ("num_envs", "train_wrappers")
_FOR_ENV = ["env_kwargs", "wrappers", "num_workers"]
_FOR_ENV += [name for name in _USUAL if name.startswith("eval_") and name != "eval_every"]


def _no_environment(**keywords: Any) -> NoReturn:
    raise InputError(NO_ENVIRONMENT)


def _refuse_evaluation_settings(given: dict[str, Any]) -> None:
    """`eval_episodes=0` passes, since it only says what holds anyway."""
    for name in _FOR_ENV:
        if given[name] != _USUAL[name].default and not (name == "eval_episodes" and given[name] == 0):
            raise InputError(f"`{name}` would go unused, since there is no `env` to validate on.")


class OfflineDataModule(EnvDataModule):
    """Recorded steps, for BC and IQL. Nothing is played in training.

    Args:
        demonstrations: A `.npz` file with one row a step, or `minari:` and the id of a dataset on this machine.
        env: The environment to validate on. The steps must fit its spaces.
    """

    steps: Steps | None = None

    def __init__(self, demonstrations: str | Path | None = None, env: EnvLike | None = None, **kwargs: Any) -> None:
        super().__init__(env, demonstrations=demonstrations, **kwargs)  # type: ignore[arg-type]

    def _configure(self, given: dict[str, Any]) -> dict[str, Any]:
        if not given["demonstrations"]:
            raise InputError("Learning offline needs recorded steps. Give `demonstrations` (--data.demonstrations).")
        if name := next(filter(given.get, _FOR_ONLINE), "eval_num_envs" if given["eval_num_envs"] == 0 else None):
            raise InputError(f"`{name}` would go unused, since training plays nothing. Leave it out.")
        if given["env"] is None:
            _refuse_evaluation_settings(given)
        return super()._configure(given | {"env": given["env"] or _no_environment})

    @property
    def validates(self) -> bool:
        return self._given["env"] is not None and self.eval_episodes > 0

    @property
    def task_name(self) -> str:
        return self.factory.name if self._given["env"] else str(self.demonstrations)

    def _open_for_fit(self) -> None:
        known = None
        if self._given["env"] is not None:
            self._open_evaluation()
            known = super().spaces()[0]
            if known.team:
                raise InputError("Recorded steps are those of one agent, but the environment has several.")
        self.steps = Steps(str(self.demonstrations), known and known[:2])

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self.steps = None

    def spaces(self) -> list[Spaces]:
        if (steps := self.steps) is None:
            return super().spaces()
        return [Spaces(steps.observation_space, steps.action_space, steps.name, steps.has_masks), *super().spaces()]

    def train_dataloader(self) -> Iterable[Any]:
        if not (learn_from := getattr(model := self._model, "learn_from", None)):
            raise InputError(
                f"{type(model).__name__} learns by playing. Use BC or IQL, or `EnvDataModule(demonstrations=...)`."
            )
        dataset: Iterable[Any] = learn_from(self.steps)
        return dataset
