"""`Algorithm`: what a subclass supplies, and where the Trainer's loops call it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, ClassVar

import numpy as np
import torch
from lightning import Callback, Trainer

from lit_rl.checkpoints.format import Checkpoint
from lit_rl.core import limits, loading
from lit_rl.core.acting import Acting
from lit_rl.core.arguments import Kind, OptionalSize, Size, argument, takes_arguments
from lit_rl.core.metrics import Report, log_evaluation
from lit_rl.core.model import Model
from lit_rl.core.schedules import ScheduleLike, Schedules, check_schedule
from lit_rl.engine import Update
from lit_rl.engine.compile.compiler import CompileChoice, Compiler, planned_work
from lit_rl.networks.layers import count_units
from lit_rl.networks.normalizers import RewardNormalizer
from lit_rl.runs.callbacks.run import Run
from lit_rl.runs.continuation import is_dev_run
from lit_rl.runs.learner import Budget, Diverged, Phase, is_finite
from lit_rl_datamodules import Collector, DataSource, Episode, InputError, RolloutDataset, checks
from lit_rl_datamodules.support.plain import supply_again
from lit_rl_datamodules.support.ranks import sum_over_ranks


def _check_compile(name: str, given: Any) -> CompileChoice:
    return "auto" if checks.choice(name, given, "auto", True, False) == "auto" else bool(given)


@takes_arguments
class Algorithm(Model):
    """A Lightning batch is one cycle of collecting and updating, and an epoch is the period of validation.

    A subclass defines `build`, `policy`, `dataset`, `planned_updates`, `configure_optimizers`, `configure_updates` and
    `learn`. The arguments of its constructor are saved for it.
    """

    default_num_envs = 1
    late_metrics: ClassVar[tuple[str, ...]] = ()
    """The names of statistics that the first cycles may lack. A key of `info` never takes these."""
    saved_counts: ClassVar[dict[str, Any]] = {"env_steps": 0}
    run_modules = ("reward_normalizer",)
    transient: ClassVar[tuple[str, ...]] = (*Model.transient, "compiler", "acting", "report")

    total_timesteps: Size = argument(default=100_000, check=checks.count, kind=Kind.BETWEEN_RUNS)
    """Environment steps to train for over all ranks, rounded up to a whole round of collection."""
    compile_choice: CompileChoice = argument(default="auto", alias="compile", check=_check_compile)
    """Compile the updates, and a tensor task's steps. "auto" does so for runs long enough to gain by it."""
    num_threads: OptionalSize = argument(default=None, check=checks.optional_count, high=1024, kind=Kind.BETWEEN_RUNS)
    """PyTorch's threads during the run. By default one for small networks."""

    def use_arguments(self) -> None:
        super().use_arguments()
        self.automatic_optimization = False
        self.env_steps = 0
        """Environment steps so far, over all ranks."""
        self.updates: Sequence[Update] = ()
        self.compiled = False
        """Whether the latest cycle's updates ran compiled."""
        self.run_seed: int | None = None
        """What `seed_everything` had set when the run began that trained the weights."""
        self.reward_normalizer: RewardNormalizer | None = None
        self.schedules = Schedules()
        self.scheduled = self.schedules.tensors
        self.acting: Acting | None = None
        self._run = Run()
        for name in loading.of_kind(self, Kind.SCHEDULE):
            if (given := getattr(self, name)) is not None:
                self.add_schedule(name, given)

    # What an algorithm supplies

    def dataset(self, collector: Collector) -> Iterable[Any]:
        """How to collect batches from environments. An algorithm that learns from other sources needs none."""
        raise InputError(f"{type(self).__name__} does not learn from environments, since it defines no `dataset`.")

    def envs_wanted(self) -> int:
        """This rank's environments, unless the user gives their number. It is asked once, as `fit` begins."""
        return self.default_num_envs

    @abstractmethod
    def planned_updates(self) -> float:
        """About how many optimiser steps the whole run takes, from which `compile="auto"` decides."""

    @abstractmethod
    def configure_updates(self, compiler: Compiler) -> Sequence[Update]:
        """One `Update` for each loss. They become `self.updates`."""

    @abstractmethod
    def learn(self, batch: Any) -> None:
        """Make all the updates for one batch, and tell `self.report` about them."""

    @property
    def budget(self) -> Budget:
        """An algorithm that counts something other than steps overrides this."""
        return Budget("total_timesteps", "steps", self.env_steps, self.total_timesteps)

    def count_steps(self, batch: Any) -> None:
        """Add a batch's steps to `env_steps`, once it has been learned from."""
        self.env_steps += int(sum_over_ranks(torch.tensor(batch.steps, device=self.device)))

    def run_state_dict(self) -> dict[str, Any]:
        """Plain data that this rank needs to go on exactly, other than the state dict, optimisers and generators."""
        return {"running_return": self.reward_normalizer and self.reward_normalizer.running}

    def load_run_state(self, state: Mapping[str, Any], continues: bool) -> None:
        """The inverse of `run_state_dict`. Unless the run `continues`, new episodes have begun."""
        if continues and self.reward_normalizer and state["running_return"] is not None:
            self.reward_normalizer.running = state["running_return"].to(self.policy.anchor, copy=True)

    # What it can use

    def add_schedule(self, name: str, given: ScheduleLike) -> None:
        """Keep `scheduled[name]` current, and the rate of each optimiser group with `"schedule": name`.

        An argument of that name can then be assigned.
        """
        self.schedules.put(name, self.setting(name, given, check_schedule))
        if not hasattr(self, name):
            vars(self)[name] = given

    def use_setting(self, name: str, value: Any) -> None:
        super().use_setting(name, value)
        if name in self.schedules:
            self.schedules.put(name, value)
            if self.updates:
                self.schedules.apply(self.budget, self.trainer.optimizers)

    def rollouts(self, collector: Collector, n_steps: int, noise_steps: int = 1) -> RolloutDataset:
        """For `dataset`: rollouts of `n_steps` steps of each environment, with new noise every `noise_steps`."""
        steps = collector.envs.num_envs * n_steps * self.trainer.world_size
        limits.check_round("n_steps", steps, self.total_timesteps)
        limits.check_rollout(n_steps, collector.envs.seen)
        acting = self.acting = Acting(self.policy, collector)
        collect = partial(acting.collect, n_steps, self.generator, noise_steps)
        return RolloutDataset(collect, self.data_source.cycles_per_epoch(self.total_timesteps, steps))

    @property
    def data_source(self) -> DataSource:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(datamodule, DataSource):
            raise InputError("Give the Trainer the task, as in `trainer.fit(model, EnvDataModule('CartPole-v1'))`.")
        return datamodule

    # The Trainer's loops, in the order in which they call these

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "trainer" and isinstance(value, Trainer):  # it decides on 1,000 epochs before it calls any hook
            self._run.lift_epoch_limit(value)

    def configure_callbacks(self) -> Sequence[Callback]:
        return self._run.attach(self.trainer)

    def configure_model(self) -> None:
        self.argument_record.check()
        if (missing := self.argument_record.missing) and self.trainer_phase is Phase.STARTING:
            raise supply_again(missing, missing, "model")
        for spaces in self.data_source.spaces():
            self.use_spaces(spaces)

    def seed_run(self) -> None:
        """Make `self.generator` and NumPy's `self.rng`, and the seed of this rank's environments."""
        # One draw from the global generator decides the run. Ranks and resumed runs get streams of their own.
        entropy = [int(torch.randint(2**62, ())), self.global_rank, self.env_steps]
        self.env_seed, own_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
        self.generator, self.rng = torch.Generator().manual_seed(own_seed), np.random.default_rng([*entropy, 1])
        self.acting = None
        if self.reward_normalizer is not None:
            self.reward_normalizer.running = None

    def collect_with(self, collector: Collector) -> Iterable[Any]:
        """Called by an `EnvDataModule` for its training dataset, which reads the settings once."""
        with self.setting_up():
            dataset = self.dataset(collector)
        self.trainer_phase = Phase.TRAINING
        return dataset

    def start_training(self) -> None:
        """Make the updates, once all of a saved run has been restored."""
        self.policy.needs_mask |= self.data_source.spaces()[0].has_masks
        self.eval()  # a user's `train()` would leave dropout on for the first collection
        self.schedules.apply(self.budget, self.trainer.optimizers)
        outputs = getattr(self, "batch_size", 0) * count_units(self) if self.policy.is_small else 0
        steps = self.acting and self.acting.has_tensor_task and self.total_timesteps / self.acting.rows
        work = planned_work(self.planned_updates(), outputs, (steps or 0) / self.trainer.world_size)
        self.compiler = Compiler(self.compile_choice, 0 if is_dev_run(self.trainer) else work, self.device)
        with self.setting_up():
            self.updates = self.configure_updates(self.compiler)
        if self.acting:
            self.acting.compile(self.compiler)
        self.report = Report((*self.late_metrics, *self.schedules), self.global_step, self.env_steps)

    def training_step(self, batch: Any, batch_idx: int = 0) -> None:
        self.argument_record.check()
        if self.training:
            self.eval()
        for update in self.updates:
            update.prepare()
        self.learn(batch)
        self.compiled = self.compiler.active
        self.count_steps(batch)
        if not is_finite(self):
            raise Diverged.near(self.env_steps)
        self._run.finish_if_spent(self.trainer)
        self.report.episodes += batch.episodes
        self.report.log_cycle(self.trainer, self.env_steps, self.schedules.latest, self._run.log_every)
        self.schedules.apply(self.budget, self.trainer.optimizers)

    def validation_step(self, episodes: list[Episode], batch_idx: int = 0) -> None:
        log_evaluation(self, episodes, self.env_steps)

    test_step = validation_step

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint(checkpoint)
        # A callback that averages weights saves those of a copy, which knows nothing of the run.
        saved.weights["_extra_state"] = self.get_extra_state()
        self._run.save(self.trainer, saved, loading.saved_name(type(self)))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint(checkpoint)
        loading.check_arguments(self, saved)
        self.run_seed = saved.header["seed"]
        if self.trainer_phase is Phase.STARTING:
            self._run.continuation.load(self.trainer, saved)
            loading.assign_again(self, saved)


def inside_fit[A: Algorithm, B](learn: Callable[[A, B], None]) -> Callable[[A, B], None]:
    """Say how to train when `learn` is called as in Stable-Baselines3, where it starts the run."""

    @wraps(learn)
    def checked(model: A, /, *args: Any, **kwargs: Any) -> None:
        if not model.updates:
            raise InputError(
                "`learn` makes one cycle's updates, inside `fit`. Train with "
                f"`Trainer().fit({type(model).__name__}({model.budget.argument}=...), EnvDataModule(...))`."
            )
        learn(model, *args, **kwargs)

    return checked
