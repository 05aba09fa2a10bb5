"""The ranker: a DMR model with its vocabulary, which scores hashed ids and host arrays on the CPU or a GPU."""

import copy
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.elementwise import apply_signed_log
from ..core.hashmap import IdMap
from ..core.jit import Array, compile_with_gil
from ..core.ragged import Ragged, to_id_array
from ..errors import UserError
from ..query import Task
from .cpu_engine import CpuEngine
from .dense_layers import compute_outputs, to_output_layers
from .dmr import DMR, compute_output_vectors
from .inputs import Behaviours, Candidates
from .torch_engine import TorchEngine


class Vocabulary(NamedTuple):
    """Hashed ids in the order of the model's embedding tables."""

    items: Array  # the most active first
    item_categories: Array
    terms: Array
    types: Array
    pool: Array  # ids of the items that the match channel searches


class CandidateBudget(NamedTuple):
    """Limits on the work per request. The fields override those of `DMRConfig`, which documents them."""

    shortlist: int | None
    finalists: int | None
    pool_share: float


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda is set, but PyTorch finds no GPU")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


class Ranker:
    """Encodes hashed ids as model inputs, and runs the model on `device`."""

    def __init__(self, model: DMR, vocabulary: Vocabulary, device: torch.device) -> None:
        self.model = model.to(device).eval()
        self.config = model.config
        self.device = device
        self._engine_class = CpuEngine if device.type == "cpu" else TorchEngine
        self._trait_offsets = to_id_array(accumulate(self.config.trait_sizes[:-1]))
        self._bucket_edges = to_id_array(self.config.age_edges), to_id_array(self.config.dwell_edges)
        self.set_vocabulary(vocabulary)

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Replace the vocabulary with `vocabulary`, which must extend the current one."""
        self.vocabulary = vocabulary
        self._items, self._terms = IdMap(vocabulary.items), IdMap(vocabulary.terms)
        self._types = IdMap(vocabulary.types[: self.config.event_types - 1])
        self.pool = vocabulary.pool if self.config.supports_retrieval else vocabulary.pool[:0]
        self.reload_weights()

    def reload_weights(self) -> None:
        """Discard cached copies of the model's weights. Call this after every change to the weights."""
        self.channel_weights = dict(zip(self.config.channels, self.model.channel_weights.tolist(), strict=True))
        vars(self).pop("engine", None)
        if self.config.first_pass_features:
            self._pre_ranker = to_output_layers(self.model.first_pass)

    @cached_property
    def engine(self) -> Any:
        """A `CpuEngine` or a `TorchEngine`. Each has its own type of user encoding."""
        indices = self.get_item_indices(self.pool)
        return self._engine_class(
            self.model, indices, self.get_term_indices(self.vocabulary.item_categories[indices - 1])
        )

    def compute_item_vectors(self) -> Array:
        """Return the output embedding of each item of the vocabulary."""
        items, categories = np.arange(1, len(self.vocabulary.items) + 1), self.vocabulary.item_categories
        with torch.no_grad():
            vectors = compute_output_vectors(
                self.model, self.to_tensor(items), self.to_tensor(self.get_term_indices(categories))
            )
        return vectors.cpu().numpy()

    def copy_with_budget(self, budget: CandidateBudget) -> "Ranker":
        """Return a ranker with `budget` that shares this ranker's weights and engine."""
        ranker = copy.copy(self)
        ranker.engine = self.engine
        ranker.model = copy.copy(self.model)
        ranker.config = ranker.model.config = replace(self.config, **budget._asdict())
        return ranker

    def supports_task(self, task: Task) -> bool:
        return task in self.config.tasks

    def to_tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def get_item_indices(self, ids: Array) -> Array:
        """Return the embedding table index of each item id, or 0 for an unknown id."""
        return self._items.find_indices(ids, 1)

    def get_term_indices(self, ids: Array) -> Array:
        """Return the embedding table index of each term, or 0 for an unknown term."""
        return self._terms.find_indices(ids, 1)

    def encode_behaviours(self, events: Ragged, categories: Array, times: Array, context: Array) -> Behaviours:
        """Encode `events`. `categories` has one element per event; `times` and `context` have one per request."""
        types = self._types.find_indices(events.values["type"].astype(np.int64), 1)
        indices = self.get_item_indices(events.values["item"]), self.get_term_indices(categories), types
        width = events.compute_padded_width(self._engine_class.padding_multiple)
        padded_arrays = _build_behaviour_arrays(
            *events, *indices, times, width, self._trait_offsets, *self._bucket_edges
        )
        return Behaviours(*padded_arrays, self.get_term_indices(context))

    def encode_candidates(self, items: Ragged, categories: Array, terms: Array, dense: Array) -> Candidates:
        """Encode `items`. The other arrays have one row per item, and `dense` is overwritten."""
        apply_signed_log(dense.reshape(-1))  # suits both counts and prices
        columns = (
            self.get_item_indices(items.values),
            self.get_term_indices(categories),
            self.get_term_indices(terms),
            dense,
        )
        width = items.compute_padded_width(self._engine_class.padding_multiple)
        return Candidates(*[items.to_padded(column, width) for column in columns])

    def compute_pre_ranking_scores(self, dense: Array) -> Array:
        """Return a score for each row of `dense`, which is overwritten."""
        apply_signed_log(dense.reshape(-1))
        scores = np.empty(len(dense), np.float32)
        compute_outputs(self._pre_ranker, dense, scores)
        return scores

    def find_nearest_items(self, user: Any, active_rows: Array, depth: int) -> Array:
        """Return the ids [active row, depth] of the pool items nearest to each user vector."""
        pool_indices = self.engine.find_nearest(user, active_rows, min(depth, len(self.pool)), self.config.pool_share)
        return self.pool[pool_indices]


@compile_with_gil
def _build_behaviour_arrays(
    events: Array,
    offsets: Array,
    items: Array,
    categories: Array,
    types: Array,
    times: Array,
    width: int,
    trait_offsets: Array,
    age_edges: Array,
    dwell_edges: Array,
) -> tuple[Array, Array, Array, Array]:
    """Return the first four fields of `Behaviours`, padded to `width`."""
    item_indices, category_indices = np.zeros((len(times), width), np.int32), np.zeros((len(times), width), np.int32)
    traits = np.zeros((len(times), width, 1 + len(trait_offsets)), np.int32)
    mask = np.zeros((len(times), width), np.bool_)
    for request_index, now in enumerate(times):
        for position, event_index in enumerate(range(offsets[request_index], offsets[request_index + 1])):
            (
                item_indices[request_index, position],
                category_indices[request_index, position],
                mask[request_index, position],
            ) = items[event_index], categories[event_index], True
            event = events[event_index]
            age = np.searchsorted(age_edges, now - event["time"], "right")
            dwell = np.searchsorted(dwell_edges, np.int64(event["dwell"]), "right")
            traits[request_index, position, 0] = position
            for trait_index, value in enumerate(
                (np.int64(types[event_index]), age, dwell, np.int64(event["in_session"]))
            ):
                traits[request_index, position, 1 + trait_index] = trait_offsets[trait_index] + value
    return item_indices, category_indices, traits, mask
