"""The labelled candidate lists on which the ranker trains, and negative sampling."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..config import MAX_BEHAVIOURS
from ..core.jit import Array
from ..ranking.inputs import Behaviours, Candidates, Tensorlike, truncate_behaviours

HEAD_SIZE, TAIL_STRIDE = 30, 5
BATCHES_PER_BUCKET = 4  # batches that are sampled together, and then split by history length


class LabelledLists(NamedTuple):
    """A batch of model inputs with sample weights and click labels."""

    behaviours: Behaviours
    candidates: Candidates
    weights: Tensorlike  # [B, C], the number of candidates that each sampled one represents
    clicked: Tensorlike  # [B, C]

    def map_arrays(
        self, behaviour_function: Callable[[Any], Any], candidate_function: Callable[[Any], Any]
    ) -> "LabelledLists":
        """Apply `behaviour_function` to each behaviour array, and `candidate_function` to all other arrays."""
        return LabelledLists(
            Behaviours(*map(behaviour_function, self.behaviours)),
            Candidates(*map(candidate_function, self.candidates)),
            candidate_function(self.weights),
            candidate_function(self.clicked),
        )

    def get_arrays(self) -> list[Tensorlike]:
        return [*self.behaviours, *self.candidates, self.weights, self.clicked]


class SampleBuffer:
    """Stores labelled lists padded to `width`, with half-precision features. Memory is committed as lists are added."""

    def __init__(self, capacity: int, width: int) -> None:
        self._capacity, self._width = capacity, width
        self._buffer: LabelledLists
        self.size = 0

    def add_lists(self, lists: LabelledLists) -> None:
        """Append `lists`, omitting candidates of weight 0 and lists that have no other candidates."""
        rows = np.flatnonzero(lists.weights.any(axis=1))
        columns = np.argsort(lists.weights[rows] == 0, axis=1, kind="stable")[:, : self._width]
        lists = lists.map_arrays(lambda array: array[rows], lambda array: array[rows[:, None], columns])
        # PyTorch converts to half precision many times faster than numpy.
        half_dense = torch.from_numpy(lists.candidates.dense).half().numpy()
        lists = lists._replace(candidates=lists.candidates._replace(dense=half_dense))
        if not self.size:
            self._buffer = lists.map_arrays(
                lambda array: self._allocate_like(array, MAX_BEHAVIOURS),
                lambda array: self._allocate_like(array, self._width),
            )
            context = self._allocate_like(lists.behaviours.context, lists.behaviours.context.shape[1])
            self._buffer = self._buffer._replace(behaviours=self._buffer.behaviours._replace(context=context))
        for buffer, array in zip(self._buffer.get_arrays(), lists.get_arrays(), strict=True):
            buffer[self.size : self.size + len(rows), : array.shape[1]] = array
        self.size += len(rows)

    def _allocate_like(self, array: Array, width: int) -> Array:
        return np.zeros((self._capacity, width, *array.shape[2:]), array.dtype)

    def get_batch(self, rows: Array, device: torch.device) -> LabelledLists:
        buffer = self._buffer
        max_candidates = int(np.count_nonzero(buffer.weights[rows], axis=1).max())
        max_behaviours = max(int(buffer.behaviours.present[rows].sum(axis=1).max()), 1)
        lists = buffer._replace(behaviours=truncate_behaviours(buffer.behaviours, max_behaviours)).map_arrays(
            lambda array: torch.from_numpy(array[rows]).to(device),
            lambda array: torch.from_numpy(array[rows, :max_candidates]).to(device),
        )
        return lists._replace(candidates=lists.candidates._replace(dense=lists.candidates.dense.float()))

    def iter_batch_indices(self, batch_size: int, random: np.random.Generator) -> Iterator[Array]:
        """Return shuffled batches of row indices, bucketed by history length, which avoids most padding."""
        lengths = self._buffer.behaviours.present[: self.size].sum(axis=1)
        batches: list[Array] = []
        for bucket in np.array_split(
            random.permutation(self.size), math.ceil(self.size / (BATCHES_PER_BUCKET * batch_size))
        ):
            batches += np.array_split(
                bucket[np.argsort(lengths[bucket], kind="stable")], math.ceil(len(bucket) / batch_size)
            )
        return (batches[batch_index] for batch_index in random.permutation(len(batches)))


def sample_negatives(is_recalled: Array, clicked: Array, random: np.random.Generator) -> Array:
    """Return sample weights: 1 for clicks and the top `HEAD_SIZE`, `TAIL_STRIDE` for a strided sample of the rest.

    All other weights are 0, as are those of a list whose click was not recalled. Inserting that click would teach the
    model that missing recall signals predict a click.
    """
    ranks = np.arange(is_recalled.shape[1])
    is_sampled = (ranks + random.integers(TAIL_STRIDE, size=(len(is_recalled), 1))) % TAIL_STRIDE == 0
    weights = np.where(clicked | (ranks < HEAD_SIZE), 1, np.where(is_sampled, TAIL_STRIDE, 0))
    return np.where(is_recalled & clicked.any(axis=1, keepdims=True), weights, 0).astype(np.float32)


def compute_sampled_width(candidate_count: int) -> int:
    return min(candidate_count, HEAD_SIZE + (candidate_count - HEAD_SIZE) // TAIL_STRIDE + 2)
