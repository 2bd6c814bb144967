"""How DQN's random actions are spread over time."""

import numpy as np
import pytest

from lit_rl import DQN


@pytest.mark.parametrize("steps", [1, 4])
def test_random_actions_are_kept_for_a_while_and_their_share_stays(steps):
    model = DQN(exploration_initial_eps=0.2, exploration_final_eps=0.2, exploration_steps=steps)
    model.rng, last = np.random.default_rng(0), np.zeros((500, 3), np.float32)
    noise = np.array([model.exploration_noise(last).copy() for _ in range(100)])
    assert (noise[0] != 0).all()
    assert (noise[..., 0] < 0).mean() == pytest.approx(0.2, abs=0.02)
    assert (noise[1:] != noise[:-1]).any(2).mean() == pytest.approx(1 / steps, abs=0.02)
