"""Attention over sets: what the pointer policy computes once for an episode."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from lit_rl.networks.heads import full_precision
from lit_rl.networks.layers import built_in
from lit_rl.networks.mlp import BYTES_PER_WEIGHT
from lit_rl_datamodules import InputError, checks
from lit_rl_datamodules.support.memory import check_fits
from lit_rl_datamodules.tasks.base import stored

MAX_WIDTH, MAX_LAYERS = 8192, 128


@dataclass(frozen=True)
class Sizes:
    """The keys of the algorithms' `attention`.

    Args:
        width: Features of a node's embedding.
        layers: Encoder layers.
        heads: Attention heads, which must divide `width`.
        hidden: The width of each encoder layer's feed-forward part.
        decoder_hidden: The width of a feed-forward part in the decoder. 0 leaves it out.
        state_layers: Hidden widths of a network that reads each node's `node_state` at every step.
        clip: Logits are `clip * tanh(...)`.
    """

    width: int = 64
    layers: int = 3
    heads: int = 4
    hidden: int = 128
    decoder_hidden: int = 0
    state_layers: Sequence[int] = ()
    clip: float = 10.0

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> Self:
        if not isinstance(given, Mapping | None):
            raise InputError(f"`attention` must be a dict of sizes, such as {{'width': 64}}, not {given!r}.")
        for key in given or {}:
            checks.choice("a key of attention", key, *(field.name for field in fields(cls)))
        raw = cls(**given or {})
        if not isinstance(raw.state_layers, list | tuple):
            raise InputError(f"`attention.state_layers` must list layer widths, not {raw.state_layers!r}.")
        sizes = cls(
            checks.count("attention.width", raw.width, high=MAX_WIDTH),
            checks.count("attention.layers", raw.layers, 0, MAX_LAYERS),
            checks.count("attention.heads", raw.heads),
            checks.count("attention.hidden", raw.hidden, high=MAX_WIDTH),
            checks.count("attention.decoder_hidden", raw.decoder_hidden, 0, MAX_WIDTH),
            tuple(checks.count("attention.state_layers", width, high=MAX_WIDTH) for width in raw.state_layers),
            checks.number("attention.clip", raw.clip, 1e-3, 1e4),
        )
        if sizes.width % sizes.heads:
            raise InputError(f"`attention.heads` ({sizes.heads}) must divide `attention.width` ({sizes.width}).")
        weights = sizes.layers * sizes.width * (4 * sizes.width + 2 * sizes.hidden)
        weights += sum(inputs * outputs for inputs, outputs in pairwise(sizes.state_layers))
        check_fits(BYTES_PER_WEIGHT * weights, "The attention policy", "Lower the sizes in `attention`")
        return sizes


class _Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.save_for_backward(output := input.relu())
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0] * ctx.saved_tensors[0].sign()


@built_in
class Rectifier(nn.Module):
    """ReLU. For the stock one the compiler saves Booleans, which take longer to write than a layer takes to compute."""

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad and torch.compiler.is_compiling():
            output: Tensor = _Rectify.apply(input)
            return output
        return input.relu()


@built_in
class SetNorm(nn.Module):
    """Standardises each feature over the members of one set, so that no instance depends on another."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, members: Tensor) -> Tensor:
        centred = full_precision(members)
        centred = centred - centred.mean(1, keepdim=True)
        return centred * ((centred.square().mean(1, keepdim=True) + 1e-5).rsqrt() * self.weight) + self.bias


@built_in
class Layer(nn.Module):
    """Multi-head attention and a feed-forward part, each with a skip connection (Kool et al. 2019, equations 2, 3).

    Where members have positions, each head's scores fall with distance at a learned rate.
    """

    def __init__(self, sizes: Sizes, distances: bool = False) -> None:
        super().__init__()
        width, self.heads = sizes.width, sizes.heads
        self.query, self.key_value = nn.Linear(width, width, bias=False), nn.Linear(width, 2 * width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, sizes.hidden), Rectifier(), nn.Linear(sizes.hidden, width, bias=False)
        )
        self.norms = nn.ModuleList([SetNorm(width), SetNorm(width)])
        self.slopes = nn.Parameter(torch.linspace(0, 3, self.heads).view(-1, 1, 1)) if distances else None

    def forward(self, members: Tensor, others: Tensor, distances: Tensor | None = None) -> Tensor:
        """[B, N, width] members attend to [B, M, width] others, at [B, M, N] distances."""
        query = self._by_head(self.query(members))
        key, value = map(self._by_head, self.key_value(others).chunk(2, -1))
        scores = key @ query.mT / math.sqrt(query.shape[-1])
        if self.slopes is not None and distances is not None:
            scores = scores - self.slopes * distances.unsqueeze(1)
        attended = (scores.softmax(2).mT @ value).transpose(1, 2).flatten(2)
        members = self.norms[0](members + self.output(attended))
        result: Tensor = self.norms[1](members + self.feed_forward(members))
        return result

    def _by_head(self, features: Tensor) -> Tensor:
        return features.view(*features.shape[:2], self.heads, -1).transpose(1, 2)


@built_in
class SetEncoder(nn.Module):
    """Self-attention over nodes and, if there are agents, over these too, with cross-attention both ways."""

    def __init__(self, node_features: int, agent_features: int, distances: bool, sizes: Sizes) -> None:
        super().__init__()
        self.nodes = nn.Linear(node_features, sizes.width)
        self.layers = nn.ModuleList(Layer(sizes, distances) for _ in range(sizes.layers))
        self.agents = nn.Linear(agent_features, sizes.width) if agent_features else None
        self.teams = nn.ModuleList(Layer(sizes) for _ in range(3 if agent_features else 0))

    def forward(self, nodes: Tensor, agents: Tensor | None, positions: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """[B, N, width] embeddings of the nodes, and [B, M, width] of the agents."""
        distances = None
        if positions is not None:
            # In units of the usual gap between neighbours in a plane, which carries over to other sizes.
            squares = (positions.unsqueeze(1) - positions.unsqueeze(2)).square().sum(-1)
            distances = stored((squares * positions.shape[1]).sqrt())
        nodes = self.nodes(nodes)
        if self.agents is not None:
            among_agents, nodes_to_agents, agents_to_nodes = self.teams
            agents = self.agents(agents)
            agents = among_agents(agents, agents)
            nodes = nodes_to_agents(nodes, agents)
        for layer in self.layers:
            nodes = layer(nodes, nodes, distances)
        return nodes, None if self.agents is None else agents_to_nodes(agents, nodes)
