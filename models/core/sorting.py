"""Sorting and top-k selection, for cases in which numpy's functions are slow or unavailable in a kernel."""

import numpy as np

from .jit import Array, kernel
from .ragged import Ragged

_MAX_RANK_SORT_SIZE = 320
_THRESHOLD_SLACK = 8  # a threshold may admit this many values too many


def compute_stable_argsort(keys: Array) -> Array:
    """Return `np.argsort(keys, kind="stable")` for integers less than 2 ** 63 apart.

    Sorting values is ten times as fast as an argsort, so each index is packed into the low bits of its key.
    """
    if not len(keys):
        return np.arange(0)
    keys, index_bits, order = keys - np.int64(keys.min()), len(keys).bit_length(), None
    for shift in range(0, max(int(keys.max()).bit_length(), 1), 64 - index_bits):
        packed = (keys if order is None else keys.take(order)).view(np.uint64) >> shift
        packed <<= index_bits
        packed |= np.arange(len(keys), dtype=np.uint64)
        packed.sort()
        packed &= (1 << index_bits) - 1
        order = packed.view(np.int64) if order is None else order.take(packed.view(np.int64))
    assert order is not None
    return order


@kernel
def sort_by_rows(order: Array, start: int, stop: int, rows: Array) -> None:
    """Sort the indices `order[start:stop]` in place, in lexicographic order of their `rows`.

    Shell sort is fast on typical short histories, and subquadratic on a bot's long one.
    """
    gap = stop - start
    last_column = rows.shape[1] - 1
    while gap > 1:
        gap = max(gap * 3 // 8, 1)
        for index in range(start + gap, stop):
            current_row = order[index]
            insert_index = index
            while insert_index - gap >= start:
                other_row = order[insert_index - gap]
                column = 0
                while column < last_column and rows[other_row, column] == rows[current_row, column]:
                    column += 1
                if rows[other_row, column] <= rows[current_row, column]:
                    break
                order[insert_index] = other_row
                insert_index -= gap
            order[insert_index] = current_row


@kernel
def select_top_positive(scores: Array, limit: int) -> Array:
    """Return the indices of the `limit` highest positive float32 `scores`, descending. Ties go by index."""
    # Positive floats have the same order as their bit patterns, so a branch-free radix sort applies.
    bits = scores.view(np.int32)
    threshold = find_top_threshold(bits, limit) if len(bits) > limit + 4 * _THRESHOLD_SLACK else 1
    order = np.empty(len(bits), np.uint32)
    count = 0
    for index in range(len(bits)):
        order[np.uint64(count)] = index
        count += bits[index] >= threshold
    if count <= _MAX_RANK_SORT_SIZE:
        return _sort_by_rank(bits, order[:count], limit)
    buffer = np.empty(count, np.uint32)
    for shift in range(0, 32, 8):
        starts = np.zeros(257, np.int32)
        for index in range(count):
            starts[256 - ((bits[order[index]] >> shift) & 255)] += 1
        for digit in range(256):
            starts[digit + 1] += starts[digit]
        for index in range(count):
            digit = 255 - ((bits[order[index]] >> shift) & 255)
            buffer[starts[digit]] = order[index]
            starts[digit] += 1
        order, buffer = buffer, order
    return order[: min(count, limit)]


@kernel
def find_top_threshold(keys: Array, count: int) -> int:
    """Return a positive threshold that `count` of the int32 `keys` reach, if so many are positive, and few more.

    It is found by bisection, since counting is vectorised and filling a histogram is not.
    """
    low, high = np.int32(2**31 - 1), np.int32(1)
    for index in range(len(keys)):
        low = min(low, keys[index] if keys[index] > 0 else np.int32(2**31 - 1))
        high = max(high, keys[index])
    low = min(low, high)
    while low < high:
        middle, reaching_count = np.int32(high - (high - low) // 2), np.int32(0)
        for index in range(len(keys)):
            reaching_count = np.int32(reaching_count + np.int32(keys[index] >= middle))
        if count <= reaching_count <= count + _THRESHOLD_SLACK:
            return int(middle)
        low, high = (middle, high) if reaching_count >= count else (low, np.int32(middle - 1))
    return int(low)


@kernel
def _sort_by_rank(bits: Array, order: Array, limit: int) -> Array:
    """Return the top `limit` of `order` by counting each element's greater keys: quadratic, but vectorised."""
    padded_length = (len(order) + 31) // 32 * 32
    buffers = np.zeros((3, padded_length), np.uint32)
    keys, tie_counts, out = buffers[0].view(np.int32), buffers[1], buffers[2]
    for index in range(len(order)):
        keys[index] = bits[order[index]]
    for index in range(len(order)):
        key = keys[index]
        rank = np.int32(0)
        for other_index in range(padded_length):
            rank = np.int32(rank + np.int32(keys[other_index] > key))
        out[np.uint32(rank) + tie_counts[np.uint32(rank)]] = order[index]
        tie_counts[np.uint32(rank)] += 1
    return out[: min(len(order), limit)]


def select_top_k_per_row(scores: Array, lengths: Array, limit: Array) -> Ragged:
    """Return the indices of the `limit` highest of each row's first `lengths` scores. Ties go by index."""
    return Ragged(*_select_top_per_row(np.ascontiguousarray(scores, np.float32).view(np.int32), lengths, limit))


@kernel
def _select_top_per_row(bits: Array, lengths: Array, limits: Array) -> tuple[Array, Array]:
    """`bits` holds float32 values in sign-magnitude form."""
    out, offsets = np.empty(bits.size, np.int64), np.zeros(len(lengths) + 1, np.int64)
    keys, output_count = np.empty(bits.shape[1], np.int32), 0
    for row_index, length in enumerate(lengths):
        for index in range(length):  # positive keys in the same order, at the cost of the last bit
            half_magnitude = (bits[row_index, index] & 0x7FFFFFFF) >> 1
            keys[index] = 2**30 + (-half_magnitude if bits[row_index, index] < 0 else half_magnitude)
        for column_index in select_top_positive(keys[:length].view(np.float32), limits[row_index]):
            out[output_count] = column_index
            output_count += 1
        offsets[row_index + 1] = output_count
    return out[:output_count], offsets
