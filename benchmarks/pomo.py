"""Time POMO beside RL4CO on TSP20, and print a table of ratios. Run nothing else meanwhile."""

import argparse
import sys
import tempfile

from speed import run_script

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has rl4co")
    parser.add_argument("--repeats", type=int, default=3, help="the best of this many runs counts")
    args = parser.parse_args()
    contenders = {
        "lit_rl": (sys.executable, "compiled"),
        "lit_rl, `compile=False`": (sys.executable, "eager"),
        "RL4CO": (args.peer_python, "rl4co"),
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(args.repeats):  # in turns, so that the machine's drift reaches all alike
            for name, (python, library) in contenders.items():
                runs[name].append(run_script("pomo_runners.py", [library], cache, python))
    rates = {name: max(result["instances_per_second"] for result in results) for name, results in runs.items()}
    print("| pomo-tsp20 | Instances/s | vs RL4CO | Start-up, cold / warm (s) | Peak, cold / warm (MB) |")
    print("|---|---|---|---|---|")
    for name, results in runs.items():
        first, last = results[0], results[-1]
        print(
            f"| {name} | {rates[name]:.0f} | {rates[name] / rates['RL4CO']:.2f} "
            f"| {first['start_up_seconds']:.1f} / {last['start_up_seconds']:.1f} "
            f"| {first['peak_megabytes']:.0f} / {last['peak_megabytes']:.0f} |"
        )
