"""What every bundled tensor task promises."""

import json
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from lightning import Callback

from helpers import Batches, collector, fit, small, task
from lit_rl import POMO, InputError, TaskEnv
from lit_rl_datamodules.tasks.base import follow, seeded
from lit_rl_envs.coalition.task import Coalition
from lit_rl_envs.routing.cvrp import CVRP
from lit_rl_envs.routing.tsp import TSP


@pytest.fixture(
    params=[TSP(7), CVRP(7, 15), Coalition(6, 3, 2, extra_skills=0.3, max_requirement=2)],
    ids=lambda p: type(p).__name__,
)
def problem(request):
    return request.param


def at_random(problem, instance):
    return lambda step, state: torch.multinomial(problem.observe(instance, state)["action_mask"].float(), 1)[:, 0]


def record(instance):
    """One instance in its task's JSON format."""
    if "depots" not in instance:
        return {"coords" if key == "points" else key: value for key, value in instance.items()}
    speed = instance["speed"]
    agents = [{"depot": d, "skills": s} for d, s in zip(instance["depots"], instance["skills"], strict=True)]
    parts = zip(instance["points"], instance["requires"], instance["duration"], strict=True)
    tasks = [{"position": p, "requires": r, "duration": d / speed} for p, r, d in parts]
    return {"speed": speed, "agents": agents, "tasks": tasks}


@pytest.mark.parametrize("name", ["CartPole", "Pendulum", "TSP", "CVRP", "Coalition", "EnergyDispatch", "Workflow"])
def test_it_is_a_gymnasium_environment(name):
    check_env(env := gym.make(f"lit_rl/{name}-v0").unwrapped, skip_render_check=True)
    assert isinstance(env, TaskEnv)


def test_the_simulator_agrees_with_the_checker(problem):
    instance = seeded(problem, range(40))
    played = follow(problem, instance, at_random(problem, instance))
    records = [record({key: part[row].tolist() for key, part in instance.items()}) for row in range(40)]
    Path("some.json").write_text(json.dumps(records))
    for row, each in enumerate(problem.read(Path("some.json"))):
        solution = problem.solution(each, played.action[: played.length[row], row])
        assert problem.check(each, solution) == pytest.approx(played.info["cost"][row].item())


def test_symmetric_versions_cost_the_same(problem):
    instance = seeded(problem, range(10))
    played, versions = follow(problem, instance, at_random(problem, instance)), problem.augment(instance)
    assert len({tuple(version["points"][0, 0].tolist()) for version in versions}) == 8
    for version in versions:
        assert torch.allclose(
            follow(problem, version, lambda step, _: played.action[step])[2]["cost"], played[2]["cost"]
        )


def test_rewards_sum_to_minus_the_cost_and_an_illegal_action_changes_nothing(problem):
    env, total, ended = TaskEnv(problem), 0.0, False
    observation, _ = env.reset(seed=3)
    while not ended:
        assert env.observation_space.contains(observation)
        mask = observation["action_mask"]
        if not mask.all():
            unchanged, *outcome = env.step(mask.argmin())
            assert gym.utils.env_checker.data_equivalence(unchanged, observation)
            assert outcome == [-1, False, False, {"illegal": True}]
        observation, reward, ended, _, info = env.step(env.action_space.sample(mask))
        total += reward
    assert total == pytest.approx(-info["cost"], 1e-5)
    with pytest.raises(InputError, match="reset"):
        env.step(0)


def test_validation_plays_the_same_instances_in_a_batch_as_through_gymnasium(problem):
    costs = []
    for wrappers in (None, [gym.Wrapper]):
        torch.manual_seed(0)
        model = fit(small(POMO, total_timesteps=1, learning_rate=0), task(problem, eval_episodes=12, wrappers=wrappers))
        costs.append(model.trainer.callback_metrics["val/cost"].item())
    assert costs[0] == pytest.approx(costs[1], 1e-5)


def test_a_row_gets_a_new_instance_when_its_episode_ends():
    steps = collector(TSP(3))
    rollout = steps.collect(lambda: (steps.inputs[1].int().argmax(1),) * 2, 7)
    assert [episode.length for episode in rollout.episodes] == [3] * 4
    assert len(set(rollout.observation["positions"][:, :, 0, 0].flatten().tolist())) == 6


def test_pomo_draws_each_batch_from_one_of_its_variants():
    fit(
        small(POMO, variants=[{"cities": 3}, {"cities": 6, "mixed": True}]),
        task("lit_rl/TSP-v0"),
        callbacks=[batches := Batches()],
    )
    assert {batch.constant["nodes"].shape[1] for batch in batches.seen} == {3, 6}
    for variants, env, message in (
        ([{"decimal": ","}], "lit_rl/TSP-v0", "`decimal`"),
        ([{}], "CartPole-v1", "tensor task"),
    ):
        with pytest.raises(InputError, match=message):
            fit(small(POMO, variants=variants, attention=None), task(env))


def test_a_curriculum_changes_the_instances():
    class Grows(Callback):
        def on_train_batch_end(self, trainer, model, outputs, batch, index):
            sizes.append(batch.constant["nodes"].shape[1])
            trainer.datamodule.set_attr("cities", sizes[-1] + 1)

    sizes = []
    fit(small(POMO, total_timesteps=24), task(TSP(4)), callbacks=[Grows()])
    assert sizes == [4, 5, 6]
