"""What both kinds of PettingZoo environment share: rows for their agents, and a record of each episode."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rl_datamodules.adapters.agents.library import is_in_turns, not_replayable
from lit_rl_datamodules.adapters.base import TRAINING_SEEDS, Envs
from lit_rl_datamodules.adapters.journal import MAX_STEPS
from lit_rl_datamodules.adapters.restoring import NotRestored, saves_itself
from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces.conversion import BadValue, as_info, storable
from lit_rl_datamodules.spaces.masks import MASK_KEY
from lit_rl_datamodules.spaces.team import AgentId, Team
from lit_rl_datamodules.support.arrays import Array
from lit_rl_datamodules.support.packing import pack, unpack


@dataclass
class Match:
    """One environment's episode in progress. Its seed and its moves are all that it takes to play it again."""

    env: Any
    first_seed: int = 0
    number: int = 0
    """How many episodes came before it, since the one with `first_seed`."""
    seed: int = 0
    moves: list[Any] = field(default_factory=list)
    """What each call of `env.step` was given, as far as they are kept."""
    length: int = 0
    returns: dict[AgentId, float] = field(default_factory=dict)
    """So far, of each agent that is present."""
    total: float = 0.0
    """The rewards of the episode that the learner has been told of."""

    def begin(self) -> Any:
        entropy = np.random.SeedSequence([self.first_seed, self.number]).generate_state(1)[0]
        self.seed = TRAINING_SEEDS[int(entropy) % len(TRAINING_SEEDS)] if self.number else self.first_seed
        self.moves, self.length, self.returns, self.total = [], 0, {}, 0.0
        return self.env.reset(seed=self.seed)

    def step(self, move: Any) -> Any:
        self.length += 1
        if self.length <= MAX_STEPS:
            self.moves.append(move)
        return self.env.step(copy.copy(move))  # an environment may empty the dict of actions


class AgentEnvs(Envs):
    """PettingZoo environments, stepped in turn in this process.

    Args:
        name: What errors call the environment.
        envs: Distinct instances with equal agents.
        owned: Whether `close` closes them.
        with_state: Whether rows also show the environment's `state()`, if it has one.
    """

    team: Team

    def __init__(self, name: str, envs: Sequence[Any], owned: bool, with_state: bool) -> None:
        teams = [Team.of(env, name, is_in_turns(env), with_state) for env in envs]
        if any(team.groups != teams[0].groups for team in teams):
            raise InputError(f"The copies of {name} have different agents or spaces.")
        self.team, self.agents = teams[0], [*envs[0].possible_agents]
        self.seats = 1 if self.team.in_turns else len(self.agents)
        super().__init__(name, len(envs) * self.seats, (self.team.observation_space, self.team.action_space))
        self.envs, self._owned, self._matches = envs, owned, [Match(env) for env in envs]
        self._unsafe = next(filter(None, map(not_replayable, envs)), None)
        self.harmless = self._unsafe is None

    def _start(self, seed: int) -> list[int]:
        """The first part of `_reset`. Return the numbers of the environments that are to play."""
        for index, match in enumerate(self._matches):
            match.first_seed, match.number, match.moves, match.returns = seed + index, 0, [], {}
        return sorted({row // self.seats for row in self.live})

    def _prepare(self, infos: Iterable[Mapping[AgentId, Any]]) -> None:
        """Make `seen`, given the infos by agent after each reset, which may show that there are masks."""
        if not self.seen:
            given = any(
                MASK_KEY in as_info(info) for each in infos for agent, info in each.items() if agent in self.team
            )
            self.mask_source = "info" if self.team.has_masks or (given and self.masks.width) else None
            self._allocate(torch.device("cpu"))
            self.write_into(self.seen, self.mask_source)

    def write_into(self, seen: list[Tensor], mask_source: str | None) -> None:
        """Move `seen` to other memory."""
        for new, old in zip(seen, self.seen, strict=False):
            new.copy_(old)
        self.seen, self.mask_source, self._arrays = seen, mask_source, [tensor.numpy() for tensor in seen]

    def _write(
        self, arrays: Sequence[Array], row: int, agent: AgentId, observation: Any, info: Any, state: Any, acts: bool
    ) -> None:
        """Show an agent's observation in a row of `arrays`, which are ordered as `seen`."""
        try:
            seen, mask = self.team.seen(agent, observation, state), self.team.mask_of(agent, observation, as_info(info))
            for leaf, array in zip(self.leaves, arrays, strict=False):
                array[row] = storable(leaf.of(seen), leaf.shape, array.dtype, leaf.name)
            if self.mask_source:
                self.team.flags(agent, mask, arrays[-1][row], acts)
                if mask is not None:
                    self.team.masked.add(self.team.group_of(agent).name)
            elif mask is not None:
                raise BadValue("there is an action mask, though no agent had one after `reset`. Give one there too")
        except BadValue as error:
            raise BadValue(f"for {agent!r}, {error}").at(row) from None

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [getattr(_owner(env, name), name)(*args, **kwargs) for env in self.envs]

    def has(self, name: str) -> bool:
        return hasattr(_owner(self.envs[0], name), name)

    def get_attr(self, name: str) -> list[Any]:
        return [getattr(_owner(env, name), name) for env in self.envs]

    def set_attr(self, name: str, value: Any) -> None:
        if not self.has(name):
            raise AttributeError(f"{self.name} has no attribute {name!r}.")
        for env in self.envs:
            setattr(_owner(env, name), name, value)

    def state(self) -> list[Any]:
        """One entry for each row, so that workers can cut the list. An environment's is that of its first."""
        states: list[Any] = []
        for match in self._matches:
            fields = {name: value for name, value in vars(match).items() if name != "env"}
            episode = pack(fields | ({"moves": []} if self._unsafe else {}))
            states += [{"own": _own_state(match.env), "episode": episode}, *[None] * (self.seats - 1)]
        return states

    def restore(self, states: Sequence[Any], episodes: bool) -> dict[int, float]:
        """Episodes are played again where that is safe. Otherwise the environment must have saved its own."""
        saved = [*zip(self._matches, [state for state in states if state], strict=False)]
        for match, state in saved:
            _load_own_state(match.env, state["own"])
        if not episodes:
            return {}
        if self._unsafe and not all(saves_itself(env) and env.unwrapped is env for env in self.envs):
            raise NotRestored(f"{self._unsafe} has no `state_dict`, and is not known to be safe to replay")
        for index, (match, state) in enumerate(saved):
            vars(match).update(unpack(state["episode"]))
            if not self._unsafe:
                if match.length > MAX_STEPS:
                    raise NotRestored(f"one is longer than {MAX_STEPS:,} steps")
                self._replay(index, match.moves)
                _load_own_state(match.env, state["own"])  # the replay has moved it on
        returns = {row: total for index in range(self.copies) for row, total in self._returns(index).items()}
        self.idle = [row for row in range(self.num_envs) if row not in returns]
        return {} if self._unsafe else returns

    @abstractmethod
    def _replay(self, index: int, moves: Sequence[Any]) -> None:
        """Begin an environment's episode and make these moves."""

    @abstractmethod
    def _returns(self, index: int) -> Mapping[int, float]:
        """The return so far of each live row of an environment."""

    def close(self) -> None:
        for env in self.envs if self._owned else ():
            env.close()


def _own_state(env: Any) -> dict[str, Any]:
    try:
        return {"layers": [pack(env.unwrapped.state_dict())] if saves_itself(env.unwrapped) else []}
    except TypeError as error:
        return {"layers": [], "problem": f"its `state_dict` cannot be saved: {error}"}


def _load_own_state(env: Any, state: Mapping[str, Any]) -> None:
    if saves_itself(env.unwrapped):
        if not state["layers"]:
            raise NotRestored(state.get("problem", "it had no `state_dict` when it was saved"))
        env.unwrapped.load_state_dict(unpack(state["layers"][0]))


def _owner(env: Any, name: str) -> Any:
    """PettingZoo's wrappers read attributes from the environment inside, but would keep those that are set."""
    return env.unwrapped if hasattr(env.unwrapped, name) and name not in vars(env) else env
