"""PettingZoo's parallel environments, in which all agents that are present act at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules.adapters.agents.base import AgentEnvs, Match
from lit_rl_datamodules.adapters.base import Ending
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces.conversion import BadValue, as_flag, as_reward, numeric
from lit_rl_datamodules.spaces.team import AgentId
from lit_rl_datamodules.support.arrays import Array


class ParallelEnvs(AgentEnvs):
    """Each possible agent has a row, which is idle while it is absent. Each stay of an agent is an episode of its row.

    An environment whose agents have all left is reset in the next step.
    """

    pauses_after_end = True

    def _reset(self, seed: int) -> None:
        begun = {index: self._begin(self._matches[index]) for index in self._start(seed)}
        self._prepare(infos for _, infos in begun.values())
        joined = {row for index, first in begun.items() for row in self._admit(index, *first, self._state(index))}
        self.idle = [row for row in range(self.num_envs) if row not in joined]

    def _begin(self, match: Match) -> tuple[Any, Any]:
        result = match.begin()
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(part, Mapping) for part in result)):
            raise InputError(f"{self.name}.reset() must return two dicts by agent: the observations and the infos.")
        if not match.env.agents:
            raise InputError(f"{self.name} has no agent after `reset`.")
        return result

    def _state(self, index: int) -> Any:
        try:
            return None if self.team.state_space is None else self.envs[index].state()
        except NotImplementedError as error:
            raise InputError(
                f"{self.name} has a `state_space` but no `state()`. Set `central_critic=False`."
            ) from error

    def _row(self, index: int, agent: AgentId) -> int:
        if agent not in self.team:
            raise BadValue(f"the agent {agent!r} is not in `possible_agents`").at(index * self.seats)
        return index * self.seats + self.agents.index(agent)

    def _admit(self, index: int, observations: Any, infos: Any, state: Any, gone: Any = ()) -> list[int]:
        """Begin an episode for each agent that has joined, and return their rows."""
        match, rows = self._matches[index], []
        for agent in match.env.agents:
            if agent not in match.returns and agent not in gone:
                rows.append(row := self._row(index, agent))
                if agent not in observations:
                    raise BadValue(f"{agent!r} is in `agents` but has no observation").at(row, reset=True)
                self._write(self._arrays, row, agent, observations[agent], infos.get(agent, {}), state, acts=True)
                match.returns[agent] = 0.0
        return rows

    def _step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        members = self.actions.members(self.actions.batch(actions))
        rewards, endings, joined = np.zeros(self.num_envs), list[Ending](), set[int]()
        for index, match in enumerate(self._matches):
            if match.returns:
                moves = {agent: self.team.action(agent, members[self._row(index, agent)]) for agent in match.returns}
                joined.update(self._play(index, moves, rewards, endings))
            elif self.restarts:
                match.number += 1
                joined.update(self._admit(index, *self._begin(match), self._state(index)))
        if joined:
            self.idle = [row for row in self.idle if row not in joined]
        return rewards, sorted(endings, key=lambda ending: ending.row)

    def _play(self, index: int, moves: Any, rewards: NDArray[np.float64], endings: list[Ending]) -> list[int]:
        """Step one environment, and add its results to the last two arguments. Return the rows that have joined."""
        match, left = self._matches[index], list[Ending]()
        result = match.step(moves)
        if not (isinstance(result, tuple) and len(result) == 5 and all(isinstance(part, Mapping) for part in result)):
            raise InputError(f"{self.name}.step() must return five dicts by agent, as a ParallelEnv does.")
        (observations, earned, terminations, truncations, infos), state = result, self._state(index)
        for agent in moves:
            row, info = self._row(index, agent), infos.get(agent, {})
            try:
                if agent not in earned:
                    raise BadValue("there is no reward")
                rewards[row] = reward = as_reward(earned[agent])
                terminated = as_flag(terminations.get(agent, False), "terminated")
                ends = terminated or as_flag(truncations.get(agent, False), "truncated")
                if not ends and agent not in match.env.agents:
                    raise BadValue("neither terminated nor truncated is set, but it has left `agents`")
                if not terminated and agent not in observations:
                    raise BadValue("there is no observation")
            except BadValue as error:
                raise BadValue(f"for {agent!r}, {error}").at(row) from None
            if agent in observations:
                self._write(self._arrays, row, agent, observations[agent], info, state, acts=not ends)
            match.returns[agent] += reward
            match.total += reward
            if ends:
                logged = numeric(info) | {f"return_{self.team.group_of(agent).name}": match.returns.pop(agent)}
                left.append(Ending(row, terminated, [array[row, ...].copy() for array in self._arrays], logged, False))
        gone = [agent for flags in (terminations, truncations) for agent, flag in flags.items() if flag]
        joined = self._admit(index, observations, infos, state, gone)
        if not match.returns:
            left[-1] = left[-1]._replace(info=left[-1].info | {"team_return": match.total}, is_last=True)
        endings += left
        return joined

    def _replay(self, index: int, moves: Sequence[Any]) -> None:
        match = self._matches[index]
        self._admit(index, *self._begin(match), self._state(index))
        for each in moves:
            if each.keys() != match.returns.keys():
                raise NotRestored("playing them again gave other results")
            self._play(index, each, np.zeros(self.num_envs), [])

    def _returns(self, index: int) -> Mapping[int, float]:
        return {self._row(index, agent): total for agent, total in self._matches[index].returns.items()}
