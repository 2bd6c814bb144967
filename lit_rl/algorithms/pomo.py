"""Policy Optimization with Multiple Optima (Kwon et al. 2020, arXiv:2010.16011)."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_rl.core.algorithm import Algorithm, Budget
from lit_rl.core.arguments import Code, factory, optional_factory
from lit_rl.core.hooks import inside_fit
from lit_rl.core.schedules import ScheduleLike
from lit_rl.engine import Clip, Stats, Update, shared
from lit_rl.engine.compile.compiler import CompileChoice, Compiler
from lit_rl.engine.optimizers import make_optimizer
from lit_rl.internals import versions
from lit_rl.networks import unused
from lit_rl.networks.architecture import Architecture, NetArch, Networks
from lit_rl.networks.heads import Density, make_head
from lit_rl.networks.modes import update_batch_norm
from lit_rl.networks.policy import Policy
from lit_rl.networks.sets.attention import Sizes
from lit_rl.networks.sets.choice import set_networks
from lit_rl.networks.sets.pointer_policy import AnySizePolicy
from lit_rl_datamodules import Collector, Decisions, GroupDataset, Groups, checks
from lit_rl_datamodules.checks import Count
from lit_rl_datamodules.collection.groups import SAMPLED_SIZE
from lit_rl_datamodules.spaces import Space, Tree, tree_map
from lit_rl_datamodules.support.memory import check_fits

MAX_GROUP, MAX_BATCH = 10_000, 1_000_000
EPISODE_BYTES, CHOICE_BYTES = 200, 64
"""A batch takes at least so much for each episode, and for each choice in one of its masks."""
CHUNK_PAIRS = 2**20
"""The pairs of nodes that are encoded at once, by default."""
PIECE_OUTPUTS, PIECE_ROWS = 2**17, range(32, 129, 32)
"""About how many logits are differentiated at once on a CPU, and how many decisions of each instance that may be."""
GPU_PIECE_FACTOR = 8
UPDATES_PER_BATCH = 10
"""For `compile="auto"`: compiling a batch's steps and its update saves about as much as on this many small updates."""


class POMO(Algorithm):
    """REINFORCE against the mean return of a group of episodes of one instance.

    A schedule is a number, a description such as `{kind: cosine, start: 1e-3, end: 0}`, or a function of the
    share of the run that remains. `total_instances` counts all ranks, and a size that you set is per rank.

    Args:
        total_instances: Instances to train on, rounded up to whole batches.
        learning_rate: The optimiser's rate. A schedule.
        batch_size: Instances in an update. By default 64 over all ranks.
        group_size: Episodes of each instance. By default one for each legal first action with distinct starts,
            and otherwise 8.
        starts: Whether a group's episodes start with distinct actions or are sampled throughout. With "auto", they
            are distinct where a tensor task says that any start can be the best.
        chunk_size: Instances whose gradient is computed at once, which bounds memory and leaves the update the same.
            By default it follows their size.
        normalize_advantage: Divide each group's advantages by their deviation.
        ent_coef: The weight of the bonus for an episode's summed entropy. A schedule.
        max_grad_norm: The limit on the gradient's norm. None turns clipping off.
        attention: Sizes of the pointer network, which is the default for observations with its keys: `width` (64),
            `layers` (3), `heads` (4), `hidden` (128), `decoder_hidden` (0), `state_layers` ([]) and `clip` (10).
        normalize_observations: For other networks, standardise Box observations by running statistics.
        net_arch: Hidden widths of an MLP policy. By default [64, 64], and none after an image's CNN.
        activation_fn: Its activation: a class, or its name in `torch.nn`.
        log_std_init: The first log-deviation of Box actions, in units of half their range.
        encoder: Your own encoder, made by `encoder(observation_space)`. It returns [B, features].
        encoder_kwargs: Further keywords for `encoder`.
        actor: Your own whole actor, made by `actor(observation_space, n_outputs)`. It returns
            [B, n_outputs] logits or means.
        actor_kwargs: Further keywords for `actor`.
        optimizer: An optimiser class, or its name in `torch.optim`.
        optimizer_kwargs: Its keywords.
        compile: Compile the update, and a tensor task's steps. "auto" does so for runs long enough to gain by it.
        num_threads: PyTorch's threads during the run. By default one for small networks.
    """

    batch_size: int
    training_arguments = ("learning_rate", "ent_coef", "optimizer", "optimizer_kwargs")
    fixed_arguments = ("attention", "net_arch", "activation_fn", "normalize_observations")
    initial_arguments = ("log_std_init",)
    transient = (*Algorithm.transient, "_encode", "_encoded")

    def __init__(
        self,
        *,
        total_instances: Count = 100_000,
        learning_rate: ScheduleLike = 1e-3,
        batch_size: Count | None = None,
        group_size: Count | None = None,
        starts: Literal["auto", "distinct", "sampled"] = "auto",
        chunk_size: Count | None = None,
        normalize_advantage: bool = False,
        ent_coef: ScheduleLike = 0.0,
        max_grad_norm: float | None = 1.0,
        attention: dict[str, Any] | None = None,
        normalize_observations: bool = True,
        net_arch: NetArch | None = None,
        activation_fn: Code = "Tanh",
        log_std_init: float = 0.0,
        encoder: Code | None = None,
        encoder_kwargs: dict[str, Any] | None = None,
        actor: Code | None = None,
        actor_kwargs: dict[str, Any] | None = None,
        optimizer: Code = "Adam",
        optimizer_kwargs: dict[str, Any] | None = None,
        compile: CompileChoice = "auto",
        num_threads: Count | None = None,
    ) -> None:
        super().__init__(compile=compile, num_threads=num_threads)
        self.total_instances = self.setting("total_instances", total_instances, checks.count, during_fit=False)
        self.instances = 0
        """Instances so far, over all ranks."""
        setting, between_runs = self.setting, partial(self.setting, during_fit=False)
        self.size_setting("batch_size", batch_size, default=64, high=MAX_BATCH)
        self.default_num_envs = self.batch_size
        self.group_size: int | None = between_runs(
            "group_size", group_size, checks.optional_count, low=2, high=MAX_GROUP
        )
        self.starts = checks.choice("starts", starts, "auto", "distinct", "sampled")
        self.chunk_size = setting("chunk_size", chunk_size, checks.optional_count)
        self.max_grad_norm: float | None = between_runs("max_grad_norm", max_grad_norm, checks.limit)
        self.log_std_init = checks.number("log_std_init", log_std_init, -20, 20)
        self.normalize_advantage = setting("normalize_advantage", normalize_advantage, checks.flag)
        self.attention = copy.deepcopy(attention)
        Sizes.of(attention)
        self.add_schedule("learning_rate", learning_rate)
        self.add_schedule("ent_coef", ent_coef)
        self.optimizer_factory = factory("optimizer", optimizer, optimizer_kwargs)
        self.architecture = Architecture(
            copy.deepcopy(net_arch),
            factory("activation_fn", activation_fn),
            ortho_init=True,
            normalize_observations=normalize_observations,
            encoder=optional_factory("encoder", encoder, encoder_kwargs),
            actor=optional_factory("actor", actor, actor_kwargs),
            parts=("pi",),
        )
        self.refuse_unused(unused.beside_own_networks(self.architecture, {"pi": "actor"}))

    # The algorithm

    @inside_fit
    def learn(self, groups: Groups) -> None:
        advantage = self.advantage(groups.total_reward)
        (update,) = self.updates
        self.report.means([update.in_chunks(self._chunks(groups, advantage))])
        self.instances += len(advantage) * self.trainer.world_size
        self.finish_cycle(groups, advantage)

    def advantage(self, total_reward: Tensor) -> Tensor:
        """[B, G] returns less their group's mean, the shared baseline of equation 4."""
        advantage = total_reward - total_reward.mean(1, keepdim=True)
        return advantage / (advantage.std(1, keepdim=True) + 1e-4) if self.normalize_advantage else advantage

    def loss(self, memory: Tree, decisions: Decisions, advantage: Tensor) -> tuple[Tensor, Stats]:
        """Its gradient is the negative of equation 3. An episode's log-probability is the sum over its steps."""
        policy = self.policy
        observation, mask, sample, _, real = tree_map(lambda part: part.flatten(0, 1), decisions)
        log_prob, entropy = policy.head.evaluate(policy.outputs(memory, observation, mask), mask, sample)
        weight = advantage.gather(1, decisions.episode).flatten()
        policy_loss = -torch.where(real, weight * log_prob, 0.0).sum() / advantage.numel()
        entropy = torch.where(real, entropy, 0.0).sum() / advantage.numel()
        loss = policy_loss - self.scheduled["ent_coef"] * entropy
        return loss, {"loss": loss, "policy_loss": policy_loss, "entropy": entropy}

    def finish_cycle(self, groups: Groups, advantage: Tensor) -> None:
        """Update the running statistics, which stood still so that the policy that acted has learned, and report."""
        if not isinstance(self.policy, AnySizePolicy):
            observation = tree_map(itemgetter(groups.decisions.real), groups.decisions.observation)
            self.networks.update_normalizers(observation)
            update_batch_norm(self.policy.network(), map(self.networks.normalize, [observation]))
        self.report.means([{"best_return": groups.total_reward.amax(1).mean()}])
        self.report.spreads(advantages=advantage, returns=groups.total_reward)

    # Its parts

    def build(self, observation_space: Space, action_space: Space) -> None:
        head = make_head(action_space, log_std_init=self.log_std_init)
        for_sets = set_networks(observation_space, action_space, self.attention, self.architecture, critic=False)
        self.networks: Networks[Density] = for_sets or Networks(
            observation_space, action_space, head, self.architecture
        )
        self.refuse_unused(unused.in_these_spaces(self.architecture, self.policy, observation_space))

    def reinitialise(self, name: str) -> None:
        if name == "log_std_init":
            self.policy.head.get_parameter("log_std").data.fill_(self.log_std_init)
        else:
            super().reinitialise(name)

    @property
    def policy(self) -> Policy[Density]:
        return self.networks.policy

    @property
    def budget(self) -> Budget:
        return Budget("total_instances", "instances", self.instances, self.total_instances)

    def share_sizes(self, world_size: int) -> None:
        self.share_size("batch_size", world_size)
        self.default_num_envs = self.batch_size

    def dataset(self, collector: Collector) -> GroupDataset:
        episode = EPISODE_BYTES + CHOICE_BYTES * collector.envs.masks.width
        size = self.batch_size * (self.group_size or SAMPLED_SIZE) * episode
        check_fits(size, "A batch of groups", "Lower `batch_size` or `group_size`", self.device)
        length = self.task.cycles_per_epoch(self.total_instances, self.batch_size * self.trainer.world_size)
        distinct = None if self.starts == "auto" else self.starts == "distinct"
        sizes = self.batch_size, self.group_size
        return GroupDataset(
            collector, self.policy, self.generator, *sizes, distinct, length, self.compiled_method, self._encode_to_act
        )

    def planned_updates(self) -> float:
        return UPDATES_PER_BATCH * self.total_instances / (self.batch_size * self.trainer.world_size)

    def configure_optimizers(self) -> Optimizer:
        groups = [("learning_rate", list(self.parameters()))]
        return make_optimizer(self.optimizer_factory, groups, self.schedules["learning_rate"](1.0))

    def configure_updates(self, compiler: Compiler) -> Sequence[Update]:
        optimizer: Any = self.optimizers()
        self._encode = compiler.wrap(self._memory, differentiable=True)
        self._encoded: tuple[Any, Tree] | None = None
        """The state of the weights at the latest collection, and what they encoded, with its history."""
        return [
            Update(self, self.loss, optimizer, [Clip("grad_norm", [*self.parameters()], self.max_grad_norm)], compiler)
        ]

    def _memory(self, constant: Tree) -> Tree:
        return self.policy.encode(constant)

    def _encode_to_act(self, constant: Tree) -> Tree:
        """If the batch is one chunk, and no autocast applies to it, the update reuses this encoding."""
        if not constant or self._chunk_size(constant) < self.batch_size or "mixed" in str(self.trainer.precision):
            return self.policy.encode(constant)
        with torch.enable_grad(), self._compiler.cycle():
            self._encoded = versions(self), self._encode(constant)
        return tree_map(Tensor.detach, self._encoded[1])

    def _chunks(self, groups: Groups, advantage: Tensor) -> Iterator[tuple[float, Sequence[Any]]]:
        """Shares of the batch, and their inputs to `loss`. A chunk is encoded at once, and decoded in pieces."""
        (state, kept), self._encoded = self._encoded or (None, None), None
        size = min(self._chunk_size(groups.constant), self.batch_size)
        for first in range(0, self.batch_size, size):
            rows, share = slice(first, first + size), min(size, self.batch_size - first) / self.batch_size
            constant, decisions = tree_map(itemgetter(rows), (groups.constant, groups.decisions))
            # Pieces of one shape need one graph, however long the episodes are.
            pieces = decisions.pieces(self._piece_rows(decisions), padded=self._compiler.active)
            if self.updates[0].watches_backward:  # a hook expects whole backward passes
                yield from ((share, (self._memory(constant), piece, advantage[rows])) for piece in pieces)
                continue
            with shared(kept if state == versions(self) else constant and self._encode(constant)) as memory:
                yield from ((share, (memory, piece, advantage[rows])) for piece in pieces)

    def _chunk_size(self, constant: Tree) -> int:
        return self.chunk_size or max(1, CHUNK_PAIRS // (constant["nodes"].shape[1] ** 2 if constant else 1))

    def _piece_rows(self, decisions: Decisions) -> int:
        width = self.policy.head.n_inputs if decisions.mask is None else decisions.mask.shape[-1]
        fitting = [rows for rows in PIECE_ROWS if len(decisions.real) * rows * width <= PIECE_OUTPUTS]
        return max(fitting, default=PIECE_ROWS[0]) * (1 if self.device.type == "cpu" else GPU_PIECE_FACTOR)

    def get_extra_state(self) -> dict[str, Any]:
        state = super().get_extra_state()
        return state and state | {"instances": self.instances}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        super().set_extra_state(state)
        self.instances = state["instances"]

    def rewind(self) -> None:
        super().rewind()
        self.instances = 0
