"""The pointer network (Kool et al. 2019, section 3.2): one logit for each node, whatever their number.

The decoder takes `R` decisions of each instance at once. They lie along the last axis of its tensors, where they
fill the processor's vectors however few the nodes are.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from gymnasium import spaces
from torch import Tensor, nn

from lit_rl.networks.heads import ILLEGAL, full_precision
from lit_rl.networks.layers import built_in
from lit_rl.networks.sets.attention import Rectifier, SetEncoder, Sizes
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces import Space, categories, is_float
from lit_rl_datamodules.spaces.masks import MASK_KEY
from lit_rl_datamodules.tasks.base import column_major, stored

CONSTANT_KEYS = ("nodes", "positions", "agents")
SHAPES = {
    "nodes": "NF",
    "positions": "NF",
    "agents": "MF",
    "node_state": "NF",
    "context": "F",
    "focus": "F",
    "agent": "",
    MASK_KEY: "N",
}
"""The axes of each observation key: the `N` nodes, the `M` agents, or features."""
_INDICES = {"focus": "nodes", "agent": "agents"}


class Layout(NamedTuple):
    """The number of features under each key, 0 where it is absent. One network serves one layout."""

    nodes: int
    positions: int
    agents: int
    node_state: int
    context: int
    focus: int
    agent: int

    @classmethod
    def of(cls, space: Space, action_space: Space) -> Self:
        """Raises `InputError` for spaces that the pointer cannot serve."""
        if not isinstance(space, spaces.Dict) or not {"nodes", MASK_KEY} <= set(space):
            raise InputError(f"`attention` needs a Dict observation with `nodes` and `{MASK_KEY}`, not {space}.")
        if not isinstance(action_space, spaces.Discrete):
            raise InputError(f"`attention` picks a node, so it needs Discrete actions, not {action_space}.")
        counts = {"N": int(action_space.n), "M": (space["agents"].shape or (0,))[0] if "agents" in space.spaces else 0}
        for key, part in space.items():
            if key not in SHAPES:
                raise InputError(f"`attention` does not read the key {key!r}, only {', '.join(SHAPES)}.")
            axes, shape = SHAPES[key], part.shape
            if shape is None or len(shape) != len(axes) or any(counts.get(a, n) != n for a, n in zip(axes, shape)):  # noqa: B905
                wanted = [counts.get(axis, "features") for axis in axes]
                raise InputError(f"`attention` needs the shape {wanted} under {key!r}, not {part}.")
            if key in _INDICES:
                limit = counts[SHAPES[_INDICES[key]][0]]
                if set(zip(*categories(part), strict=True)) != {(limit, 0)}:
                    raise InputError(f"{key!r} must be discrete and count the {limit} {_INDICES[key]}, not {part}.")
            elif key != MASK_KEY and not is_float(part):
                raise InputError(f"`attention` needs floats under {key!r}, not {part}.")
        return cls(*((space[key].shape or (1,))[-1] if key in space.spaces else 0 for key in cls._fields))


class Encoding(NamedTuple):
    """All that the decoder needs of `B` instances with `N` nodes."""

    queries: Tensor
    """[B, width, Q] What each possible focus node, agent and context feature adds to the query; last, the whole set."""
    keys: Tensor
    """[B, heads, N, width / heads]"""
    values: Tensor
    """[B, heads, width / heads, N]"""
    pointers: Tensor
    """[B, N + features, width] Each node's, and then those that weigh the features of `node_state` by the query."""
    weights: Tensor | None
    """[B, features, N, 1] Each node's own weights for its `node_state`."""


@built_in
class Columns(nn.Linear):
    """A linear layer for [features, R] or [B, features, R]."""

    def forward(self, input: Tensor) -> Tensor:
        output = self.weight.expand(*input.shape[:-2], -1, -1) @ input
        return output if self.bias is None else output + self.bias.unsqueeze(1)


@built_in
class PointerNetwork(nn.Module):
    """Encodes the constant keys once. A query from the other keys then attends to the legal nodes and scores them.

    `node_state` shifts the logits, by weights from each node and the query, so that what changes needs no new encoding.
    """

    def __init__(self, layout: Layout, sizes: Sizes) -> None:
        super().__init__()
        self.layout, self.heads, self.clip, width = layout, sizes.heads, sizes.clip, sizes.width
        self.encoder = SetEncoder(layout.nodes, layout.agents, layout.positions > 0, sizes)
        self.project = nn.Linear(width, (3 + layout.focus) * width, bias=False)
        self.whole = nn.Linear(width, width)
        self.agent = nn.Linear(width, width, bias=False) if layout.agent else None
        self.context = nn.Parameter(torch.randn(layout.context, width)) if layout.context else None
        self.feed_forward = None
        if hidden := sizes.decoder_hidden:
            self.feed_forward = nn.Sequential(Columns(width, hidden), Rectifier(), Columns(hidden, width, bias=False))
        if layout.node_state:
            widths = [layout.node_state, *sizes.state_layers]
            self.state_layers = nn.Sequential(
                *(layer for pair in pairwise(widths) for layer in (Columns(*pair), Rectifier()))
            )
            self.state_by_node, self.state_by_query = nn.Linear(width, widths[-1]), nn.Linear(width, widths[-1], False)

    def encode(self, constant: Mapping[str, Tensor]) -> Encoding:
        nodes, agents = self.encoder(constant["nodes"], constant.get("agents"), constant.get("positions"))
        width = nodes.shape[-1]
        parts = self.project(nodes).split(width, -1)
        (keys, values, pointers), queries = parts[:3], list(parts[3:])
        if self.agent is not None:
            queries.append(self.agent(agents))
        if self.context is not None:
            queries.append(self.context.expand(nodes.shape[0], -1, -1).to(keys.dtype))
        queries.append(self.whole(nodes.amax(1, keepdim=True)) / 4)
        keys, values = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (keys, values))
        pointers, weights = pointers / width, None
        if self.layout.node_state:
            by_query = self.state_by_query.weight.expand(nodes.shape[0], -1, -1)
            pointers = torch.cat([pointers, by_query.to(pointers.dtype)], 1)
            weights = self.state_by_node(nodes).mT.unsqueeze(-1).contiguous()
        return Encoding(
            torch.cat(queries, 1).mT.contiguous(),
            (keys / math.sqrt(width / self.heads)).contiguous(),
            values.mT.contiguous(),
            pointers.contiguous(),
            weights,
        )

    def decode(self, encoding: Encoding, changing: Mapping[str, Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
        """For [B * R, ...] rows, the [B * R, N] logits, which are not yet masked, and a [B, width, R] summary."""
        batch, _, count, _ = encoding.keys.shape
        query = torch.bmm(encoding.queries, self._selection(encoding, changing, mask))
        scores = encoding.keys @ query.unflatten(1, (self.heads, -1))  # [B, heads, N, R]
        scores = scores + _columns(column_major(torch.where(mask, 0.0, ILLEGAL)), batch).unsqueeze(1)
        summary = query + _attend(encoding.values, scores).flatten(1, 2)
        if self.feed_forward is not None:
            summary = summary + self.feed_forward(summary)
        pointed = full_precision(torch.bmm(encoding.pointers, summary)).transpose(0, 1)
        logits = pointed[:count]  # [N, B, R]
        if encoding.weights is not None:
            state = self.state_layers(changing["node_state"].permute(2, 1, 0).flatten(1))  # [features, N * B * R]
            weights = encoding.weights.movedim(0, 2) + pointed[count:].unsqueeze(1)
            logits = logits + (state.view_as(weights) * weights).sum(0) / math.sqrt(4 * state.shape[0])
        return stored(self.clip * logits.tanh()).flatten(1).T, summary

    def _selection(self, encoding: Encoding, changing: Mapping[str, Tensor], mask: Tensor) -> Tensor:
        """[B, Q, R] weights of the queries' parts. A product with these is faster to differentiate than a gather."""
        layout, (batch, _, count, _) = self.layout, encoding.keys.shape
        ones = encoding.queries.new_ones(batch, 1, mask.shape[0] // batch)
        parts = []
        if layout.focus:
            nodes = torch.arange(count, device=mask.device).unsqueeze(1)
            parts.append((_columns(changing["focus"], batch).unsqueeze(2) == nodes).flatten(1, 2))
        if layout.agent:
            agents = encoding.queries.shape[2] - layout.focus * count - layout.context - 1
            parts.append(changing["agent"].view(batch, 1, -1) == torch.arange(agents, device=mask.device).unsqueeze(1))
        if layout.context:
            parts.append(_columns(changing["context"], batch))
        return torch.cat([*(part.to(ones.dtype) for part in parts), ones], 1)


def _attend(values: Tensor, scores: Tensor) -> Tensor:
    """[B, heads, width, N] values, averaged by the softmax of [B, heads, N, R] scores."""
    if not torch.compiler.is_compiling():
        return values @ scores.softmax(2)
    # Dividing after the product spares both compiled passes a reduction.
    attention = (scores - scores.detach().amax(2, keepdim=True)).exp()
    return (values @ attention) / attention.sum(2, keepdim=True)


def _columns(rows: Tensor, batch: int) -> Tensor:
    """[B * R, ...] as [B, ..., R]."""
    return torch.unflatten(rows, 0, (batch, -1)).movedim(1, -1)
