"""Small environments and networks whose right answers are known."""

import os

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from torch import nn


class Counter(gym.Env):
    """Counts 0, 1, 2, 3 in one array that it overwrites. The reward is the new count."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, truncates=False):
        self.length, self.truncates, self.state = length, truncates, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[0] = 0
        return self.state, {}

    def step(self, action):
        self.state += 1
        end = bool(self.state[0] == self.length)
        info = {"cost": 7.0, "is_success": True, "note": "text"} if end else {}
        return self.state, float(self.state[0]), end and not self.truncates, end and self.truncates, info

    def scaled(self, factor):
        return self.length * factor


class Honest(Counter):
    metadata = {"replayable": True}


class ShortOrLong(Counter):
    """An even seed gives an episode of one step, and an odd seed one of ten."""

    def reset(self, *, seed=None, options=None):
        self.length = 10 if (seed or 0) % 2 else 1
        return super().reset(seed=seed)


class Faulty(Counter):
    """Goes wrong at its third step."""

    def __init__(self, fault, length=5):
        super().__init__(length)
        self.fault = fault

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if observation[0] == 3:
            if self.fault == "crash":
                raise KeyError("the simulator broke")
            if self.fault == "exit":
                os._exit(3)
            return (observation * np.nan, reward, *rest) if self.fault == "nan" else (observation, np.inf, *rest)
        return observation, reward, *rest


class Sampler(gym.Env):
    """Random observations from any space. It refuses an action outside its action space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.observation_space.sample(), self.np_random.normal(), False, self.steps == 5, {}


class Reach(Sampler):
    """The best action at one step is told by the observation before it, and is paid one step late."""

    def __init__(self, discrete):
        super().__init__(spaces.Box(-1, 1, (2,)), spaces.Discrete(2) if discrete else spaces.Box(0, 4, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.choice([-1, 1]), 0])
        return self.state, {}

    def step(self, action):
        if self.state[0] == 0:
            return self.state, float(self.state[1]), True, False, {}
        wanted = self.state[0] > 0 if self.action_space.shape == () else 2 + self.state[0]
        self.state = np.float32([0, 1 - abs(float(np.sum(action)) - wanted)])
        return self.state, 0.0, False, False, {}


class Masked(gym.Env):
    """Allows one action a step, which the observation does not reveal, and refuses any other."""

    SPACES = {
        "discrete": spaces.Discrete(4, start=-1),
        "multi": spaces.MultiDiscrete([2, 3]),
        "multi-tuple": spaces.MultiDiscrete([2, 3]),
        "bits": spaces.MultiBinary(3),
        "bit-flags": spaces.MultiBinary(3),
    }

    def __init__(self, kind="discrete", via="info", stuck_at=None):
        self.kind, self.via, self.stuck_at, self.action_space = kind, via, stuck_at, self.SPACES[kind]
        self.observation_space = spaces.Box(0, 1, (1,))
        if via == "observation":
            mask = self.mask_for(self.action_space.sample())
            parts = [spaces.Box(0, 2, m.shape, np.int8) for m in (mask if isinstance(mask, tuple) else [mask])]
            mask_space = spaces.Tuple(parts) if isinstance(mask, tuple) else parts[0]
            self.observation_space = spaces.Dict({"x": self.observation_space, "action_mask": mask_space})
        if via == "method":
            self.action_masks = lambda: self.mask

    def mask_for(self, action):
        if self.kind == "discrete":
            return np.eye(4, dtype=np.int8)[action + 1]
        if self.kind == "bits":
            return action.astype(np.int8)
        sizes = [2] * 3 if self.kind == "bit-flags" else [2, 3]
        parts = tuple(np.eye(size, dtype=np.int8)[choice] for size, choice in zip(sizes, action, strict=True))
        return parts if self.kind == "multi-tuple" else np.concatenate(parts)

    def show(self):
        self.action_space.seed(int(self.np_random.integers(2**31)))
        self.legal = self.action_space.sample()
        self.mask = self.mask_for(self.legal)
        if self.steps == self.stuck_at or (self.steps == 4 and self.kind == "discrete"):
            self.mask = self.mask * 0  # a final state may have no action
        x = np.ones(1, np.float32)
        observation = {"x": x, "action_mask": self.mask} if self.via == "observation" else x
        return observation, {"action_mask": self.mask} if self.via == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show()

    def step(self, action):
        assert np.array_equal(action, self.legal), (action, self.legal)
        self.steps += 1
        observation, info = self.show()
        return observation, 1.0, self.steps == 4, False, info


class TensorCounter(VectorEnv):
    """`Counter` as a vector environment that takes and returns tensors."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs=2, mode=AutoresetMode.SAME_STEP):
        self.num_envs, self.mode, self.metadata = num_envs, mode, {"autoreset_mode": mode}
        self.state = torch.zeros(num_envs, 1)

    def reset(self, *, seed=None, options=None):
        self.state[(options or {}).get("reset_mask", ...)] = 0
        return self.state, {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor)
        self.state.add_(1).remainder_(4)
        reward, done, info = self.state[:, 0].clone(), self.state[:, 0] == 3, {"cost": torch.full((2,), 7.0)}
        if self.mode == AutoresetMode.SAME_STEP:
            info = {"final_obs": self.state.clone(), "final_info": info}
            self.state[done] = 0
        return self.state, reward, done, torch.zeros_like(done), info


def vector(make, num_envs=2, mode=AutoresetMode.NEXT_STEP):
    """A vector environment that has to be stepped as one, unlike a bare `SyncVectorEnv`."""
    return VectorWrapper(SyncVectorEnv([make] * num_envs, autoreset_mode=mode))


class Encoder(nn.Sequential):
    def __init__(self, space, width=8, noisy=False):
        super().__init__(nn.Linear(space.shape[0], width))
        if noisy:
            self.extend([nn.BatchNorm1d(width), nn.Dropout(0.5)])


class Table(nn.Module):
    """Gives the same values for every observation."""

    def __init__(self, space, n_outputs, values=(0.0, 0.0)):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, observation):
        return self.values.expand(len(observation), -1)


class Linear(nn.Linear):
    """A whole actor or critic."""

    def __init__(self, space, n_outputs=1):
        super().__init__(space.shape[0], n_outputs)


class Doubles(Sampler):
    """Observations in float64, as MuJoCo gives them."""

    metadata = {"replayable": True}

    def __init__(self):
        super().__init__(spaces.Box(-5, 5, (3,), np.float64), spaces.Box(-1, 1, (2,)))


class Bytes(Sampler):
    """A small grid of bytes, with the space that MiniGrid declares."""

    metadata = {"replayable": True}

    def __init__(self):
        super().__init__(spaces.Box(0, 255, (2, 2, 2), np.uint8), spaces.Discrete(3))


SEARCH_SPACE = {
    "rate": {"low": 1e-5, "high": 1e-1, "log": True},
    "layers": {"low": 1, "high": 6, "integer": True},
    "activation": {"choices": ["relu", "tanh"]},
}


def bowl(settings):
    """An objective for `SEARCH_SPACE`, which fails for the deepest networks."""
    if settings["layers"] > 4:
        raise MemoryError("too deep")
    return abs(settings["rate"] - 0.003) + settings["layers"] / 100 + (settings["activation"] == "tanh")


class Bits(gym.Env):
    """Flip bits until they match the goal, which random play all but never does."""

    action_space = spaces.Discrete(10)
    observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), spaces.MultiBinary(10)))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def render(self):
        return np.full((16, 16, 3), self.steps, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.steps = self.np_random.integers(2, size=(2, 10), dtype=np.int8), 0
        return dict(zip(self.observation_space, self.bits.copy(), strict=True)), {}

    def step(self, action):
        self.bits[0, action], self.steps = 1 - self.bits[0, action], self.steps + 1
        reward = self.compute_reward(*self.bits, {})
        seen = dict(zip(self.observation_space, self.bits.copy(), strict=True))
        return seen, reward, reward == 0, self.steps == 10, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def state_dict(self):
        return {"bits": self.bits, "steps": self.steps}

    def load_state_dict(self, state):
        vars(self).update(state)


class Orders(gym.Env):
    """Buy from one of three suppliers, of which a mask leaves some. Each has a best amount, which is hidden."""

    observation_space = spaces.Box(0, 5, (1,))
    action_space = spaces.Dict(
        [
            ("supplier", spaces.Discrete(3, start=1)),
            ("terms", spaces.Tuple([spaces.Box(0, 10, (1,)), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])])),
        ]
    )
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10, "replayable": True}
    BEST = {1: 2.0, 2: 8.0, 3: 5.0}

    def __init__(self, render_mode=None, flat_mask=False):
        self.render_mode, self.flat_mask = render_mode, flat_mask

    def render(self):
        return np.full((16, 16, 3), self.steps, np.uint8)

    def show(self):
        self.legal = np.eye(3, dtype=np.int8)[self.np_random.integers(3)]
        nested = {"terms": (None, np.int8([1, 2]), None), "supplier": self.legal}
        flat = np.concatenate([self.legal, [0, 1, 1, 1], np.ones(5, np.int8)])
        return np.float32([self.steps]), {"action_mask": flat if self.flat_mask else nested}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.legal[action["supplier"] - 1] and action["terms"][1][0] == 1
        reward = -abs(float(action["terms"][0][0]) - self.BEST[action["supplier"]])
        self.steps += 1
        observation, info = self.show()
        return observation, reward, False, self.steps == 5, info
