"""DDPG, TD3, SAC and DQN: how they explore, when they update, and that they learn."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning import Callback, seed_everything
from torch import nn

import lit_rl
from helpers import Batches, Memory, collector, fit, saved, slow, small, task, task_for, trainer, weights
from lit_rl import DDPG, DQN, SAC, TD3, InputError
from lit_rl.core.acting import Acting
from lit_rl.networks.off_policy_heads import Deterministic, EpsilonGreedy, TanhGaussian
from lit_rl.off_policy.exploration import ActionNoise
from toys import Counter, Encoder, Linear, Masked, Reach, Sampler, Table, vector

CONTINUOUS = [DDPG, TD3, SAC]
ALL = [*CONTINUOUS, DQN]
FLAT, WIDE = spaces.Box(-1, 1, (3,)), spaces.Box(np.float32([0, 10]), np.float32([1, 20]))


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
            moves.extend([self.counters.updates] * times)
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


def test_a_run_ends_although_the_episode_of_its_last_round_does_not():
    assert fit(small(DQN, train_freq=(1, "episode")), task(partial(Counter, 10**6), num_envs=1)).env_steps < 10_100


def test_targets_follow_weights_that_a_callback_has_replaced():
    class Replaces(Callback):
        def on_train_batch_end(self, trainer, model, *args):
            nn.utils.vector_to_parameters(weights(model.policy), model.policy.parameters())

    model = fit(small(DQN), callbacks=[Replaces()])
    model.move_targets()
    assert torch.equal(weights(model.networks.target), weights(model.policy))


def test_the_critics_learn_while_the_actor_is_frozen():
    model = fit(small(TD3), task_for(TD3))
    actor, critics = weights(model.policy.requires_grad_(False)), weights(model.networks.critics)
    model.total_timesteps = 128
    fit(model, task_for(TD3))
    assert torch.equal(actor, weights(model.policy))
    assert not torch.equal(critics, weights(model.networks.critics))


def test_a_loss_needs_its_errors_only_for_priorities():
    class Own(DQN):
        def loss(self, batch):
            return self.networks(batch.observation).square().mean(), {}

    assert fit(small(Own)).global_step == 24
    with pytest.raises(InputError, match="td_error"):
        fit(small(Own, prioritized_replay=True))


def test_ddpg_and_td3_do_not_pass_for_each_other():
    for first, second in ((DDPG, TD3), (TD3, DDPG)):
        with pytest.raises(InputError, match=f"holds a {first.__name__}, not a {second.__name__}"):
            second.load_from_checkpoint(saved(small(first), task_for(first))[1])


# Networks and spaces


@pytest.mark.parametrize(
    ("cls", "space", "advice"),
    [
        *((cls, spaces.Box(-np.inf, np.inf, (2,)), "PPO") for cls in CONTINUOUS),
        *((cls, spaces.Discrete(3), "DQN") for cls in CONTINUOUS if cls is not SAC),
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
    source, noise = collector(task_for(cls).factory.name, 9), policy.head.noise((9,))
    seen = source.inputs[0].normal_()
    fast = Acting(policy, source).sampler()(noise.numpy())
    for array, tensor in zip(fast, policy.step(seen, None, policy.start(seen), noise)[:2], strict=True):
        assert isinstance(array, np.ndarray)
        assert np.allclose(array, tensor.detach(), atol=1e-5)


@pytest.mark.parametrize("cls", [cls if cls in (SAC, DQN) else slow(cls) for cls in ALL])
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
    assert lit_rl.load(path).temperature == SAC.init_from(path).temperature == model.temperature != 1
    assert SAC.init_from(path, ent_coef="auto_0.01").temperature.item() == pytest.approx(0.01)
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
    assert all(f"\n    {name}: " in cls.__doc__ for name in cls().argument_record.own)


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
