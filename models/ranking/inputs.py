"""DMR's input types. Shapes: B requests, T behaviours (newest first), C candidates, D embedding width."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.jit import Array

Tensorlike = Any  # a tensor or an array


class Behaviours(NamedTuple):
    """Each request's behaviour sequence and context, as embedding table indices."""

    items: Tensorlike  # [B, T]
    categories: Tensorlike  # [B, T]
    traits: Tensorlike  # [B, T, 5]
    present: Tensorlike  # [B, T], false on padding
    context: Tensorlike  # [B, K] terms of the profile and the request


class Candidates(NamedTuple):
    """Each request's candidates, as embedding table indices and dense features."""

    items: Tensorlike  # [B, C]
    categories: Tensorlike  # [B, C]
    terms: Tensorlike  # [B, C, K] of the item's attributes
    dense: Tensorlike  # [B, C, F], as signed logarithms


class UserEncoding(NamedTuple):
    """The user's side of the model, computed once per request."""

    vector: Tensorlike  # [B, D], u
    attention: Tensorlike  # [B, T], of user-to-item
    history: Tensorlike  # [B, T, D]
    keys: Tensorlike  # [B, T, A], the behaviours' term in item-to-item attention
    present: Tensorlike  # [B, T]
    head: Tensorlike  # [B, H], the request's term in the head's first layer


def select_rows[Inputs: (Behaviours, Candidates, UserEncoding)](batch: Inputs, rows: Any) -> Inputs:
    return type(batch)(*(array[rows] for array in batch))


def group_by_length(
    lengths: Sequence[int] | Array, max_padded_size: int, min_length: int = 10
) -> Iterator[tuple[Array, int]]:
    """Yield (request indices, maximum length) for groups of similar history length, which minimises padding."""
    order = np.argsort(-np.asarray(lengths), kind="stable")
    start = 0
    while start < len(order):
        max_length = max(int(lengths[order[start]]), 1)
        stop = start + max(max_padded_size // max(max_length, min_length), 1)
        yield order[start:stop], max_length
        start = stop


def truncate_behaviours(behaviours: Behaviours, max_length: int) -> Behaviours:
    return Behaviours._make([*(array[:, :max_length] for array in behaviours[:-1]), behaviours.context])
