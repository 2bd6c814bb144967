"""Score checkpoints of the energy task, and its baselines, on real PV and prices that they never saw."""

import argparse
from pathlib import Path

import numpy as np
import torch

import lit_rl
from lit_rl import Solver
from lit_rl.solving.decoding import Decoder
from lit_rl_envs.energy import schedules

SCALES = {"pv_scale": 200, "price_scale": 0.1, "price_floor": 0.5, "fill_in": True}
"""As in Hou et al. 2022. The load is generated."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the public `energy/` files")
    parser.add_argument("checkpoints", nargs="*", type=Path, help="of the energy configs, beside the pretrained one")
    parser.add_argument("--every", type=int, default=5, help="takes one day in so many")
    args = parser.parse_args()
    torch.set_num_threads(1)
    solvers = {
        str(path): Solver.load(path, env_kwargs=SCALES) for path in (lit_rl.pretrained("energy"), *args.checkpoints)
    }
    task = (first := next(iter(solvers.values()))).task
    days = first.read(*(args.data / "energy" / name for name in ("PV.csv", "Prices.csv")))[:: args.every]
    rows, optimum = {}, sum(task.check(day, task.optimum(day)) for day in days)
    for day in days:
        episodes = {
            name: Decoder(task, each.policy).finalists(day.instance, 0, "greedy", 0) for name, each in solvers.items()
        }
        plans = task.baselines(day) | {name: task.solution(day, found[0]) for name, found in episodes.items()}
        for name, plan in plans.items():
            rows.setdefault(name, []).append(
                (task.check(day, plan), schedules.unbalanced_kwh(task.grid, day.source, plan))
            )
    print(f"| Plan | Over the optimum | Days of {len(days)} ahead of merit order | kWh unbalanced |\n|---|---|---|---|")
    for name, own in rows.items():
        costs, unbalanced = np.transpose(own)
        ahead = (costs < np.transpose(rows["merit_order"])[0]).sum()
        print(f"| {name} | {costs.sum() / optimum - 1:.2%} | {ahead} | {unbalanced.sum():.0f} |")
