"""DDPG, TD3, SAC and DQN: their losses against worked values, and when they update."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning import Callback, seed_everything
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import lit_rl
from helpers import Batches, Memory, fit, saved, small, task, task_for, trainer, weights
from lit_rl import DDPG, DQN, SAC, TD3, InputError, Transitions
from lit_rl.exploration import ActionNoise
from lit_rl.networks.architecture import Architecture
from lit_rl.networks.critics import Critics
from lit_rl.networks.layers import MLP
from lit_rl.networks.q_networks import Dueling
from lit_rl.networks.replay_heads import Deterministic, EpsilonGreedy, TanhGaussian
from toys import Counter, Encoder, Linear, Masked, Reach, Sampler, vector

CONTINUOUS = [DDPG, TD3, SAC]
ALL = [*CONTINUOUS, DQN]
FLAT, WIDE = spaces.Box(-1, 1, (3,)), spaces.Box(np.float32([0, 10]), np.float32([1, 20]))


class Table(nn.Module):
    """Gives the same values for every observation."""

    def __init__(self, space, n_outputs, values=(0.0, 0.0)):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, observation):
        return self.values.expand(len(observation), -1)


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


# Losses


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
    design = Architecture([8, 8], activation, layer_norm=layer_norm, parts=("pi", "qf"))
    torch.manual_seed(1)
    critics = Critics(FLAT, 2, 2, design)
    torch.manual_seed(1)
    separate = [MLP(5, [8, 8], activation, 1, layer_norm=layer_norm) for _ in range(2)]
    seen, action = torch.randn(6, 3), torch.randn(6, 2)
    expected = torch.stack([network(torch.cat([seen, action], 1))[:, 0] for network in separate])
    assert torch.allclose(critics(seen, action), expected, atol=1e-6)
    assert torch.allclose(critics(seen, action, count=1), expected[:1], atol=1e-6)
    assert len(weights(critics)) == 2 * len(weights(separate[0]))


def test_each_critic_and_the_actor_have_an_encoder_of_their_own():
    networks = built(SAC(encoder=Encoder), WIDE).networks
    assert len({encoder[0].weight.data_ptr() for encoder in (*networks.critics.members, networks.policy.encoder)}) == 3


# Exploration


@pytest.mark.parametrize("head", [Deterministic(WIDE, "TD3", 0.1), TanhGaussian(WIDE, "SAC")])
def test_an_output_of_zero_is_the_middle_of_the_box(head):
    assert head.to_env(head.sample(torch.zeros(1, head.n_inputs), None, None)).tolist() == [[0.5, 15]]


def test_exploration_scales_with_the_range_and_differs_by_row():
    actions = []

    class Noting(Sampler):
        def step(self, action):
            actions.append(action)
            return super().step(action)

    model = small(TD3, total_timesteps=2000, learning_starts=1000, gradient_steps=0, actor=Table, action_noise=0.2)
    fit(model, task(partial(Noting, FLAT, WIDE)))
    warm_up, later = np.split(np.array(actions), 2)
    assert warm_up.std(0) == pytest.approx([12**-0.5, 10 * 12**-0.5], rel=0.1)
    assert later.mean(0) == pytest.approx([0.5, 15], rel=0.03)
    assert later.std(0) == pytest.approx([0.1, 1.0], rel=0.1)
    assert abs(np.corrcoef(later[0::2, 0], later[1::2, 0])[0, 1]) < 0.15


def test_ornstein_uhlenbeck_noise_has_its_stationary_moments():
    noise = ActionNoise({"kind": "ornstein-uhlenbeck", "sigma": 0.2, "theta": 0.15, "dt": 1})
    state, rng = np.zeros((20_000, 1)), np.random.default_rng(0)
    *_, before, after = (noise.advance(state, 0.2, rng)[:, 0].copy() for _ in range(50))
    assert after.std() == pytest.approx(0.2 / math.sqrt(1 - 0.85**2), rel=0.03)
    assert np.corrcoef(before, after)[0, 1] == pytest.approx(0.85, abs=0.01)


def test_ornstein_uhlenbeck_noise_starts_afresh_in_each_episode():
    starts = []

    class Watched(DDPG):
        def exploration_noise(self, last):
            starts.append(not last.any())
            return super().exploration_noise(last)

    model = small(
        Watched, total_timesteps=15, learning_starts=0, action_noise={"kind": "ornstein-uhlenbeck", "sigma": 1}
    )
    fit(model, task(partial(Sampler, FLAT, WIDE), num_envs=1))
    assert starts == [True, False, False, False, False] * 3


def test_epsilon_greedy_is_uniform_over_the_legal_actions():
    head, mask = EpsilonGreedy(spaces.Discrete(4), "DQN", 0.3), torch.tensor([[True, True, False, True]])
    chosen = head.sample(torch.tensor([[-3e9, -2e9, 5.0, -4e9]]), mask, head.noise((20_000,)))
    assert (chosen.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.8, 0, 0.1], abs=0.01)


@pytest.mark.parametrize("via", ["info", "observation", "method"])
def test_dqn_draws_only_legal_actions(via):
    model = fit(small(DQN, exploration_fraction=1.0), task(partial(Masked, via=via), eval_episodes=2))
    assert model.trainer.callback_metrics["val/return"] == 4
    assert model.trainer.callback_metrics["train/critic_loss"] < 10
    if via != "observation":
        with pytest.raises(InputError, match="action_mask"):
            model.predict([1.0])


# When they update


@pytest.mark.parametrize(
    ("num_envs", "train_freq", "gradient_steps", "starts", "steps", "updates"),
    [
        (1, 1, 1, 10, 100, 90),
        (4, 1, 1, 10, 100, 23),
        (1, 4, 1, 12, 100, 22),
        (3, 7, 2, 21, 105, 8),
        (8, 2, -1, 20, 112, 96),
        (1, 300, 300, 0, 300, 300),
        (1, (2, "episode"), -1, 6, 102, 96),
        (2, 1, 0, 0, 100, 0),
    ],
)
def test_updates_are_counted_as_stable_baselines3_counts_them(
    num_envs, train_freq, gradient_steps, starts, steps, updates
):
    model = small(
        DQN, total_timesteps=100, train_freq=train_freq, gradient_steps=gradient_steps, learning_starts=starts
    )
    fit(model, task(Counter, num_envs=num_envs))
    assert (model.env_steps, model.global_step) == (steps, updates)


def moves_of(cls, data, **kwargs):
    """The number of updates at which each move of the targets came."""
    moves = []

    class Watched(cls):
        def move_targets(self, times=1):
            moves.extend([self.done.updates] * times)
            super().move_targets(times)

    return fit(small(Watched, **kwargs), data), moves


@pytest.mark.parametrize("num_envs", [1, 8])
def test_dqns_target_period_is_in_environment_steps(num_envs):
    settings = {"total_timesteps": 5010, "target_update_interval": 501, "train_freq": 10}
    assert len(moves_of(DQN, task(Counter, num_envs=num_envs), **settings)[1]) == 10


def test_td3_delays_its_actor_and_its_targets():
    model, moves = moves_of(TD3, task_for(TD3, num_envs=1), total_timesteps=10, learning_starts=0, policy_delay=3)
    steps = [next(iter(optimizer.state.values()))["step"] for optimizer in model.trainer.optimizers]
    assert (steps, moves) == ([10, 3], [3, 6, 9])


@pytest.mark.parametrize("cls", CONTINUOUS)
@pytest.mark.parametrize("tau", [0.25, 1.0])
def test_targets_move_softly_or_are_copied(cls, tau):
    delay = 2 if cls is TD3 else 1
    settings = {"learning_starts": 0, "total_timesteps": 3 * delay, "target_update_interval": 3, "learning_rate": 0.1}
    first = []

    class Start(Callback):
        def on_train_start(self, trainer, model):
            first.extend(weights(live) for _, live in model.targets())

    model = fit(small(cls, tau=tau, **settings), task_for(cls, num_envs=1), callbacks=[Start()])
    for start, (target, live) in zip(first, model.targets(), strict=True):
        assert not torch.allclose(start, weights(live))
        assert torch.allclose(weights(target), start.lerp(weights(live), tau), atol=1e-6)


@pytest.mark.parametrize("cls", ALL)
def test_the_length_of_cycles_and_validation_change_nothing(cls):
    results = []
    for options in ({}, {"eval_every": 6, "eval_episodes": 1, "eval_max_steps": 3}):
        seed_everything(1)
        model = small(cls, train_freq=3, normalize_observations=True, normalize_rewards=True, prioritized_replay=True)
        results.append(weights(fit(model, task_for(cls, **options))))
    assert torch.equal(*results)


def test_validation_comes_every_eval_every_steps_and_callbacks_see_each_step():
    log, batches = Memory(), Batches()
    data = task(Counter, eval_episodes=1, eval_every=100)
    fit(small(DQN, total_timesteps=300, train_freq=3), data, logger=log, callbacks=[batches])
    assert list(log.series("val/return")) == [100, 200, 300]
    assert torch.cat([batch.reward for batch in batches.seen])[:, 0].tolist() == [1, 2, 3] * 50
    assert sum(len(batch.episodes) for batch in batches.seen) == 100


def test_a_next_step_resets_count_for_nothing():
    model = fit(
        small(DQN, total_timesteps=60, train_freq=4, gradient_steps=-1, learning_starts=0), task(vector(Counter))
    )
    assert (model.env_steps, model.global_step, len(model.replay)) == (60, 60, 60)


def test_max_steps_stops_inside_a_cycle():
    assert fit(small(DQN, total_timesteps=10**4), max_steps=7).global_step == 7


# Networks and spaces


@pytest.mark.parametrize(
    ("cls", "space", "advice"),
    [
        *((cls, spaces.Box(-np.inf, np.inf, (2,)), "PPO") for cls in CONTINUOUS),
        *((cls, spaces.Discrete(3), "DQN") for cls in CONTINUOUS),
        (DQN, WIDE, "SAC"),
        (DQN, spaces.MultiDiscrete([2, 2]), "PPO"),
    ],
)
def test_an_unfit_action_space_is_refused_with_an_algorithm_that_fits(cls, space, advice):
    with pytest.raises(InputError, match=rf"{cls.__name__} needs .* is {type(space).__name__}\(.*Use {advice}"):
        fit(small(cls), task(partial(Sampler, FLAT, space)))


@pytest.mark.parametrize("cls", [SAC, TD3, DQN])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.Box(0, 255, (3, 36, 36), np.uint8),
        spaces.Dict({"a": spaces.Tuple([FLAT, spaces.MultiBinary(2)]), "b": spaces.Box(0, 255, (8, 8, 3), np.uint8)}),
    ],
    ids=["discrete", "image", "nested"],
)
def test_any_observation_trains_and_reloads(cls, space):
    actions = spaces.Discrete(3, start=-1) if cls is DQN else spaces.Box(0, 5, (2, 2))
    model = small(cls, total_timesteps=24, normalize_observations=True, layer_norm=True)
    _, path = saved(model, task(partial(Sampler, space, actions)))
    seen = space.sample()
    assert np.array_equal(lit_rl.load(path).predict(seen), model.predict(seen))
    assert actions.contains(model.predict(seen))
    assert actions.contains(model.predict(seen, deterministic=False))


@pytest.mark.parametrize("cls", ALL)
def test_the_normaliser_sees_each_step_once_and_reloads(cls):
    far = spaces.Box(999, 1001, (3,))
    model = small(cls, total_timesteps=512, train_freq=64, normalize_observations=True, normalize_rewards=True)
    _, path = saved(model, task(partial(Sampler, far, spaces.Discrete(3) if cls is DQN else WIDE), num_envs=4))
    moments = model.policy.normalizer.moments
    assert moments.count == model.reward_normalizer.moments.count == 4 * 96
    assert moments.variance.tolist() == pytest.approx([1 / 3] * 3, rel=0.2)
    seen = np.stack([far.sample() for _ in range(20)])
    assert np.array_equal(lit_rl.load(path).predict(seen), model.predict(seen))


@pytest.mark.parametrize("cls", ALL)
def test_batch_norm_learns_and_reaches_the_targets_while_predict_repeats(cls):
    hard = {"target_update_interval": 1} if cls is DQN else {}
    model = fit(small(cls, encoder=Encoder, encoder_kwargs={"noisy": True}, **hard), task_for(cls))
    model.move_targets()
    for target, live in model.targets():
        for own, other in zip(target.modules(), live.modules(), strict=True):
            if isinstance(own, nn.BatchNorm1d):
                assert own.running_mean.any()
                assert torch.equal(own.running_mean, other.running_mean)
    seen = np.random.randn(30, *model.spaces[0].shape)
    assert np.array_equal(model.predict(seen), model.predict(seen))


def test_only_the_critics_see_critic_keys():
    space = spaces.Dict({"seen": FLAT, "secret": FLAT})
    model = fit(small(TD3, critic_keys=["secret"], normalize_observations=True), task(partial(Sampler, space, WIDE)))
    assert WIDE.contains(model.predict({"seen": FLAT.sample()}))


@pytest.mark.parametrize(
    ("cls", "options"), [(DDPG, {}), (SAC, {}), (DQN, {}), (DQN, {"dueling": True, "normalize_observations": True})]
)
def test_acting_through_numpy_equals_the_network(cls, options):
    policy = fit(small(cls, **options), task_for(cls)).policy
    seen, noise = torch.randn(9, *policy.observation_space.shape), policy.head.noise((9,))
    fast = policy.sampler(seen, None)(noise.numpy())
    for array, tensor in zip(fast, policy.act(seen, None, noise), strict=True):
        assert isinstance(array, np.ndarray)
        assert np.allclose(array, tensor.detach(), atol=1e-5)


@pytest.mark.parametrize("cls", ALL)
def test_compiled_updates_equal_eager_ones(traced, cls):
    results = []
    for compile in (False, True):
        seed_everything(1)
        options = {"prioritized_replay": True, "n_steps": 2, "normalize_rewards": True, "max_grad_norm": 1.0}
        model = small(cls, compile=compile, learning_rate={"kind": "linear", "start": 1e-3}, **options)
        results.append(weights(fit(model, task_for(cls))))
        assert model.compiled == compile
    assert torch.allclose(*results, atol=1e-4)


def test_inductor_compiles_an_off_policy_update():
    results = []
    for compile in (False, True):
        seed_everything(1)
        results.append(weights(fit(small(SAC, compile=compile), task_for(SAC))))
    assert torch.allclose(*results, atol=1e-4)


def test_sacs_temperature_is_learned_and_saved_or_fixed():
    model, path = saved(small(SAC), task_for(SAC))
    assert lit_rl.load(path).temperature == model.temperature != 1
    assert fit(small(SAC, ent_coef=0.2), task_for(SAC)).temperature.item() == pytest.approx(0.2)


def test_diverged_weights_never_reach_the_environment():
    with pytest.raises(InputError, match="diverged"):
        fit(small(SAC, learning_rate=1e30, total_timesteps=4000), task(partial(Sampler, FLAT, WIDE)))


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (DQN, {"train_freq": (1, "hour")}),
        (DQN, {"train_freq": 1.5}),
        (DQN, {"gradient_steps": -2}),
        (DQN, {"q_network": Linear, "dueling": True}),
        (SAC, {"ent_coef": "auto_x"}),
        (SAC, {"net_arch": {"vf": [8]}}),
        (TD3, {"action_noise": {"kind": "pink", "sigma": 1}}),
        (TD3, {"action_noise": {"theta": 1, "sigma": 1}}),
        (DDPG, {"tau": 2}),
    ],
)
def test_a_bad_argument_is_named(cls, arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        cls(**arguments)


@pytest.mark.parametrize("cls", ALL)
def test_every_argument_is_documented(cls):
    assert all(f"\n    {name}: " in cls.__doc__ for name in cls().own_arguments)


# Learning


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (DDPG, {"action_noise": 0.3}),
        (TD3, {"action_noise": 0.3, "prioritized_replay": True}),
        (SAC, {"ent_coef": "auto_0.05", "n_steps": 2, "layer_norm": True}),
        (DQN, {"dueling": True, "target_update_interval": 50}),
    ],
)
def test_it_learns_a_delayed_reward(cls, options):
    settings = {"total_timesteps": 1600, "learning_starts": 400, "batch_size": 64, "net_arch": [32, 32], "tau": 0.1}
    run = trainer()
    run.fit(small(cls, learning_rate=3e-3, **settings | options), task(partial(Reach, cls is DQN), eval_episodes=10))
    assert run.callback_metrics["val/return"] > 0.8
