"""The graph attention layer, against values worked out by hand and the paper's dense form."""

import math

import pytest
import torch
from torch.nn import functional as F

from lit_rl_envs.graphs.attention import GraphAttention


def single_head():
    """A value is twice the input, an edge scores half its source's value less its target's, and the bias is 10."""
    layer = GraphAttention(1, 1, 1)
    weights = {"project.weight": [[2.0]], "skip.weight": [[3.0]], "as_source": [[0.5]], "as_target": [[-1.0]]}
    layer.load_state_dict({key: torch.tensor(value) for key, value in (weights | {"bias": [10.0]}).items()})
    return layer


def test_three_nodes_by_hand():
    """Node 0 hears itself with the score 0.2 * (1 - 2) and node 1 with 3 - 2. Node 1 hears node 2, and that nobody."""
    found = single_head()(torch.tensor([[[1.0], [3.0], [-2.0]]]), torch.tensor([[0, 1, 2], [0, 0, 1]]))
    own, other = math.exp(-0.2), math.exp(1)
    assert found.flatten().tolist() == pytest.approx([(2 * own + 6 * other) / (own + other) + 13, -4 + 19, 4])


@pytest.mark.parametrize("size", [1e4, -1e4])
def test_large_scores_pick_the_highest_edge(size):
    found = single_head()(torch.tensor([[[0.0], [size], [2 * size]]]), torch.tensor([[1, 2], [0, 0]]))
    assert found[0, 0].item() == 2 * max(size, 2 * size) + 10


def test_values_and_gradients_match_the_dense_form():
    layer, nodes = GraphAttention(3, 2, 4).double(), torch.randn(5, 6, 3, dtype=torch.float64)
    hears = (torch.rand(6, 6) < 0.4) | torch.eye(6, dtype=torch.bool)
    values = layer.project(nodes).view(5, 6, 2, 4)
    pairs = torch.cat(torch.broadcast_tensors(values[:, :, None], values[:, None]), 4)
    scores = F.leaky_relu((pairs * torch.cat([layer.as_target, layer.as_source], 1)).sum(4), 0.2)
    weights = scores.masked_fill(~hears[:, :, None], -math.inf).softmax(2)
    dense = torch.einsum("bijh,bjhw->bihw", weights, values).flatten(2) + layer.skip(nodes) + layer.bias
    found = layer(nodes, hears.nonzero().T.flip(0))
    torch.testing.assert_close(found, dense)
    gradients = [torch.autograd.grad(each.square().sum(), [*layer.parameters()]) for each in (found, dense)]
    torch.testing.assert_close(*gradients)


def test_memory_grows_with_the_edges():
    count, sizes = 20_000, []
    ring = torch.stack([torch.arange(count), torch.arange(count).roll(1)])
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.numel()), lambda kept: kept):
        GraphAttention(2, 2, 2)(torch.randn(1, count, 2), ring)
    assert max(sizes) == 4 * count
