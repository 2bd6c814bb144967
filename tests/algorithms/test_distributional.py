"""TQC's and QR-DQN's losses, against values worked by hand."""

import pytest
import torch
from gymnasium import spaces
from torch import nn, tensor
from torch.nn import functional as F

from lit_rl import QRDQN, TQC, InputError, Transitions
from lit_rl.networks.q_networks import Dueling
from lit_rl.off_policy.quantiles import quantile_loss
from lit_rl_datamodules.source import Spaces

BOX = spaces.Box(-1, 1, (1,))


def transitions(reward, discount, **fields):
    seen = torch.zeros(len(reward), 1)
    empty = Transitions(seen, seen, torch.as_tensor(reward), torch.as_tensor(discount), seen, None, None)
    return empty._replace(**fields)


class Constant(nn.Module):
    def __init__(self, space, n_outputs, values):
        super().__init__()
        self.values = nn.Parameter(tensor(values))

    def forward(self, observation, *action):
        return self.values.expand(len(observation), -1)


def test_the_quantile_loss_of_one_transition():
    # The targets are 1 + 0.5 * (-1, 4). Errors (0.5, 3) at the level 1/4 and (-1.5, 1) at 3/4 cost:
    expected = (0.125 / 4 + 2.5 / 4 + 1 / 4 + 0.5 * 3 / 4) / 4
    loss, stats = quantile_loss(tensor([[[0.0, 2.0]]]), tensor([[-1.0, 4.0]]), transitions([1.0], [0.5]))
    assert (loss.item(), stats["td_error"].item(), stats["q_value"].item()) == (expected, 0.75, 1)


@pytest.mark.parametrize("seed", range(5))
def test_the_quantile_loss_has_the_gradient_of_its_definition(seed):
    torch.manual_seed(seed)
    value, following = torch.randn(2, 6, 5, requires_grad=True), 2 * torch.randn(6, 7)
    batch = transitions(torch.randn(6), torch.rand(6), weight=torch.rand(6))
    error = (batch.reward[:, None] + batch.discount[:, None] * following)[:, None] - value[..., None]
    asymmetry = (tensor([0.1, 0.3, 0.5, 0.7, 0.9])[:, None] - (error < 0).float()).abs()
    each = (asymmetry * F.huber_loss(error, torch.zeros_like(error), reduction="none")).mean((2, 3))
    losses = quantile_loss(value, following, batch)[0], (each * batch.weight).mean(1).sum()
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, value)) for loss in losses))


def test_tqc_drops_the_highest_of_the_pooled_quantiles_and_its_actor_takes_the_mean_of_all():
    own = {"critic": Constant, "critic_kwargs": {"values": [1.0, 2.0, 3.0]}, "ent_coef": "auto_1e-30"}
    (model := TQC(n_quantiles=3, top_quantiles_to_drop_per_net=1, **own)).use_spaces(Spaces(BOX, BOX, "a test"))
    for critics in (model.networks.critics, model.networks.target_critics):
        critics.members[1].values.data = tensor([9.0, 0.0, 15.0])
    batch, noise = transitions([0.0], [1.0]), torch.zeros(1, 1)
    assert model.next_value(batch, noise).sort().values[0].tolist() == pytest.approx([0, 1, 2, 3])
    assert model.actor_loss(batch, noise)[1]["actor_loss"] == -5


def test_tqc_keeps_at_least_one_quantile():
    with pytest.raises(InputError, match="top_quantiles_to_drop_per_net"):
        TQC(n_quantiles=2)


@pytest.mark.parametrize(("mask", "action", "quantiles"), [(None, 1, [-4, 20]), ([True, False, True], 2, [3, 5])])
def test_qrdqn_takes_the_legal_action_of_the_highest_mean(mask, action, quantiles):
    model = QRDQN(n_quantiles=2, q_network=Constant, q_network_kwargs={"values": [1.0, -4.0, 3.0, 1.0, 20.0, 5.0]})
    model.use_spaces(Spaces(BOX, spaces.Discrete(3), "a test"))
    assert model.predict([0.0], action_mask=mask) == action
    assert model.next_value(transitions([0.0], [1.0], next_mask=mask and tensor([mask]))).tolist() == [quantiles]


def test_dueling_centres_the_advantages_of_each_quantile():
    network = Dueling(Constant(BOX, 2, [10.0, 20.0]), Constant(BOX, 4, [1.0, 3.0, 0.0, 8.0]))
    assert network(torch.zeros(1, 1)).tolist() == [[9, 11, 16, 24]]
