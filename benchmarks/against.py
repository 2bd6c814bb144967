"""Time this checkout against another, in alternating runs, and print the medians. Run nothing else meanwhile."""

import argparse
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from processes import HERE, run_script
from workloads import WORKLOADS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="such as a `git worktree` of an earlier commit")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--mode", choices=("compiled", "eager"), default="compiled")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    checkouts = HERE.parent, args.other.resolve()
    print("| Workload | Steps/s | The other's | Ratio |\n|---|---|---|---|")
    with TemporaryDirectory() as cache:
        for name in args.workloads:
            runs = [
                [run_script("runners.py", [name, args.mode], cache, checkout=side)["rate"] for side in checkouts]
                for _ in range(args.repeats)
            ]
            ours, theirs = map(statistics.median, zip(*runs, strict=True))
            print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.3f} |", flush=True)
