"""The policy: a plain module from raw observations to actions."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import flatdim
from torch import Tensor, nn

from lit_rl.networks.heads import Head
from lit_rl.networks.layers import built_in
from lit_rl.networks.normalizers import ObservationNormalizer
from lit_rl_datamodules import InputError
from lit_rl_datamodules.collection.state import State
from lit_rl_datamodules.spaces import Space, Tree, leaves, tensors_of, tree_map
from lit_rl_datamodules.spaces.masks import MASK_KEY, MaskFormat
from lit_rl_datamodules.support.arrays import Array


@built_in
class Policy[H: Head](nn.Module):
    """Normaliser, encoder, actor and action head, in that order.

    Whatever acts with a policy calls `step`. A policy that encodes a part of its observations once an episode overrides
    `split`, `encode` and `outputs`. One that remembers earlier steps overrides `zero_carry` and `recall`.

    Args:
        observation_space: What the policy reads.
        action_space: What it returns.
        normalizer: Raw observations to normalised ones.
        encoder: Normalised observations to features.
        actor: Features to the head's [B, n_inputs].
        head: The action distribution.
    """

    anchor: Tensor
    is_small = True
    """Whether each layer runs once for a row, so that the layers' sizes tell how much work a row is."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        normalizer: ObservationNormalizer,
        encoder: nn.Module,
        actor: nn.Module,
        head: H,
    ) -> None:
        super().__init__()
        self.normalizer, self.encoder, self.actor, self.head = normalizer, encoder, actor, head
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows the device and the dtype
        self.needs_mask = False
        """Whether training used masks, so that illegal actions have meaningless logits."""
        self.use_spaces(observation_space, action_space)

    # Acting

    def step(
        self, observation: Tree, mask: Tensor | None, state: State, noise: Tensor | None
    ) -> tuple[Tree, Tensor, State]:
        """One step of `N` episodes. It is a pure function of its arguments and the weights, so it can be compiled.

        Args:
            observation: [N, ...] Raw observations. The part that `state` holds the encoding of may be left out.
            mask: [N, choices] True where an action is legal.
            state: From `start`, or from the step before.
            noise: [N, ...] From `noise`, or None for the most likely actions.

        Returns:
            The [N, ...] actions, the head's samples that they stand for, and the next step's state. That may not
            share memory with `observation` or `mask`, which the environments overwrite.
        """
        outputs, state = self.recall(observation, mask, state)
        sample = self.head.sample(outputs, mask, noise)
        return self.head.to_env(sample), sample, state

    def recall(self, observation: Tree, mask: Tensor | None, state: State) -> tuple[Tensor, State]:
        """The part of `step` before the head: its [N, n_inputs], and the next step's state."""
        return self.outputs(state.encoding, observation, mask), state

    def forward(self, observation: Tree, action_mask: Tensor | None = None, noise: Tensor | None = None) -> Tree:
        """[B, ...] raw observations to the [B, ...] actions of a first step: the most likely ones, without `noise`."""
        rows = self.leaves[0].of(observation).shape[0]
        mask = self.sized_for(observation).read_mask(observation, action_mask, rows)
        # The normaliser rounds float64 itself, once it has taken the offset away.
        observation = tree_map(lambda part: part if part.dtype is torch.float64 else self.rounded(part), observation)
        return self.step(observation, mask, self.start(observation), noise)[0]

    def outputs(self, encoding: Tree, observation: Tree, mask: Tensor | None) -> Tensor:
        """The head's inputs for [B * R, ...] rows, of which `R` adjacent ones belong to each of `B` encodings."""
        outputs: Tensor = self.actor(self.encoder(self.normalizer(observation)))
        return outputs

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        return self.head.noise((rows,), generator).to(self.anchor)

    def network(self) -> nn.Sequential:
        """Encoder and actor themselves, as one module from normalised observations to the head's inputs."""
        return nn.Sequential(self.encoder, self.actor)

    # State

    def start(self, observation: Tree) -> State:
        """The state of episodes that begin with these observations."""
        rows = self.leaves[0].of(observation).shape[0]
        return State(self.encode(self.split(observation)[0]), self.zero_carry(rows))

    def split(self, observation: Tree) -> tuple[Tree, Tree]:
        """The keys of raw observations that are encoded once for an episode, as a dict, and the rest."""
        return {}, observation

    def encode(self, constant: Tree) -> Tree:
        """`State.encoding`, from the first part that `split` gives."""
        return {}

    def zero_carry(self, rows: int) -> Tree:
        """`State.carry` as an episode begins: [rows, ...] zeros on the policy's device."""
        return ()

    @property
    def is_recurrent(self) -> bool:
        return bool(tensors_of(self.zero_carry(1)))

    # Inputs

    def use_spaces(self, observation_space: Space, action_space: Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.leaves, self.masks = leaves(observation_space), MaskFormat(action_space)
        self.reads_mask = self.masks.is_in(observation_space)

    def serves(self, observation_space: Space, action_space: Space) -> bool:
        """Whether it can act in these spaces, which are of another size than those it was built for."""
        return False

    def acts_in(self, observation_space: Space, action_space: Space) -> bool:
        """Whether these spaces have the shapes of its own, or are others that it `serves`."""
        own, given = (self.observation_space, self.action_space), (observation_space, action_space)
        return [*map(flatdim, own)] == [*map(flatdim, given)] or self.serves(*given)

    def sized_for(self, observation: Any) -> Policy[H]:
        """Itself, or if it `serves` other sizes, a view of it whose spaces have those of this observation."""
        return self

    def rounded(self, observation: Tree) -> Tree:
        """Raw observations with their floats in the model's precision."""
        dtype = self.anchor.dtype
        return tree_map(lambda part: part.to(dtype) if part.is_floating_point() else part, observation)

    def read_mask(self, observation: Any, action_mask: Any, rows: int, in_numpy: bool = False) -> Array | None:
        """The [rows, choices] mask that `step` takes, from one in any form, or else from the observation."""
        if action_mask is None and self.reads_mask:
            action_mask = observation[MASK_KEY]
        if action_mask is None:
            if self.needs_mask:
                raise InputError("This policy was trained with action masks. Pass `action_mask`.")
            return None
        if not self.masks.width:
            raise InputError(f"`action_mask` needs discrete actions, not {self.action_space}.")
        shape = rows, self.masks.width
        mask = np.empty(shape, bool) if in_numpy else self.anchor.new_empty(shape, dtype=torch.bool)
        self.masks.write(action_mask, mask)
        return mask
