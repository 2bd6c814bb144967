"""`model.agent()` for a model that was trained on a PettingZoo environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lit_rl.core.agent import Agent, Predictor
from lit_rl_datamodules import InputError
from lit_rl_datamodules.spaces.masks import MASK_KEY
from lit_rl_datamodules.spaces.team import AgentId, Team


class TeamAgent(Agent):
    """Acts for several agents, and holds what the policy remembers for each."""

    def __init__(self, predictor: Predictor, team: Team, deterministic: bool = True) -> None:
        super().__init__(predictor.policy, deterministic, predictor)
        self._team, self._members = team, dict[AgentId, Agent]()

    def reset(self, rows: Any = None) -> None:
        """Begin new episodes for all agents, or for those in the list `rows`."""
        for name in [*self._members] if rows is None else [rows] if isinstance(rows, str | int) else rows:
            self._members.pop(name, None)

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """The actions by agent.

        Args:
            observation: By agent, for those that are to act: all that are present, or the one whose turn it is.
            action_mask: By agent, its mask or the `info` that holds it. A mask in an observation is found by itself.
        """
        is_by_agent = isinstance(observation, Mapping) and not _is_one_observation(self._team, observation)
        if not (is_by_agent and isinstance(action_mask, Mapping | None)):
            raise InputError(f"This model takes dicts by agent, such as {{{self._team.groups[0].agents[0]!r}: ...}}.")
        if not self._team.in_turns:  # An agent that comes back begins anew.
            self.reset([name for name in self._members if name not in observation])
        return {name: self._act(name, own, (action_mask or {}).get(name)) for name, own in observation.items()}

    def _act(self, name: AgentId, observation: Any, given: Any) -> Any:
        team, policy = self._team, self._predictor.policy
        if name not in self._members:
            self._members[name] = Agent(policy, self.deterministic, self._predictor)
        is_info = isinstance(given, Mapping) and (
            MASK_KEY in given or team.group_of(name).action_space.shape is not None
        )
        mask = given.get(MASK_KEY) if is_info else given
        mask = team.mask_of(name, observation, {}) if mask is None else mask
        if len(team.groups) > 1 and (policy.needs_mask or mask is not None):
            flags = np.empty(policy.masks.width, bool)
            team.flags(name, mask, flags)
            mask = flags
        return team.action(name, self._members[name].act(team.seen(name, observation), mask))


def _is_one_observation(team: Team, given: Mapping[Any, Any]) -> bool:
    """Whether a dict is a single agent's observation, and not one for each."""
    keys = getattr(team.groups[0].observation_space, "spaces", ())
    return isinstance(keys, Mapping) and any(key in keys and key not in team for key in given)


def predict_for_team(predictor: Predictor, team: Team, observation: Any, deterministic: bool, mask: Any) -> Any:
    """See `Model.predict`. If all agents share one policy, it also takes a single agent's observation, or a batch."""
    by_agent = isinstance(observation, Mapping) and not _is_one_observation(team, observation)
    if predictor.policy.is_recurrent or not (by_agent or len(team.groups) > 1):  # the former is refused there
        return predictor.predict(team.seen(team.groups[0].agents[0], observation), deterministic, mask)
    return TeamAgent(predictor, team, deterministic).act(observation, mask)
