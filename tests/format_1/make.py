"""Write the checkpoint of each algorithm that has none here yet. Those of a released format never change."""

import sys
from pathlib import Path

import torch
from lightning import seed_everything

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from helpers import ALGORITHMS, rich, saved, task_for  # noqa: E402
from lit_rl import POMO  # noqa: E402
from lit_rl_datamodules.tasks import moved, seeded  # noqa: E402

for cls in ALGORITHMS:
    if not (path := HERE / f"{cls.__name__.lower()}.ckpt").exists():
        seed_everything(0)
        model = rich(cls, total_timesteps=48, net_arch=None if cls is POMO else [4], encoder=None, encoder_kwargs=None)
        saved(model, data := task_for(cls), path)
        if cls is POMO:
            task = data.factory.open(1, 0).task
            instance = moved(seeded(task, range(8)), model.device, model.dtype)
            observation = task.observe(instance, task.reset(instance))
        else:
            observation = torch.randn(8, *model.spaces[0].shape)
        expected = {"observation": observation, "action": model.predict(observation)}
        torch.save(torch.load(path, weights_only=True) | {"expected": expected}, path)
