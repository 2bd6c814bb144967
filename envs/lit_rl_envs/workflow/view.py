"""What the policy sees of a workflow: each candidate on each machine, in terms that no unit or graph size changes."""

import torch
from torch import Tensor

from lit_rl_datamodules.tasks.base import Batch
from lit_rl_envs.workflow.timeline import cost, hosts, rows

PAIR_FEATURES, CONTEXT_FEATURES = 22, 8


def observe(instance: Batch, state: Batch) -> Batch:
    task, start, free = state["candidate"], state["earliest"], state["free"].unsqueeze(1)
    run, ahead, arrival = (rows(part, task) for part in (instance["run"], instance["ahead"], state["arrival"]))
    rank, heft_end, heft_machine = (
        instance[key].gather(1, task).unsqueeze(2) for key in ("rank", "heft_end", "heft_machine")
    )
    end, mean_run = start + run, run.mean(2, keepdim=True)
    horizon = instance["heft_end"].amax(1).clamp(min=1e-12).view(-1, 1, 1)
    own = mean_run + 1e-4 * horizon
    shared = own.mean(1, keepdim=True)
    machines = torch.arange(run.shape[2], device=run.device)
    outlook = _outlook(instance, state, end)

    left = (state["machine"] < 0).to(run.dtype)
    fastest = instance["run"].sum(1, keepdim=True)
    # The time at which all would be done, if the remaining work could be poured into the machines.
    rate = (fastest.mean(2, keepdim=True) / fastest.clamp(min=1e-12)).clamp(min=1e-12)
    work = (instance["run"].mean(2) * left).sum(1).view(-1, 1, 1)
    level = (work + (free * rate).sum(2, keepdim=True)) / rate.sum(2, keepdim=True)

    def over_best(times: Tensor) -> Tensor:
        return times - times.amin(2, keepdim=True)

    def over_all(times: Tensor) -> Tensor:
        return times - times.amin((1, 2), keepdim=True)

    pairs = [
        over_best(run) / own,
        4 * over_best(end) / own,
        4 * over_best(end + ahead) / own,
        4 * over_best(outlook) / own,
        (start - free).clamp(min=0) / own,
        (start - arrival) / own,
        2 * over_all(start) / shared,
        2 * over_all(end) / shared,
        (end - heft_end) / shared,
        2 * (rank[:, :1] - rank) / shared,
        (free - free.mean(2, keepdim=True)) / shared,
        (own / shared).log(),
        20 * (outlook / horizon - 1),
        20 * (outlook - level) / horizon,
        20 * over_best(outlook) / horizon,
        20 * run / horizon,
        2 * (rate / rate.mean(2, keepdim=True)).log(),
        4 * over_best(run * instance["price"].unsqueeze(1)) / own,
        over_best(end) == 0,
        start < free,
        machines == heft_machine,
        task.unsqueeze(2) == task[:, :1, None],
    ]
    horizon, placed = horizon[:, 0, 0], 1 - left
    tail = instance["ahead"].gather(2, state["machine"].clamp(min=0).unsqueeze(2))[..., 0]
    late = (state["end"] - instance["heft_end"]) * placed
    context = [
        2 * left.mean(1),
        4 / (1 + left.sum(1)),
        10 * (cost(instance, state) / instance["heft_cost"].clamp(min=1e-12) - 1),
        10 * (((state["end"] + tail) * placed).amax(1) / horizon - 1),
        10 * (level[:, 0, 0] / horizon - 1),
        10 * (outlook.amin(2).amax(1) / horizon - 1),
        20 * late.sum(1) / placed.sum(1).clamp(min=1) / horizon,
        10 * shared[:, 0, 0] / horizon,
    ]
    return {
        "pair_state": _squashed(torch.stack([part.to(run.dtype).expand_as(run) for part in pairs], 3)),
        "context": _squashed(torch.stack(context, 1)),
        "action_mask": torch.cat([state["offered"], torch.ones_like(state["free"], dtype=torch.bool)], 1),
    }


def _outlook(instance: Batch, state: Batch, end: Tensor) -> Tensor:
    """[B, K, M] The soonest that all could end by way of a candidate's `heir`, given what is placed already."""
    task = state["candidate"]
    heir = instance["heir"].gather(1, task)
    edge = instance["transfer"][torch.arange(len(task), device=task.device).unsqueeze(1), task, heir, None, None]
    ready = torch.maximum(rows(state["arrival"], heir), state["free"].unsqueeze(1)).unsqueeze(2)
    rest = (rows(instance["run"], heir) + rows(instance["ahead"], heir)).unsqueeze(2)
    apart = (host := hosts(instance))[:, None, :, None] != host[:, None, None]
    by_heir = (torch.maximum(ready, end.unsqueeze(3) + edge * apart) + rest).amin(3)
    return torch.maximum(end + rows(instance["ahead"], task), by_heir * (edge[..., 0] >= 0))


def _squashed(values: Tensor) -> Tensor:
    return 4 * values / (2 + values.abs())
