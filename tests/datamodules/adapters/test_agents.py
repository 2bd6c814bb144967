"""PettingZoo environments, in which agents act at once or in turns."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning import seed_everything

import lit_rl
from helpers import Batches, SaveEach, always, collector, fit, same, saved, small, task, trainer
from lit_rl import DQN, POMO, PPO, InputError
from lit_rl_datamodules.spaces.team import Group, Team
from toy_agents import Matches, Shifts


def test_an_absent_agent_has_no_step_and_a_leaver_ends_as_it_is_told():
    rollout = collector(Shifts, 1).collect(always(0, 3), 6)
    assert rollout.valid.T.int().tolist() == [[1, 1, 0, 0, 0, 1], [1, 1, 1, 1, 0, 1], [0, 1, 1, 1, 0, 0]]
    assert rollout.terminated.nonzero().tolist() == [[1, 0]] and rollout.truncated.nonzero().tolist() == [
        [3, 1],
        [3, 2],
    ]
    assert rollout.steps == 11 and [episode.length for episode in rollout.episodes] == [2, 4, 3]
    assert (
        rollout.final_observation["state"].flatten().tolist() == [2, 4, 4] and not rollout.reward[~rollout.valid].any()
    )
    returns = rollout.reward[:4].sum(0).tolist()
    infos = [
        {"return_cook": returns[0]},
        {"return_cook": returns[1]},
        {"return_waiter": returns[2], "team_return": sum(returns)},
    ]
    assert [episode.info for episode in rollout.episodes] == infos


@pytest.mark.parametrize(
    "model",
    [
        partial(PPO, total_timesteps=1000, n_steps=20, n_epochs=4, learning_rate=1e-2, gamma=0, net_arch=[8]),
        partial(small, DQN, total_timesteps=700, gamma=0, learning_rate=2e-2, batch_size=32),
    ],
    ids=["PPO", "DQN"],
)
def test_each_group_learns_a_policy_of_its_own(model):
    model = lit_rl.load(saved(model(normalize_observations=True), task(Shifts, num_envs=4))[1])
    (metrics,) = trainer().validate(model, task(Shifts, eval_episodes=3), verbose=False)
    assert [metrics[f"val/{key}"] for key in ("return", "team_return", "return_cook", "length")] == [3, 9, 3, 4]
    seen = {"waiter": [99, 99], "cook_1": [-1]}
    assert model.agent().act(seen) == model.predict(seen) == {"waiter": 6, "cook_1": 0}
    # Rows of other groups leave the statistics alone, and only the critic has the state.
    assert model.policy.normalizer.parts[2].moments.mean.tolist() == pytest.approx([100, 100], abs=0.3)
    assert "state" not in model.policy.observation_space.spaces
    assert ("state" in model.spaces[0].spaces) == isinstance(model, PPO)


def test_workers_change_nothing_and_resume_exactly():
    alone = fit(small(n_steps=7), task(Shifts, eval_episodes=3))
    seed_everything(0)
    data = partial(task, Shifts, eval_episodes=3, num_workers=2)
    whole = fit(small(n_steps=7), data(), callbacks=[saves := SaveEach()])
    assert same(alone, whole) and same(whole, fit(small(n_steps=7), data(), saves.paths[0]))
    assert alone.trainer.callback_metrics["val/return"] == whole.trainer.callback_metrics["val/return"]


def test_groups_whose_actions_are_of_different_kinds():
    data = task(partial(Shifts, waiter_actions=spaces.Box(0, 9, (2,))), central_critic=False)
    actions = fit(small(recurrent="gru", recurrent_size=2), data).agent().act({"cook_0": [1], "waiter": [99, 99]})
    assert actions["cook_0"] in (0, 1) and actions["waiter"].shape == (2,)


def test_boxes_of_different_sizes_share_one():
    seen = spaces.Discrete(2)
    groups = [Group("a", ["a"], seen, spaces.Box(0, 4, (1,))), Group("b", ["b"], seen, spaces.Box(-3, 3, (1, 2)))]
    team = Team.restore(Team(groups, None, False).describe())
    assert team.action_space == spaces.Box(-1, 1, (2,))
    assert [team.action(agent, np.float32([0.5, -1])).tolist() for agent in "ab"] == [[3], [[1.5, -3]]]


def test_an_id_trains_and_is_found_again():
    model, path = saved(small(total_timesteps=32), task("mpe/simple_spread-v4", num_envs=1))
    assert lit_rl.EnvDataModule.load_from_checkpoint(path).task_name == "mpe/simple_spread-v4"
    assert model.predict(np.zeros(18)) == model.predict({"agent_0": np.zeros(18)})["agent_0"]


def test_the_losers_last_move_pays_and_leads_to_its_own_next_turn():
    rollout = collector(Matches, 2).collect(always(0), 40)
    left = rollout.observation["observation"]
    following = rollout.successors(rollout.observation, rollout.final_observation)["observation"]
    assert left[0].tolist() in ([7, 6], [7, 5])  # the seeds 0 and 1 give the first and the second seat
    assert set((left[:-1] - following)[~rollout.done].tolist()) == {2, 3}
    assert torch.equal(rollout.reward, torch.where(rollout.done, torch.where(left[:-1] == 1, 1.0, -1.0), 0.0))
    assert {(each.total_reward, each.info["win"], each.info["defeat"]) for each in rollout.episodes} == {
        (1, 1, 0),
        (-1, 0, 1),
    }


def test_self_play_finds_the_winning_moves_and_is_validated_against_a_checkpoint():
    model = PPO(total_timesteps=3000, n_steps=32, n_epochs=4, learning_rate=1e-2, net_arch=[16])
    model, path = saved(model, task(Matches, num_envs=8, opponent_every=500))
    agent = model.agent()
    for left in (2, 4, 5, 7):
        assert agent.act({"second": {"observation": left, "action_mask": [1, 1]}}) == {"second": left % 3 - 1}
    against = partial(task, Matches, eval_episodes=20)
    random, itself = (trainer().validate(model, against(eval_opponent=o), verbose=False)[0] for o in (None, path))
    assert random["val/return_first"] == itself["val/return_first"] == 1
    assert random["val/return_second"] > 0 > itself["val/return_second"]


def test_the_pool_keeps_earlier_selves_through_a_resume():
    class Pools(Batches):
        def on_train_batch_end(self, trainer, *args):
            self.seen = trainer.datamodule.train_envs.opponents.pool

    make, data = partial(small, total_timesteps=128), partial(task, Matches, opponent_every=40)
    whole = fit(make(), data(), callbacks=[saves := SaveEach(), before := Pools()])
    assert same(whole, fit(make(), data(), saves.paths[2], callbacks=[after := Pools()]))
    assert len(after.seen) == 4 and all(map(same, before.seen, after.seen, strict=True)) and not same(*after.seen[:2])


class Vanishes(Shifts):
    def step(self, actions):
        *results, truncated, infos = super().step(actions)
        return *results, dict.fromkeys(truncated, False), infos


@pytest.mark.parametrize(
    ("model", "data", "words"),
    [
        (small, partial(task, Vanishes), "for 'cook_1', neither terminated nor truncated"),
        (small, partial(task, Matches, num_workers=2), "played in turns"),
        (small, partial(task, Matches, central_critic=False), "`central_critic` has no effect"),
        (small, partial(task, Shifts, eval_opponent="a.ckpt"), "`eval_opponent` has no effect"),
        (partial(small, POMO, attention=None), partial(task, Matches), "several agents"),
    ],
)
def test_refusals(model, data, words):
    with pytest.raises(InputError, match=words):
        fit(model(), data())


def test_an_agent_takes_dicts_by_agent():
    agent = fit(small(total_timesteps=32), task(Shifts)).agent()
    for given, words in [([1.0], "dicts by agent"), ({"guest": [1.0]}, "'guest' is not among")]:
        with pytest.raises(InputError, match=words):
            agent.act(given)


class Saves(Shifts):
    metadata = {}

    def state_dict(self):
        return {name: vars(self)[name] for name in ("rng", "time", "agents", "signs")}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_an_environment_that_saves_itself_resumes_exactly_and_is_found_again():
    whole = fit(small(n_steps=7), task(Saves), callbacks=[saves := SaveEach()])
    assert same(whole, fit(small(n_steps=7), lit_rl.EnvDataModule.load_from_checkpoint(saves.paths[0]), saves.paths[0]))


class Knockout(Matches):
    """`a` is out after its move, and `c` wins after its own. Only `c` has a mask, which is one flat array."""

    possible_agents = ["a", "b", "c"]

    def observation_space(self, agent):
        return spaces.Discrete(8)

    def action_space(self, agent):
        return spaces.MultiDiscrete([2, 2 + (agent == "c")])

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        super().reset()
        self.agent_selection, self.infos["c"] = "a", {"action_mask": [0, 1, 0, 0, 1]}

    def step(self, action):
        if (mover := self.agent_selection) == "c":
            assert action.tolist() == [1, 2]
            self.rewards["c"], self.terminations = 1, dict.fromkeys(self.agents, True)
        elif mover == "a" and self.terminations["a"]:
            self._was_dead_step(action)
            self.agent_selection = "b"
        else:
            self.terminations["a"], self.agent_selection = (True, "a") if mover == "a" else (False, "c")


def test_a_player_who_is_out_early_is_judged_when_the_game_ends():
    metrics = fit(small(total_timesteps=32), task(Knockout, eval_episodes=3)).trainer.callback_metrics
    assert [3 * metrics[f"val/{key}"].item() for key in ("win", "draw", "defeat")] == pytest.approx([1, 0, 2])
