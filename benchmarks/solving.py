"""Score checkpoints of the bundled problems on instances that they never saw, and time `solve`."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from lit_rl import Solver
from lit_rl_datamodules.collection.playing import Grouping, TaskPlayer
from lit_rl_datamodules.datamodule import TEST_SEED_OFFSET
from lit_rl_datamodules.tasks.base import follow, moved, seeded
from lit_rl_envs.workflow import graphs
from lit_rl_envs.workflow.clusters import DEFAULT_CLUSTER
from lit_rl_envs.workflow.task import Workflow
from lit_rl_envs.workflow.workflows import Graph

PRETRAINED = Path(__file__).resolve().parents[1] / "configs" / "pretrained"
DECODINGS = ("greedy", "starts", "augmented")


def tsp20(solver: Solver, args: argparse.Namespace) -> None:
    path = args.data / "routing" / "tsp20_optimal.json"
    optima, problems = np.array([case["optimum"] for case in json.loads(path.read_text())]), solver.read(path)
    for decoding in DECODINGS:
        results = [solver.solve(problem, decoding=decoding) for problem in problems]
        print(f"  {decoding}: gap {np.mean([result.cost for result in results] / optima - 1):.3%}")
    print(f"  baseline: gap {np.mean([result.baseline_cost for result in results] / optima - 1):.3%}")
    routing(solver, sorted(path.parent.glob("[be]*.tsp")), demands=False)


@torch.inference_mode()
def cvrp20(solver: Solver, args: argparse.Namespace) -> None:
    """The 10,000 instances of `lit-rl test`, a hundred at a time."""
    task, player, costs = solver.task, TaskPlayer(solver.task, solver.policy), []
    starts = Grouping(20, torch.Generator(), distinct=True, greedy=True)
    for seed in range(TEST_SEED_OFFSET, TEST_SEED_OFFSET + 10_000, 100):
        batch = moved(seeded(task, range(seed, seed + 100)), torch.device("cpu"), torch.float32)
        plays = [player.play(version, starts) for version in task.augment(batch)]
        found = -torch.stack([sum(turn.reward for turn in turns).view(100, 20).amax(1) for turns in plays])
        greedy = -sum(turn.reward for turn in player.play(batch, Grouping(1, starts.generator, greedy=True)))
        baseline = follow(task, batch, task.baseline(batch)).info["cost"]
        costs.append(torch.stack([greedy, found[0], found.amin(0), baseline]))
    for name, mean in zip((*DECODINGS, "baseline"), torch.cat(costs, 1).mean(1), strict=True):
        print(f"  {name}: {mean:.4f}")
    routing(solver, sorted(args.data.glob("routing/*.vrp")), demands=True)


def routing(solver: Solver, paths: list[Path], demands: bool) -> None:
    """Public files, and uniform instances of growing size."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for size in (100, 500):
            record = {"coords": rng.random((size, 2)).tolist()}
            record |= {"demand": [0, *rng.integers(1, 10, size - 1).tolist()], "capacity": 50} if demands else {}
            paths.append(Path(folder) / f"uniform{size}.json")
            paths[-1].write_text(json.dumps(record))
        for result in map(solver.solve, solver.read(*paths)):
            print(f"  {result.name}: {result.cost:.5g}, baseline {result.baseline_cost:.5g}, {result.seconds:.2f} s")


def coalition(solver: Solver, args: argparse.Namespace) -> None:
    problems = solver.read(args.data / "coalition" / "ral_even.json")
    for decoding, samples in (("greedy", 0), ("augmented", 0), ("augmented", args.samples)):
        results = [solver.solve(problem, samples, decoding) for problem in problems]
        mean, longest = statistics.mean(result.cost for result in results), max(result.seconds for result in results)
        print(f"  {decoding}, {samples} samples: {mean:.2f}, at most {longest:.2f} s")
    print(f"  baseline: {statistics.mean(result.baseline_cost for result in results):.2f}")


@torch.inference_mode()
def workflow(solver: Solver, args: argparse.Namespace) -> None:
    """Graphs of `lit-rl test`'s seeds, the public files, and one large graph."""
    for tasks, count in ((30, 1000), (100, 200)):
        task, ratios = Workflow(tasks), []
        for seed in range(TEST_SEED_OFFSET, TEST_SEED_OFFSET + count, 20):
            batch = moved(seeded(task, range(seed, seed + 20)), torch.device("cpu"), torch.float32)
            groups = Grouping(1, torch.Generator(), greedy=True), Grouping(64, torch.Generator().manual_seed(seed))
            plays = [TaskPlayer(task, solver.policy).play(batch, grouping) for grouping in groups]
            ratios.append(torch.stack([1 - sum(turn.reward for turn in turns).view(20, -1).amax(1) for turns in plays]))
        print("  {} tasks, of HEFT's: greedy {:.3f}, best of 64 {:.3f}".format(tasks, *torch.cat(ratios, 1).mean(1)))
    for problem in solver.read(*sorted(args.data.glob("workflows/*.json"))):
        greedy, sampled = (solver.solve(problem, samples) for samples in (0, 64))
        print(f"  {problem.name}: {greedy.cost / greedy.baseline_cost:.4f}, {sampled.cost / greedy.baseline_cost:.4f}")
    run, transfer = graphs.generate(1, 1000, DEFAULT_CLUSTER.speeds[None], np.random.default_rng(0))
    started = time.perf_counter()
    large = solver.solve(solver.task.problem(Graph("", [*map(str, range(1000))], run[0], transfer[0], DEFAULT_CLUSTER)))
    print(f"  1,000 tasks: {large.cost / large.baseline_cost:.4f}, {time.perf_counter() - started:.1f} s with HEFT")


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (tsp20, cvrp20, coalition, workflow)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder with the public `routing/`, `coalition/` and `workflows/` files"
    )
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--ckpt_path", help="in place of the pretrained weights")
    parser.add_argument("--samples", type=int, default=3072, help="for coalitions")
    options = parser.parse_args()
    for chosen in options.tasks:
        print(chosen)
        tasks[chosen](Solver.load(options.ckpt_path or PRETRAINED / f"{chosen}.ckpt"), options)
