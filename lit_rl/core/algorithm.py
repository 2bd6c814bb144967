"""`Algorithm`: what a subclass supplies, and where the Trainer's loops call it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, ClassVar, Self

import numpy as np
import torch
from lightning import Callback, Trainer

from lit_rl.checkpoints.format import Checkpoint, WeightsNote
from lit_rl.checkpoints.migration import NOTE_DEFAULTS
from lit_rl.core import limits, loading
from lit_rl.core.acting import Acting, actor_for
from lit_rl.core.agent import Agent, Predictor
from lit_rl.core.arguments import Kind, OptionalSize, Size, argument, takes_arguments
from lit_rl.core.configurable import Configurable
from lit_rl.core.metrics import Report, log_evaluation
from lit_rl.core.schedules import ScheduleLike, Schedules, check_schedule
from lit_rl.engine import Update
from lit_rl.engine.compile.compiler import CompileChoice, Compiler, planned_work
from lit_rl.networks.layers import count_units
from lit_rl.networks.normalizers import RewardNormalizer
from lit_rl.networks.policy import Policy
from lit_rl.runs.callbacks.run import Run
from lit_rl.runs.continuation import is_dev_run
from lit_rl.runs.learner import Budget, Diverged, Phase, is_finite
from lit_rl_datamodules import Actor, Collector, DataSource, Episode, InputError, RolloutDataset, checks
from lit_rl_datamodules.source import Spaces
from lit_rl_datamodules.spaces import Space, describe, restore, same_layout
from lit_rl_datamodules.support.checkpoint_file import Source
from lit_rl_datamodules.support.plain import supply_again
from lit_rl_datamodules.support.ranks import sum_over_ranks


def _check_compile(name: str, given: Any) -> CompileChoice:
    return "auto" if checks.choice(name, given, "auto", True, False) == "auto" else bool(given)


@takes_arguments
class Algorithm(Configurable):
    """A Lightning batch is one cycle of collecting and updating, and an epoch is the period of validation.

    A subclass defines `build`, `policy`, `dataset`, `planned_updates`, `configure_optimizers`, `configure_updates` and
    `learn`. The arguments of its constructor are saved for it.
    """

    default_num_envs = 1
    late_metrics: ClassVar[tuple[str, ...]] = ()
    """The names of statistics that the first cycles may lack. A key of `info` never takes these."""
    saved_counts: ClassVar[dict[str, Any]] = {"env_steps": 0}
    """Attributes that are saved with the weights, each with the value from which a new run starts."""
    run_modules: ClassVar[tuple[str, ...]] = ("reward_normalizer",)
    transient: ClassVar[tuple[str, ...]] = ("compiler", "acting", "report")
    """Attributes that belong to one call of `fit`, and that a copy of the model goes without."""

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
        self.spaces: tuple[Space, Space] | None = None
        """The observation and action spaces, once the networks are built."""
        self.updates: Sequence[Update] = ()
        self.compiled = False
        """Whether the latest cycle's updates ran compiled."""
        self.run_seed: int | None = None
        """What `seed_everything` had set when the run began that trained the weights."""
        self.reward_normalizer: RewardNormalizer | None = None
        self.schedules = Schedules()
        self.scheduled = self.schedules.tensors
        self._run = Run()
        self._predictor: Predictor | None = None
        for name in loading.of_kind(self, Kind.SCHEDULE):
            if (given := getattr(self, name)) is not None:
                self.add_schedule(name, given)

    # What an algorithm supplies

    @abstractmethod
    def build(self, observation_space: Space, action_space: Space) -> None:
        """Make the networks."""

    @property
    @abstractmethod
    def policy(self) -> Policy[Any]:
        """A plain module from raw observations to actions, normaliser included."""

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

    def rollouts(self, collector: Collector, n_steps: int) -> RolloutDataset:
        """For `dataset`: rollouts of `n_steps` steps of each environment."""
        steps = collector.envs.num_envs * n_steps * self.trainer.world_size
        limits.check_round("n_steps", steps, self.total_timesteps)
        limits.check_rollout(n_steps, collector.envs.seen)
        self.acting = Acting(self.policy, collector)
        collect = partial(self.acting.collect, n_steps, self.generator)
        return RolloutDataset(collect, self.datamodule.cycles_per_epoch(self.total_timesteps, steps))

    @property
    def datamodule(self) -> DataSource:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(datamodule, DataSource):
            raise InputError("Give the Trainer the task, as in `trainer.fit(model, EnvDataModule('CartPole-v1'))`.")
        return datamodule

    task = datamodule  # TEMPORARY
    settings = property(  # TEMPORARY
        lambda self: {n: type("S", (), {"default_size": s}) for n, s in self.argument_record.sizes.items()}
    )
    own_arguments = property(lambda self: self.argument_record.own)  # TEMPORARY
    is_dev_run = property(lambda self: is_dev_run(self.trainer))  # TEMPORARY
    training_arguments = property(lambda self: loading.training_only(type(self)))  # TEMPORARY
    fixed_arguments = property(lambda self: loading.of_kind(self, Kind.WEIGHTS))  # TEMPORARY

    # What a user calls

    def predict(self, observation: Any, deterministic: bool = True, action_mask: Any = None) -> Any:
        """Choose an action. This needs no environment and no Trainer, and changes nothing in the model.

        Args:
            observation: One raw observation, or a batch with a leading axis on each of its arrays.
            deterministic: Take the most likely action rather than a sample.
            action_mask: The legal actions, in any form that an environment may give them.

        Returns:
            A member of the action space, or a batch of them: tensors for tensors, and otherwise NumPy.
        """
        self.check_built()
        if self._predictor is None or self._predictor.policy is not self.policy:
            self._predictor = Predictor(self.policy)
        return self._predictor.predict(observation, deterministic, action_mask)

    def agent(self, deterministic: bool = True) -> Agent:
        """An object that acts through episodes with this model, and holds what the policy remembers of them."""
        self.check_built()
        return Agent(self.policy, deterministic)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Source, map_location: str | torch.device = "cpu", **kwargs: Any
    ) -> Self:
        """Load a model from a path, URL or open file. Keywords replace its saved arguments."""
        saved = Checkpoint.read(checkpoint_path)
        return loading.rebuild(loading.class_to_load(saved, cls, cls is Algorithm), saved, kwargs).to(map_location)

    @classmethod
    def init_from(cls, checkpoint_path: Source, **kwargs: Any) -> Self:
        """A model at step 0 with a checkpoint's arguments, weights and observation normaliser."""
        saved = Checkpoint.read(checkpoint_path)
        model = loading.rebuild(loading.class_to_load(saved, cls, cls is Algorithm), saved, kwargs, new_run=True)
        for name, first in model.saved_counts.items():
            setattr(model, name, first)
        model.policy.needs_mask = False
        return model

    # The Trainer's loops, in the order in which they call these

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "trainer" and isinstance(value, Trainer):  # it decides on 1,000 epochs before it calls any hook
            self._run.lift_epoch_limit(value)

    @property
    def phase(self) -> Phase:
        return self._run.phase

    def configure_callbacks(self) -> Sequence[Callback]:
        return self._run.attach(self.trainer)

    def configure_model(self) -> None:
        self.argument_record.check()
        if (missing := self.argument_record.missing) and self.phase is Phase.STARTING:
            raise supply_again(missing, missing, "model")
        for spaces in self.datamodule.spaces():
            self.use_spaces(spaces)

    def use_spaces(self, spaces: Spaces) -> None:
        """Build the networks for these spaces or, if there are networks, refuse spaces that they cannot act in."""
        observation_space, action_space, owner, _ = spaces
        if self.spaces is None:
            # The Trainer makes its device the default here. On the CPU, one seed gives the same weights everywhere.
            with torch.device("cpu"), self.setting_up():
                self.build(observation_space, action_space)
            self.spaces = observation_space, action_space
            self.eval()
        fit = same_layout(self.spaces[0], observation_space) and self.spaces[1] == action_space
        if not (fit or self.policy.serves(observation_space, action_space)):
            raise InputError(
                f"The spaces do not match. The model observes {self.spaces[0]} and acts in {self.spaces[1]}; "
                f"{owner} observes {observation_space} and acts in {action_space}."
            )

    def check_built(self) -> None:
        if self.spaces is None:
            raise InputError("The model has no networks yet. Fit it, or load a checkpoint.")

    def seed_run(self) -> None:
        """Make `self.generator` and NumPy's `self.rng`, and the seed of this rank's environments."""
        # One draw from the global generator decides the run. Ranks and resumed runs get streams of their own.
        entropy = [int(torch.randint(2**62, ())), self.global_rank, self.env_steps]
        self.env_seed, own_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
        self.generator, self.rng = torch.Generator().manual_seed(own_seed), np.random.default_rng([*entropy, 1])
        self.acting: Acting | None = None
        if self.reward_normalizer is not None:
            self.reward_normalizer.running = None

    def collect_with(self, collector: Collector) -> Iterable[Any]:
        """Called by an `EnvDataModule` for its training dataset, which reads the settings once."""
        with self.setting_up():
            dataset = self.dataset(collector)
        self._run.phase = Phase.TRAINING
        return dataset

    def start_training(self) -> None:
        """Make the updates, once all of a saved run has been restored."""
        self.policy.needs_mask |= self.datamodule.spaces()[0].has_masks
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

    def exploit(self, collector: Collector) -> Actor:
        """The `Actor` that validation and testing play with."""
        return actor_for(self.policy, collector)

    def validation_step(self, episodes: list[Episode], batch_idx: int = 0) -> None:
        log_evaluation(self, episodes, "val", self.env_steps)

    def test_step(self, episodes: list[Episode], batch_idx: int = 0) -> None:
        log_evaluation(self, episodes, "test", self.env_steps)

    # Saving and loading

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self.transient}

    def get_extra_state(self) -> dict[str, Any]:
        if self.spaces is None:
            return {}
        note = WeightsNote(
            spaces=[describe(space) for space in self.spaces],
            needs_mask=self.policy.needs_mask,
            double=self.policy.anchor.dtype == torch.float64,
            grids=getattr(getattr(self, "architecture", None), "grids", True),
        )
        return {**note, **{name: getattr(self, name) for name in self.saved_counts}}

    def set_extra_state(self, state: Any) -> None:
        note, design = NOTE_DEFAULTS | state, getattr(self, "architecture", None)
        spaces = Spaces(restore(note["spaces"][0]), restore(note["spaces"][1]), "the checkpoint")
        like = self.policy.anchor if self.spaces else None
        with torch.random.fork_rng(devices=[]):
            self.use_spaces(spaces)
            if getattr(design, "grids", None) is (not note["grids"]) and design.meets_grid(spaces.observation):
                design.grids, self.spaces = note["grids"], None  # the saved weights are those of the other encoder
                self.use_spaces(spaces)
                if like is not None:
                    self.to(like.device, like.dtype)
        if note["double"] and (like is None or like.dtype == torch.float64):
            self.double()  # now, or the parts that the constructor made would round what they load
        self.policy.needs_mask = note["needs_mask"]
        for name in self.saved_counts:
            setattr(self, name, note[name])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        try:
            with self.setting_up():
                return super().load_state_dict(state_dict, strict, assign)
        except RuntimeError as error:
            raise InputError(f"The saved weights do not fit the model's networks. {error}") from error

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._run.save(self.trainer, Checkpoint(checkpoint), loading.saved_name(type(self)))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = Checkpoint(checkpoint)
        loading.check_arguments(self, saved)
        self.run_seed = saved.header["seed"]
        if self.phase is Phase.STARTING:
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


def load(checkpoint_path: Source, map_location: str | torch.device = "cpu", **kwargs: Any) -> Algorithm:
    """Load a model of any algorithm. See `Algorithm.load_from_checkpoint`."""
    __import__("lit_rl.algorithms")  # TEMPORARY
    return Algorithm.load_from_checkpoint(checkpoint_path, map_location, **kwargs)
