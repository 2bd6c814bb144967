"""The coalition task: its mask, its checker and its files."""

import json
from pathlib import Path
from random import Random

import pytest
import torch

from helpers import DATA, needs_data
from lit_rl import Effort, InputError
from lit_rl_datamodules.tasks.base import follow, seeded
from lit_rl_envs.coalition.crews import Planner
from lit_rl_envs.coalition.scenarios import Scenario
from lit_rl_envs.coalition.schedules import replay
from lit_rl_envs.coalition.task import Coalition
from lit_rl_envs.coalition.view import legal

AGENTS = [{"depot": [0, 0], "skills": [1, 0]}, {"depot": [0, 80], "skills": [0, 1]}]
TASKS = [
    {"position": [0, 30], "requires": [1, 1], "duration": 2},
    {"position": [40, 0], "requires": [1, 0], "duration": 1},
]
PAIR = {"speed": 10, "agents": AGENTS, "tasks": TASKS}


def read(record):
    Path("team.json").write_text(json.dumps(record))
    return Coalition().read(Path("team.json"))[0]


@pytest.mark.parametrize(
    ("routes", "makespan"), [([[0, 1], [0]], 5 + 2 + 5 + 1 + 4), ([[1, 0], [0]], 4 + 1 + 5 + 2 + 5)]
)
def test_a_task_starts_when_its_last_member_arrives(routes, makespan):
    assert Coalition().check(read(PAIR), routes) == pytest.approx(makespan)


def test_the_baseline_takes_the_task_that_can_start_soonest_and_the_simulator_keeps_the_files_units():
    task, problem = Coalition(), read(PAIR)
    followed = follow(task, problem.instance, task.baseline(problem.instance))
    assert task.solution(problem, followed.action[:, 0]) == [[1, 0], [0]]
    assert followed.info["cost"].item() == pytest.approx(17)


@pytest.mark.parametrize(
    ("routes", "message"),
    [([[0, 1], []], "lack skills"), ([[0, 1], [1, 0]], "deadlock"), ([[0, 1, 0], [0]], "twice"), ([[0]], "1 routes")],
)
def test_the_checker_refuses_bad_routes(routes, message):
    with pytest.raises(InputError, match=message):
        Coalition().check(read(PAIR), routes)


@pytest.mark.parametrize(
    "task",
    [
        Coalition(8, 5, 1),
        Coalition(10, 3, 2, extra_skills=0.5, max_requirement=2),
        Coalition(6, 7, 3, skills=3, extra_skills=0.3, max_requirement=3),
    ],
)
def test_no_legal_choices_lead_to_a_deadlock(task):
    instance = seeded(task, range(300))

    def at_random(step, state):
        mask = legal(instance, state)
        assert mask.any(1).all()
        assert step < 200
        return torch.multinomial(mask, 1)[:, 0]

    assert follow(task, instance, at_random).info["cost"].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tasks": [TASKS[0] | {"requires": [2, 0]}]}, "task 0: infeasible: it needs 2 of skill 0"),
        ({"tasks": [TASKS[0] | {"requires": [0, 0]}]}, "requires no skill"),
        ({"tasks": [TASKS[0] | {"requires": [1]}]}, "list of 2"),
        ({"tasks": [TASKS[0] | {"duration": -1}]}, "`duration` must be a number from 0"),
        ({"agents": [AGENTS[0], {"skills": [0, 1]}]}, "agent 1: `depot` is missing"),
        ({"tasks": TASKS * 251}, "502 tasks"),
        ({"speed": 0}, "`speed`"),
        ({"agents": [AGENTS[0] | {"skills": ["weld"]}]}, "must name its skills"),
    ],
)
def test_a_bad_instance_is_refused_with_the_cause(change, message):
    with pytest.raises(InputError, match=message):
        read(PAIR | change)


def test_skills_may_have_names_and_a_table_has_each_visits_times():
    agents = [{"name": "Ann", "depot": [0, 0], "skills": "weld"}, {"depot": [0, 80], "skills": {"Lift": 2}}]
    problem = read(PAIR | {"agents": agents, "tasks": [TASKS[0] | {"id": "roof", "requires": ["lift", "Weld"]}]})
    first, home, *_ = Coalition().table(problem, [[0], [0]])
    assert first == {"agent": "Ann", "task": "roof", "arrival": 3, "start": 5, "end": 7}
    assert home == {"agent": "Ann", "task": "", "arrival": 10}


@pytest.mark.parametrize("task", [Coalition(9), Coalition(9, 4, 3, skills=7, extra_skills=0.4, max_requirement=3)])
def test_the_rule_and_the_search_cost_what_the_simulator_and_the_checker_say(task):
    instance = seeded(task, range(10))
    played, gains = follow(task, instance, task.baseline(instance)).info["cost"] * instance["speed"], []
    for row in range(10):
        planner = Planner(source := Scenario.of(instance, row))
        plans = planner.greedy(), planner.search(range(9), Effort(iterations=10), Random(0))
        assert [max(replay(source, plan.routes())[1]) for plan in plans] == pytest.approx([plan.cost for plan in plans])
        assert played[row].item() == pytest.approx(plans[0].cost)
        gains.append(plans[1].cost / plans[0].cost)
    assert sum(gains) / 10 < 0.95


@needs_data
def test_the_rule_is_strong_on_the_public_set():
    problems = Coalition().read(DATA / "coalition" / "ral_even.json")
    assert sum(Planner(problem.source).greedy().cost for problem in problems) / 25 <= 25.25


@needs_data
def test_the_published_routes_have_their_published_makespans():
    path = DATA / "coalition" / "ral_even.json"
    references = [record["reference"] for record in json.loads(path.read_text())]
    costs = [Coalition().check(p, r["sas_routes"]) for p, r in zip(Coalition().read(path), references, strict=True)]
    assert costs == pytest.approx([reference["sas_makespan"] for reference in references], abs=1e-3)
    assert len(costs) == 25
