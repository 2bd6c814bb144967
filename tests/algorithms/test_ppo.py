"""PPO's losses, options and logs, and that it learns."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn, tensor

from helpers import Batches, Memory, fit, slow, small, task, trainer, weights
from lit_rl import PPO, EnvDataModule, InputError
from lit_rl.algorithms.ppo import Samples
from toys import Counter, Encoder, Linear, Sampler, vector


class Spy(PPO):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.batches, self.ratios, self.estimates = [], [], []

    def estimate(self, rollout):
        self.estimates.append(super().estimate(rollout))
        return self.estimates[-1]

    def actor_loss(self, ratio, batch):
        self.batches.append(batch)
        self.ratios.append(ratio.detach())
        return super().actor_loss(ratio, batch)


def samples(**fields):
    return Samples(**dict.fromkeys(Samples._fields) | {name: tensor(value) for name, value in fields.items()})


def test_clipped_objective():
    model = PPO(normalize_advantage=False)
    model.scheduled["clip_range"] = tensor(0.2)
    loss = model.actor_loss(tensor([1.5, 0.5, 1.5, 0.5]), samples(advantage=[2.0, 2.0, -1.0, -1.0]))
    assert loss.item() == pytest.approx(-(2.4 + 1.0 - 1.5 - 0.8) / 4)


@pytest.mark.parametrize("filler", [False, True])
def test_advantages_are_standardised_over_real_steps(filler):
    model = PPO()
    model.scheduled["clip_range"] = tensor(0.2)
    batch = samples(advantage=[1.0, 2.0, 3.0])
    if filler:
        batch = samples(advantage=[1.0, 2.0, 3.0, 99.0], valid=[True, True, True, False])
    ratio = tensor([0.9, 1.0, 1.1, 5.0])[: len(batch.advantage)]
    assert model.actor_loss(ratio, batch).item() == pytest.approx(-0.2 / 3)


@pytest.mark.parametrize(("kind", "clip", "expected"), [("mse", None, 5), ("huber", None, 1.5), ("mse", 0.5, 10.625)])
def test_value_loss(kind, clip, expected):
    model = PPO(value_loss=kind)
    if clip:
        model.scheduled["clip_range_vf"] = tensor(clip)
    assert model.critic_loss(tensor([3.0, 3.0]), samples(value=[0.0, 0.0], target=[4.0, 0.0])).item() == expected


class Five(Linear):
    def forward(self, observation):
        return super().forward(observation) * 0 + 5 * observation  # 5 at the final observation, 0 after a reset


@pytest.mark.parametrize(("truncates", "target"), [(True, 5.5), (False, 1.0)])
@pytest.mark.parametrize("batched", [False, True])
def test_a_truncated_step_bootstraps_from_the_final_observation(truncates, target, batched):
    make = partial(Counter, 1, truncates)
    model = small(Spy, gamma=0.9, critic=Five, normalize_observations=False, normalize_rewards=False)
    first = fit(model, task(vector(make) if batched else make)).estimates[0]
    assert (first.target[first.valid] if batched else first.target).unique().tolist() == [target]


@pytest.mark.parametrize("batch_size", [8, 12, 100])
def test_each_sample_once_an_epoch(batch_size):
    model = fit(small(Spy, total_timesteps=32, batch_size=batch_size, n_epochs=3), task("Pendulum-v1"))
    epochs = torch.cat([batch.action for batch in model.batches]).view(3, 32)
    assert torch.equal(epochs.sort().values, model.estimates[0].action.flatten().sort().values.expand(3, -1))
    assert not torch.equal(epochs[0], epochs[1])
    assert model.global_step == 3 * -(-32 // batch_size)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_first_ratio_is_one_with_dropout_and_batch_norm(precision):
    model = small(Spy, total_timesteps=96, encoder=Encoder, encoder_kwargs={"noisy": True})
    fit(model, task("Pendulum-v1"), precision=precision)
    for ratio in model.ratios[::4]:
        assert ratio.tolist() == pytest.approx([1.0] * 16, abs=1e-5)
    assert model.policy.encoder[1].running_mean.any()
    model.train()
    assert model.predict([1.0, 0.0, 0.5]) == model.predict([1.0, 0.0, 0.5])


def test_target_kl_stops_before_the_offending_step():
    model = fit(small(Spy, total_timesteps=32, n_epochs=50, learning_rate=0.01, target_kl=1e-3))
    divergences = [(ratio - 1 - ratio.log()).mean() for ratio in model.ratios]
    assert max(divergences[:-1]) <= 1.5e-3 < divergences[-1]
    assert model.global_step == len(divergences) - 1


def test_schedules_follow_the_steps():
    log, linear = Memory(), {"kind": "linear", "start": 0.1}
    model = small(total_timesteps=128, learning_rate=linear, clip_range=linear, ent_coef=lambda left: left / 10)
    fit(model, logger=log, log_every_n_steps=1)
    for name in ("learning_rate", "clip_range", "ent_coef"):
        assert log.series(f"train/{name}") == pytest.approx({32: 0.1, 64: 0.075, 96: 0.05, 128: 0.025})


def test_entropy_bonus_widens_the_policy():
    assert fit(small(ent_coef=100.0, learning_rate=0.01), task("Pendulum-v1")).policy.head.log_std > 0.07


def built(**kwargs):
    model = small(**kwargs)
    trainer().validate(model, task(eval_episodes=1), verbose=False)
    return model


@pytest.mark.parametrize(
    ("options", "actor_step", "critic_step"),
    [
        ({"learning_rate": 0.5, "critic_learning_rate": 0.25, "critic_max_grad_norm": 0.002}, 0.0005, 0.0005),
        ({"learning_rate": 1.0, "critic_learning_rate": 0.0, "critic_max_grad_norm": 1.0}, 0.001, 0.0),
    ],
)
def test_own_rates_and_clipping(options, actor_step, critic_step):
    model = built(total_timesteps=32, batch_size=32, n_epochs=1, optimizer="SGD", max_grad_norm=0.001, **options)
    parts = model.policy, model.networks.critic
    before = [weights(part) for part in parts]
    fit(model)
    moved = [(weights(part) - old).norm().item() for part, old in zip(parts, before, strict=True)]
    assert moved == pytest.approx([actor_step, critic_step], rel=0.01)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"net_arch": [8]}, 40 + 18 + 40 + 9),
        ({"net_arch": {"shared": [8], "vf": [2]}}, 40 + 18 + 18 + 3),
        ({"net_arch": [], "encoder": Encoder}, 40 + 18 + 9),
        ({"net_arch": [], "encoder": "toys:Encoder", "share_encoder": False}, 40 + 18 + 40 + 9),
        ({"actor": Linear, "critic": Linear}, 10 + 5),
    ],
)
def test_architectures(options, count):
    model = built(**options)
    before = weights(model)
    assert len(before) == count
    assert (weights(fit(model)) != before).all()


def test_orthogonal_initialisation_leaves_a_users_network_alone():
    encoder = nn.Linear(4, 64)
    before, model = weights(encoder), built(encoder=lambda space: encoder)
    hidden, output = model.policy.actor[0].weight, model.policy.actor[-1].weight
    torch.testing.assert_close(hidden @ hidden.T, 2 * torch.eye(64))
    torch.testing.assert_close(output.norm(dim=1), torch.full((2,), 0.01))
    assert torch.equal(weights(encoder), before)


def test_critic_keys_are_hidden_from_the_actor():
    space = Dict({"seen": Box(-1, 1, (2,)), "secret": Box(-1, 1, (3,))})
    model = fit(small(critic_keys=["secret"]), task(partial(Sampler, space, Discrete(2)), eval_episodes=1))
    assert model.predict({"seen": [0.0, 0.0]}) in (0, 1)
    first, second = (model.networks({"seen": torch.zeros(1, 2), "secret": torch.full((1, 3), x)}) for x in (0.0, 1.0))
    assert torch.equal(first[0], second[0])
    assert first[1] != second[1]


@pytest.mark.parametrize(
    "options",
    [
        {"n_steps": 1.5},
        {"gamma": 1.1},
        {"max_grad_norm": 0},
        {"value_loss": "l1"},
        {"compile": "yes"},
        {"net_arch": {"qf": [8]}},
        {"net_arch": {"shared": [8]}, "share_encoder": False},
        {"critic_keys": ["x"]},
        {"encoder": nn.Linear(4, 4)},
        {"encoder_kwargs": {"width": 3}},
        {"actor": lambda space, n: nn.Linear(4, 7)},
        {"activation_fn": "Rleu"},
        {"optimizer_kwargs": {"lr": 1.0}},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        fit(small(**options))


def test_logs_are_raw_and_against_environment_steps():
    log, batches = Memory(), Batches()
    fit(small(total_timesteps=50), task(Counter), logger=log, callbacks=[batches])
    step, row = log.rows[-1]
    names = "loss policy_loss value_loss entropy approx_kl clip_fraction explained_variance grad_norm"
    expected = {f"train/{name}" for name in [*names.split(), "learning_rate", "steps_per_second"]}
    expected |= {
        f"{a}/{b}" for a in ("values", "advantages", "returns", "actions") for b in ("mean", "std", "min", "max")
    }
    assert step == 64
    assert expected <= set(row)
    assert [row[f"train/{name}"] for name in ("return", "length", "cost", "success_rate")] == [6, 3, 7, 1]
    assert row["actions/mean"] == batches.seen[-1].action.float().mean()


def test_divergence_stops_the_run():
    with pytest.raises(InputError, match="diverged"):
        fit(small(optimizer="SGD", learning_rate=1e30, max_grad_norm=None))


def test_one_seed_gives_one_result():
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(weights(fit()).tolist())
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", slow("64-true")])
def test_learns_cartpole(precision):
    model = fit(PPO(total_timesteps=16_000), EnvDataModule("CartPole-v1"), precision=precision)
    assert model.trainer.callback_metrics["val/return"] > 150  # at random, 22


class Reach(gym.Env):
    """The reward is minus the distance from the action to ten times the observation's excess over 1,000."""

    observation_space, action_space = Box(1000, 1001, (1,)), Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(1000, 1001, 1).astype("float32")
        return self.state, {}

    def step(self, action):
        return self.state, -abs(action[0] - 10 * (self.state[0] - 1000)), True, False, {}


@pytest.mark.parametrize("squash", [False, slow(True)])
def test_learns_continuous_actions_from_badly_scaled_observations(squash):
    model = PPO(total_timesteps=10_000, n_steps=64, batch_size=128, squash_output=squash)
    fit(model, EnvDataModule(Reach, eval_episodes=50))
    assert model.trainer.callback_metrics["val/return"] > -0.8  # the best constant action gets -2.5
