"""From an algorithm's arguments to the parts of its networks."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lit_rl.networks.blocks import EXPANSION, Activation, Blocks, plain_blocks, residual_blocks
from lit_rl.networks.encoders import default_encoder, example, is_grid, is_image
from lit_rl.networks.groups import GroupEncoder, Part, PerGroup, group_names
from lit_rl.networks.memory import Memory
from lit_rl.networks.mlp import BYTES_PER_WEIGHT, MLP, PreciseLinear
from lit_rl.networks.normalizers import ObservationNormalizer
from lit_rl.networks.ownership import Maker
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.spaces import Space, leaves
from lit_rl_datamodules.support.memory import check_fits

NetArch = list[int] | dict[str, list[int]]
type NetworkFactory = Callable[..., nn.Module]

MAX_WIDTH, MAX_LAYERS = 65_536, 1000


@dataclass
class Architecture:
    """How to build networks. The fields without a description are documented as arguments of the algorithms.

    A part is a stack of hidden layers, under its key in `net_arch`: "pi" for the actor, "vf" for a state's value, "qf"
    for actions' values, and "shared" for layers at the end of an encoder that "pi" and "vf" both read.
    """

    net_arch: NetArch | None
    activation: Activation
    share_encoder: bool = False
    ortho_init: bool = False
    normalize_observations: bool = False
    critic_keys: Sequence[str] = ()
    encoder: NetworkFactory | None = None
    actor: NetworkFactory | None = None
    critic: NetworkFactory | None = None
    cell: NetworkFactory | None = None
    """Makes the recurrent cell that follows each encoder, from the number of its inputs and `recurrent_size`."""
    recurrent_size: int = 128
    residual: bool = False
    blocks: Mapping[str, Blocks] = field(default_factory=dict)
    """What the hidden layers of a part are made of, in place of plain or `residual` blocks."""
    parts: Sequence[str] = ("shared", "pi", "vf")
    """The keys that `net_arch` may have."""
    default: Sequence[int] = (64, 64)
    """The widths without a `net_arch`."""
    default_for_images: Sequence[int] = ()
    """The same after a CNN."""
    grids: bool = True
    """Whether the built-in encoder flattens small grids. Weights that were saved before it did so have a CNN."""

    def __post_init__(self) -> None:
        self.net_arch = copy.deepcopy(self.net_arch)  # the caller may change its list before the networks are built
        self.make = Maker()
        """Every call of a user's factory goes through this."""
        # The encoder can be shared only by two built-in networks that read the same observation.
        self.share_encoder = self.share_encoder and not (self.critic_keys or self.actor or self.critic)
        for part in self.parts:
            self.hidden(part, None)  # refuses a bad `net_arch` now, before there is an environment
        if self.hidden("shared", None) and not self.share_encoder:
            raise InputError(
                "`net_arch` has shared layers, which need `share_encoder` and no `critic_keys`, `actor` or `critic`."
            )
        if self.cell and (self.actor or self.critic):
            raise InputError(
                "`recurrent` follows an encoder, and a whole `actor`, `critic` or `q_network` has none. Give your own "
                "layers as `encoder`, or as the cell."
            )
        if self.encoder and self.actor and self.critic:
            raise InputError("`encoder` would go unused, because `actor` and `critic` are whole networks.")

    def hidden(self, part: str, space: Space | None) -> list[int]:
        """The widths of one part's hidden layers, whose default depends on the observation space."""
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
        weights += sum(2 * EXPANSION * width**2 for width in hidden if self.residual)
        check_fits(BYTES_PER_WEIGHT * weights, "The hidden layers", "Lower the widths in `net_arch`")
        return hidden

    def meets_grid(self, space: Space) -> bool:
        """Whether the built-in encoder would meet a grid in these observations, so that `grids` matters."""
        return not self.encoder and any(is_grid(leaf.space) for leaf in leaves(space))

    def make_encoder(self, space: Space) -> tuple[nn.Module, int]:
        """An encoder and the number of its features. With a `cell` it is a `Memory`, and reads a `History`."""
        encoder, n_features = self.make_plain_encoder(space)
        if not self.cell:
            return encoder, n_features
        size = self.recurrent_size
        check_fits(BYTES_PER_WEIGHT * 4 * size * (size + n_features), "The recurrent cell", "Lower `recurrent_size`")
        memory = Memory(encoder, self.make(self.cell, n_features, size), n_features, size)
        return memory, memory.n_features

    def make_plain_encoder(self, space: Space) -> tuple[nn.Module, int]:
        """An encoder of single observations, and the number of its features."""
        if names := group_names(space):
            return self._encoder_for_groups(space, names)
        encoder = (
            self.make(self.encoder, space) if self.encoder else default_encoder(space, self.ortho_init, self.grids)
        )
        shape = self._output_shape("encoder", encoder, space)
        if len(shape) != 1:
            raise InputError(f"`encoder` must return [batch, features], not [batch, *{shape}].")
        if hidden := self.hidden("shared", space):
            return nn.Sequential(encoder, self.make_layers("shared", space, shape[0], None)), hidden[-1]
        return encoder, shape[0]

    def _encoder_for_groups(self, space: Any, names: Sequence[str]) -> tuple[nn.Module, int]:
        if self.hidden("shared", space):
            raise InputError("`net_arch` cannot have shared layers where agents have different spaces.")

        def reading(key: str) -> tuple[nn.Module, int]:
            if self.encoder and key in names:
                encoder, n_features = self.make_plain_encoder(space[key])
                return Part(key, encoder), n_features
            alone = spaces.Dict({key: space[key]})  # A built-in encoder must know its place in the whole observation.
            encoder = default_encoder(alone, self.ortho_init, self.grids)
            return encoder, self._output_shape("encoder", encoder, alone)[0]

        encoder = GroupEncoder([*map(reading, names)], [*map(reading, [*space][1 + len(names) :])])
        return encoder, encoder.n_features

    def make_layers(
        self, part: str, space: Space, n_features: int, n_outputs: int | None, gain: float = 1.0
    ) -> nn.Sequential:
        """A part's layers from [B, n_features] to [B, n_outputs]. With `ortho_init`, the last has this `gain`."""
        activation = partial(self.make, self.activation)
        blocks = self.blocks.get(part, residual_blocks if self.residual else plain_blocks)
        last, last_gain = PreciseLinear if part == "qf" else nn.Linear, gain if self.ortho_init else None
        make = partial(MLP, n_features, self.hidden(part, space), activation, n_outputs, last_gain, blocks, last)
        return nn.Sequential(PerGroup(make() for _ in names)) if (names := group_names(space)) else make()

    def checked(
        self, name: str, network: nn.Module, space: Space, shapes: Sequence[tuple[int, ...]], *inputs: Tensor
    ) -> nn.Module:
        """A user's whole network, if one row of its output has one of these shapes. `inputs` have two rows."""
        if (shape := self._output_shape(name, network, space, *inputs)) not in shapes:
            raise InputError(f"`{name}` must return shape {shapes[0]} for each observation, not {shape}.")
        return network

    def _output_shape(self, name: str, network: Any, space: Space, *inputs: Tensor) -> tuple[int, ...]:
        """Try a network on two observations, which also gives its lazy layers their sizes."""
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
