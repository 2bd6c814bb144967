"""Critics of any shape and any block, and their targets."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from gymnasium import spaces
from torch import nn

from lit_rl.networks.architecture import Architecture
from lit_rl.networks.blocks import layer_norm_blocks, norm_first_blocks, plain_blocks, residual_blocks
from lit_rl.networks.critics import Critics
from lit_rl.networks.mlp import MLP
from lit_rl.networks.off_policy_heads import TanhGaussian
from lit_rl.networks.q_networks import ActorAndCritics
from lit_rl.networks.renorm import BatchRenorm
from lit_rl.networks.targets import Targets, target_of

FLAT, ACTIONS = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))


def unusual_blocks(widths, activation):
    """None of these layers can be stacked."""
    for n_inputs, width in pairwise(widths):
        yield from (nn.Linear(n_inputs, width, bias=False), nn.BatchNorm1d(width), nn.LayerNorm(width, eps=0.5))
        yield activation()


renorm_blocks = partial(norm_first_blocks, norm=partial(BatchRenorm, warmup_steps=0))


def design(block=plain_blocks, **kwargs):
    return Architecture([8, 8], nn.Tanh, blocks={"qf": block}, parts=("pi", "qf"), **kwargs)


@pytest.mark.parametrize("block", [plain_blocks, layer_norm_blocks, residual_blocks, renorm_blocks, unusual_blocks])
@pytest.mark.parametrize("shape", [(1,), (4,), (2, 2)])
def test_critics_of_several_outputs_equal_separate_networks(block, shape):
    torch.manual_seed(1)
    critics = Critics(FLAT, 2, 2, design(block), shape)
    torch.manual_seed(1)
    separate = [MLP(5, [8, 8], nn.Tanh, torch.Size(shape).numel(), blocks=block) for _ in range(2)]
    seen, action = torch.randn(6, 3), torch.randn(6, 2)
    expected = torch.stack([network(torch.cat([seen, action], 1)).view(6, *shape) for network in separate])
    torch.testing.assert_close(critics(seen, action), expected)
    if block is not renorm_blocks:  # whose statistics always move together
        torch.testing.assert_close(critics(seen, action, count=1), expected[:1])


def test_several_outputs_keep_their_digits_under_mixed_precision():
    torch.manual_seed(0)
    critics, inputs = Critics(FLAT, 2, 2, design(), (4,)), (torch.randn(8, 3), torch.zeros(8, 2))
    critics.layers[-1].bias.data += 1000.3
    exact = critics(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.allclose(critics(*inputs), exact, atol=0.02)


def test_a_users_critic_may_have_several_outputs_and_no_target():
    own = design(critic=lambda space, n_actions: nn.Bilinear(3, n_actions, 4))
    networks = ActorAndCritics(FLAT, ACTIONS, TanhGaussian(ACTIONS, "SAC"), own, 2, (4,), with_targets=False)
    assert networks.critics(torch.zeros(6, 3), torch.zeros(6, 2)).shape == (2, 6, 4)
    assert not any("target" in key for key in networks.state_dict())
    Targets([]).move(0.5)


def test_targets_move_their_weights_and_copy_statistics():
    target = target_of(live := nn.BatchNorm1d(1))
    live.weight.data += 4
    live.running_mean += 3
    Targets([(target, live)]).move(0.5, times=2)
    assert (target.weight.item(), target.running_mean.item()) == (4, 3)
