"""Train each energy config on real PV and prices, and score its final weights on every evaluation day."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from lit_rl import Solver
from lit_rl_envs.energy.days import LAST_TRAINING_DAY

CONFIGS = Path(__file__).resolve().parents[1] / "configs"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the public `energy/` files")
    parser.add_argument("--algorithms", nargs="+", default=["ppo", "ddpg", "td3", "sac"])
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where runs are kept, and continue")
    args = parser.parse_args()
    pv, price = (str(args.data.resolve() / "energy" / name) for name in ("PV.csv", "Prices.csv"))
    series = {"pv": pv, "price": price, "pv_scale": 200, "price_scale": 0.1, "price_floor": 0.5, "fill_in": True}
    print("| Config | Minutes | Over the optimum | Merit order's | Days ahead of it | Load unbalanced |")
    print("|---|---|---|---|---|---|")
    for name in args.algorithms:
        flags = [f"--config={CONFIGS / name / 'energy.yaml'}", f"--run_dir={(folder := args.runs / f'energy-{name}')}"]
        flags += [f"--data.env_kwargs.{key}={value}" for key, value in series.items()]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lit_rl", "fit", *flags], check=True, stdout=sys.stderr)
        minutes, solver = (time.perf_counter() - started) / 60, Solver.load(folder / "checkpoints" / "last.ckpt")
        days = [day for day in solver.read(pv, price) if int(day.name[-2:]) > LAST_TRAINING_DAY]
        rows = [(r.cost, r.baseline_cost, *r.details.values()) for r in map(solver.solve, days)]
        cost, rule, optimum, unbalanced = np.array(rows).T
        print(
            f"| `{name}/energy.yaml` | {minutes:.0f} | {cost.sum() / optimum.sum() - 1:.2%} "
            f"| {rule.sum() / optimum.sum() - 1:.2%} | {(cost < rule).sum()} of {len(days)} "
            f"| {unbalanced.sum() / sum(day.source.load.sum() for day in days):.3%} |",
            flush=True,
        )
