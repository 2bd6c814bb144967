"""Routing instances from spreadsheets and matrices, and the search that improves their solutions."""

from itertools import permutations
from pathlib import Path
from random import Random

import numpy as np
import pytest

from lit_rl import Effort, InputError, Problem
from lit_rl_envs.routing import tour_search
from lit_rl_envs.routing.cvrp import CVRP
from lit_rl_envs.routing.maps import Map
from lit_rl_envs.routing.tsp import TSP

STOPS = "name,lat,lon\nBerlin,52.52,13.405\nHamburg,53.551,9.994\nLisbon,38.722,-9.139\n"
LOADS = "name,x,y,demand,capacity\na,0,3,1.5,\nYard,0,0,,2.5\nb,4,0,1,\n"
ROADS = ",a,b,c\na,0,1,20\nb,10,0,2\nc,3,30,0\n"
ONE_WAY, BOTH_WAYS = [[0, 1, 20], [10, 0, 2], [3, 30, 0]], [[0, 1, 2], [1, 0, 3], [2, 3, 0]]


def read(*texts, task=None, suffix=".csv"):
    for number, text in enumerate(texts):
        Path(f"{number}{suffix}").write_text(text, encoding="utf-8", newline="")
    (problem,) = (task or TSP()).read_all([Path(f"{number}{suffix}") for number in range(len(texts))])
    return problem.source


@pytest.mark.parametrize(
    "text",
    [
        STOPS,
        STOPS.replace(",", ";").replace(".", ","),
        STOPS.replace(",", "\t").replace("\n", "\t\r\n\r\n"),
        "\ufeffStops, week 3\n\n" + STOPS.replace("name,lat,lon", "Customer Name,Latitude (°),LNG"),
        STOPS.replace("-9.139", "9.139° W").replace("52.52", "52.52 N"),
    ],
)
def test_stops_are_on_the_globe_however_they_are_saved(text):
    found = read(text)
    assert (found.names, found.points[2].tolist()) == (["Berlin", "Hamburg", "Lisbon"], [38.722, -9.139])
    assert found.ways([0], [1]) == pytest.approx([255.2], abs=0.1)


def test_fractional_loads_stay_exact_and_the_stop_without_one_is_the_depot():
    for text, task in (
        (LOADS, CVRP()),
        (LOADS.replace(",capacity", "").replace("2.5", ""), CVRP(vehicle_capacity=2.5)),
    ):
        found = read(text, task=task)
        assert (found.demand, found.capacity, found.depot) == ([15, 0, 10], 25, 1)


@pytest.mark.parametrize(
    ("text", "matrix"),
    [
        (ROADS, ONE_WAY),
        ("km;c;A;b\na;20;-;1,0\nb;2;10;-\nc;-;3;30\n", ONE_WAY),
        ("0,1,20\n10,0,2\n3,30,0\n", ONE_WAY),
        ("x,y,z\n0,1,20\n10,0,2\n3,30,0\n".replace("x", "w"), ONE_WAY),
        (",X,Y,Z\nX,0,1,20\nY,10,0,2\nZ,3,30,0\n", ONE_WAY),
        (",1,2,3\n1,,1,20\n2,10,,2\n3,3,30,\n", ONE_WAY),
        (",a,b,c\na,0\nb,1,0\nc,2,3,0\n", BOTH_WAYS),
        (",Depot,b,c\nDepot,0,1,20\nb,10,0,2\nc,3,30,0\n", ONE_WAY),
        ("From,To,km\na,b,1\na,c,2\nc,b,3\n", BOTH_WAYS),
    ],
)
def test_a_sheet_of_distances(text, matrix):
    assert read(text).distances().tolist() == matrix


@pytest.mark.parametrize(
    ("form", "numbers"),
    [
        ("UPPER_ROW", "1 2\n3"),
        ("LOWER_DIAG_ROW", "0 1 0 2 3 0"),
        ("LOWER_COL", "1 2 3"),
        ("UPPER_DIAG_COL", "0 1 0\n2 3 0"),
    ],
)
def test_tsplibs_triangles(form, numbers):
    text = f"DIMENSION: 3\nEDGE_WEIGHT_TYPE: EXPLICIT\nEDGE_WEIGHT_FORMAT: {form}\nEDGE_WEIGHT_SECTION\n{numbers}\nEOF"
    assert read(text, suffix=".tsp").distances().tolist() == BOTH_WAYS


def test_stops_take_their_distances_from_another_sheet_and_routes_keep_to_one_way_streets():
    found = read("name,demand\nB,0\nc,1\na,1\n", ROADS, task=(task := CVRP(vehicle_capacity=2)))
    problem = Problem("", {}, found)
    assert (task.baselines(problem), task.check(problem, [[1, 2]]), task.check(problem, [[2, 1]])) == (
        {"savings": [[1, 2]]},
        6,
        60,
    )


@pytest.mark.parametrize(
    ("texts", "task", "message"),
    [
        ([STOPS.replace("lon", "lon,due").replace("405", "405,9:00")], TSP(), "'due'.*`ignore_columns`"),
        ([STOPS.replace("52.52", "152.52")], TSP(), "line 2: lat must be decimal degrees"),
        ([STOPS.replace("lon", "x")], TSP(), "either lat and lon"),
        ([LOADS], TSP(), "CVRP instance"),
        ([LOADS.replace("2.5", "")], CVRP(), "one capacity"),
        ([LOADS], CVRP(vehicle_capacity=9), "has the capacity 2.5"),
        ([LOADS.replace("1.5", "3")], CVRP(), "'a' demands 3, over the capacity 2.5"),
        (["x;y\n1.234;5\n7;8\n"], TSP(), "`decimal`"),
        ([ROADS.replace("20", "-20")], TSP(), "from 'a' to 'c' must be from 0"),
        ([ROADS.replace("20", "")], TSP(), "from 'a' to 'c' is missing"),
        (["name,x,y\na,1,2\nb,3,4\nTotal,4,6\n"], TSP(), "line 4 seems to have totals"),
        ([LOADS.replace("demand,capacity", "weight (t),capacity (kg)")], CVRP(), "different units"),
        ([",,,\n5,,,\n7,3,,\n9,4,6,\n"], TSP(), "diagonal"),
        ([",101,205\n101,,5\n205,5,\n"], TSP(), "values or ids"),
        ([STOPS.replace("Lisbon", "M\ufffdnchen")], TSP(), "CSV UTF-8"),
        ([ROADS], CVRP(), "need demands"),
        ([STOPS, ROADS], TSP(), "other names"),
    ],
)
def test_a_bad_sheet_is_refused_with_the_cause(texts, task, message):
    with pytest.raises(InputError, match=message):
        read(*texts, task=task)


def test_stops_need_no_coordinates_and_any_of_their_names_finds_their_distances():
    found = read("id,name,depot\nc,Mill,no\na,Yard,yes\n", ROADS)
    assert (found.names, found.depot, found.distances().tolist()) == (["Mill", "Yard"], 1, [[0, 3], [20, 0]])


def test_a_matrix_is_laid_out_as_the_points_that_it_came_from():
    found = Map("", np.random.default_rng(0).random((9, 2)))
    assert Map("", Map("", matrix=found.distances()).flat()).distances() == pytest.approx(found.distances())


@pytest.mark.parametrize("seed", range(14))
def test_the_search_finds_the_shortest_small_tour_whether_or_not_ways_are_even(seed):
    rng, count = np.random.default_rng(seed), 2 + seed // 2
    ways = rng.integers(0, 30, (count, count)).astype(float)
    found = Map("", matrix=ways if seed % 2 else ways + ways.T)
    tour = tour_search.improve(found.distances(), [*range(count)], Effort(iterations=100), Random(0))
    assert sorted(tour) == [*range(count)]
    assert found.length(tour) == min(found.length([0, *rest]) for rest in permutations(range(1, count)))


def test_the_search_shortens_mixed_routes_within_their_capacity():
    task = CVRP(60, mixed=True)
    instance = {key: part[0].tolist() for key, part in task.generate(1, np.random.default_rng(0)).items()}
    problem = Problem(
        "", {}, Map("", np.array(instance["points"]), demand=instance["demand"], capacity=instance["capacity"])
    )
    (start,) = task.baselines(problem).values()
    assert task.check(problem, task.improve(problem, start, Effort(iterations=100), Random(0))) < task.check(
        problem, start
    )
