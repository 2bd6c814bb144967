"""Samplers of a user's own, on a replay that no environment has filled."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from helpers import SaveEach, fit, same, small, task_for
from lit_rl import DQN, InputError
from lit_rl_datamodules import Replay, Sampler
from lit_rl_datamodules.adapters.base import Ending
from lit_rl_datamodules.collection.rollout import Step
from lit_rl_datamodules.replay.n_step import NStep
from lit_rl_datamodules.replay.storage import Fields


class Newest(Sampler):
    def choose(self, count, generator):
        return list(self.replay.newest(count))

    def weights(self, ids):
        return np.arange(len(ids)) / 2


class Hardest(Sampler):
    def __init__(self, replay):
        super().__init__(replay)
        self.priorities = replay.keep_priorities()

    def choose(self, count, generator):
        return self.priorities.draw(count, generator)

    def feedback(self, ids, errors):
        self.priorities[ids] = errors


def counting(sampler, steps, n_steps=1):
    """Minibatches of the steps from 0 to 1, 1 to 2 and so on, in episodes of three, with the reward 1."""
    replay = Replay(Fields(spaces.Box(0, 99, ()), [torch.zeros(1)], torch.tensor(0)), size=12)
    minibatches = NStep(sampler(replay), 0.5, n_steps)
    replay.begin([np.zeros(1)])
    for now in range(1, steps + 1):
        endings = [] if now % 3 else [Ending(0, True, [np.array(now)], {})]
        replay.add(Step(np.zeros(1), np.ones(1), endings, [], []), [np.array([now])])
    return minibatches


@pytest.mark.parametrize("steps", [4, 7, 10, 31])
def test_a_sampler_of_the_newest_gets_windows_and_weights(steps):
    batch = counting(Newest, steps, n_steps=2).sample(4, np.random.default_rng(0))
    assert batch.observation.tolist() == [steps - 1, steps - 2, steps - 3, steps - 4]
    assert (batch.reward.tolist(), batch.discount.tolist()) == ([1, 1, 1.5, 1.5], [0.5, 0, 0, 0.25])
    assert (batch.weight.tolist(), batch.weight.dtype) == ([0, 0.5, 1, 1.5], torch.float32)


def test_newest_looks_past_any_number_of_episodes_without_a_step():
    replay = counting(Newest, 2).replay
    for _ in range(8):
        replay.begin([np.zeros(1)])
    assert replay.latest(1).tolist() == [1]
    assert len(replay.newest(100)) == len(replay) == 2


def test_a_samplers_priorities_are_saved_and_rolled_back():
    minibatches, loaded, rng = counting(Hardest, 5), counting(Hardest, 0), np.random.default_rng(0)
    minibatches.feed_back((minibatches.sample(99, rng).observation == 3) * 7.0)
    minibatches.replay.remember()
    minibatches.sampler.priorities[minibatches.replay.newest(5)] = 9
    minibatches.replay.roll_back()
    loaded.replay.load_state_dict(minibatches.replay.state_dict())
    for each in (minibatches, loaded):
        assert set(each.sample(99, rng).observation.tolist()) == {3}
        assert each.sampler.priorities.highest == 7


@pytest.mark.parametrize("ids", [[0], [0, 3], [0, 99], [0.0, 1.0], None])
def test_ids_of_no_transition_are_refused(ids):
    class Wrong(Sampler):
        def choose(self, count, generator):
            return ids

    with pytest.raises(InputError, match=r"Wrong\.choose must return 2 ids"):
        counting(Wrong, 5).sample(2, np.random.default_rng(0))


@pytest.mark.parametrize(("errors", "message"), [(None, "td_error"), (-torch.ones(2), "must not be negative")])
def test_missing_errors_and_negative_priorities_are_refused(errors, message):
    minibatches = counting(Hardest, 5)
    minibatches.sample(2, np.random.default_rng(0))
    with pytest.raises(InputError, match=message):
        minibatches.feed_back(errors)


class Counts(Hardest):
    """Mixes all that a sampler can use: the newest, random and prioritised ids, weights, and a state of its own."""

    calls = 0

    def choose(self, count, generator):
        self.calls += 1
        parts = self.replay.newest(1), self.replay.random(1, generator), super().choose(count - 2, generator)
        return np.concatenate(parts)

    def weights(self, ids):
        return 1 / (self.priorities[ids] + self.calls % 5 + 1)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class OwnSampler(DQN):
    def sampler(self, replay):
        return Counts(replay)


def test_a_run_with_a_users_sampler_resumes_exactly():
    def run(*args, **kwargs):
        return fit(small(OwnSampler, total_timesteps=40, n_steps=2, buffer_size=20), task_for(DQN), *args, **kwargs)

    whole = run(callbacks=[saves := SaveEach()])
    assert whole.minibatches.sampler.calls == whole.global_step > 0
    assert same(whole, run(saves.paths[-4]))


def test_prioritized_replay_is_refused_beside_a_sampler_that_ignores_it():
    with pytest.raises(InputError, match="`prioritized_replay` has no effect unless `sampler`"):
        fit(small(OwnSampler, prioritized_replay=True), task_for(DQN))
