"""What a user would solve the bundled problems with in place of lit_rl. Each gives the cost that it finds."""

from itertools import product
from random import Random

import numpy as np

from lit_rl import Effort, Problem, Solver
from lit_rl.solving.results import Result
from lit_rl_envs.routing.maps import Map
from lit_rl_envs.workflow.workflows import Graph

TICKS = 1000
"""CP-SAT takes whole numbers, so its times are in milliseconds."""


def search_on(solver: Solver, problem: Problem, result: Result, seconds: float) -> float:
    """Our own search, for longer."""
    return solver.task.check(problem, solver.task.improve(problem, result.solution, Effort(seconds), Random(1)))


def routes(source: Map, seconds: float) -> float:
    """PyVRP with its defaults, from nothing. A tour is one vehicle without a load."""
    import pyvrp
    from pyvrp.stop import MaxRuntime

    ways, others = source.distances().round().astype(np.int64), np.delete(range(len(source)), source.depot).tolist()
    clients = [pyvrp.Client(node, source.demand[node : node + 1]) for node in others]
    fleet = pyvrp.VehicleType(len(others), [source.capacity]) if source.demand else pyvrp.VehicleType(1)
    places = [pyvrp.Location(*point) for point in source.flat()]
    data = pyvrp.ProblemData(places, clients, [pyvrp.Depot(source.depot)], [fleet], [ways], [0 * ways])
    best = pyvrp.solve(data, MaxRuntime(seconds)).best
    cycles = [[source.depot, *(others[visit.idx] for visit in route if visit.is_client())] for route in best.routes()]
    return sum(map(source.length, cycles)) if best.is_feasible() else np.inf


def schedule(graph: Graph, seconds: float) -> float:
    """CP-SAT's makespan, with an optional interval for each task on each machine."""
    from ortools.sat.python import cp_model

    run, transfer = ((part * TICKS).round().astype(int) for part in (graph.run, graph.transfer))
    model, (tasks, machines) = cp_model.CpModel(), map(range, run.shape)
    horizon = int(run.min(1).sum())
    starts, ends, hosts = ([model.new_int_var(0, horizon, "") for _ in tasks] for _ in range(3))
    chosen = [[model.new_bool_var("") for _ in machines] for _ in tasks]
    for task in tasks:
        model.add_exactly_one(chosen[task])
        model.add(ends[task] == starts[task] + sum(int(run[task, each]) * chosen[task][each] for each in machines))
        model.add(hosts[task] == sum(each * chosen[task][each] for each in machines))
    for parent, child in (pair for pair in product(tasks, tasks) if graph.transfer[pair] >= 0):
        model.add(starts[child] >= ends[parent])
        model.add(hosts[child] == hosts[parent]).only_enforce_if(together := model.new_bool_var(""))
        model.add(starts[child] >= ends[parent] + int(transfer[parent, child])).only_enforce_if(~together)
    model.add_max_equality(makespan := model.new_int_var(0, horizon, ""), ends)
    for each in machines:
        on_it = [(starts[task], int(run[task, each]), chosen[task][each]) for task in tasks]
        model.add_no_overlap([model.new_optional_fixed_size_interval_var(*part, "") for part in on_it])
        model.add(sum(length * is_there for _, length, is_there in on_it) <= makespan)
    model.minimize(makespan)
    solver = cp_model.CpSolver()
    # It needs several workers for its neighbourhood searches, however few cores they share.
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = seconds, 8
    return solver.objective_value / TICKS if solver.solve(model) in (cp_model.OPTIMAL, cp_model.FEASIBLE) else np.inf
