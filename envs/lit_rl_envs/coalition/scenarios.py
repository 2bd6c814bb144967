"""Reads scenarios of agents and their tasks from JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from lit_rl_datamodules import InputError
from lit_rl_datamodules.tasks.base import Batch
from lit_rl_envs.plane import into_square
from lit_rl_envs.reading import KNOWN_COSTS, Floats, fields, listed, located, need, number, point, whole
from lit_rl_envs.sheets import is_number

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
    agent_names: Sequence[str] = ()
    task_names: Sequence[str] = ()

    @classmethod
    def of(cls, instance: Batch, row: int) -> Self:
        """One of a batch, in which times are distances."""
        part = {key: values[row].detach().cpu().double().numpy() for key, values in instance.items()}
        skills, requires = (part[key].astype(np.int64) for key in ("skills", "requires"))
        return cls("", 1.0, part["depots"], skills, part["points"], requires, part["duration"])

    def scaled(self, skills: int) -> Batch:
        """As a batch of one, in which no place lies outside the unit square and no task lasts longer than 1.

        It is empty if there are more than so many `skills`.
        """
        if (unused := skills - self.skills.shape[1]) < 0:
            return {}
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
    agent_names, task_names, amounts = [], [], _Amounts()
    for index, entry in enumerate(agents):
        with located(f"agent {index}"):
            agent = fields(entry, "it", ("depot", "skills"))
            depots.append(point(need(agent, "depot"), "`depot`"))
            skills.append(amounts.of(agent, "skills"))
            agent_names.append(_name(agent, index))
    team = sum(skills, Counter[int | str]())
    for index, entry in enumerate(tasks):
        with located(f"task {index}"):
            task = fields(entry, "it", ("position", "requires", "duration"))
            points.append(point(need(task, "position"), "`position`"))
            duration.append(number(need(task, "duration"), "`duration`", 0))
            requires.append(wanted := amounts.of(task, "requires"))
            task_names.append(_name(task, index))
            if not wanted.total():
                raise InputError("it requires no skill, so no agent can contribute to it.")
            for skill in wanted - team:
                raise InputError(
                    f"infeasible: it needs {wanted[skill]} of skill {skill}, and the team has {team[skill]}."
                )
    speed = number(record.get("speed", DEFAULT_SPEED), "`speed`", 1e-9)
    kinds = [*dict.fromkeys(kind for each in skills for kind in each)]
    held, needed = (np.array([[each[kind] for kind in kinds] for each in part]) for part in (skills, requires))
    return Scenario(
        name, speed, np.array(depots), held, np.array(points), needed, np.array(duration), agent_names, task_names
    )


def _name(record: dict[str, Any], index: int) -> str:
    return str(next((record[key] for key in ("name", "id", "label") if record.get(key) is not None), index))


class _Amounts:
    """Reads skills, which a file gives throughout by their places or throughout by their names."""

    def __init__(self) -> None:
        self._width: int | None = None
        """The length of the lists, or 0 once there were names."""

    def of(self, record: dict[str, Any], key: str) -> Counter[int | str]:
        given = need(record, key)
        names = [given] if isinstance(given, str) else given
        pairs: Iterable[tuple[int | str, Any]]
        if not self._width and isinstance(names, dict | list) and all(map(_is_name, names)):
            self._width = 0
            pairs = [(name.strip().lower(), given[name] if isinstance(given, dict) else 1) for name in names]
        elif self._width == 0:
            raise InputError(f"`{key}` must name its skills, as those before it do.")
        else:
            self._width = len(listed(given, f"`{key}`", self._width))
            pairs = enumerate(given)
        amounts = Counter[int | str]()
        for kind, each in pairs:
            amounts[kind] += int(each) if isinstance(each, bool) else whole(each, f"each of `{key}`")
        if max(amounts.values(), default=0) > MAX_SKILL:
            raise InputError(f"`{key}` must be at most {MAX_SKILL:,}. Use a larger unit.")
        return amounts


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and not is_number(value)
