"""From files to solutions, with the pretrained weights."""

import itertools
import json
import sys
from pathlib import Path

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
import torch
import vrplib

import lit_rl
from helpers import DATA, ROOT, fit, needs_data, saved, small, task
from lit_rl import DQN, POMO, PPO, Effort, InputError, Solver
from lit_rl.cli import main
from lit_rl.solving import decoding as solving
from lit_rl_datamodules.collection.playing import TaskPlayer
from lit_rl_datamodules.tasks import effort
from lit_rl_envs.routing.base import Routing
from lit_rl_envs.routing.tsp import TSP
from manual_files import supply
from test_coalition import PAIR
from test_routing import CROSS, SQUARE

PRETRAINED = ROOT / "configs" / "pretrained"
FILES = {"tsp20": (SQUARE, 400), "cvrp20": (CROSS, 80), "coalition": (json.dumps(PAIR), 17)}


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(name, *flags):
        main(["solve", f"--ckpt_path={PRETRAINED / f'{name}.ckpt' if name in FILES else name}", *flags])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return command


def written(text, name="instance"):
    Path(name).write_text(text)
    return name


def cities(count):
    return written(json.dumps({"coords": np.random.default_rng(0).random((count, 2)).tolist()}))


@pytest.mark.parametrize("name", FILES)
def test_the_command_prints_a_checked_solution_and_draws_it(run, name):
    text, optimum = FILES[name]
    (line,) = run(name, "--instances", written(text), "--plot", "out/plan.png", "--samples", "1e1")
    assert list(line) == ["name", "cost", "found_by", "policy_cost", "baseline_cost", "seconds", "solution"]
    assert [line[key] for key in ("cost", "policy_cost", "baseline_cost")] == pytest.approx([optimum] * 3)
    assert line["found_by"] == "policy"
    solver = Solver.load(PRETRAINED / f"{name}.ckpt")
    assert solver.task.check(solver.read("instance")[0], line["solution"]) == line["cost"]
    assert matplotlib.image.imread("out/plan.png").std() > 0.01
    assert (PRETRAINED / f"{name}.ckpt").stat().st_size < 6e6


def test_several_instances_get_a_line_and_a_plot_each_and_names_stay_text(run):
    names = ["$\\nosuch{$", "../up"]
    pair = written(json.dumps([{"name": name, "coords": [[1, 1], [1, 1]]} for name in names]), "two.json")
    lines = run("tsp20", "--instances", pair, written(SQUARE), "--plot=tour.svg")
    assert [(line["name"], line["cost"]) for line in lines] == [(names[0], 0), (names[1], 0), ("square", 400)]
    assert sorted(path.name for path in Path().glob("*.svg")) == ["tour_1.svg", "tour_2.svg", "tour_3.svg"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["absent.tsp"], "absent.tsp: the file cannot be read"),
        (["cross"], "CVRP instance, but the checkpoint solves TSP"),
        (["--plot=instance"], "--plot must end in"),
        (["--samples=-1"], "samples"),
        (["--seconds=-1"], "seconds"),
        (["--output=plan.sol"], "--output must end in .tour or .csv or .json"),
        (["--front=front.png"], "TSP has no `trade_offs`"),
        (["--pretrained=tsp"], "either --pretrained"),
        (["--device=gpu"], "device"),
        (["--data.env_kwargs.cities=3"], "`cities`.*the files decide"),
        (["--model=PPO"], "POMO"),
        (["--data.env=CartPole-v1"], "needs a tensor task"),
    ],
)
def test_mistakes_end_in_a_message_before_any_output(run, flags, message, capsys):
    written(CROSS, "cross")
    with pytest.raises(SystemExit, match=message):
        run("tsp20", "--instances", written(SQUARE), *flags)
    assert not capsys.readouterr().out


def test_arguments_that_solving_cannot_use_are_refused(monkeypatch):
    with pytest.raises(InputError, match="no use for `num_envs`"):
        lit_rl.solve(PRETRAINED / "tsp20.ckpt", written(SQUARE), num_envs=4)
    monkeypatch.delattr(Routing, "plot")
    with pytest.raises(SystemExit, match="TSP has no `plot`"):
        main(["solve", f"--ckpt_path={PRETRAINED / 'tsp20.ckpt'}", "--instances=instance", "--plot=tour.png"])


def test_each_wider_search_is_no_worse_and_repeats():
    solver = Solver(fit(small(POMO, total_timesteps=1), task(TSP(5))), TSP())
    (problem,) = solver.read(cities(12))
    costs = [solver.solve(problem, decoding=decoding).policy_cost for decoding in ("greedy", "starts", "augmented")]
    assert costs[0] > costs[1] >= costs[2] >= solver.solve(problem, 500).policy_cost
    assert solver.solve(problem, 500, "greedy").solution == solver.solve(problem, 500, "greedy").solution
    assert costs[0] > solver.solve(problem, 500, "greedy").policy_cost


def test_the_best_plan_wins_and_says_who_found_it():
    solver = Solver(fit(small(POMO, total_timesteps=1), task(TSP(5))), TSP())
    (problem,) = solver.read(cities(60))
    plain, searched, again = (solver.solve(problem, decoding="greedy", iterations=count) for count in (0, 20, 20))
    assert (plain.found_by, plain.cost) == ("baseline", plain.baseline_cost)
    assert plain.policy_cost > plain.cost > searched.cost == solver.task.check(problem, searched.solution)
    assert (searched.found_by, searched.solution) == ("search", again.solution)
    assert solver.solve(problem, decoding="greedy", seconds=0).solution == plain.solution


def test_seconds_bound_a_search_that_has_no_other_limit(monkeypatch):
    monkeypatch.setattr(effort.time, "perf_counter", itertools.count().__next__)
    assert [*Effort(seconds=4)] == [0.25, 0.5, 0.75]
    assert [*Effort(iterations=4)] == [0, 0.25, 0.5, 0.75]
    assert len([*Effort(100, 10).share(0.5)]) == len([*Effort(100, 10).at_most(5)]) == 5


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("tsp", "a.tsp"),
        ("cvrp", "a.vrp"),
        ("coalition", "team.json"),
        ("workflow", "montage.json"),
        ("energy", "next_week.csv"),
    ],
)
def test_each_pretrained_policy_solves_a_file_and_writes_a_sheet(name, file, capsys):
    supply([file])
    main(["solve", "--pretrained", name.upper(), "--instances", file, "--output", "plan.csv"])
    line, rows = json.loads(capsys.readouterr().out), pd.read_csv("plan.csv")
    assert line["cost"] <= min(line["policy_cost"], line["baseline_cost"])
    assert set(rows["instance"]) == {line["name"]}
    assert "distance" in rows or {"start", "end"} < set(rows)
    assert lit_rl.pretrained(name).stat().st_size < 1e6


def test_outputs_have_the_fields_formats_and_overwrite_no_instance(run):
    run("tsp20", "--instances", written(SQUARE), "--output=out/a.tour")
    assert Path("out/a.tour").read_text().split()[-7:] in (
        [*f"TOUR_SECTION 1 {way} -1 EOF".split()] for way in ("3 2 4", "4 2 3")
    )
    (line,) = run("cvrp20", "--instances", written(CROSS), "--output=a.sol")
    assert vrplib.read_solution("a.sol") == {"routes": line["solution"], "cost": 80}
    assert run("cvrp20", "--instances=instance", "--output=a.json") == json.loads(Path("a.json").read_text())
    stops = written("name,x,y\n=1+1,0,0\nb,3,-4\n", "stops.csv")
    with pytest.raises(SystemExit, match="overwrite"):
        run("tsp20", "--instances", stops, "--output=./stops.csv")
    assert run("tsp20", "--instances", stops, "--output=plan.csv")[0]["names"] == [["=1+1", "b"]]
    assert Path("plan.csv").read_text().splitlines()[1:3] == [
        "stops,1,0,'=1+1,0.0,0.0,0.0,0.0",
        "stops,1,1,b,3.0,-4.0,5.0,5.0",
    ]


def test_more_skills_than_the_policy_knows_are_left_to_the_baseline_and_the_search():
    wide = {"agents": [{"depot": [0, 0], "skills": [1] * 7}], "tasks": [PAIR["tasks"][0] | {"requires": [1] * 7}]}
    with pytest.warns(UserWarning, match="classical methods alone"):
        (result,) = lit_rl.solve(PRETRAINED / "coalition.ckpt", written(json.dumps(PAIR | wide)))
    assert (result.cost, result.policy_cost, result.found_by) == (8, None, "baseline")


def test_exactly_the_samples_asked_for_are_played_in_bounded_chunks(monkeypatch):
    rows, play = [], TaskPlayer.play

    def counted(player, instance, grouping):
        rows.extend([] if grouping.greedy else [len(instance["points"]) * grouping.size])
        return play(player, instance, grouping)

    monkeypatch.setattr(TaskPlayer, "play", counted)
    monkeypatch.setattr(solving, "CHUNK_OUTPUTS", 256)
    lit_rl.solve(PRETRAINED / "tsp20.ckpt", written(SQUARE), samples=203)
    assert (sum(rows), max(rows)) == (203, 64)


@pytest.mark.parametrize(("cls", "settings"), [(PPO, {}), (PPO, {"net_arch": [8]}), (DQN, {})])
def test_other_algorithms_solve_too_at_the_sizes_that_their_networks_read(cls, settings):
    model, path = saved(small(cls, **settings), task("lit_rl/TSP-v0", env_kwargs={"cities": 4}))
    assert lit_rl.solve(path, [Path(written(SQUARE))], samples=200)[0].cost <= 482
    if model.policy.is_small:
        with pytest.raises(InputError, match="has shape"):
            lit_rl.solve(path, cities(6))
    else:
        assert sorted(lit_rl.solve(path, cities(6))[0].solution) == [*range(6)]


def test_a_users_task_is_named_again(run, capsys):
    Path("my_tours.py").write_text("from lit_rl_envs.routing.tsp import TSP\nclass Mine(TSP): pass\n")
    main(["fit", "--model=POMO", "--model.total_instances=1", "--data.env=my_tours:Mine", "--run_dir=run"])
    del sys.modules["my_tours"]
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"--data\.env"):
        run("run/checkpoints/best.ckpt", "--instances", written(SQUARE))
    assert run("run/checkpoints/best.ckpt", "--instances=instance", "--data.env=my_tours:Mine")[0]["cost"] >= 400


def test_solving_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    lit_rl.solve(PRETRAINED / "tsp20.ckpt", written(SQUARE), samples=9)
    assert torch.equal(before, torch.get_rng_state())


@needs_data
@pytest.mark.parametrize(
    ("name", "file", "optimum"),
    [
        ("tsp20", "burma14.tsp", 3323),
        ("tsp20", "eil51.tsp", 426),
        ("tsp20", "berlin52.tsp", 7542),
        ("cvrp20", "P-n16-k8.vrp", 450),
        ("cvrp20", "A-n32-k5.vrp", 784),
    ],
)
def test_public_instances_are_solved_near_their_optima(name, file, optimum):
    (result,) = lit_rl.solve(PRETRAINED / f"{name}.ckpt", DATA / "routing" / file)
    assert optimum <= result.cost <= 1.02 * optimum
    assert result.policy_cost <= 1.1 * optimum
