"""A2C's loss, and its cycles of several rollouts."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning import seed_everything
from test_distributional import BOX, Constant
from torch import tensor

from helpers import Batches, SaveEach, fit, same, saved, small, task
from lit_rl import A2C
from lit_rl.on_policy import Samples, Segment
from lit_rl_datamodules.source import Spaces


def test_the_loss_of_three_steps():
    """Every value is 2. The second step is truncated in a state of value 10."""
    own = {"actor": Constant, "actor_kwargs": {"values": [0.0, math.log(3)]}, "critic": partial(Constant, n_outputs=1)}
    model = A2C(gamma=0.5, normalize_rewards=False, critic_kwargs={"values": [2.0]}, **own)
    model.use_spaces(Spaces(BOX, spaces.Discrete(2), "a test"))
    model.scheduled["ent_coef"] = tensor(0.0)
    rows = [0, 1, 1], [1.0, 2.0, 4.0], [False] * 3, [False, True, False], [0.0, 10.0, 0.0]
    action, reward, terminated, truncated, final = (tensor(row)[:, None] for row in rows)
    loss, stats = model.loss(Segment(torch.zeros(4, 1), None, action, reward, terminated, truncated, None, final))
    advantages = 4.5 - 2, 7 - 2, 5 - 2
    assert stats["value_loss"].item() == pytest.approx(sum(each**2 for each in advantages) / 3)
    assert stats["policy_loss"].item() == pytest.approx(-(2.5 * math.log(0.25) + 8 * math.log(0.75)) / 3)
    loss.backward()
    assert model.networks.critic.values.grad.item() == pytest.approx(-sum(advantages) / 3)


@pytest.mark.parametrize(("mean", "slope"), [(0.9, 0), (1.5, 0.2 * 0.5), (-3, 0.2 * -2)])
def test_a_mean_beyond_a_bound_is_pulled_back(mean, slope):
    """The second component has no bounds, and the third no range."""
    space = spaces.Box(np.float32([0, -np.inf, 1]), np.float32([10, np.inf, 1]))
    model = A2C(actor=Constant, actor_kwargs={"values": [float(mean), 9.0, 9.0]})
    model.use_spaces(Spaces(BOX, space, "a test"))
    batch = Samples(**dict.fromkeys(Samples._fields))
    model.penalised(tensor(0.0), model.networks(torch.zeros(2, 1))[0], batch).backward()
    assert model.policy.actor.values.grad.tolist() == pytest.approx([slope, 0, 0])


def test_a_cycle_has_several_rollouts_and_the_run_ends_with_the_one_that_reaches_its_total():
    make, data = partial(small, A2C, total_timesteps=500), partial(task, eval_every=56)
    whole = fit(make(), data(), callbacks=[batches := Batches(), saves := SaveEach()])
    assert [len(batch.reward) for batch in batches.seen[:4]] == [8, 8, 12, 8]
    assert (whole.env_steps, whole.global_step, sum(batch.steps for batch in batches.seen)) == (504, 63, 504)
    assert same(whole, fit(make(), data(), saves.paths[4]))
    seed_everything(0)
    stopped, path = saved(make(), data(), max_steps=5)
    assert stopped.global_step == 7
    assert same(whole, fit(make(), data(), path))


def test_adamw_keeps_the_algorithms_momentum():
    assert fit(small(A2C, optimizer="AdamW")).trainer.optimizers[0].defaults["betas"] == (0, 0.99)


def test_residual_blocks_start_orthogonal_too():
    (model := A2C(residual=True, net_arch=[8])).use_spaces(Spaces(BOX, BOX, "a test"))
    inner = model.policy.actor[1][1]
    torch.testing.assert_close(inner.weight.T @ inner.weight, 2 * torch.eye(8))
