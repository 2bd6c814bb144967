"""Time this checkout against another. A ratio above 1 means that this one is faster. Run nothing else meanwhile.

By default whole runs alternate, and their medians are compared. With `--turns`, both checkouts train at the same time
and take short turns, which is quicker and less disturbed by drift, but leaves out rare costs such as saving.
"""

import argparse
import operator
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from processes import HERE, run_script
from turns import take_turns
from workloads import POMO, WORKLOADS


def by_runs(name: str, args: argparse.Namespace, cache: str) -> str:
    job = ("pomo_runners.py", [args.mode, POMO[name]]) if name in POMO else ("runners.py", [name, args.mode])
    runs = [[run_script(*job, cache, checkout=side)["rate"] for side in args.checkouts] for _ in range(args.repeats)]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    return f"{ours:,.0f} | {theirs:,.0f} | {ours / theirs:.3f}"


def by_turns(name: str, args: argparse.Namespace, cache: str) -> str:
    """The runs are made far too long to end before the time is up."""
    job = ("runners.py", [name, args.mode, "--scale=200"])
    if name in POMO:
        job = ("pomo_runners.py", [args.mode, POMO[name], "--batches=20000"])
    ours, theirs = take_turns([[sys.executable, job[0], *job[1]]] * 2, cache, args.turns, args.checkouts)
    low, median, high = statistics.quantiles(map(operator.truediv, ours, theirs, strict=True), n=4)
    return f"{args.turns} | {low:.2f} to {high:.2f} | {median:.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="such as a `git worktree` of an earlier commit")
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, *POMO], default=[*WORKLOADS, *POMO])
    parser.add_argument("--mode", choices=("compiled", "eager"), default="compiled")
    parser.add_argument("--repeats", type=int, default=5, help="whole runs of each checkout")
    parser.add_argument("--turns", type=int, metavar="ROUNDS", help="take this many turns on each workload")
    options = parser.parse_args()
    options.checkouts = HERE.parent, options.other.resolve()
    compare, columns = (by_turns, "Rounds | Quartiles") if options.turns else (by_runs, "Steps/s | The other's")
    print(f"| Workload | {columns} | Ratio |\n|---|---|---|---|")
    with TemporaryDirectory() as folder:
        for workload in options.workloads:
            print(f"| {workload} | {compare(workload, options, folder)} |", flush=True)
