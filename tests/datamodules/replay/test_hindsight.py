"""Relabelled minibatches are what the environment would have given for the new goal."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from helpers import SaveEach, fit, same, slow, small, task, trainer
from lit_rl import DQN, InputError
from toys import Bits

GAMMA, FAR = 0.5, 10**6


class Counting(gym.Env):
    """Achieves the numbers 100 * episode + 1, 2, ... A step costs 1 unless it meets the goal, and a toll.

    Episodes take turns to end at their goal, in a crash and at a time limit. Some have a single step.
    """

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), gym.spaces.Box(0, FAR, (1,))))

    def __init__(self, ends_on_success=True):
        self.ends_on_success = ends_on_success

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 100 * int(self.np_random.integers(9000))
        self.last, kind = ending(self.place)
        self.goal = FAR if kind != "goal" else self.last if self.ends_on_success else self.place + 1
        return self.observe(), {}

    def observe(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([self.goal])}

    def step(self, action):
        self.place += 1
        seen, info, kind = self.observe(), {"costs": {"toll": toll(self.place)}}, ending(self.place)[1]
        terminates = kind == "crash" or (kind == "goal" and self.ends_on_success)
        ends = self.place == self.last
        return seen, self.compute_reward(*seen.values(), info), ends and terminates, ends and not terminates, info

    def compute_reward(self, achieved, desired, info):
        return cost(achieved[0], desired[0]) + info["costs"]["toll"]


class Batched(Counting):
    def compute_reward(self, achieved, desired, info):
        tolls = info["costs"]["toll"] if achieved.ndim == 1 else np.array([each["costs"]["toll"] for each in info])
        return cost(achieved[..., 0], desired[..., 0]) + tolls

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1) & self.ends_on_success


def ending(place):
    episode = int(place) // 100
    return 100 * episode + 1 + episode % 7, ("goal", "crash", "limit")[episode % 3]


def toll(place):
    return -(place % 4) / 8


def cost(achieved, desired):
    return np.where(achieved < desired, -1.0, np.where(achieved > desired, -2.0, 0.0))  # the order matters


def vector(mode):
    return lambda **kwargs: SyncVectorEnv([partial(Counting, **kwargs)] * 2, autoreset_mode=mode)


def filled(env, ends_on_success=True, hindsight=True, n_steps=1, **data):
    sizes = {"total_timesteps": 300, "learning_starts": 298, "buffer_size": 101}  # the ring wraps round
    model = small(DQN, hindsight=hindsight, n_steps=n_steps, gamma=GAMMA, **sizes)
    batches = []
    model.on_train_end = lambda: batches.extend(model.minibatches.sample(200, model.rng) for _ in range(3))
    fit(model, task(env, env_kwargs={"ends_on_success": ends_on_success}, **data))
    for batch in batches:
        assert (batch.observation["desired_goal"] == batch.next_observation["desired_goal"]).all()
        columns = *batch.observation.values(), batch.next_observation["achieved_goal"], batch.reward, batch.discount
        yield from zip(*(column.flatten().tolist() for column in columns), strict=True)


@pytest.mark.parametrize("ends_on_success", [True, False])
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Counting, {}),
        (Counting, {"n_steps": 3}),
        (Batched, {"n_steps": 3}),
        (Batched, {"num_workers": 2}),
        *((vector(mode), {"n_steps": 2}) for mode in AutoresetMode),
    ],
)
def test_rewards_and_endings_are_those_of_the_new_goal(env, options, ends_on_success):
    rows = list(filled(env, ends_on_success, **options))
    for start, goal, end, reward, discount in rows:
        last, kind = ending(start)
        assert start < goal <= last or goal == FAR or (goal == start // 100 * 100 + 1 and not ends_on_success)
        total, factor = 0, 1
        for place in range(int(start) + 1, int(end) + 1):
            total += factor * (cost(place, goal) + toll(place))
            factor *= 0 if (place == goal and ends_on_success) or (place == last and kind == "crash") else GAMMA
        assert (reward, discount) == (total, factor)
    new = np.mean([goal != FAR for start, goal, *_ in rows if ending(start)[1] != "goal"])
    assert new == pytest.approx(0.8, abs=0.07)


def test_future_goals_are_spread_evenly_and_final_ones_are_the_last():
    rows = [(start, goal) for start, goal, *_ in filled(Counting) if ending(start)[1] != "goal" and goal != FAR]
    shares = [(goal - start - 0.5) / (ending(start)[0] - start) for start, goal in rows]
    assert np.mean(shares) == pytest.approx(0.5, abs=0.06)
    rows = list(filled(Counting, hindsight={"goal_selection_strategy": "final", "n_sampled_goal": 99}))
    assert np.mean([goal == ending(start)[0] for start, goal, *_ in rows]) > 0.85  # two episodes are unfinished


@pytest.mark.parametrize(("hindsight", "low", "high"), [(True, 0.7, 1), slow(False, 0, 0.2)])
def test_it_learns_from_a_sparse_reward_where_plain_replay_does_not(hindsight, low, high):
    settings = {"learning_rate": 3e-3, "gamma": 0.9, "batch_size": 128, "net_arch": [128], "exploration_final_eps": 0.2}
    model = DQN(total_timesteps=16_000, train_freq=1, target_update_interval=400, hindsight=hindsight, **settings)
    (run := trainer()).fit(model, task(Bits, num_envs=8, eval_episodes=30, eval_every=16_000))
    assert low <= run.callback_metrics["val/success_rate"] <= high


def test_it_resumes_exactly_and_with_another_size_of_buffer():
    make = partial(small, DQN, hindsight=True, n_steps=2, prioritized_replay=True, normalize_observations=True)
    whole = fit(make(buffer_size=40), task(Bits), callbacks=[saves := SaveEach()])
    assert same(whole, fit(make(buffer_size=40), task(Bits), saves.paths[-4]))
    replay = fit(make(buffer_size=30), task(Bits), saves.paths[-4]).replay
    assert all("is_success" in note for note in replay.notes[replay.newest(30)])


def test_a_wrapper_that_changes_the_rewards_is_noticed():
    with pytest.warns(UserWarning, match="compute_reward"):
        fit(small(DQN, hindsight=True), task(lambda: gym.wrappers.TransformReward(Bits(), lambda reward: 2 * reward)))


def test_what_cannot_work_is_refused_by_name(monkeypatch):
    with pytest.raises(InputError, match="achieved_goal"):
        fit(small(DQN, hindsight=True), task())
    for given in ({"goal_selection_strategy": "episode"}, {"n_goals": 2}, {"n_sampled_goal": 0}, "yes"):
        with pytest.raises(InputError, match="hindsight"):
            DQN(hindsight=given)
    monkeypatch.delattr(Bits, "compute_reward")
    with pytest.raises(InputError, match="compute_reward"):
        fit(small(DQN, hindsight=True), task(Bits))
