"""Time lit_rl beside Stable-Baselines3 and SBX, and print a table of ratios. Run nothing else meanwhile."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import WORKLOADS

Result = dict[str, float]

CONTENDERS = {
    "lit_rl": [["compiled"]],
    "lit_rl, `compile=False`": [["eager"]],
    "Stable-Baselines3": [["stable_baselines3", "--threads", threads] for threads in ("1", "2")],
    "SBX": [["sbx"]],
}


def run(workload: str, arguments: list[str], cache: str) -> Result:
    return run_script("runners.py", [workload, *arguments], cache)


def run_script(script: str, arguments: list[str], cache: str, python: str = sys.executable) -> Result:
    command = [python, str(Path(__file__).with_name(script)), *arguments]
    # The compiler keeps its precompiled headers in the temporary folder, so a cold start needs a new one.
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    done = subprocess.run(command, env=environment, cwd=cache, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stderr}")
    result: Result = json.loads(done.stdout.splitlines()[-1])
    print(*arguments, {key: round(value, 1) for key, value in result.items()}, file=sys.stderr)
    return result


def compare(workload: str, repeats: int, device: str) -> None:
    # JAX on a GPU is an installation of its own.
    contenders = {name: variants for name, variants in CONTENDERS.items() if device == "cpu" or name != "SBX"}
    runs: dict[str, list[Result]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(repeats):  # in turns, so that the machine's drift reaches all alike
            for name, variants in contenders.items():
                runs[name] += [run(workload, [*arguments, "--device", device], cache) for arguments in variants]
        on_policy = device == "cpu" and WORKLOADS[workload].algorithm == "PPO"  # replay grows by design
        long_run = run(workload, ["eager", "--scale", "10"], cache) if on_policy else None
    rates = {name: max(result["steps_per_second"] for result in results) for name, results in runs.items()}
    print(f"\n| {workload} | Steps/s | vs SB3 | vs SBX | Start-up, cold / warm (s) | Peak (MB) | `predict` (µs) |")
    print("|---|---|---|---|---|---|---|")
    for name, results in runs.items():
        rate, first, last = rates[name], results[0], results[-1]
        print(
            f"| {name} | {rate:,.0f} | {rate / rates['Stable-Baselines3']:.2f} "
            f"| {rate / rates.get('SBX', math.nan):.2f} "
            f"| {first['start_up_seconds']:.1f} / {last['start_up_seconds']:.1f} | {last['peak_megabytes']:.0f} "
            f"| {min(result['predict_microseconds'] for result in results):.0f} |"
        )
    if long_run:
        print(f"\nWith `compile=False` and ten times the steps, the peak is {long_run['peak_megabytes']:.0f} MB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="the best of this many runs counts")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    for chosen in args.workloads:
        compare(chosen, args.repeats, args.device)
