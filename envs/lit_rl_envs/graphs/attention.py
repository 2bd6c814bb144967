"""The graph attention layer (Veličković et al. 2018, arXiv:1710.10903)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NEGATIVE_SLOPE = 0.2


class GraphAttention(nn.Module):
    """Each node takes a weighted mean of the nodes with an edge to it, and adds a linear map of itself.

    Only edges get a score, so memory grows with their number and not with the square of the nodes'.
    """

    def __init__(self, features: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.project = nn.Linear(features, heads * head_width, bias=False)
        self.skip = nn.Linear(features, heads * head_width, bias=False)
        self.as_source = nn.Parameter(torch.empty(heads, head_width))
        self.as_target = nn.Parameter(torch.empty(heads, head_width))
        self.bias = nn.Parameter(torch.zeros(heads * head_width))
        for weight in (self.project.weight, self.skip.weight, self.as_source, self.as_target):
            nn.init.xavier_uniform_(weight)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        """From [B, N, features] and [2, E] sources and targets to [B, N, heads * head_width] (equations 3 and 5)."""
        source, target = edges
        # With the nodes first, following an edge copies one whole row: [N, B, heads, head_width].
        values = self.project(nodes.transpose(0, 1)).unflatten(2, self.as_source.shape)
        sent, received = (values * self.as_source).sum(3), (values * self.as_target).sum(3)
        scores = F.leaky_relu(sent.index_select(0, source) + received.index_select(0, target), NEGATIVE_SLOPE)
        messages = _softmax_by_target(scores, target, len(values)).unsqueeze(3) * values.index_select(0, source)
        means = torch.zeros_like(values).index_add(0, target, messages)
        mixed: Tensor = self.skip(nodes) + means.flatten(2).transpose(0, 1) + self.bias
        return mixed


def _softmax_by_target(scores: Tensor, target: Tensor, nodes: int) -> Tensor:
    """[E, B, heads] weights that sum to 1 over the edges into each node."""
    zeros = scores.new_zeros(nodes, *scores.shape[1:])
    # Subtracting each node's highest score changes no weight, and keeps the exponential finite.
    index = target.view(-1, 1, 1).expand_as(scores)
    highest = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    weights = (scores - highest.index_select(0, target)).exp()
    return weights / zeros.index_add(0, target, weights).index_select(0, target)
