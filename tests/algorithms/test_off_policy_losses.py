"""DDPG, TD3, SAC and DQN: their losses against worked values."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from helpers import weights
from lit_rl import DDPG, DQN, SAC, TD3, Transitions
from lit_rl.networks.architecture import Architecture
from lit_rl.networks.blocks import layer_norm_blocks, plain_blocks
from lit_rl.networks.critics import Critics
from lit_rl.networks.mlp import MLP
from lit_rl.networks.off_policy_heads import TanhGaussian
from lit_rl.networks.q_networks import Dueling
from toys import Encoder, Table

FLAT, WIDE = spaces.Box(-1, 1, (3,)), spaces.Box(np.float32([0, 10]), np.float32([1, 20]))


class Slope(nn.Module):
    """A critic whose value is `level + slope * sum(action)`."""

    def __init__(self, space, n_actions):
        super().__init__()
        self.level, self.slope = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def forward(self, observation, action):
        return self.level + self.slope * action.sum(1)


def built(model, action_space):
    model.build(FLAT, action_space)
    return model


def batch_of(action, reward=0.0, discount=0.9, mask=None, weight=None):
    rows, seen = len(action), torch.zeros(len(action), 3)
    return Transitions(seen, action, torch.full((rows,), reward), torch.full((rows,), discount), seen, mask, weight)


def set_critics(critics, *pairs):
    for member, (level, slope) in zip(critics.members, pairs, strict=True):
        member.level.data.fill_(level)
        member.slope.data.fill_(slope)


@pytest.mark.parametrize(
    ("double", "mask", "target"),
    [(False, None, 90), (True, None, 0.9), (False, [[True, False]], 0.9), (True, [[False, True]], 90)],
)
def test_dqn_targets_the_best_legal_action(double, mask, target):
    model = DQN(q_network=Table, q_network_kwargs={"values": [0.0, -1.0]}, double=double, value_loss="mse")
    built(model, spaces.Discrete(2)).networks.target[1].values.data = torch.tensor([1.0, 100.0])
    loss, stats = model.loss(batch_of(torch.tensor([0]), mask=mask and torch.tensor(mask)))
    assert (stats["td_error"].item(), loss.item()) == pytest.approx((target, target**2))


@pytest.mark.parametrize(("value_loss", "expected"), [("mse", 5.5**2), ("huber", 5.0)])
def test_the_error_is_squared_or_hubers_and_weighted(value_loss, expected):
    batch = batch_of(torch.zeros(2, 1), reward=1.0, weight=torch.tensor([1.0, 0.5]))
    loss, stats = TD3(value_loss=value_loss).td_loss(torch.zeros(2, 2), torch.full((2,), 5.0), batch)
    assert stats["td_error"].tolist() == [5.5, 5.5]
    assert loss.item() == pytest.approx(2 * 0.75 * expected)


def test_td3_smooths_the_targets_action_and_takes_the_lower_critic():
    model = built(TD3(actor=Table, critic=Slope), WIDE)
    model.policy.actor.values.data += 5  # the live actor has no part in a target
    set_critics(model.networks.target_critics, (0.0, 1.0), (0.5, 0.0))
    noise = torch.tensor([[1.0, 0.0], [-10.0, 1.0], [10.0, 10.0]])
    assert model.next_value(batch_of(torch.zeros(3, 2)), noise).tolist() == pytest.approx([0.2, -0.3, 0.5])


def test_ddpg_has_one_critic_and_no_smoothing():
    model = built(DDPG(actor=Table, critic=Slope), WIDE)
    set_critics(model.networks.target_critics, (2.0, 1.0))
    assert model.next_value(batch_of(torch.zeros(1, 2)), torch.ones(1, 2)).item() == 2


def test_td3s_actor_climbs_the_first_live_critic():
    model = built(TD3(actor=Table, critic=Slope), WIDE)
    set_critics(model.networks.critics, (0.0, 3.0), (-9.0, -1.0))
    model.actor_loss(batch_of(torch.zeros(4, 2)), None)[0].backward()
    assert model.policy.actor.values.grad.tolist() == [-3, -3]


def test_sacs_losses_have_the_papers_values():
    model = built(SAC(actor=Table, actor_kwargs={"values": [0.0] * 4}, critic=Slope, ent_coef="auto_0.5"), WIDE)
    set_critics(model.networks.critics, (1.0, 3.0), (2.0, 0.0))
    set_critics(model.networks.target_critics, (7.0, 0.0), (6.0, 0.0))
    batch, noise, log_prob = batch_of(torch.zeros(1, 2)), torch.zeros(1, 2), -math.log(2 * math.pi)
    assert model.target_entropy == -2
    assert model.next_value(batch, noise).item() == pytest.approx(6 - 0.5 * log_prob)
    loss, stats = model.actor_loss(batch, noise)
    loss.backward()
    assert stats["actor_loss"].item() == pytest.approx(0.5 * log_prob - 1)
    assert model.policy.actor.values.grad.tolist() == pytest.approx([-3, -3, -0.5, -0.5])
    assert model.log_temperature[0].grad.item() == pytest.approx(2 - log_prob)  # too much entropy cools it


def test_the_squashed_density_matches_pytorchs():
    outputs, noise = torch.rand(50, 4, dtype=torch.float64) - 0.5, torch.randn(50, 2, dtype=torch.float64) / 3
    action, log_prob = TanhGaussian(WIDE, "SAC").sample_with_log_prob(outputs, noise)
    reference = TransformedDistribution(Normal(outputs[:, :2], outputs[:, 2:].exp()), TanhTransform())
    assert torch.allclose(log_prob, reference.log_prob(action).sum(1), atol=1e-6)


def test_dueling_centres_the_advantages():
    assert Dueling(Table(None, 1, [10.0]), Table(None, 2, [1.0, 3.0]))(torch.zeros(1, 1)).tolist() == [[9, 11]]


@pytest.mark.parametrize(("layer_norm", "activation"), [(False, nn.ReLU), (True, nn.Tanh), (False, nn.PReLU)])
def test_stacked_critics_equal_separate_networks_and_share_nothing(layer_norm, activation):
    block = layer_norm_blocks if layer_norm else plain_blocks
    design = Architecture([8, 8], activation, blocks={"qf": block}, parts=("pi", "qf"))
    torch.manual_seed(1)
    critics = Critics(FLAT, 2, 2, design)
    torch.manual_seed(1)
    separate = [MLP(5, [8, 8], activation, 1, blocks=block) for _ in range(2)]
    seen, action = torch.randn(6, 3), torch.randn(6, 2)
    expected = torch.stack([network(torch.cat([seen, action], 1))[:, 0] for network in separate])
    assert torch.allclose(critics(seen, action), expected, atol=1e-6)
    assert torch.allclose(critics(seen, action, count=1), expected[:1], atol=1e-6)
    assert len(weights(critics)) == 2 * len(weights(separate[0]))


def test_each_critic_and_the_actor_have_an_encoder_of_their_own():
    networks = built(SAC(encoder=Encoder), WIDE).networks
    assert len({encoder[0].weight.data_ptr() for encoder in (*networks.critics.members, networks.policy.encoder)}) == 3


@pytest.mark.parametrize("cls", [DQN, TD3])
def test_values_keep_their_digits_under_mixed_precision(cls):
    networks = built(cls(), spaces.Discrete(2) if cls is DQN else WIDE).networks
    network, inputs = (networks, []) if cls is DQN else (networks.critics, [torch.zeros(8, 2)])
    (networks.policy.actor if cls is DQN else network.layers)[-1].bias.data += 1000.3
    inputs = [torch.randn(8, 3), *inputs]
    exact = network(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.allclose(network(*inputs), exact, atol=0.02)
