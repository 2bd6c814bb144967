"""An algorithm needs spaces and batches, and no environments."""

from typing import NamedTuple

import pytest
import torch
from gymnasium import spaces

import lit_rl
from helpers import SaveEach, fit, same
from lit_rl import Algorithm, InputError
from lit_rl.engine import Clip, Update
from lit_rl.networks.architecture import Architecture
from lit_rl.networks.base import Networks
from lit_rl.networks.heads import make_head
from lit_rl_datamodules import DataSource
from lit_rl_datamodules.source import Spaces


class Examples(NamedTuple):
    observation: torch.Tensor
    action: torch.Tensor
    steps: int = 32
    episodes: tuple = ()


class Signs(DataSource):
    """The right action is 1 for a positive observation."""

    def spaces(self):
        return [Spaces(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), "Signs")]

    def train_dataloader(self):
        seen = torch.linspace(-1, 1, 32)[:, None]
        return torch.utils.data.DataLoader([Examples(seen, (seen[:, 0] > 0).long())] * 10, batch_size=None)


class Cloning(Algorithm):
    def build(self, observation_space, action_space):
        design = Architecture([8], torch.nn.Tanh, parts=("pi",))
        self.networks = Networks(observation_space, action_space, make_head(action_space), design)

    @property
    def policy(self):
        return self.networks.policy

    def loss(self, observation, action):
        return -self.policy.head.evaluate(self.policy.network()(observation), None, action)[0].mean(), {}

    def learn(self, batch):
        self.report.means([self.updates[0](batch.observation, batch.action)])

    def planned_updates(self):
        return self.total_timesteps / 32

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

    def configure_updates(self, compiler):
        return [Update(self, self.loss, self.optimizers(), [Clip("grad_norm", [*self.parameters()], None)], compiler)]


@pytest.mark.filterwarnings("error:.*val_dataloader")
def test_it_learns_saves_and_resumes_from_a_source_without_environments():
    whole = fit(Cloning(total_timesteps=960), Signs(), callbacks=[SaveEach()])
    assert lit_rl.load("960.ckpt").predict([[-0.5], [0.5]]).tolist() == [0, 1]
    assert same(whole, fit(Cloning(total_timesteps=960), Signs(), "480.ckpt"))


def test_an_algorithm_without_a_dataset_refuses_environments():
    with pytest.raises(InputError, match="defines no `dataset`"):
        fit(Cloning())
