"""Inductor's code for each bundled task, which the fixture `traced` never makes, against the task itself."""

import gymnasium as gym
import pytest
import torch

from helpers import collector, slow
from lit_rl.engine.compile.compiler import Compiler
from lit_rl_datamodules.spaces import own_copy, tree_map
from lit_rl_datamodules.support.names import load_plugins

load_plugins()
TASKS = sorted(name for name in gym.registry if name.startswith("lit_rl/") and name.endswith("-v0"))
QUICK = ("lit_rl/CartPole-v0", "lit_rl/Pendulum-v0", "lit_rl/TSP-v0")
ROWS = 16


def legal_actions(envs):
    space, flags = envs.action_space, envs.seen[-1]
    if envs.mask_source:
        parts = flags.split(space.nvec.tolist() if space.shape else int(space.n), 1)
        return torch.cat([part.float().multinomial(1) for part in parts], 1).view(ROWS, *space.shape)
    return torch.stack([torch.as_tensor(space.sample()) for _ in range(ROWS)])


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in TASKS])
def test_a_compiled_step_is_the_tasks_own(name):
    """In Workflow, a loop reads what a `scatter` has written, which a compiler must not reorder."""
    envs = collector(name, ROWS).envs
    envs.action_space.seed(0)
    compiled = Compiler(True, 0, torch.device("cpu")).wrap(envs.advance)
    for _ in range(40):
        inputs = tree_map(own_copy, (envs.instance, envs.states, legal_actions(envs)))
        expected = envs.advance(*inputs)
        torch.testing.assert_close(compiled(*inputs), expected, atol=1e-4, rtol=1e-4)
        envs.step(expected)
