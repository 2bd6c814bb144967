"""Small PettingZoo environments whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

METADATA = {"render_modes": ["rgb_array"], "render_fps": 10, "replayable": True}


class Shifts(ParallelEnv):
    """Four steps. `cook_0` works the first two and is terminated, `cook_1` all four, and `waiter` the last three.

    Each observes a sign, and earns 1 for the matching action. For a waiter it is the opposite one.
    """

    metadata, possible_agents = METADATA, ["cook_0", "cook_1", "waiter"]
    state_space = spaces.Box(0, 4, (1,))

    def __init__(self, render_mode=None, waiter_actions=None):
        self.render_mode = render_mode
        self.waiter_actions = spaces.Discrete(3, start=5) if waiter_actions is None else waiter_actions

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent != "waiter" else spaces.Box(99, 101, (2,))

    def action_space(self, agent):
        return self.waiter_actions if agent == "waiter" else spaces.Discrete(2)

    def state(self):
        return np.float32([self.time])

    def render(self):
        return np.full((16, 16, 3), self.time, np.uint8)

    def show(self, agents):
        self.signs = {agent: self.rng.choice([-1, 1]) for agent in agents}
        return {a: np.float32([100 + sign] * 2 if a == "waiter" else [sign]) for a, sign in self.signs.items()}

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, ["cook_0", "cook_1"]
        return self.show(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert [*actions] == self.agents and all(self.action_space(a).contains(actions[a]) for a in actions)
        right = {a: 5 + (sign < 0) if a == "waiter" else sign > 0 for a, sign in self.signs.items()}
        rewards = {agent: float(np.all(action == right[agent])) for agent, action in actions.items()}
        self.time += 1
        shown = self.agents + ["waiter"] * (self.time == 1)
        terminated = {agent: agent == "cook_0" and self.time == 2 for agent in shown}
        self.agents = [agent for agent in shown if not terminated[agent] and self.time < 4]
        return self.show(shown), rewards, terminated, dict.fromkeys(shown, self.time == 4), {a: {} for a in shown}


class Matches(AECEnv):
    """Players take one or two of seven matches in turn, and whoever takes the last wins. Leave a multiple of three."""

    metadata, possible_agents = METADATA, ["first", "second"]

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(8), action_mask=spaces.MultiBinary(2))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def render(self):
        return np.full((16, 16, 3), self.left, np.uint8)

    def observe(self, agent):
        return {"observation": self.left, "action_mask": np.int8([self.left > 0, self.left > 1])}

    def reset(self, seed=None, options=None):
        self.left, self.agents, self.agent_selection = 7, [*self.possible_agents], "first"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            self._was_dead_step(action)
            return
        assert action < self.left
        self.left, self.agent_selection = self.left - 1 - int(action), "second" if mover == "first" else "first"
        if not self.left:
            self.rewards, self.terminations = {mover: 1, self.agent_selection: -1}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
