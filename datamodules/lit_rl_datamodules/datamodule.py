"""`EnvDataModule`: which environments to train on and how to evaluate."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Protocol, Self, cast

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rl_datamodules import checks
from lit_rl_datamodules.adapters.agents.arguments import OPPONENT_EVERY, refuse_unused
from lit_rl_datamodules.adapters.agents.turns import TurnEnvs
from lit_rl_datamodules.adapters.base import MAX_ENVS, Envs
from lit_rl_datamodules.adapters.factory import EnvFactory, EnvLike, WrapperLike, check_separate
from lit_rl_datamodules.adapters.fingerprints import TRAINING, compare_tasks, fingerprints, with_recording
from lit_rl_datamodules.adapters.lookup import saved_arguments, wrapper_pairs
from lit_rl_datamodules.adapters.tensor import TensorEnvs
from lit_rl_datamodules.assignable import AssignableDataModule
from lit_rl_datamodules.checks import Count, InputError
from lit_rl_datamodules.collection.collector import Actor, Collector
from lit_rl_datamodules.collection.datasets import EvaluationDataset
from lit_rl_datamodules.collection.opponents import Players, SelfPlay
from lit_rl_datamodules.collection.training import Training, training_seed
from lit_rl_datamodules.offline.steps import Steps, demonstrate
from lit_rl_datamodules.source import Spaces
from lit_rl_datamodules.support.checkpoint_file import DATA_KEY, read_checkpoint
from lit_rl_datamodules.support.cores import usable_cores

MAX_WORKERS = 1024
MAX_EPISODES = 1_000_000
EVAL_WIDTH, TENSOR_EVAL_WIDTH = 10, 256
"""Evaluation plays up to this many episodes at once, in environments that are known to be harmless."""
TEST_SEED_OFFSET = 2**29
"""Added to `eval_seed` for `test`."""
NO_ENVIRONMENT = "There is no environment to play in. Give one as `env` (--data.env)."

_COUNTS = {"eval_episodes": (0, MAX_EPISODES), "eval_seed": (0, TEST_SEED_OFFSET // 2), "opponent_every": ()}
_OPTIONAL_COUNTS = {
    "num_envs": (1, MAX_ENVS),
    "eval_num_envs": (0, MAX_ENVS),
    "eval_every": (),
    "eval_max_steps": (),
    "num_workers": (0, MAX_WORKERS),
}
"""The lowest and the highest value of each argument that is a count. Without them, any from 1 is allowed."""


class Collects(Protocol):
    """What the datamodule needs of the LightningModule that it runs with."""

    trainer: Trainer
    device: torch.device
    dtype: torch.dtype
    generator: torch.Generator
    env_seed: int

    def exploit(self, collector: Collector) -> Actor:
        """The actor to evaluate, given a collector that has just been reset."""

    def sample_in(self, collector: Collector) -> Actor:
        """The same, if evaluation samples."""

    @property
    def policy(self) -> Any:
        """What a game's opponents are copies of."""

    def opponent_from(self, checkpoint: str | Path, spaces: Spaces) -> Any:
        """The policy in another checkpoint."""

    def collect_with(self, collector: Collector) -> Iterable[Any]:
        """The dataset to train on."""

    def envs_wanted(self) -> int:
        """How many training environments this rank gets if the user gives no number."""


class EnvDataModule(AssignableDataModule):
    """The environments to train and evaluate on. Between runs, each argument can be assigned to.

    Args:
        env: A Gymnasium id, `module:Id`, `module:Class`, a callable that makes an environment, or a ready
            environment or vector environment. A tensor task or a PettingZoo environment can stand wherever an
            environment can.
        num_envs: Training environments on each rank. By default the algorithm's choice, or the number that a
            ready environment has.
        env_kwargs: Keywords for the environment's constructor.
        wrappers: Applied to every environment, innermost first. Each is a callable, its name, or
            `{name: keywords}`. Gymnasium's own need no module.
        train_wrappers: Applied around `wrappers` in training alone, as for shaping rewards. Validation needs them to
            leave the spaces as they are.
        num_workers: Processes that share the environments, at most one for each. Worth it from about 0.2 ms a step.
            By default only Gymnasium's own environments use other processes, on idle cores. 0 turns that off.
        eval_env: The environment to evaluate on, in any form of `env`. By default new copies of `env`. A
            ready `env` is validated only if this is given, or with `eval_num_envs=0`.
        eval_env_kwargs: Keywords for the evaluation environment. Without `eval_env` they update `env_kwargs`.
        eval_num_envs: Copies that evaluation plays at once. By default one, or up to ten if the environment is known
            to be harmless. With 0 validation plays in the training environments, whose episodes it cuts short.
        eval_episodes: Episodes in each validation. 0 turns validation off.
        eval_every: Environment steps (for POMO, instances) between validations and between checkpoints. By default
            a twentieth of the run, or 10,000 if that is more.
        eval_max_steps: Where an evaluation episode is cut off. By default 10,000, or the environment's time
            limit if that is more.
        eval_seed: The seed of the first validation episode; the others count up from it.
        eval_deterministic: Evaluation takes the most likely actions. False samples them, repeatably from `eval_seed`.
        central_critic: Where several agents act at once, let critics see the environment's `state()`, if it has one.
        opponent_every: In a game of turns, the steps of a rank after which the policy joins the pool of its opponents.
        eval_opponent: The checkpoint that evaluation plays such a game against. By default, or with "random", a
            random player.
        demonstrations: Recorded steps with which an off-policy algorithm's replay buffer begins: a `.npz` file, or
            `minari:` and a dataset's id.
        task_changed: Let a checkpoint's run continue although `env`, `env_kwargs` or any wrappers differ from its own.
            Its replay, episodes and best score start anew. This is not saved.
    """

    code_arguments = ("env", "eval_env", "wrappers", "train_wrappers")
    num_envs: int | None
    num_workers: int | None
    eval_num_envs: int | None
    eval_episodes: int
    eval_max_steps: int | None
    eval_seed: int
    eval_deterministic: bool
    central_critic: bool
    opponent_every: int
    eval_opponent: str | Path | None
    demonstrations: str | Path | None
    factory: EnvFactory
    eval_factory: EnvFactory
    fingerprints: dict[str, Any]

    def __init__(
        self,
        env: EnvLike,
        num_envs: Count | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: list[WrapperLike] | None = None,
        *,
        train_wrappers: list[WrapperLike] | None = None,
        num_workers: Count | None = None,
        eval_env: EnvLike | None = None,
        eval_env_kwargs: dict[str, Any] | None = None,
        eval_num_envs: Count | None = None,
        eval_episodes: Count = 10,
        eval_every: Count | None = None,
        eval_max_steps: Count | None = None,
        eval_seed: Count = 0,
        eval_deterministic: bool = True,
        central_critic: bool = True,
        opponent_every: Count = OPPONENT_EVERY,
        eval_opponent: str | Path | None = None,
        demonstrations: str | Path | None = None,
        task_changed: bool = False,
    ) -> None:
        super().__init__()
        self.task_changed = task_changed
        self._training: Training | None = None
        self.eval_envs: Envs | None = None
        self._task_notes: dict[str, Any] = {}
        """The training task's `TensorTask.notes`, for checkpoints to keep."""
        self._recalled: dict[str, Any] = {}
        """The task's notes in the checkpoint that this was loaded from."""
        self.take_arguments(
            {"env": env, "num_envs": num_envs, "env_kwargs": env_kwargs, "wrappers": wrappers}
            | {"num_workers": num_workers, "eval_env": eval_env, "eval_env_kwargs": eval_env_kwargs}
            | {"eval_num_envs": eval_num_envs, "eval_episodes": eval_episodes, "eval_every": eval_every}
            | {"eval_max_steps": eval_max_steps, "eval_seed": eval_seed, "demonstrations": demonstrations}
            | {"train_wrappers": train_wrappers, "eval_deterministic": eval_deterministic}
            | {"central_critic": central_critic, "opponent_every": opponent_every, "eval_opponent": eval_opponent}
        )

    def _configure(self, given: dict[str, Any]) -> dict[str, Any]:
        if self.train_envs or self.eval_envs:
            raise InputError(
                "The task's arguments cannot change during a run. Assign them before it, or use `set_attr` to change "
                "the training environments."
            )
        made: dict[str, Any] = {name: checks.count(name, given[name], *span) for name, span in _COUNTS.items()}
        made |= {name: checks.optional_count(name, given[name], *span) for name, span in _OPTIONAL_COUNTS.items()}
        for name in ("env_kwargs", "eval_env_kwargs"):
            if not isinstance(given[name], Mapping | None):
                raise InputError(f"`{name}` must be a dict, not {given[name]!r}.")
        if given["env"] is None:
            raise InputError(NO_ENVIRONMENT)
        env, wrappers, eval_kwargs = given["env"], given["wrappers"] or [], given["eval_env_kwargs"]
        made["eval_deterministic"] = checks.flag("eval_deterministic", given["eval_deterministic"])
        shaping = wrapper_pairs(given["train_wrappers"] or [], "train_wrappers")
        if shaping and made["eval_num_envs"] == 0:
            raise InputError(
                "`eval_num_envs=0` validates in the training environments, so it takes no `train_wrappers`."
            )
        wrapper_pairs(wrappers)  # refuses anything but a list
        made["factory"] = EnvFactory(
            env, given["env_kwargs"], [*wrappers, *given["train_wrappers"]] if shaping else wrappers
        )
        if made["eval_num_envs"] == 0 and (given["eval_env"] is not None or eval_kwargs):
            raise InputError("`eval_num_envs=0` validates in the training environments, so it takes no `eval_env`.")
        if given["eval_env"] is None:
            eval_kwargs = {**(given["env_kwargs"] or {}), **(eval_kwargs or {})}
        else:
            env = given["eval_env"]
        made["eval_factory"] = EnvFactory(env, eval_kwargs, wrappers, evaluates=True)
        made["central_critic"] = checks.flag("central_critic", given["central_critic"])
        made["factory"].recalled = made["eval_factory"].recalled = self._recalled.copy
        if given["eval_env_kwargs"]:  # these may name other files, which must be read as those of training were
            made["eval_factory"].recalled = made["factory"].task_notes
        return made | {"fingerprints": fingerprints(given)}

    @property
    def train_envs(self) -> Envs | None:
        return self._training.envs if self._training else None

    @property
    def task_changed(self) -> bool:
        return self._task_changed

    @task_changed.setter
    def task_changed(self, value: bool) -> None:
        self._task_changed = checks.flag("task_changed", value)

    @property
    def validates(self) -> bool:
        has_place = not self.factory.ready or self._given["eval_env"] is not None or self.eval_num_envs == 0
        return self.eval_episodes > 0 and has_place

    def setup(self, stage: str) -> None:
        """Make the environments that `stage` needs."""
        self.teardown(stage)
        self.take_changes()
        self.match_spaces_of(self._model)
        # The file may have been written since the arguments were given.
        self.fingerprints = with_recording(self.fingerprints, self.demonstrations)
        if stage != "fit" and not self.eval_episodes:
            raise InputError(
                "There is nothing to evaluate, because `eval_episodes` is 0. Raise it (--data.eval_episodes)."
            )
        with ExitStack() as on_error:
            on_error.callback(self.teardown, stage)
            if stage == "fit":
                self._open_for_fit()
            else:
                self._open_evaluation()
            refuse_unused(
                self.spaces()[0].team,
                central_critic=self.central_critic,
                opponent_every=self.opponent_every,
                eval_opponent=self.eval_opponent,
                shares_envs=self.eval_envs is self.train_envs,
            )
            on_error.pop_all()

    def match_spaces_of(self, model: object) -> None:
        """Show several agents their environment's state only if the model has a critic to read it."""
        shown = self.central_critic and getattr(model, "reads_state", True)
        self.factory.with_state = self.eval_factory.with_state = shown

    def _open_for_fit(self) -> None:
        self._open_training()
        if self.validates:
            self._open_evaluation()
        elif self.eval_episodes:
            rank_zero_info("A ready environment is validated only with an `eval_env`, or with `eval_num_envs=0`.")

    def _open_training(self) -> None:
        usual, rank = (self._model.envs_wanted(), self.trainer.global_rank) if self.trainer else (1, 0)
        # This follows from the run's seed and is not drawn, so that a continued run makes the same environments.
        seed = training_seed(int(np.random.SeedSequence([torch.initial_seed(), rank]).generate_state(1)[0]))
        cores = usable_cores() // self.trainer.num_devices if self.trainer and self.num_workers is None else 1
        envs = self.factory.open(self.num_envs or usual, self.num_workers, seed=seed, cores=cores)
        self._training = Training(envs, self.factory.name)
        _check_number("num_envs", self.num_envs, envs)
        if (self.num_workers or 0) > envs.copies:
            rank_zero_warn(f"`num_workers` is {self.num_workers}, but only {envs.copies} can work. Raise `num_envs`.")

    def _open_evaluation(self) -> None:
        if self.eval_num_envs == 0 and self.train_envs:
            if isinstance(self.train_envs, TensorEnvs):
                raise InputError("A tensor task is evaluated on copies of its own. Leave `eval_num_envs` out.")
            self.eval_envs = self.train_envs
            return
        factory, asked = self.eval_factory, self.eval_num_envs
        workers = 0 if factory.ready else self.num_workers
        width, rows = (min(self.eval_episodes, asked or limit) for limit in (EVAL_WIDTH, TENSOR_EVAL_WIDTH))
        envs = self.eval_envs = factory.open(width if asked else 1, workers, rows, self.eval_seed)
        if asked and envs.copies != width:
            _check_number("eval_num_envs", asked, envs)
        # It takes a first copy to tell whether several may run side by side.
        if asked is None and envs.harmless and envs.copies == 1 < width:
            self.eval_envs = None
            envs.close()
            self.eval_envs = factory.open(width, workers, rows, self.eval_seed)
        if self.train_envs:
            check_separate(self.train_envs, self.eval_envs)

    def teardown(self, stage: str) -> None:
        """Close the environments that were made here."""
        opened, self._training, self.eval_envs = (self.train_envs, self.eval_envs), None, None
        with ExitStack() as all_of_them:
            for envs in dict.fromkeys(filter(None, opened)):
                all_of_them.callback(envs.close)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("exception")

    def spaces(self) -> list[Spaces]:
        return [*map(spaces_of, filter(None, (self.train_envs, self.eval_envs)))]

    @property
    def task_name(self) -> str:
        return self.factory.name

    def description(self) -> dict[str, Any]:
        return {"task": self.factory.identity, "fingerprints": self.fingerprints}

    def changes(self, description: Mapping[str, Any], arguments: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        return compare_tasks(description, arguments, self.description())

    def training_signature(self) -> Any:
        return [self.factory.name, self.factory.identity, *map(self.fingerprints.get, TRAINING)]

    def train_dataloader(self) -> Iterable[Any]:
        model, collector = self._model, self._connect(self.train_envs)
        if isinstance(envs := collector.envs, TurnEnvs):
            envs.opponents = SelfPlay(envs, model.policy, self.opponent_every)
        self._running().begin(collector, model.env_seed, model.trainer.global_rank)
        self._task_notes = envs.task.notes() if isinstance(envs, TensorEnvs) else self.factory.task_notes()
        dataset = model.collect_with(collector)
        if self.demonstrations:
            demonstrate(Steps(self.demonstrations, self.spaces()[0][:2]), dataset, model.policy)
        return dataset

    def state_dict(self) -> dict[str, Any]:
        """Lightning keeps this under the class's name, also in a checkpoint of weights alone."""
        return {"task_notes": self._task_notes} if self._task_notes else {}

    def snapshot(self, whole: bool) -> dict[str, Any]:
        return self._training.snapshot(whole) if self._training else {}

    def restore(self, snapshot: Mapping[str, Any], same_ranks: bool) -> str | None:
        return self._training.restore(snapshot, same_ranks) if self._training else None

    def val_dataloader(self) -> EvaluationDataset:
        return self._evaluation(self.eval_seed)

    def test_dataloader(self) -> EvaluationDataset:
        return self._evaluation(self.eval_seed + TEST_SEED_OFFSET)

    def _evaluation(self, seed: int) -> EvaluationDataset:
        model, collector = self._model, self._connect_evaluation()
        cap = self.eval_max_steps or collector.envs.step_cap
        ranks = model.trainer.global_rank, model.trainer.world_size
        actor = model.exploit if self.eval_deterministic else model.sample_in
        dataset = EvaluationDataset(collector, actor, self.eval_episodes, seed, cap, *ranks)
        if not collector.envs.harmless:
            dataset.in_order = collector.envs.copies == 1 and not self.eval_num_envs
            if not (self.eval_factory.ready or self.eval_envs is self.train_envs):
                dataset.renew = self._renew_evaluation
        if self.eval_envs is self.train_envs:
            dataset.finished = self._restart_training
        return dataset

    def _renew_evaluation(self) -> Collector:
        old, self.eval_envs = self._connect(self.eval_envs), None
        with old.plain_modes():
            old.envs.close()
            self._open_evaluation()
        return self._connect_evaluation()

    def _connect_evaluation(self) -> Collector:
        collector = self._connect(self.eval_envs)
        self.seat_opponent(collector.envs, self._model.opponent_from)
        return collector

    def seat_opponent(self, envs: Envs, load: Callable[[str | Path, Spaces], Any]) -> None:
        """If evaluation's `envs` are a game, put `eval_opponent` in its other seats."""
        if isinstance(envs, TurnEnvs) and self.eval_opponent not in (None, "random") and envs.opponents is None:
            envs.opponents = Players(envs, load(str(self.eval_opponent), spaces_of(envs)))

    def _restart_training(self) -> None:
        """Begin new episodes, since validation has played in the training environments."""
        if self._training and self._training.has_begun:
            self._training.restart(int(torch.randint(2**62, (), generator=self._model.generator)))

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch if isinstance(batch, list) else batch.to(device)

    @property
    def _model(self) -> Collects:
        return cast(Collects, self.trainer and self.trainer.lightning_module)

    def _connect(self, envs: Envs | None) -> Collector:
        if self.trainer is None or envs is None:
            raise InputError("The datasets act with a policy, so they exist only while a Trainer runs.")
        return Collector(envs, self._model.device, self._model.dtype)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each training environment on this rank, and return the results."""
        return self._running().call(name, *args, **kwargs)

    def get_attr(self, name: str) -> list[Any]:
        """Read an attribute of each training environment on this rank."""
        return self._running().envs.get_attr(name)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute of each training environment on this rank to `value`. Checkpoints keep it."""
        self._running().set_attr(name, value)

    def _running(self) -> Training:
        if self._training is None:
            raise InputError("The training environments exist only during `fit`. Reach them from a callback.")
        return self._training

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """The task that a checkpoint was trained on. Keywords replace the saved ones."""
        checkpoint = read_checkpoint(checkpoint_path)
        datamodule = cls(**saved_arguments(checkpoint[DATA_KEY], kwargs))
        notes = datamodule._recalled
        notes.update(checkpoint.get(cls.__qualname__, {}).get("task_notes", {}))
        if not notes and isinstance(keywords := checkpoint[DATA_KEY]["env_kwargs"], dict | None):
            with suppress(InputError):  # without notes, the task as it was saved may still find its files
                notes.update(EnvFactory(datamodule._given["env"], keywords, []).task_notes())
        return datamodule


def spaces_of(envs: Envs) -> Spaces:
    return Spaces(envs.observation_space, envs.action_space, envs.name, envs.mask_source is not None, envs.team)


def _check_number(name: str, asked: int | None, envs: Envs) -> None:
    if asked not in (None, envs.copies):
        raise InputError(
            f"`{name}` is {asked}, but {envs.name} comes as {envs.copies}. "
            f"Leave `{name}` out, or give an id, class or callable from which copies can be made."
        )
