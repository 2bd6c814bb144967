"""TSP and CVRP: files, checkers and baselines."""

import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import DATA, needs_data
from lit_rl import InputError
from lit_rl_datamodules.tasks.base import follow, seeded
from lit_rl_envs.routing.cvrp import CVRP
from lit_rl_envs.routing.maps import METRICS
from lit_rl_envs.routing.tsp import TSP

SQUARE = """NAME : square
TYPE : TSP
DIMENSION : 4
EDGE_WEIGHT_TYPE : EUC_2D
NODE_COORD_SECTION
1 0 0
2 100 100
3 100 0
4 0 100
EOF
"""
CROSS = """NAME : cross
TYPE : CVRP
DIMENSION : 5
EDGE_WEIGHT_TYPE : EUC_2D
CAPACITY : 10
NODE_COORD_SECTION
1 10 0
2 20 0
3 0 0
4 0 10
5 0 20
DEMAND_SECTION
1 5
2 5
3 0
4 4
5 6
DEPOT_SECTION
3
-1
EOF
"""


def read(text):
    Path("instance").write_text(text, encoding="utf-8", newline="")
    (problem,) = (CVRP() if "demand" in text.lower() else TSP()).read(Path("instance"))
    return problem


def baseline(task, problem):
    actions = follow(task, problem.instance, task.baseline(problem.instance)).action[:, 0]
    return task.solution(problem, actions)


def test_a_file_is_scaled_for_the_network_and_costed_in_its_own_units():
    problem = read(SQUARE)
    assert problem.instance["points"].tolist() == [[[0, 0], [1, 1], [1, 0], [0, 1]]]
    assert [TSP().check(problem, tour) for tour in ([0, 2, 1, 3], [0, 1, 2, 3])] == [400, 482]


def test_routes_keep_the_files_numbering_wherever_the_depot_is():
    routes = baseline(CVRP(), problem := read(CROSS))
    assert (sorted(map(sorted, routes)), CVRP().check(problem, routes)) == ([[0, 1], [3, 4]], 80)


@pytest.mark.parametrize(
    "change",
    [
        str.lower,
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: "Deliveries, week 3\n\n" + text.replace(" : ", ":"),
        lambda text: text.replace(" ", "\t").replace("EOF", ""),
        lambda text: text.replace("1 10 0\n2 20 0", "2 2e1 0.0\n1 10 0"),
        lambda text: text.replace("1 10 0\n2 20 0", "1;10;0\n2;20;0;"),
        lambda text: text.replace("1 10 0\n2 20 0", "1,10,0\n2, 20, 0"),
        lambda text: text.replace("1 10 0\n2 20 0", "1 10,0 0\n2;20,00;0,0"),
    ],
)
def test_a_file_as_people_type_it_reads_the_same(change):
    clean, typed = read(CROSS).instance, read(change(CROSS)).instance
    assert all(torch.equal(clean[key], typed[key]) for key in clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SQUARE.replace("DIMENSION : 4", "DIMENSION : 5"), "DIMENSION is 5, but 4"),
        (SQUARE.replace("4 0 100", "3 0 100"), "line 9: node 3 comes twice"),
        (SQUARE.replace("4 0 100", "4 0 nan"), "line 9: a coordinate must be a number"),
        (SQUARE.replace("4 0 100", "4 0 1,000"), "line 9.*1,000"),
        (SQUARE.replace("4 0 100", "4 0"), "line 9 must hold"),
        (SQUARE.replace("EUC_2D", "EUC_3D"), "EDGE_WEIGHT_TYPE must be"),
        (SQUARE.replace("TYPE : TSP", "TYPE : SOP"), "SOP instance"),
        (SQUARE + SQUARE, "comes twice"),
        ("", "is empty"),
        ("NAME : x", "no NODE_COORD_SECTION"),
        (CROSS.replace("5 6", "5 11"), "infeasible.*11, over the capacity 10"),
        (CROSS.replace("5 6", "5 6.5"), "whole number"),
        (CROSS.replace("5 6\n", ""), "node 5 must be in both"),
        (CROSS.replace("3\n-1", "3\n4\n-1"), "must name one"),
        (CROSS.replace("CAPACITY : 10", ""), "CAPACITY"),
        (CROSS.replace("CAPACITY", "DISTANCE : 9\nCAPACITY"), "DISTANCE is a constraint"),
        ('{"coords": [[0, 0], [1]]}', "a point must be a list of 2"),
        (json.dumps({"coords": [[0, 0]] * 2001}), "2,001 nodes"),
        ("[1, 2", "not valid JSON"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_file_is_refused_with_the_cause(text, message):
    with pytest.raises(InputError, match=f"instance: .*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ([[0, 1], [3]], "Node 4 is visited 0 times"),
        ([[0, 1], [3, 4], [0]], "Node 0 is visited 2 times"),
        ([[0, 1, 2], [3, 4]], "Node 2"),
        ([[0, 4], [1, 3]], "carries 11"),
    ],
)
def test_the_checker_refuses_bad_routes(routes, message):
    with pytest.raises(InputError, match=message):
        CVRP().check(read(CROSS), routes)


@pytest.mark.parametrize(
    ("metric", "length"), [("EUC_2D", 5), ("CEIL_2D", 6), ("MAN_2D", 7), ("MAX_2D", 4), ("ATT", 2), ("EXACT", 5.08035)]
)
def test_distances_round_as_the_format_says(metric, length):
    assert METRICS[metric](np.zeros((1, 2)), np.array([[3, 4.1]])) == pytest.approx([length], 1e-5)


def test_farthest_insertion_is_near_the_optimum_of_small_instances():
    instance = seeded(task := TSP(7), range(30))
    stops = instance["points"][:, torch.tensor([(0, *rest) for rest in permutations(range(1, 7))])]
    optimum = (stops - stops.roll(1, 2)).norm(dim=3).sum(2).amin(1)
    ratio = follow(task, instance, task.baseline(instance)).info["cost"] / optimum
    assert 1 - 1e-9 < ratio.min() <= ratio.mean() < 1.01


@needs_data
@pytest.mark.parametrize(("name", "optimum"), [("P-n16-k8", 450), ("A-n32-k5", 784)])
def test_published_routes_have_their_published_cost(name, optimum):
    (problem,) = CVRP().read(DATA / "routing" / f"{name}.vrp")
    lines = (DATA / "routing" / f"{name}.sol").read_text().splitlines()
    routes = [[*map(int, line.split(":")[1].split())] for line in lines if ":" in line]
    assert CVRP().check(problem, routes) == optimum
    assert optimum <= CVRP().check(problem, baseline(CVRP(), problem)) < 1.1 * optimum


@needs_data
def test_distances_on_the_globe_and_a_file_without_coordinates():
    (problem,) = TSP().read(DATA / "routing" / "burma14.tsp")
    assert TSP().check(problem, [0, 1, 13, 2, 3, 4, 5, 11, 6, 12, 7, 10, 8, 9]) == 3323
    (problem,) = TSP().read(DATA / "routing" / "gr17.tsp")
    assert TSP().check(problem, [0, 3, 12, 6, 7, 5, 16, 13, 14, 2, 10, 9, 1, 4, 8, 11, 15]) == 2085
