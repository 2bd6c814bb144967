"""What every algorithm shares: its place in the Trainer's loops, evaluation, saving and loading."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor

from lit_rl.checkpoints import models as checkpoints
from lit_rl.checkpoints.resume import Diverged, Progress
from lit_rl.core.acting import Acting
from lit_rl.core.metrics import Report, publish, summarise
from lit_rl.core.schedules import ScheduleLike, check_schedule, schedule
from lit_rl.core.settings import Configurable
from lit_rl.engine import Update
from lit_rl.engine.compile.compiler import STEP_SIZE, CompileChoice, Compiler, update_size
from lit_rl.networks.architecture import Architecture
from lit_rl.networks.normalizers import RewardNormalizer
from lit_rl.networks.policy import Policy
from lit_rl.runs.callbacks.monitors import WaitForMetrics
from lit_rl.runs.callbacks.run import Run
from lit_rl_datamodules import Actor, Collector, EnvDataModule, Episode, InputError, RolloutDataset, checks
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.spaces import Space, Tree, describe, restore, same_layout
from lit_rl_datamodules.support.checkpoint_file import KEY, RUN_KEY, Source, check_format, read_checkpoint
from lit_rl_datamodules.support.memory import check_fits
from lit_rl_datamodules.support.plain import supply_again
from lit_rl_datamodules.support.ranks import sum_over_ranks

LONG_ROUND = 1_000_000
"""A collection of more steps than this is refused if it is also over ten times the whole run."""
STEP_BYTES = 300
"""About what the objects take that record one step of a batch of environments."""


class Budget(NamedTuple):
    """How far a run is, in the unit that ends it. Schedules, `eval_every` and the bar go by this."""

    argument: str
    unit: str
    spent: int
    total: int


class Algorithm(Configurable, ABC):
    """A Lightning batch is one cycle of collecting and updating, and an epoch is the period of validation.

    A subclass defines `build`, `policy`, `dataset`, `configure_optimizers`, `configure_updates` and `learn`.
    The arguments of its constructor are saved for it.
    """

    _acting: Acting | None
    default_num_envs: int = 1
    training_arguments: ClassVar[tuple[str, ...]] = ()
    """Arguments without which a loaded model can still act."""
    fixed_arguments: ClassVar[tuple[str, ...]] = ()
    """Arguments that the weights depend on."""
    initial_arguments: ClassVar[tuple[str, ...]] = ()
    """Arguments that set only the first weights. `init_from` passes a changed one to `reinitialise`."""
    late_metrics: ClassVar[tuple[str, ...]] = ()
    """The names of statistics that the first cycles may lack. A key of `info` never takes these."""
    run_state: ClassVar[tuple[str, ...]] = ("reward_normalizer",)
    """Submodules that `init_from` does not take over."""
    transient: ClassVar[tuple[str, ...]] = ("_compiler", "_acting", "report")
    """Attributes that belong to one call of `fit`, and that a copy of the model goes without."""

    def __init__(
        self, *, total_timesteps: Count | None = None, compile: CompileChoice = "auto", num_threads: Count | None = None
    ) -> None:
        counts_steps = type(self).budget is Algorithm.budget
        super().__init__(leave_out=() if counts_steps else ("total_timesteps",))
        self.schedules: dict[str, Callable[[float], float]] = {}
        self.updates: Sequence[Update] = ()
        if counts_steps:
            self.total_timesteps = self.setting("total_timesteps", total_timesteps, checks.count, during_fit=False)
        self.automatic_optimization = False
        checks.choice("compile", compile, "auto", True, False)
        self.compile_choice: CompileChoice = "auto" if compile == "auto" else bool(compile)
        self.num_threads = self.setting("num_threads", num_threads, checks.optional_count, during_fit=False, high=1024)
        self.run_seed: int | None = None
        """What `seed_everything` had set when the run began that trained the weights."""
        self.env_steps = 0
        """Environment steps so far, over all ranks."""
        self.spaces: tuple[Space, Space] | None = None
        """The observation and action spaces, once the networks are built."""
        self.scheduled: dict[str, Tensor] = {}
        """Each schedule's value for this cycle. Tensors, so that a change causes no recompilation."""
        self.compiled = False
        """Whether the latest cycle's updates ran compiled."""
        self.threads: int | None = None
        """PyTorch's threads in the latest run."""
        self.reward_normalizer: RewardNormalizer | None = None
        self.progress = Progress()
        self._run = Run()

    # What an algorithm defines

    @abstractmethod
    def build(self, observation_space: Space, action_space: Space) -> None:
        """Make the networks."""

    @property
    @abstractmethod
    def policy(self) -> Policy[Any]:
        """A plain module from raw observations to actions, normaliser included."""

    @abstractmethod
    def dataset(self, collector: Collector) -> Iterable[Any]:
        """The dataset to collect with. Each of its batches has `steps` and `episodes`."""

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

    def rewind(self) -> None:
        """Go back to step 0, with the weights as they are."""
        self.env_steps, self.policy.needs_mask = 0, False

    def reinitialise(self, name: str) -> None:
        """Apply a changed one of `initial_arguments` to loaded weights."""
        raise checkpoints.too_late(name)

    def share_sizes(self, world_size: int) -> None:
        """Before the environments are made, fit the default sizes to this many ranks."""

    def why_no_update(self) -> str | None:
        """Why the run that starts now will leave the policy as it is, if it will."""
        return None

    def compiled_method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """During `fit`, a bound method of tensors that is compiled if the updates are."""
        return self._compiler.wrap(method)

    def acting(self, collector: Collector) -> Acting:
        """For `dataset`: what samples from the policy, in one graph with a tensor task if the updates are compiled."""
        self._acting = Acting(self.policy, collector)
        return self._acting

    def rollouts(self, collector: Collector, n_steps: int) -> RolloutDataset:
        """For `dataset`: rollouts of `n_steps` steps of each environment."""
        steps = collector.envs.num_envs * n_steps * self.trainer.world_size
        self.check_round("n_steps", steps)
        size = n_steps * (STEP_BYTES + sum(field.nbytes for field in collector.envs.seen))
        check_fits(size, "A rollout", "Lower `n_steps` or `num_envs`")
        collect = partial(self.acting(collector).collect, n_steps, self.generator)
        return RolloutDataset(collect, self.task.cycles_per_epoch(self.total_timesteps, steps))

    def check_round(self, name: str, steps: int) -> None:
        """Refuse to collect so many steps between updates that the run would go on far beyond its total."""
        if steps > max(LONG_ROUND, 10 * self.total_timesteps):
            raise InputError(
                f"With this `{name}`, one round of collection has {steps:,} steps, but `total_timesteps` is "
                f"{self.total_timesteps:,}. Lower `{name}` or `num_envs`."
            )

    def check_minibatch(self, rows: int) -> None:
        """Refuse a minibatch for which the layers' outputs cannot fit."""
        units = sum(p.numel() for name, p in self.named_parameters() if p.requires_grad and name.endswith("bias"))
        check_fits(4 * rows * units, "A minibatch", "Lower `batch_size` or the layers' widths", self.device)

    def add_schedule(self, name: str, given: ScheduleLike) -> None:
        """Keep `scheduled[name]` current, and the rate of each optimiser group with `"schedule": name`.

        An argument of that name can then be assigned.
        """
        self.schedules[name] = schedule(name, self.setting(name, given, check_schedule))
        if not hasattr(self, name):
            vars(self)[name] = given

    def use_setting(self, name: str, value: Any) -> None:
        super().use_setting(name, value)
        if name in self.schedules:
            self.schedules[name] = schedule(name, value)
            if self.updates:  # in a run, and also if a callback or scheduler had taken over the old value
                self._values.pop(name, None)
                self.apply_schedules(self.budget.spent)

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
        return self.policy.predict(observation, deterministic, action_mask)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Source, map_location: str | torch.device = "cpu", **kwargs: Any
    ) -> Self:
        """Load a model from a path, URL or open file. Keywords replace its saved arguments."""
        return checkpoints.rebuild(cls, Algorithm, read_checkpoint(checkpoint_path), kwargs).to(map_location)

    @classmethod
    def init_from(cls, checkpoint_path: Source, **kwargs: Any) -> Self:
        """A model at step 0 with a checkpoint's arguments, weights and observation normaliser."""
        model = checkpoints.rebuild(cls, Algorithm, read_checkpoint(checkpoint_path), kwargs, fresh=True)
        model.rewind()
        return model

    @property
    def task(self) -> EnvDataModule:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(datamodule, EnvDataModule):
            raise InputError("Give the Trainer the task, as in `trainer.fit(model, EnvDataModule('CartPole-v1'))`.")
        return datamodule

    @property
    def is_dev_run(self) -> bool:
        return bool(self.trainer.fast_dev_run)  # type: ignore[attr-defined]

    @property
    def is_fitting(self) -> bool:
        return "_run" in vars(self) and self._run.fitting

    @property
    def is_starting(self) -> bool:
        return self.is_fitting and not self.progress.running

    # Set-up

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # The Trainer decides on its limit of 1,000 epochs before it calls any hook.
        if name == "trainer" and isinstance(value, Trainer):
            self._run.lift_epoch_limit(value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self.transient}

    def configure_callbacks(self) -> Sequence[Callback]:
        callbacks = self._run.attach(self.trainer)
        if self.trainer.state.fn == "fit":
            self._prepare_fit()
        return [*callbacks, WaitForMetrics()]

    def _prepare_fit(self) -> None:
        """Called as `fit` begins, before the datamodule is set up."""
        seed = os.environ.get("PL_GLOBAL_SEED")
        self.run_seed, self.assigned_in_run = None if seed is None else int(seed), {}
        self.share_sizes(self.trainer.world_size)

    def configure_model(self) -> None:
        envs = self.task.train_envs or self.task.eval_envs
        assert envs is not None
        self.check_record()
        if self.missing_arguments and envs is self.task.train_envs:
            raise supply_again(self.missing_arguments, self.missing_arguments, "model")
        for other in filter(None, (envs, self.task.eval_envs)):
            self._use_spaces(other.observation_space, other.action_space, other.name)

    def _use_spaces(self, observation_space: Space, action_space: Space, owner: str) -> None:
        if self.spaces is None:
            # The Trainer makes its device the default here. On the CPU, one seed gives the same weights everywhere.
            with torch.device("cpu"):
                self.build(observation_space, action_space)
            self.spaces = observation_space, action_space
            self.eval()
        else:
            self.check_spaces(observation_space, action_space, owner)

    def check_built(self) -> None:
        if self.spaces is None:
            raise InputError("The model has no networks yet. Fit it, or load a checkpoint.")

    def check_spaces(self, observation_space: Space, action_space: Space, owner: str) -> None:
        """Refuse the spaces of `owner` unless the networks can act in them."""
        assert self.spaces is not None
        fit = same_layout(self.spaces[0], observation_space) and self.spaces[1] == action_space
        if not (fit or self.policy.serves(observation_space, action_space)):
            raise InputError(
                f"The spaces do not match. The model observes {self.spaces[0]} and acts in {self.spaces[1]}; "
                f"{owner} observes {observation_space} and acts in {action_space}."
            )

    # Training

    def draw_seed(self) -> int:
        """Seed `self.generator` and NumPy's `self.rng`, and return a seed for this rank's environments."""
        # One draw from the global generator decides the run. Ranks and resumed runs get streams of their own.
        entropy = [int(torch.randint(2**62, ())), self.global_rank, self.env_steps]
        env_seed, own_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
        self._acting = None
        self.generator = torch.Generator().manual_seed(own_seed)
        self.rng = np.random.default_rng([*entropy, 1])
        if self.reward_normalizer is not None:
            self.reward_normalizer.running = None
        return int(env_seed)

    def start_training(self) -> None:
        """Called once the Trainer has restored all it will."""
        assert self.task.train_envs is not None
        self.policy.needs_mask |= self.task.train_envs.mask_source is not None
        self.eval()  # a user's `train()` would leave dropout on for the first collection
        self.report = Report((*self.late_metrics, *self.schedules))
        self._values: dict[str, float] = {}
        self.scheduled = {name: self.policy.anchor.new_zeros(()) for name in self.schedules}
        self.progress.start(self)
        self.apply_schedules(self.budget.spent)
        self._compiler = Compiler(self.compile_choice, 0 if self.is_dev_run else self._planned_work(), self.device)
        self.updates = self.configure_updates(self._compiler)
        if self._acting:
            self._acting.compile(self._compiler)
        self.report.mark(self)
        argument, unit, spent, total = self.budget
        if spent >= total:
            rank_zero_info(f"The model already has {spent:,} {unit}. Raise `{argument}` to go on.")
            self._run.finish(self.trainer)
        elif not self.is_dev_run and (reason := self.why_no_update()):
            rank_zero_warn(f"This run will make no update of the policy, because {reason}.")

    def _planned_work(self) -> float:
        work = self.planned_updates()
        if self.policy.is_small:
            work *= update_size(self, getattr(self, "batch_size", 0))
        if self._acting and self._acting.has_tensor_task:
            work += STEP_SIZE * self.total_timesteps / (self._acting.rows * self.trainer.world_size)
        return work

    def training_step(self, batch: Any, batch_idx: int = 0) -> None:
        self.check_record()
        if self.training:
            self.eval()
        for update in self.updates:
            update.prepare()
        with self._compiler.cycle():
            self.learn(batch)
        self.compiled = self._compiler.active
        self.report.episodes += batch.episodes
        self.env_steps += int(sum_over_ranks(torch.tensor(batch.steps, device=self.device)))
        if not self._is_finite():
            raise self.diverged()
        if self.budget.spent >= self.budget.total or 0 <= self.trainer.max_steps <= self.global_step:
            self._run.finish(self.trainer)
        self.report.log_cycle(self, self._values, self._run.log_every)
        self.apply_schedules(self.budget.spent)

    def diverged(self) -> InputError:
        return Diverged(
            f"Training diverged near step {self.env_steps:,}: the weights are no longer finite. "
            "Lower the learning rate, or normalise observations and rewards."
        )

    @torch.no_grad()
    def _is_finite(self) -> bool:
        return bool(torch.stack([parameter.sum() for parameter in self.parameters()]).isfinite().all())

    def apply_schedules(self, spent: int) -> None:
        """Set every schedule to its value after `spent` of the budget. This happens by itself between cycles."""
        remaining = max(0.0, 1.0 - spent / self.budget.total)
        for name, function in self.schedules.items():
            # Only a changed value is written, so a callback can take over a constant one.
            if (value := function(remaining)) != self._values.get(name):
                self._values[name] = value = checks.number(name, value)
                self.scheduled[name].fill_(value)
                for optimizer in self.trainer.optimizers:
                    for group in optimizer.param_groups:
                        if group.get("schedule") == name:
                            group["lr"] = value

    # Evaluation

    def exploit(self, observation: Tree, mask: Tensor | None) -> Actor:
        """The `Actor` that validation and testing play with."""
        if mask is None and self.policy.needs_mask:
            raise InputError("The model was trained with action masks, but the evaluation environment has none.")
        return self.policy.actor_for(observation, mask)

    def validation_step(self, episodes: list[Episode], batch_idx: int = 0) -> None:
        self._log_evaluation(summarise(episodes, "val"))

    def test_step(self, episodes: list[Episode], batch_idx: int = 0) -> None:
        self._log_evaluation(summarise(episodes, "test"))

    def _log_evaluation(self, metrics: dict[str, float]) -> None:
        if self.trainer.state.fn != "fit":
            # The Trainer returns only what it logs itself, and takes the x-axis from "step".
            self.log_dict(metrics | {"step": float(self.env_steps)}, batch_size=1, rank_zero_only=True)
        else:
            publish(self, metrics)

    # Checkpoints

    def get_extra_state(self) -> dict[str, Any]:
        if self.spaces is None:
            return {}
        return {
            "spaces": [describe(space) for space in self.spaces],
            "env_steps": self.env_steps,
            "needs_mask": self.policy.needs_mask,
            "double": self.policy.anchor.dtype == torch.float64,
            "grids": getattr(getattr(self, "architecture", None), "grids", True),
        }

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        is_new = self.spaces is None
        with torch.random.fork_rng(devices=[]):
            self._use_spaces(restore(state["spaces"][0]), restore(state["spaces"][1]), "the checkpoint")
            self._read_grids_as_saved(state.get("grids", False))
        if state["double"] and (is_new or self.policy.anchor.dtype == torch.float64):
            self.double()  # now, or the parts that the constructor made would round what they load
        self.env_steps, self.policy.needs_mask = state["env_steps"], state["needs_mask"]

    def _read_grids_as_saved(self, grids: bool) -> None:
        """Weights that were trained with a CNN on a small grid keep it."""
        design, spaces, anchor = getattr(self, "architecture", None), self.spaces, self.policy.anchor
        if isinstance(design, Architecture) and spaces and design.grids != grids and design.meets_grid(spaces[0]):
            design.grids, self.spaces = grids, None
            self._use_spaces(*spaces, "the checkpoint")
            self.to(anchor.device, anchor.dtype)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        try:
            return super().load_state_dict(state_dict, strict, assign)
        except RuntimeError as error:
            raise InputError(f"The saved weights do not fit the model's networks. {error}") from error

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self._is_finite():
            raise self.diverged()
        checkpoint.update(checkpoints.entries(self, checkpoint))
        if checkpoint.get("optimizer_states"):
            checkpoint[RUN_KEY] = self.progress.states(self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.check_arguments(self, check_format(checkpoint))
        self.run_seed = checkpoint[KEY]["seed"]
        if self._run.fitting:
            checkpoints.prepare_resume(self, checkpoint)
            self.progress.saved = checkpoint.get(RUN_KEY, ())
            self.progress.new_options = checkpoints.options_differ(self, checkpoint)
            if len(self.progress.saved or ()) == self.trainer.world_size:
                self._run.saved_threads = checkpoint[KEY]["threads"]

    def run_state_dict(self) -> dict[str, Any]:
        """Plain data that this rank needs to go on exactly, other than the state dict, optimisers and generators."""
        return {"running_return": self.reward_normalizer and self.reward_normalizer.running}

    def load_run_state(self, state: Mapping[str, Any], continues: bool) -> None:
        """The inverse of `run_state_dict`. Unless the run `continues`, new episodes have begun."""
        if continues and self.reward_normalizer and state["running_return"] is not None:
            self.reward_normalizer.running = state["running_return"].to(self.policy.anchor, copy=True)

    def schedule_state(self) -> dict[str, tuple[float, float]]:
        """For each schedule, its latest value and the value in use."""
        return {name: (value, float(self.scheduled[name])) for name, value in self._values.items()}

    def load_schedule_state(self, state: Mapping[str, tuple[float, float]]) -> None:
        for name in state.keys() & self.scheduled.keys():
            self._values[name] = state[name][0]
            self.scheduled[name].fill_(state[name][1])


def load(checkpoint_path: Source, map_location: str | torch.device = "cpu", **kwargs: Any) -> Algorithm:
    """Load a model of any algorithm. See `Algorithm.load_from_checkpoint`."""
    return Algorithm.load_from_checkpoint(checkpoint_path, map_location, **kwargs)
