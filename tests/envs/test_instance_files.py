"""What a routing, coalition, workflow or graph file says is kept, or refused by name."""

import copy
import json
from pathlib import Path

import pytest

from lit_rl import InputError
from lit_rl_envs.coalition.task import Coalition
from lit_rl_envs.graphs import signals
from lit_rl_envs.routing.cvrp import CVRP
from lit_rl_envs.routing.tsp import TSP
from lit_rl_envs.workflow.task import Workflow
from test_coalition import PAIR
from test_routing import CROSS, SQUARE, baseline
from test_workflow import FORK, MACHINES

STOPS = {"coords": [[0, 0], [3, 4], [6, 0]], "demand": [0, 5, 7], "capacity": 10}
GRAPH = {"FX": [[1, 2], [3, 4]], "edges": [[0, 1]]}
OUTPUT = {"name": "x", "link": "output", "sizeInBytes": 1}
OLD_WORKFLOW = {"workflow": {"tasks": [{"name": "a", "runtimeInSeconds": 1, "files": [OUTPUT]}]}}
SAMPLES = {
    "tsp": (TSP().read, {"coords": STOPS["coords"]}),
    "cvrp": (CVRP().read, STOPS),
    "coalition": (Coalition().read, PAIR),
    "workflow": (Workflow().read, {"workflow": FORK}),
    "old workflow": (Workflow().read, OLD_WORKFLOW),
    "machines": (lambda path: Workflow(machines=path), {"machines": [{"speed": 1}], "bandwidth": 1e6}),
    "graph": (signals.read, GRAPH),
}


def written(content):
    Path("instance").write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return Path("instance")


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(part)


@pytest.mark.parametrize("name", SAMPLES)
def test_at_every_level_a_comment_passes_and_an_unknown_or_repeated_key_is_named(name):
    read, sample = SAMPLES[name][0], copy.deepcopy(SAMPLES[name][1])
    for record in list(objects_in(sample)):
        record["Comment"] = "marker"
        read(written(sample))
        first, text = next(iter(record)), json.dumps(sample)
        for key, message in (("Deadline", "unknown key `Deadline`"), (first, "twice"), (first.upper(), "twice")):
            with pytest.raises(InputError, match=f"instance: .*{message}"):
                read(written(text.replace('"Comment": "marker"', f'"{key}": 5')))
        del record["Comment"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("cvrp", {"num_vehicles": 1}, "`num_vehicles`"),
        ("tsp", {"distance_matrix": [[0]]}, "`distance_matrix` must be a list of 3"),
        ("tsp", {"capacity": 5}, "CVRP instance"),
        ("tsp", {"depot": 3}, "depot"),
        ("cvrp", {"capacity": True}, "`capacity` must be a number"),
        ("coalition", {"agents": [PAIR["agents"][0], PAIR["agents"][1] | {"speed": 1}]}, "agent 1: .*`speed`"),
        ("graph", {"weights": [0.5]}, "`weights`"),
        ("graph", {"node_ids": ["a", "a"]}, "name `a` comes twice"),
        ("graph", {"node_ids": {"a": 0, "b": 0}}, "column `0` comes twice"),
        ("graph", {"node_ids": ["date", "a", "b"]}, "names 3 columns"),
        ("machines", {"machines": [{"speed": 1, "memory": 4}]}, "`memory`"),
    ],
)
def test_a_constraint_that_would_be_lost_is_named(name, change, message):
    read, sample = SAMPLES[name]
    with pytest.raises(InputError, match=message):
        read(written(sample | change))


def test_a_misspelt_key_is_named_with_the_right_one():
    with pytest.raises(InputError, match=r"`demands`.*`demand`"):
        CVRP().read(written(json.dumps(STOPS).replace("demand", "demands")))


def test_a_tour_begins_at_its_depot():
    for content in ({"coords": STOPS["coords"], "depot": 2}, SQUARE.replace("EOF", "DEPOT_SECTION\n3\n-1")):
        assert baseline(TSP(), TSP().read(written(content))[0])[0] == 2


def test_machines_may_share_an_anchor_but_not_repeat_a_key():
    shared = "machines:\n- &one {name: a, speed: 2}\n- {<<: *one, name: b}\n"
    assert Workflow(machines=written(shared)).cluster.speeds.tolist() == [2, 2]
    with pytest.raises(InputError, match="`bandwidth` comes twice"):
        Workflow(machines=written(MACHINES + "bandwidth: 1e9\n"))


# TSPLIB


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CROSS.replace("NODE_C", "VEHICLES_MAX_DISTANCE : 50\nNODE_C"), "line 6: VEHICLES_MAX_DISTANCE"),
        ("VEHICLES 2\n" + CROSS, "line 1: VEHICLES"),
        ("Max distance: 50\n" + CROSS, "line 1: MAX"),
        (CROSS + "DISTANCE = 50", "DISTANCE"),
        (CROSS + "6 1 1", "neither a keyword nor in a section"),
        (CROSS.replace("EOF", "TIME_WINDOW_SECTION\n1 0 9"), "TIME_WINDOW_SECTION"),
        (CROSS.replace("EOF", "EDGE_WEIGHT_SECTION\n1 2 3"), "go together"),
        (CROSS.replace("NODE_C", "capacity: 20\nNODE_C"), "CAPACITY comes twice"),
        (CROSS.replace("NODE_C", "EDGE_WEIGHT_FORMAT : FULL_MATRIX\nNODE_C"), "go together"),
        (CROSS.replace("3\n-1", "1st\n-1"), "a depot must be a number"),
        (CROSS.replace("5 6", "5 6:30"), "line 17"),
        (SQUARE.replace("EOF", "FIXED_EDGES_SECTION\n1 2\n-1"), "FIXED_EDGES_SECTION"),
        (SQUARE.replace("EOF", "DEMAND_SECTION\n1 0"), "DEMAND belongs to a CVRP"),
        (SQUARE.replace("100", "0.01"), "EUC_2D rounds"),
        (SQUARE.replace("100", "1.6").replace("EUC", "CEIL"), "CEIL_2D rounds"),
        (SQUARE.replace("100", "0.001").replace("EUC_2D", "GEO"), "GEO rounds"),
        (SQUARE.replace("100", "48.776").replace("EUC_2D", "GEO"), "degrees and minutes"),
        (SQUARE.replace("EUC_2D", "GEO"), "latitude first"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_tsplib_constraint_or_a_distance_that_would_be_lost_is_named(text, message):
    with pytest.raises(InputError, match=message):
        (CVRP() if "CVRP" in text else TSP()).read(written(text))


def test_tsplib_keeps_names_and_node_numbers_and_passes_what_only_describes():
    text = (
        "Week no. 3\nNAME: 007\nCOMMENT: by GEOFF\nCOMMENT: see DEMAND_SECTION\nBEST_KNOWN: 4\nNODE_COORD_SECTION\n"
        "30 0.5 0\n0 0 0\n7 0 0.25\nDEMAND_SECTION\n7 2\n30 0\n0 1\nDISPLAY_DATA_SECTION\n0 9 9\nDEPOT_SECTION: 30 -1\n"
        "CAPACITY;3\nEDGE_WEIGHT_TYPE = exact\nEOF\nEOF\n"
    )
    found = CVRP().read(written(text))[0].source
    assert (found.name, found.demand, found.depot, found.capacity) == ("007", [1, 2, 0], 2, 3)
    assert found.points.tolist() == [[0, 0], [0, 0.25], [0.5, 0]]


@pytest.mark.parametrize(("side", "length"), [("1", 4), ("10.4", 40)])
def test_whole_or_distant_coordinates_are_rounded_as_the_format_says(side, length):
    assert TSP().check(TSP().read(written(SQUARE.replace("100", side)))[0], [0, 2, 1, 3]) == length


# Workflows


def fork(**change):
    """With the task `c` changed."""
    workflow = copy.deepcopy(FORK)
    workflow["specification"]["tasks"][2] |= change
    return written({"workflow": workflow})


def test_a_file_from_a_grandparent_takes_its_time():
    graph = Workflow().read(fork(parents=["b"]))[0].source
    assert (graph.ids, graph.transfer[:, 2].tolist()) == (["a", "b", "c"], [0.01, 0, -1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parents": []}, "'c' reads 'y', which 'a' writes"),
        ({"inputFiles": ["why"]}, "input 'why' is not among `files`"),
        ({"machines": ["slow"]}, "`machines`"),
    ],
)
def test_a_dependency_that_would_be_lost_is_named(change, message):
    with pytest.raises(InputError, match=message):
        Workflow().read(fork(**change))


def test_a_run_without_a_task_and_an_unknown_link_are_named():
    extra = FORK | {"execution": {"tasks": [*FORK["execution"]["tasks"], {"id": "d", "runtimeInSeconds": 1}]}}
    for content, message in (({"workflow": extra}, "'d'"), (json.dumps(OLD_WORKFLOW).replace("output", "out"), "link")):
        with pytest.raises(InputError, match=message):
            Workflow().read(written(content))
