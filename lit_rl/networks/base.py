"""What the networks of every algorithm have in common."""

from collections.abc import Sequence

from gymnasium import spaces
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lit_rl.networks.architecture import Architecture
from lit_rl.networks.encoders import CNN, Grid
from lit_rl.networks.heads import Head, full_precision
from lit_rl.networks.layers import built_in
from lit_rl.networks.memory import RecurrentPolicy
from lit_rl.networks.moments import Moments
from lit_rl.networks.normalizers import ObservationNormalizer
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import InputError
from lit_rl_datamodules.collection.state import on_steps
from lit_rl_datamodules.spaces import Space, Tree


@built_in
class Networks[H: Head](nn.Module):
    """A policy, and the normaliser of what only critics see. Subclasses add the critics."""

    actor_argument = "actor"
    """What a user calls their own whole actor, for errors."""
    _has_own_parts = False

    def __init__(self, space: Space, action_space: Space, head: H, design: Architecture) -> None:
        super().__init__()
        self.critic_keys = list(design.critic_keys)
        self._has_own_parts = bool(design.encoder or design.actor or design.critic)
        actor_space, critic_space = _split(space, self.critic_keys)
        encoder: nn.Module
        if design.actor:  # a user's whole actor has no encoder
            whole = design.make(design.actor, actor_space, head.n_inputs)
            encoder, actor = nn.Identity(), design.checked(self.actor_argument, whole, actor_space, [(head.n_inputs,)])
        else:
            encoder, self.n_features = design.make_encoder(actor_space)
            actor = self.make_actor(actor_space, head.n_inputs, design)
        normalizer = ObservationNormalizer(actor_space, design.normalize_observations)
        kind = RecurrentPolicy if design.cell else Policy
        self.policy: Policy[H] = kind(actor_space, action_space, normalizer, encoder, head.attach(actor), head)
        self.critic_normalizer = ObservationNormalizer(critic_space, design.normalize_observations)

    def make_actor(self, space: Space, n_outputs: int, design: Architecture) -> nn.Module:
        """The built-in layers from the encoder's [B, n_features] to the head's [B, n_outputs]."""
        return design.make_layers("pi", space, self.n_features, n_outputs, gain=0.01)

    def forward(self, observation: Tree) -> Tree:
        """The head's [B, n_inputs] for normalised observations. A subclass may return values too."""
        return full_precision(self.policy.actor(self.policy.encoder(self.visible(observation))))

    def normalize(self, observation: Tree) -> Tree:
        """From raw [B, ...] observations, or a `History` of them, to what these networks are called with."""
        return on_steps(self._normalize, observation)

    def _normalize(self, observation: Tree) -> Tree:
        normalized = self.policy.normalizer(observation)
        return normalized | self.critic_normalizer(observation) if self.critic_keys else normalized

    def standardise_huge(self, first: Tree) -> None:
        """Turn on the normaliser of each Box whose `first` observations are too large for built-in layers to read."""
        normalizers = () if self._has_own_parts else (self.policy.normalizer, self.critic_normalizer)
        # This is a sum because `any` would skip the second normaliser once the first is turned on.
        if sum(normalizer.enable_if_huge(first) for normalizer in normalizers):
            rank_zero_info("Observations reach a million or more, so the arrays that hold these are standardised.")

    def update_normalizers(self, observation: Tree) -> None:
        """Merge raw [B, ...] observations into the running statistics. Every rank must call this together."""
        self.policy.normalizer.update(observation)
        self.critic_normalizer.update(observation)
        for encoder in self._adapting_encoders():
            encoder.update(observation)

    @property
    def keeps_statistics(self) -> bool:
        """Whether `update_normalizers` still has anything to update."""
        return any(isinstance(layer, Moments) for layer in self.modules()) or bool(self._adapting_encoders())

    def _adapting_encoders(self) -> list[Grid | CNN]:
        """The encoders that fit their inputs' scale to the observations."""
        return [part for part in self.modules() if isinstance(part, Grid) or (isinstance(part, CNN) and part.adapts)]

    def visible(self, observation: Tree) -> Tree:
        """What the policy sees of a normalised observation."""
        return on_steps(self._without_critic_keys, observation) if self.critic_keys else observation

    def _without_critic_keys(self, observation: Tree) -> Tree:
        return {key: part for key, part in observation.items() if key not in self.critic_keys}


def _split(space: Space, critic_keys: Sequence[str]) -> tuple[Space, spaces.Dict]:
    """What the actor sees, and what only the critic does."""
    if not critic_keys:
        return space, spaces.Dict()
    if not isinstance(space, spaces.Dict) or not set(critic_keys) < set(space.keys()):
        raise InputError(f"`critic_keys` must be some, but not all, keys of a Dict: {critic_keys} of {space}.")
    own = spaces.Dict([(key, part) for key, part in space.items() if key not in critic_keys])
    return own, spaces.Dict([(key, space[key]) for key in critic_keys])
