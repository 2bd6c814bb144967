"""`evaluate_actions`."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats

from helpers import fit, small, task
from lit_rl import DQN, PPO, SAC, TD3, TQC, InputError
from toys import Counter, Orders, Sampler, Table

SEEN = np.float32([1, 0, 0])


def test_a_box_has_its_density_in_its_own_units():
    model = fit(small(total_timesteps=32), task("Pendulum-v1"))  # whose actions run from -2 to 2
    normal = stats.norm(model.predict(SEEN)[0], 2 * model.policy.head.log_std.exp().item())
    result = model.evaluate_actions(SEEN, [0.7])
    assert (result.log_prob, result.entropy) == pytest.approx((normal.logpdf(0.7), normal.entropy()), rel=1e-5)


@pytest.mark.parametrize("make", [partial(small, squash_output=True), partial(small, TQC)])
def test_a_squashed_density_adds_up_to_one(make):
    model, actions = fit(make(total_timesteps=32), task("Pendulum-v1")), np.linspace(-2, 2, 4001)[1:-1, None]
    result = model.evaluate_actions(np.tile(SEEN, (len(actions), 1)), actions)
    assert np.exp(result.log_prob).sum() * 1e-3 == pytest.approx(1, abs=0.01)
    assert result.value.shape == (len(actions),) and result.entropy is None


def test_masked_choices_have_no_probability():
    model = fit(small(SAC, total_timesteps=32), task("Taxi-v4"))
    result = model.evaluate_actions(torch.full((6,), 7), torch.arange(6), torch.tensor([[1, 1, 0, 0, 0, 1]] * 6))
    assert result.log_prob.exp().sum().item() == pytest.approx(1) and not result.log_prob.exp()[2:5].any()


@pytest.mark.parametrize("cls", [PPO, DQN])
def test_values_are_in_the_unit_of_the_rewards(cls):
    rate = {"kind": "linear", "start": 2e-2}
    own = {"n_epochs": 10} if cls is PPO else {"target_update_interval": 10}
    model = small(cls, total_timesteps=640, gamma=0.5, normalize_rewards=True, learning_rate=rate, **own)
    fit(model, task(Counter))  # it pays 1, 2 and 3
    assert model.evaluate_actions([[0], [1], [2]]).value == pytest.approx([2.75, 3.5, 3], abs=0.15)


def test_what_has_no_distribution_gives_none():
    model = fit(small(DQN, q_network=Table, q_network_kwargs={"values": (1.0, 4.0)}, net_arch=None, learning_rate=0))
    assert model.evaluate_actions([0] * 4) == (4, None, None) and model.evaluate_actions([0] * 4, 0).value == 1
    assert fit(small(TD3), task("Pendulum-v1")).evaluate_actions(SEEN)[1:] == (None, None)


def test_the_default_is_the_most_likely_action():
    model, mask = fit(small(total_timesteps=32), task(Orders)), {"supplier": [0, 1, 1]}
    given = model.evaluate_actions([1], model.predict([1], action_mask=mask), mask)
    assert given == pytest.approx(model.evaluate_actions([1], action_mask=mask), abs=1e-5)


def test_bad_inputs_are_named():
    space = spaces.Dict(own=spaces.Box(0, 1, (1,)), secret=spaces.Box(0, 1, (1,)))
    model = fit(small(critic_keys=["secret"]), task(partial(Sampler, space, spaces.Discrete(2))))
    whole = {"own": [0], "secret": [1]}
    for arguments, words in [
        (({"own": [0]},), "secret"),
        ((whole, 2), "action is outside"),
        ((whole, [0, 1]), "2 act"),
    ]:
        with pytest.raises(InputError, match=words):
            model.evaluate_actions(*arguments)
