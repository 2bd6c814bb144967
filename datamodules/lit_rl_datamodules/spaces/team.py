"""Several agents as rows of one batch, although their spaces may differ."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from lit_rl_datamodules.checks import InputError
from lit_rl_datamodules.spaces import Space, Tree, categories, describe, is_float, is_supported, leaves, nest, restore
from lit_rl_datamodules.spaces.actions import UNBOUNDED
from lit_rl_datamodules.spaces.conversion import BadValue
from lit_rl_datamodules.spaces.masks import MASK_KEY, MaskFormat

GROUP_KEY, STATE_KEY, OWN_KEY = "lit_rl_group", "state", "observation"

type AgentId = Any


class Group(NamedTuple):
    """Agents whose spaces are equal, and who therefore share a policy."""

    name: str
    agents: list[AgentId]
    observation_space: Space
    action_space: Space


class Team:
    """Converts between what each agent observes and does, and the spaces that all rows have.

    With one group, a row observes what its agent does. With several, it observes a `Dict` of the group's number under
    `GROUP_KEY` and of each group's space under its name, of which only its own is filled. The `state_space` is one more
    key. Actions that differ are padded: see `_common_actions`.

    Args:
        groups: All agents.
        state_space: That of the whole environment's state, which only critics see.
        in_turns: Whether the agents move one after the other.
        masked: The names of the groups whose agents are known to give masks. The adapter adds to them.
    """

    def __init__(
        self, groups: Sequence[Group], state_space: Space | None, in_turns: bool, masked: Iterable[str] = ()
    ) -> None:
        self.groups, self.state_space, self.in_turns, self.masked = groups, state_space, in_turns, set(masked)
        self._index = {agent: index for index, group in enumerate(groups) for agent in group.agents}
        self._masks = [MaskFormat(group.action_space) for group in groups]
        self._blank = {group.name: _blank(group.observation_space) for group in groups} if len(groups) > 1 else {}
        own: Any = groups[0].observation_space
        parts: dict[str, Space] = {OWN_KEY: own}
        self._merges = isinstance(own, spaces.Dict) and STATE_KEY not in own.spaces
        if self._blank:
            parts = {GROUP_KEY: spaces.Discrete(len(groups))} | {each.name: each.observation_space for each in groups}
        elif self._merges:
            parts = dict(own.spaces)
        parts |= {} if state_space is None else {STATE_KEY: state_space}
        self.observation_space: Space = spaces.Dict([*parts.items()]) if self._blank or state_space is not None else own
        self.action_space = _common_actions(groups)
        self._actions_differ = any(group.action_space != self.action_space for group in groups)
        self._row_masks = MaskFormat(self.action_space)
        pads = isinstance(self.action_space, spaces.Discrete) and len({masks.width for masks in self._masks}) > 1
        observed = (masks.is_in(group.observation_space) for masks, group in zip(self._masks, groups, strict=True))
        self.has_masks = pads or any(observed)
        """Whether the spaces alone show that rows need masks, as when some agents have fewer choices than a row."""

    @staticmethod
    def of(env: Any, name: str, in_turns: bool, with_state: bool) -> Team:
        """The agents of a PettingZoo environment."""
        agents, groups = [*getattr(env, "possible_agents", ())], list[Group]()
        if not agents or any(type(agent) not in (str, int) for agent in agents):
            raise InputError(f"{name} must list all its agents in `possible_agents`, as text or whole numbers.")
        for agent in agents:
            pair = env.observation_space(agent), env.action_space(agent)
            for kind, space in zip(("observation", "action"), pair, strict=True):
                leaves(space, kind=kind)  # refuses what is not supported
            if group := next((each for each in groups if each[2:] == pair), None):
                group.agents.append(agent)
                continue
            label = re.sub(r"[_-]?\d+$", "", str(agent)) or "agent"
            while label in (GROUP_KEY, STATE_KEY, *(each.name for each in groups)):
                label += "_"
            groups.append(Group(label, [agent], *pair))
        state = getattr(env, "state_space", None) if with_state and not in_turns else None
        return Team(groups, state if state is not None and is_supported(state) else None, in_turns)

    def describe(self) -> dict[str, Any]:
        """Plain data, of which `restore` is the inverse."""
        groups = [[name, [*agents], *map(describe, pair)] for name, agents, *pair in self.groups]
        state = None if self.state_space is None else describe(self.state_space)
        return {"groups": groups, "state": state, "in_turns": self.in_turns, "masked": sorted(self.masked)}

    @staticmethod
    def restore(saved: Mapping[str, Any]) -> Team:
        groups = [Group(name, agents, restore(own), restore(acts)) for name, agents, own, acts in saved["groups"]]
        return Team(groups, saved["state"] and restore(saved["state"]), saved["in_turns"], saved["masked"])

    def __contains__(self, agent: AgentId) -> bool:
        return agent in self._index

    def _place(self, agent: AgentId) -> int:
        """The number of an agent's group. A single group's policy also serves agents that it has never met."""
        if self._blank and agent not in self._index:
            raise BadValue(f"{agent!r} is not among the agents {[*self._index]}.")
        return self._index.get(agent, 0)

    def group_of(self, agent: AgentId) -> Group:
        return self.groups[self._place(agent)]

    def seen(self, agent: AgentId, observation: Any, state: Any = None) -> Tree:
        """A row's observation, from its agent's and the environment's state. A policy needs no state."""
        if self._blank:
            index = self._place(agent)
            return self._blank | {GROUP_KEY: index, self.groups[index].name: observation, STATE_KEY: state}
        if self.state_space is None:
            return observation
        own = observation if self._merges and isinstance(observation, Mapping) else {OWN_KEY: observation}
        return {**own, STATE_KEY: state}

    def mask_of(self, agent: AgentId, observation: Any, info: Mapping[str, Any]) -> Any:
        """The mask that an agent was given, as it was given, or None."""
        index = self._place(agent)
        if self._masks[index].is_in(self.groups[index].observation_space) and MASK_KEY in observation:
            return observation[MASK_KEY]
        return info.get(MASK_KEY) if self._masks[index].width else None

    def flags(self, agent: AgentId, mask: Any, out: Any, acts: bool = True) -> None:
        """Fill a row's flags from its agent's `mask`. One that no longer `acts` needs none."""
        index = self._place(agent)
        name, own = self.groups[index].name, self._masks[index]
        if mask is None and acts and name in self.masked:
            raise BadValue(f"{agent!r} has no action mask, though its group has had masks.")
        if self._actions_differ and isinstance(self.action_space, spaces.Dict):
            self._row_masks.write({name: mask}, out)
            return
        out[: own.width], out[own.width :] = True, False
        if mask is not None:
            own.write(mask, out[: own.width])

    def action(self, agent: AgentId, action: Any) -> Any:
        """A member of an agent's action space, from its row's action."""
        if not self._actions_differ:
            return action
        name, _, _, space = self.group_of(agent)
        if isinstance(self.action_space, spaces.Dict):
            return action[name]
        if isinstance(space, spaces.Discrete):
            return space.start + action
        assert isinstance(space, spaces.Box)
        share = (action[: math.prod(space.shape)].reshape(space.shape) + 1) / 2
        return np.clip(space.low + share * (space.high - space.low), space.low, space.high).astype(space.dtype)


def _common_actions(groups: Sequence[Group]) -> Space:
    """A space that holds each group's actions. If it can be a simple one, every algorithm can act in it."""
    each: list[Any] = [group.action_space for group in groups]
    if all(space == each[0] for space in each):
        return groups[0].action_space
    if all(isinstance(space, spaces.Discrete) for space in each):
        return spaces.Discrete(max(space.n for space in each))
    if all(isinstance(s, spaces.Box) and is_float(s) and (np.abs([s.low, s.high]) < UNBOUNDED).all() for s in each):
        return spaces.Box(-1, 1, (max(math.prod(space.shape) for space in each),))
    return spaces.Dict([(group.name, group.action_space) for group in groups])


def _blank(space: Space) -> Tree:
    """A member that stands in a group's place in the rows of the others."""
    firsts = ((leaf, categories(leaf.space)[1]) for leaf in leaves(space))
    return nest(space, (np.resize(starts or 0, leaf.shape).astype(leaf.space.dtype) for leaf, starts in firsts))
