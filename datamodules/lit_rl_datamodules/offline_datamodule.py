"""`OfflineDataModule`: recorded steps to train on, and perhaps an environment to evaluate on."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from lit_rl_datamodules.adapters.factory import EnvLike
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.datamodule import NO_ENVIRONMENT, EnvDataModule
from lit_rl_datamodules.offline.steps import Steps
from lit_rl_datamodules.source import Spaces

_FOR_ONLINE = ("num_envs", "train_wrappers")


def _no_environment(**keywords: Any) -> NoReturn:
    raise InputError(NO_ENVIRONMENT)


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
        unused = [*_FOR_ONLINE, *(("env_kwargs", "wrappers", "eval_env") if given["env"] is None else ())]
        if name := next((name for name in unused if given[name]), "eval_num_envs" * (given["eval_num_envs"] == 0)):
            raise InputError(f"`{name}` would go unused, since training plays nothing and only `env` is validated on.")
        return super()._configure(given | {"env": given["env"] or _no_environment})

    @property
    def validates(self) -> bool:
        return self._given["env"] is not None and self.eval_episodes > 0

    @property
    def task_name(self) -> str:
        return self.factory.name if self._given["env"] else str(self.demonstrations)

    def setup(self, stage: str) -> None:
        self.teardown(stage)
        self.take_changes()
        if stage != "fit":
            return super().setup(stage)
        known = None
        if self._given["env"] is not None:
            self._open_evaluation()
            known = super().spaces()[0]
            if known.team:
                raise InputError("Recorded steps are those of one agent, but the environment has several.")
        self.steps = Steps(str(self.demonstrations), known and known[:2])
        return None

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

    def snapshot(self, whole: bool) -> dict[str, Any]:
        return {}

    def restore(self, snapshot: Mapping[str, Any], same_ranks: bool) -> str | None:
        return None
