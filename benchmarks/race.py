"""Return against seconds: the two recipes beside SAC in Stable-Baselines3 with the RL Baselines3 Zoo's settings.

Each run has one core and an empty compiler cache, and leaves a file in FOLDER. Those that are there are not repeated.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import processes
from racers import GOALS, ZOO

type Curve = list[tuple[float, int, float]]

LIBRARIES = {
    "lit_rl": ("lit_rl, continuous.yaml", "tab:blue"),
    "stable_baselines3": ("Stable-Baselines3, SAC", "tab:orange"),
}


def run(folder: Path, library: str, task: str, seed: int) -> None:
    if not (path := folder / f"{library} {task} {seed}.json").exists():
        often = ["--data.eval_every=10000"] if task == "Pendulum-v1" or task not in ZOO else []
        command = [sys.executable, str(processes.HERE / "racers.py"), library, task, str(seed), *often]
        with tempfile.TemporaryDirectory() as cache:
            path.write_text(processes.run(command, cache)[1].splitlines()[-1])


def curves(folder: Path, library: str, task: str) -> list[Curve]:
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{library} {task} *.json"))]


def print_table(folder: Path, tasks: list[str]) -> None:
    print("| Task | Goal | Seconds to it | Last return | Seconds in all |\n|---|---|---|---|---|")
    for task in tasks:
        ours, peers = (curves(folder, library, task) for library in LIBRARIES)
        goal = sum(curve[-1][2] for curve in peers) / len(peers) if peers else GOALS.get(task, float("nan"))
        reached = [next((f"{seconds:.0f}" for seconds, _, score in curve if score >= goal), "never") for curve in ours]
        last, seconds = (", ".join(f"{curve[-1][field]:,.0f}" for curve in ours) for field in (2, 0))
        print(f"| {task} | {goal:,.0f} | {', '.join(reached)} | {last} | {seconds} |")


def draw(folder: Path) -> None:
    """A panel for each task that the peer has run."""
    if not (tasks := [task for task in ZOO if curves(folder, "stable_baselines3", task)]):
        return
    figure, (panels,) = plt.subplots(
        1, len(tasks), figsize=(3 + 4 * len(tasks), 3.4), squeeze=False, layout="constrained"
    )
    for task, panel in zip(tasks, panels, strict=True):
        for library, (label, colour) in LIBRARIES.items():
            for index, curve in enumerate(curves(folder, library, task)):
                seconds, _, scores = zip(*curve, strict=True)
                panel.plot(seconds, scores, ".-", color=colour, label=None if index else label)
        panel.set(title=task, xlabel="Seconds on one core", xlim=(0, None))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Return")
    panels[-1].legend(loc="center right")
    figure.savefig(folder / "race.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--tasks", nargs="+", choices=[*ZOO | GOALS], default=[*ZOO | GOALS])
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2], help="with none, it only reports")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=[*LIBRARIES])
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.tasks:
        for chosen in args.libraries if name in ZOO else {"lit_rl"} & {*args.libraries}:
            for number in args.seeds:
                run(args.folder, chosen, name, number)
    print_table(args.folder, args.tasks)
    draw(args.folder)
