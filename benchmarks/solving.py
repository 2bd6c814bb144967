"""Score the pretrained weights, the baselines and the searches on instances that they never saw, beside others."""

import argparse
import json
import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import solvers
import torch

import lit_rl
from lit_rl import Problem, Solver
from lit_rl_envs.coalition.task import Coalition
from lit_rl_envs.routing.tsp import TSP
from lit_rl_envs.workflow import graphs
from lit_rl_envs.workflow.workflows import Graph

OPTIMA = {
    **{"burma14": 3323, "gr17": 2085, "eil51": 426, "berlin52": 7542, "kroA100": 21282, "pr107": 44303},
    **{"pcb442": 50778, "att532": 27686, "gr666": 294358, "pr1002": 259045},
    **{"P-n16-k8": 450, "A-n32-k5": 784, "X-n101-k25": 27591, "X-n303-k21": 21736},
}
"""The best known costs of TSPLIB's and CVRPLIB's instances."""
SEED = 2**40
"""Of the generated instances. No training run has it."""


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def generated(solver: Solver, records: list[dict[str, object]]) -> list[Problem]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "generated.json").write_text(json.dumps(records))
        return solver.read(path)


def routing(solver: Solver, args: argparse.Namespace) -> None:
    """Percent over the best known cost. For a generated instance, that is the least here or of a longer search."""
    is_tour, records = isinstance(solver.task, TSP), []
    for size in (1000,) if is_tour else (100, 100, 300, 500, 1000):
        drawn = type(solver.task)(size, mixed=True).generate(1, np.random.default_rng([SEED, len(records)]))
        record = {key.replace("points", "coords"): part[0].tolist() for key, part in drawn.items()}
        records.append(record | {"name": f"generated, {size}", "coords": (10_000 * drawn["points"][0]).tolist()})
    paths = [
        path for folder in args.data for path in folder.rglob("*.tsp" if is_tour else "*.vrp") if path.stem in OPTIMA
    ]
    public = {path.stem: solver.read(path)[0]._replace(name=path.stem) for path in paths}
    row(
        "Instance", "Policy", "Baseline", "Default", "With --seconds", "PyVRP alone", "The default's seconds", "Peak MB"
    )
    for problem in [*sorted(public.values(), key=lambda each: len(each.source)), *generated(solver, records)]:
        quick, peak = solver.solve(problem), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        costs = [quick.policy_cost, quick.baseline_cost, quick.cost]
        longer = solver.solve(problem, seconds=args.seconds or 10)
        costs += [longer.cost, solvers.routes(problem.source, args.seconds or 10)]
        best = OPTIMA.get(problem.name) or min(
            *costs, solvers.search_on(solver, problem, longer, args.reference_seconds)
        )
        row(problem.name, *(f"{100 * (cost / best - 1):.1f}" for cost in costs), f"{quick.seconds:.1f}", peak)


def teams(solver: Solver, tasks: int, agents: int, count: int) -> list[Problem]:
    drawn, records = Coalition(tasks, 5, agents // 5).generate(count, np.random.default_rng([SEED, tasks, agents])), []
    for index in range(count):
        own = {key: part[index].tolist() for key, part in drawn.items()}
        team = [{"depot": depot, "skills": skills} for depot, skills in zip(own["depots"], own["skills"], strict=True)]
        parts = zip(own["points"], own["requires"], own["duration"], strict=True)
        work = [{"position": at, "requires": needs, "duration": way / own["speed"]} for at, needs, way in parts]
        records.append({"agents": team, "tasks": work})
    return generated(solver, records)


def coalition(solver: Solver, args: argparse.Namespace) -> None:
    """Mean makespans."""
    row("Instances", "Baseline", "Policy", "Less", "With the search")
    sets = {"public": (solver.read(args.data[0] / "coalition" / "ral_even.json"), args.seconds or 5)}
    for agents, tasks, count in ((10, 20, 16), (50, 20, 16), (25, 60, 6), (10, 200, 3), (50, 200, 3)):
        sets[f"{count} of {agents} agents and {tasks} tasks"] = teams(solver, tasks, agents, count), None
    for name, (problems, seconds) in sets.items():
        results = [solver.solve(problem, seconds=seconds) for problem in problems]
        rule, policy, best = np.mean([(each.baseline_cost, each.policy_cost, each.cost) for each in results], 0)
        row(name, f"{rule:.2f}", f"{policy:.2f}", f"{1 - policy / rule:.1%}", f"{best:.2f}")


def workflows(solver: Solver, args: argparse.Namespace) -> Iterator[Problem]:
    paths = sorted(path for path in args.data[0].glob("workflows/*.json") if "schema" not in path.name)
    yield from solver.read(*paths)
    with tempfile.TemporaryDirectory() as folder:
        kinds = [{"name": f"speed {speed}", "speed": speed, "count": 4} for speed in (1, 1.5, 2, 3)]
        (machines := Path(folder) / "machines.json").write_text(json.dumps({"machines": kinds}))
        for problem in solver.read(*(path for path in paths if "montage" in path.name), machines):
            yield problem._replace(name=f"{problem.name}, on 16 machines")


def workflow(solver: Solver, args: argparse.Namespace) -> None:
    """Costs over the baseline's."""
    row("Graph", "Policy", "With --seconds", "CP-SAT")
    for problem in workflows(solver, args):
        result, peer = solver.solve(problem, seconds=args.seconds or 5), solvers.schedule(problem.source, 60)
        row(problem.name, *(f"{cost / result.baseline_cost:.3f}" for cost in (result.policy_cost, result.cost, peer)))
    cluster = solver.task.cluster._replace(prices=solver.task.cluster.speeds**2)
    run, transfer = graphs.generate(20, 60, np.tile(cluster.speeds, (20, 1)), np.random.default_rng(SEED))
    for solver.task.weight in (0.0, 0.1):
        drawn = (Graph("", [*map(str, range(60))], *pair, cluster) for pair in zip(run, transfer, strict=True))
        results = [solver.solve(solver.task.problem(graph)) for graph in drawn]
        ratios = np.mean([np.array([each.policy_cost, each.cost]) / each.baseline_cost for each in results], 0)
        row(f"20 generated, of 60 tasks, weight {solver.task.weight}, default search", *ratios.round(3), "")


if __name__ == "__main__":
    tables = {"tsp": routing, "cvrp": routing, "coalition": coalition, "workflow": workflow}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", nargs="+", type=Path, help="folders of public files: first `coalition/` and `workflows/`"
    )
    parser.add_argument("--tasks", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--ckpt_path", help="in place of the pretrained weights")
    parser.add_argument("--seconds", type=float, help="by default 10 for routing, and 5 for the rest")
    parser.add_argument(
        "--reference_seconds", type=float, default=30, help="for a generated instance's best known cost"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    for chosen in options.tasks:
        loaded = Solver.load(options.ckpt_path or lit_rl.pretrained(chosen))
        print(chosen, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, "MB after loading")
        tables[chosen](loaded, options)
