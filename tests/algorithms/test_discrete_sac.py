"""SAC for Discrete actions."""

import math

import pytest
import torch
from gymnasium import spaces
from test_distributional import BOX, Constant, transitions
from torch import tensor

from helpers import fit, small, task
from lit_rl import SAC, TQC, CrossQ, InputError
from lit_rl.networks.off_policy_heads import ENTROPY_SHARE
from lit_rl_datamodules.source import Spaces


@pytest.fixture
def model():
    """The policy's odds are 1 : 3 : 4, and the lower critic's values are 0, 4 and 100."""
    actor = {"actor": Constant, "actor_kwargs": {"values": [0.0, math.log(3), math.log(4)]}}
    model = SAC(**actor, critic=Constant, critic_kwargs={"values": [0.0, 8.0, 100.0]}, ent_coef="auto_2")
    model.use_spaces(Spaces(BOX, spaces.Discrete(3), "a test"))
    for critics in (model.networks.critics, model.networks.target_critics):
        critics.members[1].values.data = tensor([1.0, 4.0, 200.0])
    return model


def test_values_are_exact_means_over_the_legal_actions(model):
    mask, entropy = tensor([[True, True, False]]), -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    batch = transitions([0.0], [1.0], action=tensor([1]), mask=mask, next_mask=mask)
    assert model.next_value(batch, None).item() == pytest.approx(3 + 2 * entropy)
    assert model.critic_loss(batch, None)[1]["q_value"] == 6
    loss, stats = model.actor_loss(batch, torch.zeros(1))
    assert (stats["actor_loss"].item(), stats["entropy"].item()) == pytest.approx((-3 - 2 * entropy, entropy))
    loss.backward()
    assert model.policy.actor.values.grad[2] == 0
    assert model.log_temperature[0].grad.item() == pytest.approx(entropy - ENTROPY_SHARE * math.log(2))


def test_a_single_legal_action_leaves_the_temperature_alone(model):
    model.actor_loss(transitions([0.0], [1.0], mask=tensor([[False, True, False]])), torch.zeros(1))[0].backward()
    assert model.log_temperature[0].grad == 0


@pytest.mark.parametrize("cls", [TQC, CrossQ])
def test_its_relatives_need_a_box(cls):
    with pytest.raises(InputError, match="Use DQN, SAC or PPO"):
        fit(small(cls), task())
