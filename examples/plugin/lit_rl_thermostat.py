"""A lit_rl plugin with one environment. It needs only Gymnasium."""

import gymnasium as gym
import numpy as np


def register():
    gym.register("thermostat/Room-v0", "lit_rl_thermostat:Room", max_episode_steps=48)


class Room(gym.Env):
    """Keep a room at `target` degrees. An action is the heater's share of its full power."""

    metadata = {"replayable": True}  # noqa: RUF012 (Gymnasium's own attribute)

    def __init__(self, target=20.0):
        self.target = target
        self.observation_space = gym.spaces.Box(-10, 50, (2,))  # the temperatures inside and outside
        self.action_space = gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.outside = self.np_random.uniform(10, 25), self.np_random.uniform(-10, 15)
        return self.observe(), {}

    def step(self, action):
        self.inside += 3 * float(action[0]) + 0.1 * (self.outside - self.inside)
        return self.observe(), -abs(self.inside - self.target), False, False, {}

    def observe(self):
        return np.array([self.inside, self.outside], np.float32)
