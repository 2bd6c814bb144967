"""Synchronous Advantage Actor-Critic (Mnih et al. 2016, arXiv:1602.01783, algorithm S3)."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import islice
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from lit_rl.core.algorithm import Algorithm, inside_fit
from lit_rl.core.arguments import Kind, Size, argument, takes_arguments
from lit_rl.core.shared_arguments import Keywords
from lit_rl.engine import Stats, Update
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.networks.layers import built_in
from lit_rl.on_policy import OnPolicy, Segment
from lit_rl_datamodules import Collector, checks
from lit_rl_datamodules.collection.datasets import RolloutSeries, SeriesDataset
from lit_rl_datamodules.collection.state import steps_of, with_length
from lit_rl_datamodules.spaces import tree_map

CYCLE_STEPS, CYCLE_BYTES = 2048, 2**25
"""A cycle has as many rollouts as stay within these steps and these bytes of observations."""


@built_in
@takes_arguments
class A2C(OnPolicy):
    """Advantage Actor-Critic. It makes one update for each short rollout, and a Lightning batch has many of these."""

    adam_defaults: ClassVar[dict[str, Any]] = {"betas": (0.0, 0.99), "eps": 1e-5}
    transient = (*Algorithm.transient, "_series")

    n_steps: Size = argument(default=5, check=checks.count, high=1e8, kind=Kind.BETWEEN_RUNS)
    """Steps of each environment in a rollout."""
    sequence_length: Size = argument(default=1, init=False)  # a rollout is learned from as a whole
    gae_lambda: float = argument(default=1.0)
    normalize_advantage: bool = argument(default=False)
    optimizer_kwargs: Keywords = argument(default=None)
    """Its keywords. Unless given, Adam's `betas` are (0, 0.99) and its `eps` 1e-5, which makes it RMSprop."""

    @inside_fit
    def learn(self, series: RolloutSeries) -> None:
        history, raw = [], []
        left = math.ceil((self.total_timesteps - self.env_steps) / self._rollout_steps)
        with closing(series.__iter__()) as rollouts:
            for rollout in islice(rollouts, max(1, left)):
                history.append(self.updates[0](segment := self.segment(rollout)))
                raw.append(tree_map(itemgetter(slice(rollout.reward.numel())), segment.observation))
        self.report.means(history)
        if self.reward_normalizer is not None:
            self.reward_normalizer.update(series.reward, series.done, series.valid, self.gamma)
        rows = with_length(tree_map(lambda *parts: torch.cat(parts), *raw), 1)
        valid = None if series.valid is None else series.valid.flatten()
        self.update_statistics(steps_of(rows), self.networks.normalize(rows), valid, series.reward.numel() // len(raw))

    def loss(self, segment: Segment) -> tuple[Tensor, Stats]:
        """One pass through the networks gives both the advantages and the gradient."""
        seen = self.networks.normalize(segment.observation)
        outputs, value = self.networks(seen)
        batch, entropy = self.samples(segment, seen, outputs, value)
        actor_loss, entropy = -batch.mean(self.advantage(batch) * batch.log_prob), batch.mean(entropy)
        critic_loss = batch.mean(self.value_error(value[: len(batch.target)], batch.target, reduction="none"))
        loss = actor_loss + self.vf_coef * critic_loss - self.scheduled["ent_coef"] * entropy
        loss = self.penalised(loss, outputs[: len(batch.target)], batch)
        return loss, {"loss": loss, "policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}

    # Its parts

    def envs_wanted(self) -> int:
        return max(1, self.default_num_envs // self.trainer.world_size)

    def dataset(self, collector: Collector) -> SeriesDataset:
        envs, n_steps = collector.envs, self.n_steps
        self._rollout_steps = envs.num_envs * n_steps * self.trainer.world_size
        steps = min(CYCLE_STEPS // envs.num_envs, CYCLE_BYTES // sum(field.nbytes for field in envs.seen))
        most = min(steps // n_steps, self.total_timesteps // (20 * self._rollout_steps))  # for logs and schedules
        self._series = SeriesDataset(self.rollouts(collector, n_steps, self.noise_steps(n_steps)), envs, max(1, most))
        return self._series

    def planned_updates(self) -> float:
        return self.total_timesteps / self._rollout_steps

    def configure_updates(self, compiler: Compiler) -> Sequence[Update]:
        return [self.update_for(self.loss, compiler)]

    def run_state_dict(self) -> dict[str, Any]:
        return super().run_state_dict() | {"rollouts": self._series.collected}

    def load_run_state(self, state: Mapping[str, Any], continues: bool) -> None:
        super().load_run_state(state, continues)
        self._series.collected = state["rollouts"]
