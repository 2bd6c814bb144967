"""Workflows: HEFT, the simulator, the checker, the files and the policy over pairs."""

import copy
import json
import math
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from lightning import seed_everything

import lit_rl
from helpers import DATA, ROOT, fit, needs_data, same, saved, slow, small, task
from lit_rl import POMO, PPO, Effort, InputError, Solver
from lit_rl.cli import main
from lit_rl.networks.sets.pairs import PairHead
from lit_rl_datamodules.tasks.base import follow
from lit_rl_envs.workflow import clusters, graphs, schedules, workflows
from lit_rl_envs.workflow.search import Search
from lit_rl_envs.workflow.task import Workflow

PRETRAINED = ROOT / "configs" / "pretrained" / "workflow.ckpt"
MACHINES = "machines:\n- {name: slow, speed: 1, price: 1}\n- {Name: $fast$, Speed: 2, price: 5}\nbandwidth: 1e6\n"
FORK = {
    "specification": {
        "tasks": [
            {"id": "b", "parents": ["a"], "inputFiles": ["x", "outside"]},
            {"id": "a", "parents": [], "outputFiles": ["x", "y"]},
            {"id": "c", "parents": ["a"], "inputFiles": ["y"]},
        ],
        "files": [{"id": name, "sizeInBytes": size} for name, size in (("x", 3e6), ("y", 1e6), ("outside", 9e9))],
    },
    "execution": {"tasks": [{"id": key, "runtimeInSeconds": time} for key, time in (("a", 4), ("b", 12), ("c", 4))]},
}


def read(workflow=FORK, machines=MACHINES):
    Path("fork.json").write_text(json.dumps({"workflow": workflow}))
    Path("machines.yaml").write_text(machines)
    return Workflow().read_all([Path("fork.json"), Path("machines.yaml")])[0]


def problem_of(run, transfer):
    count = run.shape[1]
    cluster = clusters.Cluster([f"p{index + 1}" for index in range(count)], np.ones(count), np.ones(count), 1.0)
    return Workflow().problem(
        workflows.Graph("graph", [str(task + 1) for task in range(len(run))], run, transfer, cluster)
    )


def heft(problem, workflow=None):
    workflow = workflow or Workflow()
    return workflow.solution(
        problem, follow(workflow, problem.instance, workflow.baseline(problem.instance)).action[:, 0]
    )


def test_heft_gives_its_papers_schedule():
    run = np.array(
        [
            14,
            16,
            9,
            13,
            19,
            18,
            11,
            13,
            19,
            13,
            8,
            17,
            12,
            13,
            10,
            13,
            16,
            9,
            7,
            15,
            11,
            5,
            11,
            14,
            18,
            12,
            20,
            21,
            7,
            16.0,
        ]
    )
    transfer = np.full((10, 10), graphs.NO_EDGE)
    parents, children = [1, 1, 1, 1, 1, 2, 2, 3, 4, 4, 5, 6, 7, 8, 9], [2, 3, 4, 5, 6, 8, 9, 7, 8, 9, 9, 8, 10, 10, 10]
    transfer[np.array(parents) - 1, np.array(children) - 1] = [
        18,
        12,
        9,
        11,
        14,
        19,
        16,
        23,
        27,
        23,
        13,
        15,
        17,
        11,
        13,
    ]
    schedule = heft(problem := problem_of(run.reshape(10, 3), transfer))
    assert (Workflow().check(problem, schedule), problem.instance["rank"][0, 0].item()) == (80, pytest.approx(108))
    assert "".join(entry["machine"][1] for entry in schedule) == "3132323122"


def test_a_task_goes_into_a_gap_that_holds_it():
    transfer = np.full((4, 4), graphs.NO_EDGE)
    transfer[0, 1] = 5
    schedule = heft(problem_of(np.array([[1.0, 99], [99, 9], [99, 7], [99, 6]]), transfer))
    assert [(entry["start"], entry["end"]) for entry in schedule] == [(0, 1), (6, 15), (15, 22), (0, 6)]


@pytest.mark.parametrize("seed", range(20))
def test_random_play_is_valid_and_each_task_starts_as_early_as_it_can(seed):
    rng, workflow = np.random.default_rng(seed), Workflow(candidates=3)
    run, transfer = (np.round(part[0] * 2) for part in graphs.generate(1, 14, np.ones((1, 2)), rng))  # ties and zeros
    problem, placed = problem_of(run, transfer), []
    instance = problem.instance

    def at_random(step, state):
        assert workflow.observe(instance, state)["pair_state"].isfinite().all()
        slot = rng.integers(int(state["offered"].sum()))
        placed.append(instance["place"][0].tolist().index(state["candidate"][0, slot]))
        return torch.tensor([[slot, rng.integers(2)]])

    played = follow(workflow, instance, at_random)
    schedule = workflow.solution(problem, played.action[:, 0])
    assert workflow.check(problem, schedule) == played.info["cost"].item()
    for step, (index, entry) in enumerate((index, schedule[index]) for index in placed):
        parents = [(schedule[p], transfer[p, index]) for p in np.flatnonzero(transfer[:, index] >= 0)]
        ready = max((p["end"] + way * (p["machine"] != entry["machine"]) for p, way in parents), default=0)
        busy = [schedule[other] for other in placed[:step] if schedule[other]["machine"] == entry["machine"]]
        starts = [ready, *(other["end"] for other in busy if other["end"] >= ready)]
        length = entry["end"] - entry["start"]
        assert entry["start"] == min(s for s in starts if all(s >= b["end"] or s + length <= b["start"] for b in busy))


def test_files_give_times_by_speed_and_bandwidth_and_rent_by_price():
    schedule = heft(problem := read())
    assert [tuple(entry.values()) for entry in schedule] == [
        ("a", "$fast$", 0, 2),
        ("b", "$fast$", 2, 8),
        ("c", "slow", 3, 7),
    ]
    priced = Workflow(weight=0.5)
    assert priced.check(priced.problem(problem.source), schedule) == 8 + 0.5 * (8 * 5 + 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": 2, "end": 6}, "'c' starts before its data"),
        ({"end": 6}, "'c' does not take its run time"),
        ({"machine": "$fast$", "end": 5}, "overlaps"),
        ({"machine": "other"}, "no machine 'other'"),
        ({"id": "b"}, "each task once"),
    ],
)
def test_the_checker_refuses_a_bad_schedule(change, message):
    *others, last = heft(problem := read())
    with pytest.raises(InputError, match=message):
        Workflow().check(problem, [*others, last | change])


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("specification", {"parents": ["c"]}, "cycle: (a -> c -> a|c -> a -> c)"),
        ("specification", {"parents": ["z"]}, "task 'a' has the unknown parent 'z'"),
        ("specification", {"id": "b"}, "'b' comes twice"),
        ("specification", {"outputFiles": ["w"]}, "'w' is not among `files`"),
        ("execution", {"id": "z"}, "task 'b': `runtimeInSeconds` is missing"),
        ("execution", {"runtimeInSeconds": -1}, "must be a number from 0"),
    ],
)
def test_a_bad_workflow_is_refused_with_the_cause(section, change, message):
    workflow = copy.deepcopy(FORK)
    workflow[section]["tasks"][1] |= change
    with pytest.raises(InputError, match=f"fork.json: .*{message}"):
        read(workflow)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("speed: 1", "speed: 0", "`speed`"),
        ("price: 1", "cost: 1", "`cost`"),
        ("1e6", "100", "bytes a second"),
        ("}", "", "YAML"),
    ],
)
def test_bad_machines_are_refused_with_the_cause(old, new, message):
    with pytest.raises(InputError, match=f"machines.yaml: .*{message}"):
        read(machines=MACHINES.replace(old, new))


@needs_data
def test_the_public_workflows_read_in_both_versions_and_are_scheduled():
    solver = Solver.load(PRETRAINED)
    results = {problem.name: solver.solve(problem) for problem in solver.read(*(DATA / "workflows").glob("*.json"))}
    assert sorted(len(result.solution) for result in results.values()) == [10, 11, 22, 22, 58]
    assert results["srasearch-schema-1.4"].baseline_cost == results["srasearch-chameleon-10a-001"].baseline_cost
    assert all(0.8 < result.cost / result.baseline_cost <= 1 for result in results.values())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "m.yaml",
            "machines:\n- {type: big, count: 2, cores: 2, speed: 2, price: 0.5}\n- {name: none, count: 0, speed: 1}",
        ),
        ("m.csv", "Our cluster\nType;Count;Cores;Speed;Price\nbig;2;2;2;0,5\n"),
    ],
)
def test_cores_of_one_machine_share_its_price_and_its_data(name, text):
    read()
    Path(name).write_text(text)
    (problem,) = Workflow().read_all([Path("fork.json"), Path(name)])
    assert problem.source.cluster.names == ["big-1", "big-1", "big-2", "big-2"]
    schedule = heft(problem)
    assert [[*entry.values()][1:] for entry in schedule] == [["big-1", 0, 0, 2], ["big-1", 0, 2, 8], ["big-1", 1, 2, 4]]
    assert Workflow().details(problem, schedule)["rent"] == 10 * 0.25


@pytest.mark.parametrize("seed", range(6))
def test_the_search_keeps_schedules_valid_and_costs_them_as_the_checker_does(seed):
    machines = {"machines": [{"speed": 1, "price": 1, "cores": 2}, {"speed": 2, "price": 3}]}
    workflow, rng = Workflow(machines=machines, weight=seed % 2 / 4), np.random.default_rng(seed)
    run, transfer = (np.round(part[0] * 2) for part in graphs.generate(1, 14, np.ones((1, 3)), rng, seed > 2))
    problem = workflow.problem(workflows.Graph("", [*map(str, range(14))], run, transfer, workflow.cluster))
    start = heft(problem)
    arrays = (part.tolist() for part in schedules.arrays(problem.source, start))
    plan = Search(problem.source, Random(0)).improve(*arrays, Effort(iterations=20))
    cost = workflow.check(problem, schedules.entries(problem.source, plan.core, plan.start, plan.end))
    assert plan.cost == pytest.approx(cost)
    assert cost <= workflow.check(problem, start)


def test_weight_trades_time_for_rent_and_the_command_draws_the_front(capsys):
    read()
    main(["solve", "--pretrained=workflow", "--instances", "fork.json", "machines.yaml", "--front=front.png"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    ends = [(line["makespan"], line["rent"]) for line in (lines[0], lines[-1])]
    assert (ends, Path("front.png").exists()) == ([(8, 44), (20, 20)], True)
    assert lines[-1]["cost"] <= lines[-1]["priced_heft_cost"] < lines[-1]["heft_cost"]


# The policy


def test_the_machine_depends_on_the_task():
    logits, mask = torch.tensor([[[math.log(3), -99], [-99, 0], [50, 50]]]), torch.tensor([[1, 1, 0, 1, 1]]).bool()
    head = PairHead(6)
    pairs = head.sample(logits.expand(2000, -1, -1), mask.expand(2000, -1), head.noise((2000,)))
    assert torch.equal(pairs[:, 0], pairs[:, 1])
    assert pairs.float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert [x.item() for x in head.evaluate(logits, mask, torch.tensor([[1, 1]]))] == pytest.approx(
        [math.log(0.25), 0.562335]
    )


@pytest.mark.parametrize("cls", [slow(PPO), POMO])
def test_it_learns_to_match_heft_and_serves_other_machines(cls):
    own = (
        {"total_timesteps": 20_000, "n_steps": 10, "batch_size": 256, "gamma": 1}
        if cls is PPO
        else {"total_instances": 640, "batch_size": 16}
    )
    data = task("lit_rl/Workflow-v0", env_kwargs={"tasks": 10}, num_envs=64, eval_episodes=100, eval_every=1e9)
    model, path = saved(cls(learning_rate=5e-3, net_arch=[16, 16], **own), data)
    metrics = model.trainer.callback_metrics
    assert 1 - metrics["val/return"].item() == pytest.approx(metrics["val/cost_ratio"].item(), 1e-4)
    assert metrics["val/cost_ratio"] < 1.01
    read()
    assert lit_rl.solve(path, ["fork.json", "machines.yaml"], samples=8)[0].policy_cost == 8


@pytest.mark.slow
def test_it_resumes_exactly_compiled(traced):
    def run(**options):
        return fit(small(compile=True), task(Workflow(5), eval_every=32), **options)

    run(max_epochs=1).trainer.save_checkpoint("half.ckpt")
    resumed = run(ckpt_path="half.ckpt")
    seed_everything(0)
    assert same(resumed, run())


def test_the_command_takes_machines_and_draws_a_chart(capsys):
    read()
    flags = ["--instances=fork.json", "--data.env_kwargs.machines=machines.yaml", "--plot=gantt.png"]
    main(["solve", f"--ckpt_path={PRETRAINED}", *flags])
    line = json.loads(capsys.readouterr().out)
    assert (line["cost"], line["baseline_cost"], line["rent"], Path("gantt.png").exists()) == (8, 8, 44, True)
