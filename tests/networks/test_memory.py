"""Recurrent policies: their maths, the state that learning sees, and that they learn what needs a memory."""

from collections import namedtuple
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from lightning import Callback, seed_everything
from torch import nn

import lit_rl
from helpers import SaveEach, fit, same, small, task, trainer
from lit_rl import A2C, DDPG, DQN, PPO, QRDQN, SAC, TD3, TQC, CrossQ, InputError
from lit_rl.networks.memory import Memory
from lit_rl_datamodules.collection.minibatches import SequenceMinibatches
from lit_rl_datamodules.collection.state import History
from lit_rl_envs.control.recall import Recall
from toys import Bits, Counter, Linear, Sampler, vector

Cue = partial(Recall, 3)


class Sums(nn.Module):
    """A cell whose state is the sum of the episode's features so far, plus 1 for each step."""

    def __init__(self, n_inputs, size):
        super().__init__()

    def forward(self, features, state):
        return state + features[:, :1] + 1


class Named(nn.LSTMCell):
    State = namedtuple("State", "hidden cell")

    def forward(self, features, state=None):
        return self.State(*super().forward(features, state and (state.hidden, state.cell)))


class Lengths(Counter):
    """Episodes of 1, 3 and 11 steps, of which the last are truncated."""

    metadata = {"replayable": True}

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = int(self.np_random.choice([1, 3, 11]))
        self.truncates = self.length == 11
        return result


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize(("steps", "count"), [(7, 3), (2, 1)])
def test_whole_sequences_have_the_values_and_gradients_of_the_cell(cell, steps, count):
    memory = Memory(nn.Linear(2, 3), cell(3, 5), 3, 5).double()
    carry = tuple(torch.randn_like(part) for part in memory.zero_carry(count))
    history = History(torch.randn(steps * count, 2).double(), torch.rand(steps * count) < 0.3, carry, steps)
    weights, results = torch.randn(steps * count, 8).double(), []
    for fast in (True, False):
        assert memory.has_fast_cell == fast
        features = memory(history)
        gradients = torch.autograd.grad((features * weights).sum(), [*memory.parameters()])
        results.append((features, memory.carries(history), gradients))
        memory.cell.register_forward_hook(lambda *_: None)  # which has to be called for every step
    torch.testing.assert_close(*results)


class Estimates(PPO):
    def estimate(self, rollout):
        samples = super().estimate(rollout)
        whole = self._loss_of_rows(samples, next(self.minibatches()))[1]
        self.__dict__.setdefault("seen", []).append((rollout, samples, self.segment(rollout), whole))
        return samples


@pytest.mark.parametrize("mode", AutoresetMode)
def test_ppo_learns_from_the_states_that_it_acted_in(mode):
    raw = {"normalize_observations": False, "learning_rate": 0, "n_steps": 8, "sequence_length": 3}
    model = fit(small(Estimates, recurrent=Sums, recurrent_size=1, **raw), task(vector(Lengths, mode=mode)))
    truncations = 0
    for rollout, samples, segment, stats in model.seen:
        real = torch.ones(16, dtype=torch.bool) if samples.valid is None else samples.valid
        age = samples.observation.observation[real]
        assert torch.equal(samples.observation.carry[0][real], age * (age + 1) / 2)  # 0 exactly at a first step
        assert stats["approx_kl"] < 1e-10
        last = model.evaluate_actions(np.arange(12.0)[:, None]).value[-1] * float(model.reward_normalizer.factor())
        for value in segment.final_value[rollout.truncated]:
            assert value.item() == pytest.approx(last, abs=1e-5)
            truncations += 1
    assert truncations


@pytest.mark.parametrize(("n_steps", "length", "batch_size"), [(8, 3, 7), (7, 32, 256), (12, 4, 1), (9, 1, 4)])
def test_a_pass_has_each_step_once_in_sequences_of_one_shape(n_steps, length, batch_size):
    sampler = SequenceMinibatches(3 * n_steps, 3 * n_steps, 3, length)
    rows = torch.stack(sampler.shuffled(batch_size, 1, torch.Generator(), torch.device("cpu")))
    assert (
        len(rows) == sampler.per_pass(batch_size)
        and rows.shape[1] == min(length, n_steps)
        and (rows[:, 0, 0] >= 0).all()
    )
    assert sorted(rows[rows >= 0].tolist()) == [*range(3 * n_steps)]
    assert ((rows[:, 1:] == rows[:, :-1] + 3) | (rows[:, 1:] < 0)).all()


@pytest.mark.parametrize("make", [lambda: Lengths, partial(vector, Lengths)], ids=["same step", "next step"])
def test_replay_gives_each_step_its_past_and_draws_all_alike(make):
    settings = {"sequence_length": 3, "burn_in": 2, "n_steps": 2, "gamma": 0.5, "buffer_size": 150}
    model = small(DQN, recurrent="gru", learning_starts=299, total_timesteps=300, **settings)
    fit(model, task(make()))
    batch = model.minibatches.sample(30_000, np.random.default_rng(0))
    history, count = batch.observation, len(batch.observation.observation) // batch.observation.length
    age, later = (history.observation[part.picks, 0] for part in (history, batch.next_observation))
    steps_before, first = history.picks // count, history.observation[history.picks % count, 0]
    assert torch.equal(first + steps_before, age) and ((steps_before >= 2) | (first == 0)).all()
    assert torch.equal(batch.reward, torch.where(later - age == 2, age + 1 + 0.5 * (age + 2), age + 1))
    stored = model.replay.observations(model.replay.newest(1000))[:, 0]
    shares = (torch.bincount(values.long(), minlength=11) / len(values) for values in (age, stored))
    torch.testing.assert_close(*shares, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (
            PPO,
            {
                "recurrent": "gru",
                "n_steps": 10,
                "n_epochs": 4,
                "batch_size": 40,
                "gae_lambda": 0,
                "total_timesteps": 4800,
            },
        ),
        (DQN, {"recurrent": "gru", "batch_size": 64, "train_freq": 1, "total_timesteps": 2800}),
    ],
)
def test_it_recalls_a_cue(cls, settings):
    own = {} if cls is PPO else {"sequence_length": 5, "burn_in": 0, "learning_starts": 400}
    model = fit(
        cls(recurrent_size=16, learning_rate=1e-2, net_arch=[16], **settings, **own),
        task(Cue, num_envs=16 if cls is PPO else 8),
    )
    (metrics,) = trainer().validate(model, task(Cue, eval_episodes=20), verbose=False)
    assert metrics["val/return"] == 1
    lit_rl.export(model, "policy.pt2")
    exported, state, agent = torch.export.load("policy.pt2").module(), torch.zeros(4, 16), model.agent()
    for seen in (torch.arange(4), *torch.tensor([4, 4, 4, 5])[:, None].expand(4, 4).contiguous()):
        action, state = exported(seen, state)
        assert torch.equal(action, agent.act(seen))
    assert action.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("cls", "env", "recurrent"),
    [
        (A2C, "lit_rl/CartPole-v0", "LSTM"),
        (QRDQN, "Taxi-v4", "gru"),
        (TD3, "Pendulum-v1", Named),
        (DDPG, "Pendulum-v1", "lstm"),
        (TQC, "Pendulum-v1", "gru"),
    ],
)
def test_the_other_algorithms_resume_exactly_and_load(cls, env, recurrent):
    make, data = partial(small, cls, recurrent=recurrent, recurrent_size=3, total_timesteps=32), partial(task, env)
    whole = fit(make(), data(eval_every=8), callbacks=[saves := SaveEach()])
    assert same(whole, fit(make(), data(eval_every=8), saves.paths[-2]))
    assert same(whole, lit_rl.load(saves.paths[-1]))


def test_validation_and_agents_leave_training_as_it_is():
    class Acts(Callback):
        def on_train_batch_end(self, trainer, module, *args):
            module.agent().act(3)

    alone = fit(small(recurrent="gru", n_steps=7), task(Cue))
    seed_everything(0)
    assert same(
        alone, fit(small(recurrent="gru", n_steps=7), task(Cue, eval_episodes=2, eval_every=14), callbacks=[Acts()])
    )


def test_a_critic_with_keys_of_its_own_reads_the_memory_and_leaves_it_alone():
    space = spaces.Dict(own=spaces.Box(0, 1, (2,)), secret=spaces.Box(0, 1, (1,)))
    model = fit(small(recurrent="gru", critic_keys=["secret"]), task(partial(Sampler, space, spaces.Discrete(2))))
    assert model.agent().act({"own": [0, 1]}) in (0, 1)
    seen = {"own": torch.rand(3, 2), "secret": torch.rand(3, 1)}
    value = model.networks(History(seen, torch.zeros(3, dtype=torch.bool), (), 3))[1]
    assert torch.autograd.grad(value.sum(), model.policy.encoder.cell.weight_hh, allow_unused=True) == (None,)
    forgetful = model.networks(History(seen, torch.ones(3, dtype=torch.bool), (), 3))[1]
    assert value[0] == forgetful[0] and value[2] != forgetful[2]


@pytest.mark.parametrize(
    ("cls", "settings", "words"),
    [
        (PPO, {"recurrent_size": 8}, "`recurrent_size` has no effect"),
        (DQN, {"burn_in": 2}, "`burn_in` has no effect"),
        (PPO, {"recurrent": "gru", "sequence_length": 17}, "beyond `n_steps`"),
        (PPO, {"recurrent": "ltsm"}, "`recurrent` names 'ltsm'"),
        (PPO, {"recurrent": nn.LSTM}, "takes one step"),
        (PPO, {"recurrent": nn.Linear}, r"cell\(features, state\)"),
        (PPO, {"recurrent": "gru", "actor": Linear}, "`recurrent` follows an encoder"),
        (PPO, {"recurrent": "gru", "attention": {}}, "`attention` is a whole network"),
        (DQN, {"recurrent": "gru", "prioritized_replay": True}, "`prioritized_replay`"),
        (SAC, {"recurrent": "gru", "hindsight": True}, "`hindsight` cannot be used with `recurrent`"),
        (CrossQ, {"recurrent": "gru"}, "CrossQ cannot be `recurrent`"),
    ],
)
def test_refusals(cls, settings, words):
    with pytest.raises(InputError, match=words):
        fit(small(cls, **settings), task(Bits if "hindsight" in settings else partial(gym.make, "CartPole-v1")))
