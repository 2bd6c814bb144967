"""Time two CPU ranks against one. Each rank does the whole workload. Run nothing else meanwhile."""

import argparse
import tempfile

from processes import run_script
from workloads import WORKLOADS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="ppo-cheetah")
    parser.add_argument("--repeats", type=int, default=3, help="the best of this many runs counts")
    args = parser.parse_args()
    print("| Updates | One rank (steps/s) | Two ranks | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        for mode in ("compiled", "eager"):
            turns = [
                [run_script("runners.py", [args.workload, mode, "--ranks", ranks], cache)["rate"] for ranks in "12"]
                for _ in range(args.repeats)
            ]
            one, two = map(max, zip(*turns, strict=True))
            print(f"| {mode} | {one:,.0f} | {two:,.0f} | {two / one:.2f} |", flush=True)
