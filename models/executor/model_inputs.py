"""Builds a model's inputs: its dense features by name, and its context and item features."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ..catalogue.entry import VALUES_PER_FEATURE, EncodedFields, encode_features
from ..core.jit import Array, compile_with_gil
from ..core.ragged import Ragged, get_column, to_id_array
from ..pipeline.batch import Batch, Shortlist
from ..pipeline.stage import FeatureGroup
from ..ranking.config import DMRConfig
from ..ranking.inputs import Behaviours, Candidates
from ..ranking.ranker import Ranker
from .meter import StageMeter
from .stages import StageRegistry

ComputedFeatures = dict[FeatureGroup, Array]  # each array is [candidate, feature]


class ModelInputBuilder:
    """Computes the feature groups that a model needs, and encodes them for its ranker."""

    def __init__(self, stages: StageRegistry, meter: StageMeter) -> None:
        self._stages, self._meter = stages, meter
        self._get_columns = lru_cache(16)(self._find_columns)

    def _find_columns(self, features: tuple[str, ...]) -> dict[FeatureGroup, Array]:
        """Return, for each required group, the index in `features` of each of its features, or -1 if unused."""
        self._stages.require_registered((), features)
        return {
            group: to_id_array(features.index(name) if name in features else -1 for name in names)
            for group, names in self._stages.feature_groups.items()
            if not set(names).isdisjoint(features)
        }

    def build_behaviours(self, batch: Batch, ranker: Ranker) -> Behaviours:
        events = batch.users.behaviours
        item_indices = batch.store.load_item_metadata(get_column(events.values, "item"))
        context_terms = np.zeros((len(batch.queries), 0), np.int64)
        if ranker.config.context_features:
            context_terms = np.array([fields.terms for fields in batch.shared(_encode_context_features)], np.int64)
        return ranker.encode_behaviours(
            events, batch.store.item_table.categories.take(item_indices), batch.users.times, context_terms
        )

    def fill_features(
        self,
        batch: Batch,
        shortlist: Shortlist,
        feature_names: tuple[str, ...],
        computed_features: ComputedFeatures,
        out: Array,
    ) -> None:
        """Write `feature_names` to the first columns of `out`. Add newly computed groups to `computed_features`."""
        candidate_count = len(shortlist.rows)
        for group, columns in self._get_columns(feature_names).items():
            computed_count = 0
            if group not in computed_features:
                values = group.compute(batch, shortlist)
                values = values.view(np.float32) if values.dtype.names else np.ascontiguousarray(values, np.float32)
                computed_features[group], computed_count = (
                    values.reshape(candidate_count, len(columns)),
                    candidate_count,
                )
            _scatter_columns(computed_features[group], columns, out)
            self._meter.record_lap("features", group.name, computed_count)

    def build_candidates(
        self, batch: Batch, shortlist: Shortlist, ranker: Ranker, computed_features: ComputedFeatures
    ) -> Candidates:
        config = ranker.config
        store = batch.store
        candidate_count = len(shortlist.rows)
        dense_features = np.empty((candidate_count, config.dense_width), np.float32)
        self.fill_features(batch, shortlist, config.features, computed_features, dense_features)
        context_columns = slice(len(config.features), len(config.features) + len(config.context_features))
        if config.context_features:
            context_numbers = [encoded_fields.numbers for encoded_fields in batch.shared(_encode_context_features)]
            dense_features[:, context_columns] = np.repeat(context_numbers, shortlist.items.lengths, axis=0)
        terms = np.zeros((candidate_count, VALUES_PER_FEATURE * len(config.item_features)), np.int64)
        if candidate_count and config.item_features:
            terms[:], dense_features[:, context_columns.stop :] = zip(
                *_encode_item_features(batch, shortlist, config), strict=True
            )
        candidates = ranker.encode_candidates(
            shortlist.items, store.item_table.categories.take(shortlist.slots), terms, dense_features
        )
        self._meter.record_lap("features", "named", candidate_count)
        return candidates


def _encode_context_features(batch: Batch) -> list[EncodedFields]:
    names = batch.ranker.config.context_features if batch.ranker else ()
    return [encode_features(query.context, names) for query in batch.queries]


def _encode_item_features(batch: Batch, shortlist: Shortlist, config: DMRConfig) -> Iterator[EncodedFields]:
    """Yield each candidate's item features. A logged impression's fields override the catalogue's."""
    item_attributes = Ragged(batch.store.entries(shortlist.items.values), shortlist.items.offsets)
    for query, item_ids, query_attributes in zip(
        batch.queries, shortlist.items.lists(), item_attributes.lists(), strict=True
    ):
        if query.impression_attributes:
            for item_id, attributes in zip(item_ids.tolist(), query_attributes, strict=True):
                yield encode_features(
                    {**attributes.fields, **query.impression_attributes.get(item_id, {})}, config.item_features
                )
        else:
            yield from [attributes.get_encoded_features(config.item_features) for attributes in query_attributes]


@compile_with_gil
def _scatter_columns(values: Array, columns: Array, dense_features: Array) -> None:
    is_contiguous = True
    for feature_index in range(len(columns)):
        is_contiguous &= columns[0] >= 0 and columns[feature_index] == columns[0] + feature_index
    start = np.uint64(columns[0])
    for row_index in range(len(values)):
        if is_contiguous:  # the usual case, which is vectorised
            for feature_index in range(values.shape[1]):
                dense_features[row_index, start + np.uint64(feature_index)] = values[row_index, feature_index]
        else:
            for feature_index, column in enumerate(columns):
                if column >= 0:
                    dense_features[row_index, column] = values[row_index, feature_index]
