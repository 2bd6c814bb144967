"""What the policy sees of a coalition problem, and may do in it. Its nodes are the tasks and, last, the way home."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lit_rl_datamodules.tasks.base import Batch, columns
from lit_rl_envs.plane import distance, marks, pick

FREE, HOME = 0.0, 1e6
"""The values of the state's `waits` for an agent that is at no task. They lie before and after every task's rank."""
NODE_FEATURES, STATE_FEATURES, CONTEXT_FEATURES = 5, 16, 5
NEVER = 1e4
"""A time that stands for an agent who will not come."""
USUAL_WAY = 0.4
"""About what an agent spends on reaching a task and waiting there."""


def legal(instance: Batch, state: Batch) -> Tensor:
    """[B, N + 1] 1 for each node that the deciding agent may choose without risking a deadlock, and 0 for the rest.

    Tasks can always be completed in the order of their ranks, if each one's missing skills are held by agents that
    are free or wait at an earlier one. An agent without whom that fails for some task must join it or an earlier one.
    Tasks without members come last, and everyone who is not home counts for them.
    """
    skills, missing = instance["skills"], state["missing"]
    own = pick(skills, state["agent"]).unsqueeze(1)
    rank = torch.where(state["rank"] > 0, state["rank"], HOME - 1)
    available = torch.where(state["waits"][:, None, :, None] < rank[:, :, None, None], skills.unsqueeze(1), 0.0).sum(2)
    useful = (missing * own).sum(2) > 0
    essential = torch.where(missing > available - own, missing * own, 0.0).sum(2) > 0
    last_rank = torch.where(essential, rank, HOME).amin(1, keepdim=True)
    return torch.cat([part.to(skills.dtype).T for part in (useful & (rank <= last_rank), last_rank == HOME)]).T


def constant(instance: Batch) -> Batch:
    """The part of the observation that stays the same during an episode."""
    points, requires, depots = instance["points"], instance["requires"], instance["depots"]
    sizes = torch.stack([2 * instance["duration"], requires.sum(2) / 2], 2)
    home = depots.mean(1, keepdim=True)
    is_home = F.pad(torch.zeros_like(points[..., :1]), (0, 0, 0, 1), value=1.0)
    positions = torch.cat([points, home], 1)
    return {
        "nodes": torch.cat([4 * positions - 2, F.pad(torch.cat([sizes, requires], 2), (0, 0, 0, 1)), is_home], 2),
        "positions": positions,
        "agents": torch.cat([4 * depots - 2, instance["skills"]], 2),
    }


def changing(instance: Batch, state: Batch) -> Batch:
    """For each task, how it would go if the deciding agent joined it now. Times count from that agent's."""
    points, duration, skills, agent = instance["points"], instance["duration"], instance["skills"], state["agent"]
    now, own = pick(state["time"], agent).unsqueeze(1), pick(skills, agent).unsqueeze(1)
    here, depot = pick(state["at"], agent).unsqueeze(1), pick(instance["depots"], agent).unsqueeze(1)
    missing, is_open = state["missing"], state["rank"] > 0
    ready = _ready(instance, state, now)
    others = torch.where(marks(agent, ready.shape[1]), NEVER, ready)
    arrivals = others.unsqueeze(2) + distance(state["at"].unsqueeze(2), points.unsqueeze(1))  # [B, M, N]
    # [B, skills, N] How soon another agent could bring each skill.
    soonest = (arrivals.unsqueeze(2) + NEVER * (skills == 0).unsqueeze(3)).amin(1).clamp(max=3)
    lacking, brings = (missing > own).mT, ((missing > 0) & (own > 0)).mT
    way, latest = distance(points, here), torch.where(is_open, state["latest"] - now, 0.0)
    partners = torch.maximum(latest, torch.where(lacking, soonest, 0.0).amax(1))
    start, way_home = torch.maximum(way, partners), distance(points, depot)
    rival = torch.where(brings, soonest, 0.0).amax(1)
    waiting = (state["waits"].unsqueeze(2) == state["rank"].unsqueeze(1)).sum(1) * is_open.to(points.dtype)
    load = _loads(instance, state, ready)
    busiest = load.amax(1, keepdim=True)
    urgency = (torch.where(instance["requires"].mT > 0, load.unsqueeze(2), 0.0).amax(1) - busiest).clamp(min=-2)
    own_load = torch.where(own[:, 0] > 0, load, 0.0).amax(1, keepdim=True)
    horizon = torch.maximum(state["bound"].unsqueeze(1) - now, busiest + USUAL_WAY)
    late = (start + duration + way_home - horizon).clamp(-2, 2)
    features = [
        2 * way,
        2 * start,
        2 * (start - way),
        2 * (way - partners),
        2 * (rival - way).clamp(-1, 1),
        2 * (torch.maximum(rival, partners) - start).clamp(-1, 1),
        torch.where(lacking, start.unsqueeze(1) - soonest, 0.0).sum(1),
        waiting * (start - latest),
        waiting / 2,
        is_open.to(points.dtype),
        lacking.sum(1).to(points.dtype) / 2,
        2 * duration,
        2 * way_home,
        late,
        urgency,
        (busiest / 3).clamp(max=1.5).expand_as(way),
    ]
    nearly_done = 1 / (1 + missing.sum((1, 2))[:, None])
    context = [busiest / 3, own_load - busiest, horizon / 3, distance(here, depot), nearly_done]
    return {
        "agent": agent,
        "node_state": F.pad(columns(features).permute(2, 1, 0), (0, 0, 0, 1)).permute(2, 1, 0),
        "context": columns(context)[:, 0].clamp(-2, 2),
    }


def _ready(instance: Batch, state: Batch, now: Tensor) -> Tensor:
    """[B, M] About how long each agent is busy. One that waits for partners is taken to start soon."""
    waits = state["waits"]
    ends = (state["latest"] - now).clamp(min=USUAL_WAY) + instance["duration"]
    waiting = torch.where(waits.unsqueeze(2) == state["rank"].unsqueeze(1), ends.unsqueeze(1), 0.0).sum(2)
    return torch.where(waits == HOME, NEVER, torch.where(waits == FREE, (state["time"] - now).clamp(min=0), waiting))


def _loads(instance: Batch, state: Batch, ready: Tensor) -> Tensor:
    """[B, skills] About how long the agents that have each skill need for the work that remains."""
    active = instance["skills"] * (state["waits"] != HOME).unsqueeze(2)
    work = (state["missing"] * (instance["duration"] + USUAL_WAY).unsqueeze(2)).sum(1)
    return (work + (active * ready.unsqueeze(2)).sum(1)) / active.sum(1).clamp(min=1)
