"""Ragged arrays, and array utilities that the kernels share."""

from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .jit import Array, compile_with_gil, kernel


class Ragged(NamedTuple):
    """A ragged array in CSR layout. Row i is `values[offsets[i] : offsets[i + 1]]`."""

    values: Array
    offsets: Array

    @staticmethod
    def of(lists: Sequence[Array], dtype: DTypeLike) -> "Ragged":
        """Build a ragged array whose rows are `lists`, which must all have the type `dtype`."""
        # Joining bytes is many times faster than concatenating structured arrays.
        values = np.frombuffer(bytearray().join([row.tobytes() for row in lists]), dtype)
        return Ragged(values, compute_offsets(list(map(len, lists))))

    @staticmethod
    def from_ids(id_lists: Sequence[Collection[int]]) -> "Ragged":
        """Build a ragged int64 array from Python collections."""
        return Ragged(to_id_array(chain.from_iterable(id_lists)), compute_offsets(list(map(len, id_lists))))

    @staticmethod
    def from_parts(parts: "Sequence[Ragged]") -> "Ragged":
        """Concatenate the rows of `parts`."""
        values = Ragged.of([part.values for part in parts], parts[0].values.dtype).values
        return Ragged(values, compute_offsets(np.concatenate([part.lengths for part in parts])))

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    def get_row(self, row_index: int) -> Array:
        return self.values[self.offsets[row_index] : self.offsets[row_index + 1]]

    def lists(self) -> list[Array]:
        """Return the rows, as views of `values`."""
        values, bounds = self.values, self.offsets.tolist()
        return [values[start:stop] for start, stop in pairwise(bounds)]

    def get_first_values(self) -> Array:
        """Return the first value of each row that has one."""
        return self.values[self.offsets[:-1][self.lengths > 0]]

    def compute_row_indices(self) -> Array:
        """Return the row index of each value."""
        return np.repeat(np.arange(self.size), self.lengths)

    def compute_column_indices(self) -> Array:
        """Return the index of each value within its row."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def compute_padded_width(self, multiple: int = 1) -> int:
        """Return the smallest positive multiple of `multiple` that is at least the longest row's length."""
        return -(-max([1, *self.lengths.tolist()]) // multiple) * multiple

    def to_padded(self, values: Array, width: int = 0) -> Array:
        """Return `values`, which is aligned with `self.values`, as a zero-padded [row, column] array."""
        width = width or self.compute_padded_width()
        if len(values) == self.size * width:
            return np.ascontiguousarray(values).reshape(self.size, width, *values.shape[1:])
        out = np.zeros((self.size, width, *values.shape[1:]), values.dtype)
        if out.size:
            source = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            _copy_rows(source, self.offsets * out.strides[1], out.reshape(self.size, -1).view(np.uint8))
        return out

    def count_per_row(self, mask: Array) -> Array:
        """Return the number of values in each row for which `mask` is true."""
        cumulative_counts = compute_offsets(mask).take(self.offsets)
        return cumulative_counts[1:] - cumulative_counts[:-1]

    def filter_values(self, mask: Array) -> "Ragged":
        """Return the same rows with only the values for which `mask` is true."""
        indices = np.flatnonzero(mask)
        return Ragged(self.values.take(indices, axis=0), np.searchsorted(indices, self.offsets))


def gather_spans(values: Array, spans: Array) -> Ragged:
    """Return a ragged array with the row `values[start:stop]` for each [start, stop] of `spans`."""
    offsets = compute_offsets(spans[:, 1] - spans[:, 0])
    out = np.empty(offsets[-1], values.dtype)
    _copy_spans(values, spans, out)
    return Ragged(out, offsets)


def compute_offsets(lengths: Sequence[int] | Array) -> Array:
    if type(lengths) is list:  # has less overhead per call
        return to_id_array(accumulate(lengths, initial=0))
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return offsets.cumsum()


def to_id_array(ids: Iterable[int]) -> Array:
    return np.fromiter(ids, np.int64)


def get_column(records: Array, name: str) -> Array:
    """Return the field `name` as a contiguous array, so that kernels are compiled for one memory layout only."""
    return np.ascontiguousarray(records[name])


def find_sorted_indices(sorted_ids: Array, ids: Array) -> Array:
    """Return the index of each id in `sorted_ids`, or -1 where it is absent."""
    if not len(sorted_ids):
        return np.full(len(ids), -1)
    indices = np.searchsorted(sorted_ids, ids)
    return np.where(sorted_ids.take(indices, mode="clip") == ids, indices, -1)


@compile_with_gil
def are_all_set(flags: Array, indices: Array) -> bool:
    """Return `flags[indices].all()`, without numpy's overhead per call."""
    is_set = True
    for position in range(len(indices)):
        is_set &= flags[indices[position]]
    return bool(is_set)


def grow_with_zeros(values: Array, min_length: int) -> Array:
    """Return `values`, zero-padded to twice `min_length` if it is too short. Doubling amortises repeated growth."""
    if min_length <= len(values):
        return values
    resized = np.zeros((2 * min_length, *values.shape[1:]), values.dtype)
    resized[: len(values)] = values
    return resized


@kernel
def grow_uninitialized(values: Array, min_length: int) -> Array:
    """Return `values`, extended with uninitialised elements to twice `min_length` if it is too short."""
    if min_length <= len(values):
        return values
    resized = np.empty(2 * min_length, values.dtype)
    for index in range(len(values)):
        resized[index] = values[index]
    return resized


@kernel
def _copy_spans(values: Array, spans: Array, out: Array) -> None:
    size = 0
    for start, stop in spans:
        source = values[start:stop]
        target = out[size:]
        for index in range(len(source)):
            target[index] = source[index]
        size += len(source)


@kernel
def _copy_rows(values: Array, offsets: Array, out: Array) -> None:
    for row_index in range(len(out)):
        source, target = values[offsets[row_index] : offsets[row_index + 1]], out[row_index]
        for index in range(min(len(source), len(target))):
            target[index] = source[index]
