"""Placing tasks on machines, in the earliest gap that is long enough.

Here each core counts as a machine. The state of `N` tasks, `M` machines and `K` candidates:

    machine, start, end   [B, N] The machine is -1 until the task is placed.
    gap                   [B, N] When the idle time before a task begins.
    free                  [B, M] When a machine's last task ends.
    arrival               [B, N, M] When the data of the parents placed so far can be on each machine.
    waits                 [B, N] Parents not yet placed.
    candidate, offered    [B, K] The ready tasks of the highest rank, and whether there are so many.
    earliest              [B, K, M] When each could start on each machine.
"""

import math

import torch
from torch import Tensor

from lit_rl_datamodules.tasks.base import Batch, choose


def rows(values: Tensor, index: Tensor) -> Tensor:
    """From [B, N, ...] values, the [B, K, ...] at [B, K] indices."""
    return values[torch.arange(len(index), device=index.device).unsqueeze(1), index]


def hosts(instance: Batch) -> Tensor:
    """[B, M] Equal for the cores of one machine, between which data takes no time."""
    price = instance["price"]
    return instance.get("host", torch.arange(price.shape[1], device=price.device).expand_as(price))


def begin(instance: Batch, candidates: int) -> Batch:
    run, zeros = instance["run"], torch.zeros_like(instance["rank"])
    times = {"start": zeros, "end": zeros, "gap": zeros, "free": torch.zeros_like(run[:, 0])}
    graph = {"arrival": torch.zeros_like(run), "waits": (instance["transfer"] >= 0).sum(1)}
    return _offer(instance, {"machine": zeros.long() - 1, **times, **graph}, candidates)


def place(instance: Batch, state: Batch, slot: Tensor, machine: Tensor) -> Batch:
    """Put the candidates in [B, 1] slots on [B, 1] machines."""
    task = state["candidate"].gather(1, slot)
    start = rows(state["earliest"], slot)[:, 0].gather(1, machine)
    end = start + rows(instance["run"], task)[:, 0].gather(1, machine)
    holds = (state["machine"] == machine) & (state["gap"] <= start) & (end <= state["start"])
    inserted, follower = holds.to(start.dtype).max(1, keepdim=True)
    inserted, free, old_gap = inserted > 0, state["free"].gather(1, machine), state["gap"].gather(1, follower)
    gap = state["gap"].scatter(1, follower, torch.where(inserted, end, old_gap))
    edge = rows(instance["transfer"], task).mT  # [B, N, 1]
    host = hosts(instance)
    delivered = torch.where(edge >= 0, end.unsqueeze(2) + edge * (host != host.gather(1, machine)).unsqueeze(1), 0.0)
    placed = {
        "machine": state["machine"].scatter(1, task, machine),
        "start": state["start"].scatter(1, task, start),
        "end": state["end"].scatter(1, task, end),
        "gap": gap.scatter(1, task, torch.where(inserted, old_gap, free)),
        "free": state["free"].scatter(1, machine, torch.maximum(free, end)),
        "arrival": torch.maximum(state["arrival"], delivered),
        "waits": state["waits"] - (edge[..., 0] >= 0).long(),
    }
    return _offer(instance, placed, state["candidate"].shape[1])


def _offer(instance: Batch, state: Batch, candidates: int) -> Batch:
    """The state with the next `candidate`, `offered` and `earliest`."""
    counts = ((state["waits"] == 0) & (state["machine"] < 0)).cumsum(1)
    wanted = torch.arange(1, candidates + 1, device=counts.device).expand(len(counts), -1)
    offered, candidate = wanted <= counts[:, -1:], torch.searchsorted(counts, wanted.contiguous())
    candidate = torch.where(offered, candidate, candidate[:, :1]).clamp(max=counts.shape[1] - 1)
    arrival, run = rows(state["arrival"], candidate), rows(instance["run"], candidate)
    # [B, K, N] Each candidate in the gap before each task. One that is not placed has no gap.
    host = state["machine"].clamp(min=0).unsqueeze(1).expand(-1, candidates, -1)
    gap = torch.where(state["machine"] < 0, math.inf, state["gap"])
    start = torch.maximum(arrival.gather(2, host), gap.unsqueeze(1))
    start = torch.where(start + run.gather(2, host) <= state["start"].unsqueeze(1), start, math.inf)
    earliest = torch.maximum(arrival, state["free"].unsqueeze(1)).scatter_reduce(2, host, start, "amin")
    return state | {"candidate": candidate, "offered": offered, "earliest": earliest}


def earliest_finish(instance: Batch, state: Batch, thrift: float = 0.0) -> Tensor:
    """HEFT's [B, 2] actions (Topcuoglu et al. 2002): the task of the highest rank, where it ends soonest.

    With `thrift`, so many times its weighted rent counts as a later end.
    """
    run = rows(instance["run"], state["candidate"][:, :1])[:, 0]
    machine = (state["earliest"][:, 0] + run * (1 + thrift * instance["price"])).argmin(1)
    return torch.stack([torch.zeros_like(machine), machine], 1)


def as_heft(instance: Batch, state: Batch) -> Tensor:
    """The [B, 2] actions of the schedule that `with_heft` chose."""
    machine = instance["heft_machine"].gather(1, state["candidate"][:, :1])
    return torch.cat([torch.zeros_like(machine), machine], 1)


def cost(instance: Batch, state: Batch) -> Tensor:
    """[B] The makespan so far, and the weighted rent."""
    prices = instance["price"].gather(1, state["machine"].clamp(min=0))
    return state["free"].amax(1) + (prices * (state["end"] - state["start"])).sum(1)


def with_heft(instance: Batch) -> Batch:
    """The instance with the best of some HEFT schedules, against which rewards and observations are measured.

    Where all machines work side by side, one task's later end delays the whole by only its share. So the rent may
    need to count as many times as there are machines.
    """
    best, machines = _heft(instance, 0.0), instance["price"].shape[1]
    for thrift in sorted({1.0, machines**0.5, float(machines)}) if instance["price"].any() else ():
        other = _heft(instance, thrift)
        best = choose(other["heft_cost"] < best["heft_cost"], other, best)
    return instance | best


def _heft(instance: Batch, thrift: float) -> Batch:
    state = begin(instance, 1)
    for _ in range(instance["rank"].shape[1]):
        state = place(instance, state, *earliest_finish(instance, state, thrift).split(1, 1))
    return {"heft_machine": state["machine"], "heft_end": state["end"], "heft_cost": cost(instance, state)}
