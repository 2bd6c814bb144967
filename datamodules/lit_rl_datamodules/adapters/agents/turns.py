"""PettingZoo's AEC environments: games in which agents move in turn."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lit_rl_datamodules.adapters.agents.base import AgentEnvs, Match
from lit_rl_datamodules.adapters.base import Ending
from lit_rl_datamodules.adapters.restoring import NotRestored
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import Space, categories, leaves, nest
from lit_rl_datamodules.spaces.conversion import BadValue, as_reward, numeric
from lit_rl_datamodules.spaces.masks import MaskFormat
from lit_rl_datamodules.spaces.team import AgentId
from lit_rl_datamodules.support.arrays import Array

MAX_WAIT = 100_000
"""How many rounds of the others' moves the learner waits for its turn."""


class Turn(NamedTuple):
    """A move that is asked of an opponent."""

    row: int
    seat: int
    game: int
    """The episode's seed."""
    move: int
    """How many moves the episode has had. Whatever is random follows from these two, so no generator is saved."""


class Opponents(Protocol):
    def begin(self, row: int) -> None:
        """Called as a row's episode begins."""

    def act(self, turns: Sequence[Turn], seen: Sequence[Array]) -> Sequence[Any]:
        """A row's action for each turn, from [N, ...] arrays that show what the movers observe in their rows."""

    def count(self, steps: int) -> None:
        """Called after the learner has taken these steps."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class TurnEnvs(AgentEnvs):
    """Each environment is a row, in which the learner has the seat that the episode's seed gives it.

    A step is the learner's move and all the others' until its next turn, and earns what the learner gets in that time.
    So a game that another's move ends pays for the learner's last one.
    """

    opponents: Opponents | None = None
    """Who has the other seats. Set it before a reset. Without any, they move at random."""

    def _reset(self, seed: int) -> None:
        rows = self._start(seed)
        self._exits: dict[int, tuple[bool, dict[str, float]]] = {}
        """Where the learner is out: whether it was terminated, and its last `info`."""
        self._spaces = {agent: copy.deepcopy(self.team.group_of(agent).action_space) for agent in self.agents}
        for row in rows:
            self._begin(row)
        if rows:
            self._prepare(self.envs[row].infos for row in rows)
            self._shown = [array.copy() for array in self._arrays]  # the same rows, as the other seats see them
        self._open(rows)

    def _begin(self, row: int) -> None:
        self._matches[row].begin()
        self._exits.pop(row, None)
        if self.opponents:
            self.opponents.begin(row)

    def _learner(self, row: int) -> AgentId:
        return self.agents[self._matches[row].seed % len(self.agents)]

    def _open(self, rows: list[int]) -> None:
        """Play up to the learner's first turn. An episode that ends before then has no step, and is passed over."""
        for _ in range(MAX_WAIT):
            if not (rows := self._wait(rows, first=True)):
                return
            for row in rows:
                self._matches[row].number += 1
                self._begin(row)
        raise InputError(f"In {self.name}, {self._learner(rows[0])!r} never gets a turn.")

    def _step(self, actions: Array) -> tuple[NDArray[np.float64], list[Ending]]:
        members, rows = self.actions.members(self.actions.batch(actions)), [*self.live]
        for row in rows:
            self._move(self._matches[row], self.team.action(self._learner(row), members[row]), row)
        ended, rewards = sorted(self._wait(rows, first=False)), np.zeros(self.num_envs)
        for row in rows:
            rewards[row] = self._collect(row)
        endings = [self._ending(row) for row in ended]
        if self.restarts:
            for row in ended:
                self._matches[row].number += 1
                self._begin(row)
            self._open(ended)
        if self.opponents:
            self.opponents.count(len(rows))
        return rewards, endings

    def _move(self, match: Match, action: Any, row: int) -> None:
        match.step(action)
        for agent, reward in match.env.rewards.items() if action is not None else ():
            try:
                match.returns[agent] = match.returns.get(agent, 0.0) + as_reward(reward)
            except BadValue as error:
                raise error.at(row) from None

    def _collect(self, row: int) -> float:
        """What the learner has earned since this was last asked."""
        match = self._matches[row]
        reward = match.returns.get(self._learner(row), 0.0) - match.total
        match.total += reward
        return reward

    def _wait(self, rows: list[int], first: bool) -> list[int]:
        """Let the others move until the learner has its turn in each row. Return those whose game ends first."""
        ended = []
        for _ in range(MAX_WAIT):
            turns, waiting = [], []
            for row in rows:
                match, learner = self._matches[row], self._learner(row)
                env = match.env
                if _is_out(env, learner) and row not in self._exits:
                    self._exits[row] = bool(env.terminations[learner]), numeric(env.infos[learner])
                    self._show(self._arrays, row, learner, acts=False)
                if (first and row in self._exits) or all(_is_out(env, agent) for agent in env.agents):
                    ended.append(row)
                elif (agent := env.agent_selection) == learner and row not in self._exits:
                    self._show(self._arrays, row, learner, acts=True)
                else:
                    waiting.append(row)
                    turn = Turn(row, self.agents.index(agent), match.seed, match.length)
                    if _is_out(env, agent):
                        self._move(match, None, row)
                    elif self.opponents:
                        self._show(self._shown, row, agent, acts=True)
                        turns.append(turn)
                    else:
                        self._move(match, self._at_random(env, agent, turn), row)
            chosen = self.opponents.act(turns, self._shown) if self.opponents and turns else ()
            for turn, action in zip(turns, chosen, strict=True):
                self._move(self._matches[turn.row], self.team.action(self.agents[turn.seat], action), turn.row)
            if not (rows := waiting):
                return ended
        raise InputError(f"In {self.name}, {self._learner(rows[0])!r} has had no turn for {MAX_WAIT:,} moves.")

    def _show(self, arrays: Sequence[Array], row: int, agent: AgentId, acts: bool) -> None:
        env = self.envs[row]
        self._write(arrays, row, agent, env.observe(agent), env.infos[agent], None, acts)

    def _at_random(self, env: Any, agent: AgentId, turn: Turn) -> Any:
        space, mask = self._spaces[agent], self.team.mask_of(agent, env.observe(agent), env.infos[agent])
        space.seed(seed := turn.game << 32 | turn.move)
        return space.sample() if mask is None else _legal(space, mask, np.random.default_rng(seed))

    def _ending(self, row: int) -> Ending:
        match, learner = self._matches[row], self._learner(row)
        best = max((match.returns.get(agent, 0.0) for agent in self.agents if agent != learner), default=0.0)
        lead, (terminated, info) = match.returns.get(learner, 0.0) - best, self._exits.get(row, (True, {}))
        outcome = {"win": float(lead > 0), "draw": float(lead == 0), "defeat": float(lead < 0)}
        final = [array[row, ...].copy() for array in self._arrays]
        return Ending(row, terminated, final, info | outcome | {f"return_{learner}": match.total})

    def state(self) -> list[Any]:
        first, *others = super().state()
        return [first | {"opponents": self.opponents and self.opponents.state_dict()}, *others]

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        try:
            return super().restore(states, episodes)
        finally:  # The pool goes on even where the episodes cannot.
            if self.opponents and states[0].get("opponents"):
                self.opponents.load_state_dict(states[0]["opponents"])

    def _replay(self, index: int, moves: Sequence[Any]) -> None:
        match = self._matches[index]
        self._begin(index)
        learner, has_moved = self._learner(index), False
        for move in moves:
            if not match.env.agents:
                break
            has_moved |= match.env.agent_selection == learner
            self._move(match, move, index)
            if has_moved and match.env.agent_selection == learner:
                self._collect(index)
        if not match.env.agents or match.env.agent_selection != learner:
            raise NotRestored("playing them again gave other results")
        self._show(self._arrays, index, learner, acts=True)

    def _returns(self, index: int) -> Mapping[int, float]:
        return {index: self._matches[index].total}


def _legal(space: Space, mask: Any, generator: np.random.Generator) -> Any:
    """A random member of `space` that a mask in any form allows."""
    form, action, parts = MaskFormat(space), space.sample(), []
    form.write(mask, flags := np.empty(form.width, bool))
    if form.stuck(flags):
        raise BadValue("the action mask of another player allows no action")
    for leaf in leaves(space):
        chosen = []
        for size, start in zip(*categories(leaf.space), strict=True):
            chosen.append(start + generator.choice(np.flatnonzero(flags[:size])))
            flags = flags[size:]
        parts.append(np.reshape(chosen, leaf.shape).astype(leaf.space.dtype)[()] if chosen else leaf.of(action))
    return nest(space, parts)


def _is_out(env: Any, agent: AgentId) -> bool:
    return bool(env.terminations.get(agent) or env.truncations.get(agent))
