"""A policy's best episodes of one instance."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, Literal

import torch
from torch import Tensor

from lit_rl.core.agent import Agent
from lit_rl.networks.policy import Policy
from lit_rl_datamodules import TensorTask
from lit_rl_datamodules.collection.playing import Grouping, TaskPlayer
from lit_rl_datamodules.spaces import Tree, tensors_of, tree_map
from lit_rl_datamodules.tasks.base import Batch, joined, moved

Decoding = Literal["augmented", "starts", "greedy"]

CHUNK_OUTPUTS = 2**17
"""The logits of one step of the episodes that are played at once."""
ENCODED_PAIRS = 2**17
"""The pairs of nodes that are encoded at once, unless a single instance has more."""
INSTANCE_SHARE = 256
"""Each episode has a copy of its instance, of which this many numbers count as one logit."""
FINALISTS = 8
"""The episodes with the highest returns are costed in the file's own terms, whose rounding may order them otherwise."""


class Decoder:
    """Plays a task with a policy, in chunks that bound the memory."""

    def __init__(self, task: TensorTask, policy: Policy[Any]) -> None:
        self._task, self._policy, self._player = task, policy, TaskPlayer(task, policy)
        self._player.encode = self._encode

    @torch.inference_mode()
    def finalists(self, given: Batch, samples: int, decoding: Decoding, seed: int) -> list[Tensor]:
        """The [T, ...] actions of the best episodes of a batch of one. `Solver.solve` has the arguments."""
        task, anchor = self._task, self._policy.anchor
        instance = moved(given, anchor.device, anchor.dtype)
        mask = self._first_mask(instance)
        versions = task.augment(instance) if decoding == "augmented" else [instance]
        width = max(1 if mask is None else mask.shape[1], sum(map(Tensor.numel, instance.values())) // INSTANCE_SHARE)
        starts = 1 if decoding == "greedy" or mask is None else min(int(mask.sum()), task.starts_to_try(instance))
        forced = Grouping(starts, torch.Generator().manual_seed(seed), distinct=True, greedy=True)
        greedy = [(forced, versions)] if starts > 1 else []
        if not (greedy and task.distinct_starts):  # the policy's own first action may be the only good one
            greedy.append((Grouping(1, forced.generator, greedy=True), versions))
        sampled = _sampled(versions, samples, width, torch.Generator().manual_seed(seed))
        return [*self._best_of(greedy, width), *self._best_of(sampled, width)]

    def _first_mask(self, instance: Batch) -> Tensor | None:
        Agent(self._policy).act(self._task.observe(instance, self._task.reset(instance)))  # refuses other sizes
        return self._player.first_view(instance)[1]

    def _encode(self, constant: Tree) -> Tree:
        if not constant:
            return self._policy.encode(constant)
        rows, nodes = max((part.shape[:2] for part in tensors_of(constant)), key=itemgetter(-1))
        step = max(1, ENCODED_PAIRS // nodes**2)
        parts = (tree_map(itemgetter(slice(row, row + step)), constant) for row in range(0, rows, step))
        return joined([*map(self._policy.encode, parts)])

    def _best_of(self, groups: Sequence[tuple[Grouping, Sequence[Batch]]], width: int) -> list[Tensor]:
        """The actions of the best episodes, one for each return."""
        best: dict[float, Tensor] = {}
        for grouping, versions in groups:
            step = max(1, CHUNK_OUTPUTS // (width * grouping.size))
            for first in range(0, len(versions), step):
                best |= self._best_episodes(joined(versions[first : first + step]), grouping)
                best = dict(sorted(best.items(), key=lambda item: -item[0])[:FINALISTS])
        return [*best.values()]

    def _best_episodes(self, instance: Batch, grouping: Grouping) -> Iterator[tuple[float, Tensor]]:
        """The highest returns that differ in their first five digits, each with the actions that earn it."""
        # Small tensors that are kept between a step's large ones would fragment the heap, to gigabytes. Lists do not.
        kept, totals, lengths = [], torch.tensor(0.0), torch.tensor(0)
        for turn in self._player.play(instance, grouping):
            kept.append(turn.action.tolist())
            totals, lengths, dtype = totals + turn.reward, lengths + turn.live, turn.action.dtype
        totals, order = totals.sort(stable=True)
        rows = {float(f"{total:.5g}"): row for total, row in zip(totals.tolist(), order.tolist(), strict=True)}
        for total, row in [*rows.items()][-FINALISTS:]:
            yield total, torch.tensor([step[row] for step in kept[: int(lengths[row])]], dtype=dtype)


def _sampled(
    versions: Sequence[Batch], samples: int, width: int, generator: torch.Generator
) -> list[tuple[Grouping, Sequence[Batch]]]:
    """Groups that share exactly `samples` episodes among the versions."""
    each, rest = divmod(samples, len(versions))
    most = max(1, CHUNK_OUTPUTS // (width * len(versions)))
    groups = [(Grouping(min(most, each - drawn), generator), versions) for drawn in range(0, each, most)]
    return [*groups, (Grouping(1, generator), versions[:rest])]
