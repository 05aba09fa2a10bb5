"""Approximate maximum inner product search on a CPU.

The search is bound by memory bandwidth. Vectors are therefore clustered into blocks, of which only the nearest are
read. An 8-bit quantized copy is scanned, and only the top candidates are rescored in full precision.
"""

import math

import numpy as np

from ..core.jit import Array, kernel
from ..core.simd import load_vector, prefetch_row, store_vector, sum_lanes
from ..core.sorting import find_top_threshold, select_top_positive

EMBEDDING_WIDTH = 64  # as a compile-time constant, it makes the scan twice as fast
MIN_EXTRA_CANDIDATES = 32  # rescored beyond `depth`, so that quantization reorders only near ties
MIN_SCANNED_VECTORS = 2048  # regardless of `scan_fraction`
_BLOCK_SIZE = 64  # vectors scanned in parallel SIMD lanes, which avoids a horizontal sum
_VECTOR = np.dtype([("lanes", np.float32, EMBEDDING_WIDTH)])
_VECTOR_BYTES = _VECTOR.itemsize
# One dimension of a block's vectors, and their inner products with a query.
_BLOCK_ROW, _PRODUCTS = (np.dtype([("lanes", dtype, _BLOCK_SIZE)]) for dtype in (np.int8, np.int16))
_POSITIVE_SHIFT = np.float32(2)  # makes the inner product of two unit vectors positive
_CLUSTERING_ROUNDS = 6
_MAX_PRODUCT = np.iinfo(np.int16).max
_PRODUCT_OFFSET = 2 * _MAX_PRODUCT  # makes every product positive
# The maximum increase of a query's norm from rounding: half a step in each of EMBEDDING_WIDTH dimensions.
_MAX_ROUNDING_ERROR = 4


class QuantizedVectorIndex:
    """A block-clustered, 8-bit index of vectors. Vectors and queries must have an L2 norm of at most 1."""

    def __init__(self, vectors: Array) -> None:
        centred = vectors - vectors.mean(axis=0) if len(vectors) else vectors  # centring preserves the ranking
        self._original_indices = _cluster_into_blocks(centred)
        self._vectors = vectors[self._original_indices]
        quantized = np.zeros((math.ceil(len(vectors) / _BLOCK_SIZE) * _BLOCK_SIZE, EMBEDDING_WIDTH), np.int8)
        quantized[: len(vectors)] = np.rint(centred[self._original_indices] * (127 / np.abs(centred).max(initial=1e-6)))
        blocks = np.ascontiguousarray(quantized.reshape(-1, _BLOCK_SIZE, EMBEDDING_WIDTH).transpose(0, 2, 1))
        self._blocks, self._block_count = blocks.reshape(-1).view(_BLOCK_ROW), len(blocks)
        self._centroids = np.ascontiguousarray(_normalise_rows(blocks.sum(axis=2, dtype=np.float32)).T)
        # Use the largest query scale that keeps every inner product within 16 bits.
        max_norm = np.linalg.norm(quantized.astype(np.float32), axis=1).max(initial=127)
        self._query_scale = float(_MAX_PRODUCT / max_norm - _MAX_ROUNDING_ERROR)

    def find_nearest(self, queries: Array, depth: int, scan_fraction: float = 1.0) -> Array:
        """Return vector indices [query, depth] by descending inner product.

        Only the `scan_fraction` of the blocks that are nearest to each query are scanned.
        """
        scan_block_count = min(
            math.ceil(max(scan_fraction * len(self._vectors), MIN_SCANNED_VECTORS, 2 * depth) / _BLOCK_SIZE),
            self._block_count,
        )
        centroid_scores = queries @ self._centroids
        centroid_scores += _POSITIVE_SHIFT
        return _search_blocks(
            self._blocks,
            centroid_scores,
            self._vectors,
            self._original_indices,
            queries,
            self._query_scale,
            depth,
            scan_block_count,
        )


def _normalise_rows(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)


def _cluster_into_blocks(vectors: Array) -> Array:
    """Return a permutation that puts similar vectors in the same block, by k-means with equal cluster sizes."""
    if len(vectors) <= MIN_SCANNED_VECTORS:
        return np.arange(len(vectors))
    order = np.random.default_rng(0).permutation(len(vectors))
    centroids = vectors[order[::_BLOCK_SIZE]]
    for _ in range(_CLUSTERING_ROUNDS):
        order = _assign_to_blocks(vectors, np.ascontiguousarray(_normalise_rows(centroids).T))
        centroids = np.add.reduceat(vectors[order], np.arange(0, len(order), _BLOCK_SIZE))
    return order


@kernel
def _compute_centroid_scores(vector: Array, centroids: Array, out: Array) -> None:
    """Write inner products, shifted to be positive, to `out`. `centroids` is [dimension, centroid]."""
    out[:] = 4
    for dimension in range(EMBEDDING_WIDTH):
        for centroid_index in range(len(out)):
            out[centroid_index] += vector[dimension] * centroids[dimension, centroid_index]


@kernel
def _assign_to_blocks(vectors: Array, centroids: Array) -> Array:
    """Assign each vector to the nearest block with a free slot, in descending order of best centroid score."""
    products = np.empty(centroids.shape[1], np.float32)
    best_scores, best_blocks = np.empty(len(vectors), np.float32), np.empty(len(vectors), np.int64)
    for vector_index, vector in enumerate(vectors):
        _compute_centroid_scores(vector, centroids, products)
        best_blocks[vector_index] = products.argmax()
        best_scores[vector_index] = products[best_blocks[vector_index]]
    order = np.empty(len(vectors), np.int64)
    next_slots = np.arange(len(products)) * _BLOCK_SIZE
    ends = np.minimum(next_slots + _BLOCK_SIZE, len(vectors))
    for vector_index in select_top_positive(best_scores, len(best_scores)):
        block = best_blocks[vector_index]
        if next_slots[block] == ends[block]:
            _compute_centroid_scores(vectors[vector_index], centroids, products)
            block = (products * (next_slots < ends)).argmax()
        order[next_slots[block]] = vector_index
        next_slots[block] += 1
    return order


@kernel
def _search_blocks(
    blocks: Array,
    centroid_scores: Array,
    vectors: Array,
    original_indices: Array,
    queries: Array,
    query_scale: float,
    depth: int,
    scan_block_count: int,
) -> Array:
    out = np.zeros((len(queries), depth), np.int64)
    products, quantized_query = np.empty(1, _PRODUCTS), np.empty(EMBEDDING_WIDTH, np.int16)
    keys = np.empty(scan_block_count * _BLOCK_SIZE, np.int32)
    scores, candidates = np.empty(len(keys), np.float32), np.empty(len(keys) + 1, np.uint32)
    vector_records, query_records = vectors.reshape(-1).view(_VECTOR), queries.reshape(-1).view(_VECTOR)
    for query_index in range(len(queries)):
        block_indices = select_top_positive(centroid_scores[query_index], scan_block_count)
        for dimension in range(EMBEDDING_WIDTH):
            quantized_query[dimension] = np.rint(queries[query_index, dimension] * query_scale)
        for scan_index, block in enumerate(block_indices):
            _scan_block(
                blocks, block, block_indices[min(scan_index + 1, scan_block_count - 1)], quantized_query, products
            )
            vector_count = len(vectors) - np.int64(block) * _BLOCK_SIZE  # the last block is padded
            for index in range(_BLOCK_SIZE):
                key = np.int32(products[0]["lanes"][index]) + _PRODUCT_OFFSET
                keys[np.uint64(scan_index * _BLOCK_SIZE + index)] = key if index < vector_count else 0
        threshold, count = find_top_threshold(keys, depth + max(depth // 2, MIN_EXTRA_CANDIDATES)), 0
        for index in range(len(keys)):
            candidates[np.uint64(count)] = index
            count += keys[index] >= threshold
        for index in range(count):
            block_start = block_indices[candidates[index] // _BLOCK_SIZE] * _BLOCK_SIZE
            candidates[index] = block_start + candidates[index] % _BLOCK_SIZE
            prefetch_row(vectors, candidates[index], _VECTOR_BYTES)
        query = load_vector(query_records[query_index]["lanes"])
        for index in range(count):
            scores[index] = _POSITIVE_SHIFT + sum_lanes(query * load_vector(vector_records[candidates[index]]["lanes"]))
        for rank, best_index in enumerate(select_top_positive(scores[:count], depth)):
            out[query_index, rank] = original_indices[candidates[best_index]]
    return out


@kernel
def _scan_block(blocks: Array, block: int, next_block: int, query: Array, products: Array) -> None:
    """Write the inner products of `query` with the vectors of `block`."""
    totals = load_vector(blocks[np.uint64(block * EMBEDDING_WIDTH)]["lanes"]) * query[0]
    for dimension in range(1, EMBEDDING_WIDTH):
        prefetch_row(blocks, next_block * EMBEDDING_WIDTH + dimension, _BLOCK_SIZE)
        totals += load_vector(blocks[np.uint64(block * EMBEDDING_WIDTH + dimension)]["lanes"]) * query[dimension]
    store_vector(products[0]["lanes"], totals)
