"""From an algorithm's arguments to the parts of its networks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lit_rl.networks.encoders import CNN, Grid, default_encoder, example, is_grid, is_image
from lit_rl.networks.heads import Head
from lit_rl.networks.layers import BYTES_PER_WEIGHT, MLP, Activation, PreciseLinear
from lit_rl.networks.moments import Moments
from lit_rl.networks.normalizers import ObservationNormalizer
from lit_rl.networks.ownership import Maker
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.spaces import Space, Tree, leaves
from lit_rl_datamodules.support.memory import check_fits

NetArch = list[int] | dict[str, list[int]]
type NetworkFactory = Callable[..., nn.Module]

MAX_WIDTH, MAX_LAYERS = 65_536, 1000


@dataclass
class Architecture:
    """How to build networks. The first fields are documented as arguments of the algorithms."""

    net_arch: NetArch | None
    activation: Activation
    share_encoder: bool = False
    ortho_init: bool = False
    normalize_observations: bool = False
    critic_keys: Sequence[str] = ()
    encoder: NetworkFactory | None = None
    actor: NetworkFactory | None = None
    critic: NetworkFactory | None = None
    layer_norm: bool = False
    parts: Sequence[str] = ("shared", "pi", "vf")
    """The keys that `net_arch` may have."""
    default: Sequence[int] = (64, 64)
    default_for_images: Sequence[int] = ()
    grids: bool = True
    """Whether the built-in encoder flattens small grids. Weights that were saved before it did so have a CNN."""

    def __post_init__(self) -> None:
        self.make = Maker()
        """Every call of a user's factory goes through this."""
        # The encoder can be shared only by two built-in networks that read the same observation.
        self.share_encoder = self.share_encoder and not (self.critic_keys or self.actor or self.critic)
        for part in self.parts:
            self.hidden(part, None)
        if self.hidden("shared", None) and not self.share_encoder:
            raise InputError(
                "`net_arch` has shared layers, which need `share_encoder` and no `critic_keys`, `actor` or `critic`."
            )
        if self.encoder and self.actor and self.critic:
            raise InputError("`encoder` would go unused, because `actor` and `critic` are whole networks.")

    def hidden(self, part: str, space: Space | None) -> list[int]:
        """The widths of one part's hidden layers."""
        given = self.net_arch
        if given is None:
            has_cnn = space is not None and is_image(space) and not (self.grids and self.meets_grid(space))
            given = list(self.default_for_images if has_cnn else self.default)
        layers = given if isinstance(given, Mapping) else {key: given for key in self.parts if key != "shared"}
        for key, widths in layers.items():
            checks.choice("a key of net_arch", key, *self.parts)
            if not isinstance(widths, list | tuple):
                raise InputError(f"`net_arch` must list layer widths, not {widths!r}.")
        checks.count("the number of layers in net_arch", len(layers.get(part, [])), 0, MAX_LAYERS)
        hidden = [checks.count("net_arch", width, high=MAX_WIDTH) for width in layers.get(part, [])]
        weights = sum(inputs * outputs for inputs, outputs in pairwise(hidden))
        check_fits(BYTES_PER_WEIGHT * weights, "The hidden layers", "Lower the widths in `net_arch`")
        return hidden

    def meets_grid(self, space: Space) -> bool:
        """Whether `grids` decides anything for these observations."""
        return not self.encoder and any(is_grid(leaf.space) for leaf in leaves(space))

    def make_encoder(self, space: Space) -> tuple[nn.Module, int]:
        """An encoder and the number of its features."""
        encoder = (
            self.make(self.encoder, space) if self.encoder else default_encoder(space, self.ortho_init, self.grids)
        )
        shape = self._output_shape("encoder", encoder, space)
        if len(shape) != 1:
            raise InputError(f"`encoder` must return [batch, features], not [batch, *{shape}].")
        if hidden := self.hidden("shared", space):
            layers = MLP(shape[0], hidden, partial(self.make, self.activation), None, 1.0 if self.ortho_init else None)
            return nn.Sequential(encoder, layers), hidden[-1]
        return encoder, shape[0]

    def make_layers(self, part: str, space: Space, n_features: int, n_outputs: int, gain: float = 1.0) -> MLP:
        gain_if_orthogonal = gain if self.ortho_init else None
        values: dict[str, Any] = {"layer_norm": self.layer_norm, "output_layer": PreciseLinear} if part == "qf" else {}
        activation = partial(self.make, self.activation)
        return MLP(n_features, self.hidden(part, space), activation, n_outputs, gain_if_orthogonal, **values)

    def make_actor(self, space: Space, n_outputs: int) -> tuple[nn.Module, int, nn.Module]:
        """An encoder, the number of its features and the layers after it. A user's whole actor has no encoder."""
        if self.actor:
            whole = self.make(self.actor, space, n_outputs)
            return nn.Identity(), 0, self.checked("actor", whole, space, [(n_outputs,)])
        encoder, n_features = self.make_encoder(space)
        return encoder, n_features, self.make_layers("pi", space, n_features, n_outputs, gain=0.01)

    def checked(
        self, name: str, network: nn.Module, space: Space, shapes: Sequence[tuple[int, ...]], *inputs: Tensor
    ) -> nn.Module:
        """A user's whole network, if one row of its output has one of these shapes. `inputs` have two rows."""
        if (shape := self._output_shape(name, network, space, *inputs)) not in shapes:
            raise InputError(f"`{name}` must return shape {shapes[0]} for each observation, not {shape}.")
        return network

    def _output_shape(self, name: str, network: Any, space: Space, *inputs: Tensor) -> tuple[int, ...]:
        if not isinstance(network, nn.Module):
            raise InputError(f"`{name}` must make a torch.nn.Module, not {type(network).__name__}.")
        normalizer = ObservationNormalizer(space, self.normalize_observations)
        with torch.no_grad():
            output = network.eval()(normalizer(example(space, 2, torch.get_default_dtype())), *inputs)
        if not isinstance(output, Tensor):
            raise InputError(f"`{name}` must return a tensor, not {type(output).__name__}.")
        if unused := [key for key, parameter in network.named_parameters() if is_lazy(parameter)]:
            raise InputError(f"`{name}` never calls its lazy {unused[0]} in evaluation mode. Give that layer a size.")
        return tuple(output.shape[1:])


class Networks[H: Head](nn.Module):
    """A policy, and the normaliser of what only critics see. Subclasses add the critics."""

    _has_own_parts = False

    def __init__(self, space: Space, action_space: Space, head: H, design: Architecture) -> None:
        super().__init__()
        self.critic_keys = list(design.critic_keys)
        self._has_own_parts = bool(design.encoder or design.actor or design.critic)
        own_space, secret_space = _split(space, self.critic_keys)
        normalizer = ObservationNormalizer(own_space, design.normalize_observations)
        self.policy = Policy(own_space, action_space, normalizer, *self.make_actor(own_space, head, design), head)
        self.critic_normalizer = ObservationNormalizer(secret_space, design.normalize_observations)

    def make_actor(self, space: Space, head: H, design: Architecture) -> tuple[nn.Module, nn.Module]:
        """The policy's encoder and the layers after it."""
        encoder, self.n_features, actor = design.make_actor(space, head.n_inputs)
        return encoder, actor

    def normalize(self, observation: Tree) -> Tree:
        normalized = self.policy.normalizer(observation)
        return normalized | self.critic_normalizer(observation) if self.critic_keys else normalized

    def standardise_huge(self, first: Tree) -> None:
        """Turn on the normaliser of each Box whose `first` observations are too large for built-in layers to read."""
        normalizers = () if self._has_own_parts else (self.policy.normalizer, self.critic_normalizer)
        if sum(normalizer.enable_if_huge(first) for normalizer in normalizers):
            rank_zero_info("Observations reach a million or more, so the arrays that hold these are standardised.")

    def update_normalizers(self, observation: Tree) -> None:
        self.policy.normalizer.update(observation)
        self.critic_normalizer.update(observation)
        for encoder in self._adapting_encoders():
            encoder.update(observation)

    @property
    def keeps_statistics(self) -> bool:
        """Whether `update_normalizers` still has anything to update."""
        return any(isinstance(layer, Moments) for layer in self.modules()) or bool(self._adapting_encoders())

    def _adapting_encoders(self) -> list[Grid | CNN]:
        return [part for part in self.modules() if isinstance(part, Grid) or (isinstance(part, CNN) and part.adapts)]

    def visible(self, observation: Tree) -> Tree:
        """What the policy sees of a normalised observation."""
        if not self.critic_keys:
            return observation
        return {key: part for key, part in observation.items() if key not in self.critic_keys}


def _split(space: Space, critic_keys: Sequence[str]) -> tuple[Space, spaces.Dict]:
    """What the actor sees, and what only the critic does."""
    if not critic_keys:
        return space, spaces.Dict()
    if not isinstance(space, spaces.Dict) or not set(critic_keys) < set(space.keys()):
        raise InputError(f"`critic_keys` must be some, but not all, keys of a Dict: {critic_keys} of {space}.")
    own = spaces.Dict([(key, part) for key, part in space.items() if key not in critic_keys])
    return own, spaces.Dict([(key, space[key]) for key in critic_keys])
