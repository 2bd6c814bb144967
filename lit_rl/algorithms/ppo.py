"""Proximal Policy Optimization (Schulman et al. 2017, arXiv:1707.06347)."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lit_rl.core import limits
from lit_rl.core.algorithm import Algorithm, inside_fit
from lit_rl.core.arguments import Kind, SharedSize, Size, argument, takes_arguments
from lit_rl.core.schedules import ScheduleLike
from lit_rl.engine import Stats, Update
from lit_rl.engine.compile.compiler import Compiler
from lit_rl.networks.layers import built_in, count_units
from lit_rl.on_policy.base import OnPolicy, select, select_sequences
from lit_rl.on_policy.samples import Samples
from lit_rl_datamodules import Collector, Rollout, checks
from lit_rl_datamodules.collection.minibatches import Minibatches, SequenceMinibatches
from lit_rl_datamodules.collection.state import with_length
from lit_rl_datamodules.spaces import Tree, in_chunks, tensors_of, tree_map

MAX_BATCH = 10**9
MIN_SHARED_STEPS = 32
"""Ranks that share the default rollout keep this many steps of each environment, over which advantages add up."""
COMPILED_OUTPUTS = 2**20
"""From this many outputs of layers, the one pass over a rollout gains more by compiling than that takes."""


@built_in
@takes_arguments
class PPO(OnPolicy):
    """Proximal Policy Optimization with a clipped objective.

    A schedule is a number, a description such as `{kind: linear, start: 3e-4, end: 0}`, or a function of the
    share of the run that remains. `total_timesteps` counts all ranks, and a size that you set is per rank. While
    `batch_size` is left to its default, the ranks share the default sizes, and make the updates of one device.
    """

    transient = (*Algorithm.transient, "_assess")

    learning_rate: ScheduleLike = argument(default={"kind": "linear", "start": 2e-3}, former=1e-3)
    n_steps: SharedSize = argument(
        default=None, size=256, check=checks.optional_count, high=1e8, kind=Kind.BETWEEN_RUNS
    )
    """Steps of each environment in a rollout. By default 256."""
    batch_size: SharedSize = argument(
        default=None, size=256, check=checks.optional_count, high=MAX_BATCH, kind=Kind.LIVE
    )
    """Steps in a minibatch. By default 256 over all ranks."""
    n_epochs: Size = argument(default=10, check=checks.count, high=10_000, kind=Kind.LIVE)
    """Passes over each rollout."""
    clip_range: ScheduleLike = argument(default=0.2, kind=Kind.SCHEDULE)
    """How far the probability ratio may move from 1. A schedule."""
    clip_range_vf: ScheduleLike | None = argument(default=None, kind=Kind.SCHEDULE)
    """How far a value may move from its old estimate, in normalised reward. A schedule."""
    target_kl: float | None = argument(default=None, check=checks.limit, kind=Kind.LIVE)
    """Stop a rollout's updates when a minibatch's KL divergence exceeds 1.5 times this."""

    def use_arguments(self) -> None:
        super().use_arguments()
        if self.normalize_advantage:  # a single advantage cannot be standardised
            self.setting("batch_size", self.batch_size, checks.optional_count, low=2, high=MAX_BATCH)

    # The algorithm

    @inside_fit
    def learn(self, rollout: Rollout) -> None:
        samples = self.estimate(rollout)
        (update,), history = self.updates, []
        for rows in self.minibatches():
            stats = update(samples, rows, unless=None if self.target_kl is None else self.moved_too_far)
            if not stats:
                break
            history.append(stats)
        self.report.means(history)
        self.finish_cycle(rollout, samples)

    @torch.no_grad()
    def estimate(self, rollout: Rollout) -> Samples:
        """Old log-probabilities, values and advantages, from one pass over the whole rollout."""
        if self.reward_normalizer is not None:
            self.reward_normalizer.update(rollout.reward, rollout.done, rollout.valid, self.gamma)
        segment = self.segment(rollout)
        seen = with_length(self.networks.normalize(segment.observation), 1)
        return self.samples(segment, seen, *in_chunks(self._assess, seen))[0]

    def minibatches(self) -> Iterator[Tensor]:
        """The row numbers of each minibatch of each epoch."""
        for _ in range(self.n_epochs):
            yield from self._sampler.shuffled(self.batch_size, self._sharing_ranks(), self.generator, self.device)

    def loss(self, batch: Samples) -> tuple[Tensor, Stats]:
        """The negative of equation 9, and what to log."""
        outputs, value = self.networks(batch.observation)
        log_prob, entropy = self.policy.head.evaluate(outputs, batch.mask, batch.action)
        log_ratio = batch.real(log_prob - batch.log_prob)  # where a row only fills a place, the ratio could overflow
        ratio = log_ratio.exp()
        actor_loss, critic_loss = self.actor_loss(ratio, batch), self.critic_loss(value, batch)
        entropy = batch.mean(entropy)
        loss = actor_loss + self.vf_coef * critic_loss - self.scheduled["ent_coef"] * entropy
        loss = self.penalised(loss, outputs, batch)
        change = ratio.detach() - 1
        return loss, {
            "loss": loss,
            "policy_loss": actor_loss,
            "value_loss": critic_loss,
            "entropy": entropy,
            "approx_kl": batch.mean(change - log_ratio.detach()),
            "clip_fraction": batch.mean((change.abs() > self.scheduled["clip_range"]).to(change.dtype)),
        }

    def actor_loss(self, ratio: Tensor, batch: Samples) -> Tensor:
        """The negative of equation 7, for [B] ratios of new to old probability."""
        advantage, clip = self.advantage(batch), self.scheduled["clip_range"]
        return -batch.mean(torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage))

    def critic_loss(self, value: Tensor, batch: Samples) -> Tensor:
        """The error of [B] values. Clipping takes the worse of two errors, as equation 7 does."""
        error = self.value_error(value, batch.target, reduction="none")
        if (clip := self.scheduled.get("clip_range_vf")) is not None:
            clipped = batch.value + (value - batch.value).clamp(-clip, clip)
            error = torch.maximum(error, self.value_error(clipped, batch.target, reduction="none"))
        return batch.mean(error)

    def moved_too_far(self, stats: Stats) -> Tensor:
        return stats["approx_kl"] > 1.5 * (self.target_kl or math.inf)

    def finish_cycle(self, rollout: Rollout, samples: Samples) -> None:
        """Update the running statistics, which stood still so that the first ratio was 1, and report."""
        steps, valid = len(rollout.reward), samples.valid

        def real(rows: Tensor) -> Tensor:
            return rows if valid is None else rows[valid]

        raw = tree_map(lambda part: part[:steps].flatten(0, 1), rollout.observation)
        self.update_statistics(raw, samples.observation, valid, self.batch_size)
        unexplained = samples.variance(samples.advantage) / samples.variance(samples.target)
        self.report.means([{"explained_variance": 1 - unexplained}])
        actions = tensors_of(self.policy.head.to_env(real(samples.action)))
        self.report.spreads(
            values=real(samples.value),
            advantages=real(samples.advantage),
            returns=real(samples.target),
            actions=torch.cat([part.flatten() for part in actions]),
        )

    # Its parts

    def _sharing_ranks(self) -> int:
        """How many ranks share the default sizes. None do once a `batch_size` is given or assigned."""
        return self.trainer.world_size if "batch_size" in self.default_sizes else 1

    def envs_wanted(self) -> int:
        return max(1, self.default_num_envs // self._sharing_ranks())

    def dataset(self, collector: Collector) -> Iterable[Rollout]:
        num_envs, ranks = collector.envs.num_envs, self._sharing_ranks()
        left_open = getattr(self.data_source, "num_envs", None) is None and collector.envs.copies == self.envs_wanted()
        envs_alone = self.default_num_envs * collector.envs.seats if left_open else num_envs
        # Where the ranks have more environments between them than one would have alone, each takes fewer steps.
        self.share_size("n_steps", max(1, num_envs * ranks / envs_alone), MIN_SHARED_STEPS)
        steps_alone = self.default_sizes.get("n_steps", self.n_steps)
        if self.recurrent and self.sequence_length > self.n_steps:
            self.refuse_unused({"sequence_length": f"beyond `n_steps`, which is {self.n_steps}"})
        sizes = num_envs * self.n_steps, envs_alone * steps_alone
        self._sampler = (
            SequenceMinibatches(*sizes, num_envs, self.sequence_length) if self.recurrent else Minibatches(*sizes)
        )
        limits.check_minibatch(self._sampler.size // self._sampler.per_pass(self.batch_size, ranks), self, self.device)
        return self.rollouts(collector, self.n_steps, self.noise_steps(self.n_steps))

    def planned_updates(self) -> float:
        cycles = self.total_timesteps / (self._sampler.size * self.trainer.world_size)
        return cycles * self.n_epochs * self._sampler.per_pass(self.batch_size, self._sharing_ranks())

    def configure_updates(self, compiler: Compiler) -> Sequence[Update]:
        is_large = self._sampler.size * count_units(self) >= COMPILED_OUTPUTS or not self.policy.is_small
        self._assess = compiler.wrap(self._outputs) if is_large else self._outputs
        return [self.update_for(self._loss_of_rows, compiler)]

    def _outputs(self, observation: Tree) -> Tree:
        return self.networks(observation)

    def _loss_of_rows(self, samples: Samples, rows: Tensor) -> tuple[Tensor, Stats]:
        """The rows are selected inside the update, where that is compiled."""
        return self.loss(select(samples, rows) if rows.ndim == 1 else select_sequences(samples, rows))
