"""The network that forecasts each node's next value."""

import math
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_rl_envs.graphs.attention import GraphAttention


class Forecaster(nn.Module):
    """A linear model of a node's and its neighbours' past, and an attention layer that corrects it.

    Args:
        nodes: How many the graph has.
        edges: [2, E] Sources and targets, with each node's edge to itself.
        weights: [E] By these, the linear model averages a node's other neighbours.
        lags: The past values that it reads.
        width: The attention layer's features, rounded up to whole `heads`.
        heads: Its heads.
        dropout: The share of its features that training drops.
    """

    mean: Tensor
    deviation: Tensor
    linear: Tensor

    def __init__(
        self, nodes: int, edges: Tensor, weights: Tensor, lags: int, width: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        sizes = {"lags": lags, "width": width, "heads": heads, "dropout": dropout}
        self.arguments: dict[str, Any] = {"nodes": nodes, "edges": edges, "weights": weights, **sizes}
        each, others = math.ceil(width / heads), weights * (edges[0] != edges[1])
        self.edges, self.attention = edges, GraphAttention(lags, heads, each)
        self.shares = others / others.new_zeros(nodes).index_add(0, edges[1], others).clamp(min=1e-30)[edges[1]]
        self.head = nn.Sequential(nn.ELU(), nn.Dropout(dropout), last := nn.Linear(each * heads, 1))
        for part in last.parameters():  # training begins from the linear model
            nn.init.zeros_(part)
        for name, size in (("mean", nodes), ("deviation", nodes), ("linear", 2 * lags + 1)):
            self.register_buffer(name, torch.zeros(size, dtype=torch.float32 if name == "linear" else torch.float64))

    def inputs(self, past: Tensor) -> Tensor:
        """The linear model's [B, N, 2 lags + 1]: the node's own past, its neighbours' mean, and 1."""
        sent = past.index_select(1, self.edges[0]) * self.shares.unsqueeze(1)
        return F.pad(torch.cat([past, torch.zeros_like(past).index_add(1, self.edges[1], sent)], 2), (0, 1), value=1.0)

    def forward(self, past: Tensor) -> Tensor:
        """From standardised [B, N, lags] to [B, N]."""
        correction: Tensor = self.head(self.attention(past, self.edges))
        return self.inputs(past) @ self.linear + correction.squeeze(2)

    @torch.no_grad()
    def forecast(self, series: Any) -> Tensor:
        """The [N] values that follow [T, N] values, in the file's own units."""
        past = (torch.as_tensor(series).double()[-self.arguments["lags"] :] - self.mean) / self.deviation
        return self.forward(past.T[None].float())[0] * self.deviation + self.mean

    def save(self, path: Path) -> None:
        torch.save({"arguments": self.arguments, "state_dict": self.state_dict()}, path)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        saved = torch.load(path, weights_only=True)
        network = cls(**saved["arguments"])
        network.load_state_dict(saved["state_dict"])
        return network.eval()
