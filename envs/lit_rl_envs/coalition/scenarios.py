"""Reads scenarios of agents and their tasks from JSON."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from lit_rl_datamodules import InputError
from lit_rl_datamodules.tasks.base import Batch
from lit_rl_envs.plane import into_square
from lit_rl_envs.reading import KNOWN_COSTS, Floats, fields, listed, located, need, number, point, whole

MAX_TASKS, MAX_AGENTS, MAX_SKILL = 500, 200, 10_000
DEFAULT_SPEED = 0.2


class Scenario(NamedTuple):
    """`M` agents and `N` tasks in their file's units."""

    name: str
    speed: float
    depots: Floats
    """[M, 2]"""
    skills: NDArray[np.int64]
    """[M, skills]"""
    points: Floats
    """[N, 2]"""
    requires: NDArray[np.int64]
    """[N, skills]"""
    duration: Floats
    """[N]"""

    def scaled(self, skills: int) -> Batch:
        """As a batch of one, in which no place lies outside the unit square and no task lasts longer than 1."""
        if (unused := skills - self.skills.shape[1]) < 0:
            raise InputError(f"{self.name} has {self.skills.shape[1]} skills, but the policy knows only {skills}.")
        places, side = into_square(np.concatenate([self.points, self.depots]), self.duration.max() * self.speed)
        instance = {
            "depots": places[len(self.points) :],
            "skills": F.pad(torch.from_numpy(self.skills), (0, unused)),
            "points": places[: len(self.points)],
            "requires": F.pad(torch.from_numpy(self.requires), (0, unused)),
            "duration": torch.from_numpy(self.duration * self.speed / side),
            "speed": torch.tensor(self.speed / side, dtype=torch.float64),
        }
        return {key: part.double()[None] for key, part in instance.items()}


def parse(name: str, given: Any) -> Scenario:
    """One of the objects in a JSON file. It is refused if the team cannot complete every task."""
    record = fields(given, "the instance", ("agents", "tasks", "speed"), KNOWN_COSTS)
    agents, tasks = (listed(need(record, key), f"`{key}`") for key in ("agents", "tasks"))
    if not (1 <= len(agents) <= MAX_AGENTS and 1 <= len(tasks) <= MAX_TASKS):
        counts = f"there are {len(agents)} agents and {len(tasks)} tasks"
        raise InputError(f"{counts}. From 1 to {MAX_AGENTS} and from 1 to {MAX_TASKS} can be solved.")
    depots, skills, points, requires, duration = [], [], [], [], []
    width = None
    for index, entry in enumerate(agents):
        with located(f"agent {index}"):
            agent = fields(entry, "it", ("depot", "skills"))
            depots.append(point(need(agent, "depot"), "`depot`"))
            skills.append(_amounts(agent, "skills", width))
            width = len(skills[0])
    team = np.sum(skills, 0)
    for index, entry in enumerate(tasks):
        with located(f"task {index}"):
            task = fields(entry, "it", ("position", "requires", "duration"))
            points.append(point(need(task, "position"), "`position`"))
            duration.append(number(need(task, "duration"), "`duration`", 0))
            requires.append(wanted := _amounts(task, "requires", width))
            if not any(wanted):
                raise InputError("it requires no skill, so no agent can contribute to it.")
            for skill, (needed, held) in enumerate(zip(wanted, team, strict=True)):
                if needed > held:
                    raise InputError(f"infeasible: it needs {needed} of skill {skill}, and the team has {held}.")
    speed = number(record.get("speed", DEFAULT_SPEED), "`speed`", 1e-9)
    return Scenario(name, speed, *map(np.array, (depots, skills, points, requires, duration)))


def _amounts(record: dict[str, Any], key: str, width: int | None) -> list[int]:
    given = listed(need(record, key), f"`{key}`", width)
    amounts = [int(each) if isinstance(each, bool) else whole(each, f"each of `{key}`") for each in given]
    if max(amounts, default=0) > MAX_SKILL:
        raise InputError(f"`{key}` must be at most {MAX_SKILL:,}. Use a larger unit.")
    return amounts
