"""DMR inference on a CPU: the formulas of `dmr.py`, rearranged around a table of per-item vectors.

In the kernels, b, t and c index the requests, behaviours and candidates.
"""

from typing import NamedTuple

import numpy as np
import torch

from ..config import MAX_BEHAVIOURS
from ..core.elementwise import apply_exp
from ..core.jit import Array, kernel
from ..core.simd import apply_prelu, load_vector, prefetch_row, store_vector, sum_lanes
from .dense_layers import (
    DenseLayer,
    OutputLayers,
    compute_outputs,
    to_dense_layer,
    to_output_layers,
    to_vector_records,
)
from .dmr import DMR, compute_output_vectors
from .inputs import Behaviours, Candidates
from .item_vectors import ATTENTION_WIDTH, CANDIDATE_BYTES, FIRST_HIDDEN, WIDTH, ItemVectorTable
from .layers import NORM_EPSILON
from .nearest import QuantizedVectorIndex

_EMBEDDING, _HIDDEN = (np.dtype([("lanes", np.float32, width)]) for width in (WIDTH, FIRST_HIDDEN))
# A behaviour's terms in both attention networks, and the same values by network. They are stored as e^2k.
_KEYS = np.dtype([("lanes", np.float32, 3 * ATTENTION_WIDTH)])
_SPLIT_KEYS = np.dtype([("match", np.float32, 2 * ATTENTION_WIDTH), ("pair", np.float32, ATTENTION_WIDTH)])
_PREFETCH_DISTANCE = 64  # candidates, because attention reads all of a request's candidates first


class CpuEncoding(NamedTuple):
    """The user's side of the model. The behaviours of request b are those from `offsets[b]` to `offsets[b + 1]`."""

    vector: Array  # [B, D], u
    attention: Array  # [B, T], of user-to-item
    head: Array  # [B], vector records: the request's term in the head's first layer
    offsets: Array
    keys: Array  # by behaviour, _SPLIT_KEYS records
    row_indices: Array  # by behaviour, in `item_vectors`
    item_vectors: Array


class _UserWeights(NamedTuple):
    """The weights that `_encode_users` reads, as vector records."""

    traits: Array  # each trait's terms in both attention networks, and last their biases
    match_score: Array
    match_dense: Array  # a row for each input, and last the bias
    head_terms: Array  # a row for each term, and last the head's bias


class _CandidateWeights(NamedTuple):
    """The weights that `_score_candidates` reads. All but the layers are vector records."""

    pair_score: Array
    head_vectors: Array  # the weights of r, r̂ and the pooled history's cosine, and then the PReLU's slopes
    head_terms: Array
    head_numbers: DenseLayer
    output_layers: OutputLayers


class CpuEngine:
    """Runs DMR in kernels, and takes and returns numpy arrays."""

    padding_multiple = 1  # behaviours and candidates are padded to a multiple of this

    @torch.inference_mode()
    def __init__(self, model: DMR, pool_items: Array, pool_categories: Array) -> None:
        """The match pool is given as embedding table indices."""
        pool_vectors = compute_output_vectors(model, *map(torch.from_numpy, (pool_items, pool_categories)))
        self._pool_index = QuantizedVectorIndex(pool_vectors.numpy())
        self._item_vectors = ItemVectorTable(model)
        self._has_item_to_item = "item-to-item" not in model.config.without
        # The feature scaling is folded into the layer, which then omits the features that were constant in training.
        number_weights = model.head_numbers.weight * model.scale
        head_terms = to_vector_records(model.head_terms.weight, model.head_numbers.bias - number_weights @ model.mean)
        attention_layers = (model.match_traits, model.match_position), (model.pair_traits, model.pair_position)
        self._user_weights = _UserWeights(
            to_vector_records(
                torch.cat([traits.weight @ position.weight.T for traits, position in attention_layers], dim=1),
                torch.cat([position.bias for _, position in attention_layers]),
            ),
            to_vector_records(model.match_score.weight),
            to_vector_records(model.match_dense.weight.T, model.match_dense.bias),
            head_terms,
        )
        relevance_weights = model.head_relevance.weight.T[:-1] * torch.tensor(model.config.relevance_scales)[:, None]
        relevance_weights[0] *= "user-to-item" not in model.config.without
        self._candidate_weights = _CandidateWeights(
            to_vector_records(model.pair_score),
            to_vector_records(relevance_weights, model.head[0].get_parameter("weight")),
            head_terms,
            to_dense_layer(number_weights),
            to_output_layers(model.head[1:]),
        )

    def encode_user(self, behaviours: Behaviours) -> CpuEncoding:
        present = behaviours.present
        item_vectors, row_indices = self._item_vectors.load_rows(
            behaviours.items[present], behaviours.categories[present]
        )
        arrays = _encode_users(
            item_vectors, row_indices, behaviours.traits, present, behaviours.context, self._user_weights
        )
        return CpuEncoding(*arrays, row_indices, item_vectors)

    def get_attention(self, user: CpuEncoding) -> Array:
        return user.attention

    def find_nearest(self, user: CpuEncoding, active_rows: Array, depth: int, pool_share: float) -> Array:
        """Return the pool indices [active row, depth] of the items nearest to each user vector."""
        return self._pool_index.find_nearest(user.vector[active_rows], depth, pool_share)

    def score_candidates(self, user: CpuEncoding, candidates: Candidates, lengths: Array | None = None) -> Array:
        """Return logits [B, C]. The padding beyond each request's entry of `lengths` is skipped."""
        return _score_candidates(
            user if self._has_item_to_item else user._replace(offsets=np.zeros_like(user.offsets)),
            *self._item_vectors.load_rows(candidates.items, candidates.categories),
            np.full(len(user.vector), candidates.items.shape[1]) if lengths is None else lengths,
            np.ascontiguousarray(candidates.terms),
            np.ascontiguousarray(candidates.dense),
            self._candidate_weights,
        )


@kernel
def _encode_users(
    item_vectors: Array, row_indices: Array, traits: Array, present: Array, context: Array, weights: _UserWeights
) -> tuple[Array, Array, Array, Array, Array]:
    """Return the first five fields of `CpuEncoding`. `row_indices` has one element for each present behaviour."""
    trait_terms, match_score, match_dense, head_terms = weights
    offsets, summed_keys = np.zeros(len(present) + 1, np.int64), np.empty(len(row_indices), _KEYS)
    for b in range(len(present)):
        index = offsets[b]
        for t in range(present.shape[1]):
            if present[b, t]:
                terms = load_vector(item_vectors[row_indices[index]]["keys"]) + load_vector(trait_terms[-1]["lanes"])
                for trait_index in range(traits.shape[2]):
                    terms += load_vector(trait_terms[traits[b, t, trait_index]]["lanes"])
                store_vector(summed_keys[index]["lanes"], terms + terms)
                index += 1
        offsets[b + 1] = index
    apply_exp(summed_keys.view(np.float32))
    keys = summed_keys.view(_SPLIT_KEYS)

    vectors, heads = np.empty(len(present), _EMBEDDING), np.empty(len(present), _HIDDEN)
    attention = np.zeros(present.shape, np.float32)
    for b in range(len(present)):
        start, length = offsets[b], offsets[b + 1] - offsets[b]
        max_score = total = np.float32(0)
        for t in range(length):
            tanh = 1 - 2 / (1 + load_vector(keys[start + t]["match"]))
            attention[b, t] = sum_lanes(tanh * load_vector(match_score[0]["lanes"]))
            max_score = max(max_score, attention[b, t]) if t else attention[b, t]
        for t in range(length):
            attention[b, t] = np.exp(attention[b, t] - max_score)
            total += attention[b, t]
        pooled = load_vector(match_dense[-1]["lanes"]) * 0
        for t in range(length):
            attention[b, t] /= total
            pooled += attention[b, t] * load_vector(item_vectors[row_indices[start + t]]["target"])
        store_vector(vectors[b]["lanes"], pooled)
        vector = pooled + load_vector(match_dense[-1]["lanes"])
        for dimension in range(WIDTH):
            vector += vectors[b]["lanes"][dimension] * load_vector(match_dense[dimension]["lanes"])
        store_vector(vectors[b]["lanes"], vector * (1 / np.sqrt(sum_lanes(vector * vector) + NORM_EPSILON)))
        head = load_vector(head_terms[-1]["lanes"])
        for term_index in range(context.shape[1]):
            head += load_vector(head_terms[context[b, term_index]]["lanes"])
        store_vector(heads[b]["lanes"], head)
    return vectors.view(np.float32).reshape(len(present), WIDTH), attention, heads, offsets, keys


@kernel
def _score_candidates(
    user: CpuEncoding,
    item_vectors: Array,
    row_indices: Array,
    lengths: Array,
    terms: Array,
    dense: Array,
    weights: _CandidateWeights,
) -> Array:
    pair_score, head_vectors, head_terms, (number_weights, number_columns), output_layers = weights
    user_vectors, heads = user.vector.reshape(-1).view(_EMBEDDING), user.head
    history_vectors, history_rows = user.item_vectors, user.row_indices
    request_count, width = row_indices.shape
    flat_rows, logits = row_indices.reshape(-1), np.zeros(row_indices.shape, np.float32)
    attention, pair_sums = np.empty(width * MAX_BEHAVIOURS, np.float32), np.empty(width, np.float32)
    activations = np.empty(width, _HIDDEN)
    for b in range(request_count):
        start, length = user.offsets[b], user.offsets[b + 1] - user.offsets[b]
        _compute_pair_attention(
            user.keys[start : start + length],
            item_vectors,
            row_indices[b][: lengths[b]],
            pair_score,
            attention,
            pair_sums,
        )
        for c in range(lengths[b]):
            next_row = flat_rows[min(b * width + c + _PREFETCH_DISTANCE, len(flat_rows) - 1)]
            prefetch_row(item_vectors, next_row, CANDIDATE_BYTES)
            candidate = item_vectors[np.uint32(row_indices[b, c])]
            total, pooled = np.float32(1e-30), load_vector(candidate["target"]) * 0
            for t in range(length):
                weight = attention[np.uint64(c * length + t)]
                total += weight
                pooled += weight * load_vector(history_vectors[np.uint32(history_rows[start + t])]["target"])
            scale = np.float32(1) / total
            history_similarity = scale * sum_lanes(pooled * load_vector(candidate["target"]))
            match_score = sum_lanes(load_vector(user_vectors[b]["lanes"]) * load_vector(candidate["output"]))

            hidden = load_vector(candidate["candidate_head"]) + load_vector(heads[b]["lanes"])
            for t in range(length):
                weight = scale * attention[np.uint64(c * length + t)]
                hidden += weight * load_vector(history_vectors[np.uint32(history_rows[start + t])]["history_head"])
            for index in range(len(number_columns)):
                hidden += dense[b, c, number_columns[index]] * load_vector(number_weights[index]["lanes"])
            for index in range(terms.shape[2]):
                hidden += load_vector(head_terms[terms[b, c, index]]["lanes"])
            hidden += match_score * load_vector(head_vectors[0]["lanes"])
            hidden += pair_sums[c] * load_vector(head_vectors[1]["lanes"])
            hidden += history_similarity * load_vector(head_vectors[2]["lanes"])
            store_vector(activations[c]["lanes"], apply_prelu(hidden, load_vector(head_vectors[3]["lanes"])))
        compute_outputs(
            output_layers, activations.view(np.float32).reshape(width, FIRST_HIDDEN)[: lengths[b]], logits[b]
        )
    return logits


@kernel
def _compute_pair_attention(
    keys: Array, item_vectors: Array, row_indices: Array, pair_score: Array, attention: Array, pair_sums: Array
) -> None:
    """Write one request's unnormalised item-to-item attention, flattened from [C, T], and each candidate's r̂.

    `fused_attention.py` derives the formula for tanh.
    """
    score_weights, length = load_vector(pair_score[0]["lanes"]), len(keys)
    for c in range(len(row_indices)):
        query = load_vector(item_vectors[np.uint32(row_indices[c])]["query"])
        total, max_score = np.float32(0), np.float32(-np.inf)
        for t in range(length):
            score = sum_lanes(
                score_weights - (score_weights + score_weights) / (1 + load_vector(keys[t]["pair"]) * query)
            )
            attention[np.uint64(c * length + t)], total = score, total + score
            max_score = score if score > max_score else max_score
        pair_sums[c] = total
        for t in range(length):
            attention[np.uint64(c * length + t)] -= max_score
    apply_exp(attention[: len(row_indices) * length])
