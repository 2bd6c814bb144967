"""`gamma` as a schedule."""

from functools import partial

import pytest
from lightning import seed_everything

import lit_rl
from helpers import fit, same, saved, small, task
from lit_rl import DQN, SAC, InputError
from toys import Counter


def test_each_minibatch_is_discounted_by_the_value_for_its_own_step():
    seen = {}

    class Spy(DQN):
        def update(self, batch):
            first = batch.observation[:, 0] == 0  # the rewards from there are 1 and 2
            seen[self.env_steps] = batch.reward[first][0].item(), batch.discount[first][0].item()
            return super().update(batch)

    gamma = {"kind": "linear", "start": 0.2, "end": 1}
    model = fit(small(Spy, gamma=gamma, n_steps=2, total_timesteps=40, batch_size=256), task(Counter, num_envs=1))
    assert model.trainer.callback_metrics["train/gamma"] == 1
    assert seen[20] == pytest.approx((2.2, 0.36))
    assert seen[35] == pytest.approx((2.8, 0.81))


def test_a_constant_schedule_trains_as_its_number_does():
    models = []
    for gamma in (0.5, {"kind": "constant", "start": 0.5}, lambda remaining: 0.5):
        seed_everything(0)
        models.append(fit(small(DQN, gamma=gamma, normalize_rewards=True, total_timesteps=32)))
    assert same(models[0], models[1]) and same(models[0], models[2])


def test_a_model_that_was_trained_with_a_function_loads_without_it():
    model, path = saved(small(DQN, gamma=lambda remaining: 1 - remaining / 2))
    assert same(model, lit_rl.load(path))


@pytest.mark.parametrize(
    "gamma", [1.1, None, {"kind": "linear", "start": 0.9, "end": 99}, {"start": 0.9}, lambda remaining: 2 * remaining]
)
def test_a_value_that_is_no_discount_is_refused_at_once(gamma):
    for give in (lambda: SAC(gamma=gamma), partial(setattr, SAC(), "gamma", gamma)):
        with pytest.raises(InputError, match="gamma"):
            give()


def test_a_function_that_passes_one_on_its_way_is_refused():
    with pytest.raises(InputError, match="`gamma`"):
        fit(small(DQN, gamma=lambda remaining: 8 * remaining * (1 - remaining)))
