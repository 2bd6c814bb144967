"""Two ranks under stock DDP."""

import torch
from lightning import Callback

from helpers import small, task, trainer, weights
from lit_rl import PPO
from lit_rl.networks.normalizers import Moments


class Record(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        moments = Moments(())
        moments.update(torch.tensor([10.0 * trainer.global_rank]))
        record = {
            "observations": batch.observation,
            "weights": weights(module),
            "mean": module.policy.normalizer.moments.mean,
            "moments": (moments.mean.item(), moments.variance.item()),
            "updates": trainer.global_step,
        }
        torch.save(record, f"rank{trainer.global_rank}.pt")


class StopsOnOneRank(PPO):
    def moved_too_far(self, stats):
        return torch.tensor(self.global_rank == 1 and self.global_step >= 6)


def test_ranks_collect_apart_and_learn_together():
    model, data = small(StopsOnOneRank, total_timesteps=128, target_kl=1.0), task(eval_episodes=5)
    (parent := trainer(strategy="ddp_spawn", devices=2, callbacks=[Record()])).fit(model, data)
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert not torch.equal(first["observations"], second["observations"])
    assert torch.equal(first["weights"], second["weights"])
    assert torch.equal(first["mean"], second["mean"])
    assert first["moments"] == second["moments"] == (5, 25)
    assert first["updates"] == second["updates"] == 6
    assert model.env_steps == 128
    assert torch.equal(weights(model), first["weights"])
    shared = parent.callback_metrics["val/return"]
    assert trainer().validate(model, data, verbose=False)[0]["val/return"] == shared
