"""Small stand-ins for the files that the manual's commands mention."""

import json
import re
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from helpers import saved, small, task
from manual import DOCS, blocks

POINTS = "NODE_COORD_SECTION\n1 0 0\n2 30 40\n3 60 0\n4 20 10\n"
TSP = f"TYPE: TSP\nDIMENSION: 4\nEDGE_WEIGHT_TYPE: EUC_2D\n{POINTS}EOF\n"
VRP = (
    f"TYPE: CVRP\nDIMENSION: 4\nEDGE_WEIGHT_TYPE: EUC_2D\nCAPACITY: 10\n{POINTS}"
    "DEMAND_SECTION\n1 0\n2 5\n3 7\n4 2\nDEPOT_SECTION\n1\n-1\nEOF\n"
)
WORKFLOW = {
    "specification": {"tasks": [{"id": "a", "parents": []}, {"id": "b", "parents": ["a"]}], "files": []},
    "execution": {"tasks": [{"id": "a", "runtimeInSeconds": 4}, {"id": "b", "runtimeInSeconds": 12}]},
}
WAREHOUSE = """
from gymnasium.envs.classic_control import CartPoleEnv
class Warehouse(CartPoleEnv): ...
class Hard(CartPoleEnv): ...
"""


def text(content):
    return lambda path: path.write_text(content, encoding="utf-8")


def shown_in(page, language):
    """The sample that a page itself gives, which is thereby tested."""
    return lambda path: text(next(block.text for block in blocks(DOCS / page) if block.language == language))(path)


def series(path, days):
    """The first day is one to train on, and the next is held out. The load is low, so the optimum is soon found."""
    times = pd.date_range("2024-03-19", periods=24 * days, freq="h")
    pd.DataFrame({"time": times, "load": 50 + times.hour, "pv": 10, "price": 1}).to_csv(path, index=False)


def graph(path):
    values = np.random.default_rng(0).random((60, 2))
    path.write_text(json.dumps({"edges": [[0, 1], [1, 0]], "FX": values.tolist()}))


def checkpoint(path):
    """After one update, so that a command which continues it has some left to make."""
    saved(small(total_timesteps=32, batch_size=32, n_epochs=1), task(eval_episodes=2), path)


FILES = {
    "last.ckpt": checkpoint,
    "best.ckpt": checkpoint,
    "mine.yaml": text("model: PPO\ndata: {env: CartPole-v1}\n"),
    "space.yaml": shown_in("sweep.md", "yaml"),
    "ppo.yml": text("Pendulum-v1: {n_timesteps: 1e5, policy: MlpPolicy, learning_rate: lin_1e-3}\n"),
    "*.tsp": text(TSP),
    "*.vrp": text(VRP),
    **dict.fromkeys(("team.json", "monday.json", "tuesday.json"), shown_in("coalition.md", "json")),
    "montage.json": text(json.dumps({"workflow": WORKFLOW})),
    "machines.yaml": shown_in("workflow.md", "yaml"),
    "site.csv": partial(series, days=2),
    "next_week.csv": partial(series, days=1),
    "my_graph.json": graph,
    "speeds.csv": lambda path: np.savetxt(path, np.random.default_rng(0).random((40, 2)), delimiter=","),
    "adjacency.csv": text("1,1\n0,1\n"),
    "stops.csv": shown_in("routing.md", "csv"),
}
MODULES = {
    "envs.warehouse": text(WAREHOUSE),
    "my_module": text("def objective(settings):\n    return settings['rate']\n"),
}


def supply(words):
    """Make what a command reads, unless its page already has."""
    for word in (part for whole in words for part in re.split(r"[{},]|: ", whole)):  # also inside a mapping
        module = word.partition(":")[0]
        path, make = Path(word), next((make for name, make in FILES.items() if fnmatch(word, name)), None)
        if module in MODULES:
            path, make = Path(*module.split(".")).with_suffix(".py"), MODULES[module]
        if make and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            make(path)
