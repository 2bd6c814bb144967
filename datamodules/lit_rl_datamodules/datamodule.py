"""The task: which environments to train on and how to evaluate."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol, Self, cast

import torch
from lightning import LightningDataModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from lit_rl_datamodules import checks
from lit_rl_datamodules.adapters.base import Envs
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.checks import Count, InputError
from lit_rl_datamodules.collector import Actor, Collector
from lit_rl_datamodules.datasets import EvaluationDataset
from lit_rl_datamodules.factory import (
    EnvFactory,
    EnvLike,
    WrapperLike,
    check_separate,
    known_env,
    known_wrappers,
)
from lit_rl_datamodules.files import DATA_KEY, read_checkpoint
from lit_rl_datamodules.packing import pack, unpack
from lit_rl_datamodules.plain import UNSAVED, supply_again, to_plain
from lit_rl_datamodules.spaces import Tree

MAX_ENVS = 1_000_000
MAX_WORKERS = 1024
EVAL_WIDTH, TENSOR_EVAL_WIDTH = 10, 256
"""Evaluation plays up to this many episodes at once."""
TEST_SEED_OFFSET = 2**29
"""Added to `eval_seed` for `test`."""
TRAINING_SEEDS = range(2**30, 2**31 - MAX_ENVS)
"""Above every evaluation seed."""


class Agent(Protocol):
    """What the datamodule needs of the LightningModule that it runs with."""

    trainer: Trainer
    device: torch.device
    dtype: torch.dtype

    def exploit(self, observation: Tree, mask: Tensor | None) -> Actor:
        """The actor to evaluate, given a collector's inputs."""

    def draw_seed(self) -> int:
        """Seed this rank's training, and return a seed for its environments."""

    def dataset(self, collector: Collector) -> Iterable[Any]:
        """The dataset to train on."""


class EnvDataModule(LightningDataModule):
    """The environments to train and evaluate on.

    Args:
        env: A Gymnasium id, `module:Id`, `module:Class`, a callable that makes an environment, or a ready
            environment or vector environment. A tensor task can stand wherever an environment can.
        num_envs: Training environments on each rank. By default the algorithm's choice, or the number that a
            ready environment has.
        env_kwargs: Keywords for the environment's constructor.
        wrappers: Applied to every environment, innermost first. Each is a callable, its name, or
            `{name: keywords}`. Gymnasium's own need no module.
        num_workers: Processes that share the environments. Worth it from about 0.2 ms a step.
        eval_env: The environment to evaluate on, in any form of `env`. By default new copies of `env`. A
            ready `env` is validated only if this is given.
        eval_env_kwargs: Keywords for the evaluation environment. Without `eval_env` they update `env_kwargs`.
        eval_episodes: Episodes in each validation. 0 turns validation off.
        eval_every: Environment steps (for POMO, instances) between validations and between checkpoints. By default
            a twentieth of the run, or 10,000 if that is more.
        eval_max_steps: Where an evaluation episode is cut off. By default 10,000, or the environment's time
            limit if that is more.
        eval_seed: The seed of the first validation episode; the others count up from it.
    """

    def __init__(
        self,
        env: EnvLike,
        num_envs: Count | None = None,
        env_kwargs: dict[str, Any] | None = None,
        wrappers: list[WrapperLike] | None = None,
        *,
        num_workers: Count = 0,
        eval_env: EnvLike | None = None,
        eval_env_kwargs: dict[str, Any] | None = None,
        eval_episodes: Count = 10,
        eval_every: Count | None = None,
        eval_max_steps: Count | None = None,
        eval_seed: Count = 0,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        self.arguments = to_plain(arguments, code=("env", "eval_env", "wrappers"))
        """The constructor's arguments as a checkpoint holds them."""
        self.save_hyperparameters(self.arguments)
        self.num_envs = None if num_envs is None else checks.count("num_envs", num_envs, high=MAX_ENVS)
        self.num_workers = checks.count("num_workers", num_workers, 0, MAX_WORKERS)
        self.eval_episodes = checks.count("eval_episodes", eval_episodes, 0, TEST_SEED_OFFSET // 2)
        self.eval_every = None if eval_every is None else checks.count("eval_every", eval_every)
        self.eval_max_steps = None if eval_max_steps is None else checks.count("eval_max_steps", eval_max_steps)
        self.eval_seed = checks.count("eval_seed", eval_seed, 0, TEST_SEED_OFFSET // 2)
        self.factory = EnvFactory(env, env_kwargs, wrappers or [])
        self.eval_factory: EnvFactory | None = None
        if eval_env is not None:
            self.eval_factory = EnvFactory(eval_env, eval_env_kwargs, wrappers or [])
        elif eval_env_kwargs or not self.factory.ready:
            self.eval_factory = EnvFactory(env, {**(env_kwargs or {}), **(eval_env_kwargs or {})}, wrappers or [])
        if self.eval_factory:
            self.eval_factory.use_for_evaluation()
        self.train_envs: Envs | None = None
        self.eval_envs: Envs | None = None
        self._collector: Collector | None = None
        self._attributes: dict[str, Any] = {}
        """The latest value that `set_attr` gave each name, packed."""
        self._called: set[str] = set()

    @property
    def validates(self) -> bool:
        return self.eval_episodes > 0 and self.eval_factory is not None

    def setup(self, stage: str) -> None:
        """Make the environments that `stage` needs."""
        self.teardown(stage)
        if stage == "fit":
            self._attributes, self._called = {}, set()
            algorithm = self.trainer.lightning_module if self.trainer else None
            wanted = self.num_envs or getattr(algorithm, "default_num_envs", 1)
            self.train_envs = self.factory.open(wanted, self.num_workers)
            if self.num_envs not in (None, self.train_envs.num_envs):
                raise InputError(
                    f"`num_envs` is {self.num_envs}, but {self.factory.name} comes as {self.train_envs.num_envs}. "
                    "Leave `num_envs` out, or give an id, class or callable from which copies can be made."
                )
        elif not self.eval_episodes:
            raise InputError(
                "There is nothing to evaluate, because `eval_episodes` is 0. Raise it (--data.eval_episodes)."
            )
        if stage != "fit" or self.validates:
            factory = self.eval_factory or self.factory
            workers = 0 if factory.ready else self.num_workers
            with isolate_rng():  # a constructor that draws numbers must not change training
                width, rows = (min(self.eval_episodes, limit) for limit in (EVAL_WIDTH, TENSOR_EVAL_WIDTH))
                self.eval_envs = factory.open(width, workers, rows)
        if self.train_envs and self.eval_envs:
            check_separate(self.train_envs, self.eval_envs)

    def teardown(self, stage: str) -> None:
        """Close the environments that were made here."""
        opened, self.train_envs, self.eval_envs = (self.train_envs, self.eval_envs), None, None
        self._collector = None
        for envs in filter(None, opened):
            envs.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("exception")

    def cycles_per_epoch(self, total_steps: int, steps_per_cycle: int) -> int:
        """How many collections lie between two validations."""
        period = self.eval_every or max(10_000, total_steps // 20)
        return math.ceil(min(period, total_steps) / steps_per_cycle)

    def train_dataloader(self) -> Iterable[Any]:
        agent, self._collector = self._connect(self.train_envs)
        self._seed = TRAINING_SEEDS[agent.draw_seed() % len(TRAINING_SEEDS)]
        self._collector.reset(self._seed)
        return agent.dataset(self._collector)

    def snapshot(self, whole: bool) -> dict[str, Any]:
        """This rank's training environments as plain data. They are left alone unless they are `whole`."""
        assert self._collector is not None
        collector = self._collector.state_dict() if whole else None
        return {"attributes": dict(self._attributes), "called": sorted(self._called), "collector": collector}

    def restore(self, snapshot: Mapping[str, Any], same_ranks: bool) -> str | None:
        """Go on from a `snapshot`. If new episodes have to begin, return why."""
        assert self._collector is not None
        for name, packed in snapshot["attributes"].items():
            with suppress(AttributeError):  # the environment's code may have changed
                self.set_attr(name, unpack(packed))
        try:
            if snapshot["collector"] is None:
                raise NotRestored("the checkpoint was saved after an error")
            if snapshot["called"] and not snapshot["collector"]["envs"][0]["own"]["layers"]:
                rank_zero_warn(
                    f"What `call` changed in {self.factory.name} through {', '.join(snapshot['called'])} is not "
                    "restored. Give the environment `state_dict` and `load_state_dict`, or use `set_attr`."
                )
            obstacle = None if same_ranks else "the number of ranks has changed"
            self._collector.load_state_dict(snapshot["collector"], obstacle)
        except NotRestored as problem:
            self._collector.reset(self._seed)
            return f"those of {self.factory.name} cannot go on, because {problem}"
        return None

    def val_dataloader(self) -> EvaluationDataset:
        return self._evaluation(self.eval_seed)

    def test_dataloader(self) -> EvaluationDataset:
        return self._evaluation(self.eval_seed + TEST_SEED_OFFSET)

    def _evaluation(self, seed: int) -> EvaluationDataset:
        agent, collector = self._connect(self.eval_envs)
        cap = self.eval_max_steps or collector.envs.step_cap
        ranks = agent.trainer.global_rank, agent.trainer.world_size
        return EvaluationDataset(collector, agent.exploit, self.eval_episodes, seed, cap, *ranks)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch if isinstance(batch, list) else batch.to(device)

    def _connect(self, envs: Envs | None) -> tuple[Agent, Collector]:
        if self.trainer is None or envs is None:
            raise InputError("The datasets act with a policy, so they exist only while a Trainer runs.")
        agent = cast(Agent, self.trainer.lightning_module)
        return agent, Collector(envs, agent.device, agent.dtype)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each training environment on this rank, and return the results."""
        self._called.add(name)
        return self._running().call(name, *args, **kwargs)

    def get_attr(self, name: str) -> list[Any]:
        """Read an attribute of each training environment on this rank."""
        return self._running().get_attr(name)

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute of each training environment on this rank to `value`. Checkpoints keep it."""
        self._running().set_attr(name, value)
        try:
            self._attributes[name] = pack(value)
        except TypeError as error:
            self._attributes.pop(name, None)
            rank_zero_warn(f"A resumed run will not have this value of `{name}`, because {error}.")

    def _running(self) -> Envs:
        if self.train_envs is None:
            raise InputError("The training environments exist only during `fit`. Reach them from a callback.")
        return self.train_envs

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        """The task that a checkpoint was trained on. Keywords replace the saved ones."""
        saved = read_checkpoint(checkpoint_path)[DATA_KEY]
        restored = {name: value for name, value in saved.items() if name not in kwargs}
        missing = {name for name, value in restored.items() if value == UNSAVED}
        for name in ("env", "eval_env"):
            if restored.get(name) is not None:
                restored[name] = known_env(restored[name])
                missing |= set() if restored[name] else {name}
        if restored.get("wrappers") and not known_wrappers(restored["wrappers"]):
            missing.add("wrappers")
        if missing:
            raise supply_again(sorted(missing), saved, "data")
        return cls(**restored, **kwargs)
