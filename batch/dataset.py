"""An in-memory log with hashed ids, which is the input of training and evaluation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from ..models.catalogue.entry import ItemUpdate
from ..models.catalogue.values import fold_field_names
from ..models.config import GraphSettings
from ..models.core.hashing import hash_item_id
from ..models.core.hashmap import IdMap, find_unique_ids
from ..models.core.jit import Array
from ..models.core.ragged import Ragged
from ..models.core.records import EVENT
from ..models.graph.interaction_index import InteractionIndex
from ..models.graph.user_history import group_in_time_order
from ..models.store.impression_index import ImpressionIndex
from ..models.store.offline import OfflineStore
from ..models.store.offline_catalogue import OfflineCatalogue
from ..streams.schema.stemming import get_stemmer
from ..streams.schema.tables import EVENT_SCHEMA, EncodedEvents, collect_new_external_ids, encode_without_external_ids

TRAINING_TEXT_COLUMNS = ("request_id", "context")


def _prefetch_tables(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield `tables`, reading the next one on another thread while the caller hashes the current one."""
    with ThreadPoolExecutor(1) as pool:
        next_table = pool.submit(next, tables, None)
        while (table := next_table.result()) is not None:
            next_table = pool.submit(next, tables, None)
            yield table


@dataclass(frozen=True)
class Dataset:
    """The events of a log, and the catalogue updates that belong to it."""

    encoded: EncodedEvents  # in log order, including impressions
    texts: pa.Table  # the requested text columns, one row per event
    updates: Sequence[ItemUpdate] = ()
    _catalogues: dict[tuple[str, str], OfflineCatalogue] = field(default_factory=dict)  # by language and variant field

    @staticmethod
    def from_tables(
        tables: Iterable[pa.Table],
        updates: Sequence[ItemUpdate] = (),
        text_columns: Sequence[str] = TRAINING_TEXT_COLUMNS,
    ) -> Dataset:
        users = []
        events = []
        text_tables = [EVENT_SCHEMA.empty_table().select(text_columns)]
        external_ids = {}
        seen_items = IdMap()
        for table in _prefetch_tables(iter(tables)):
            encoded = encode_without_external_ids(table)
            users.append(encoded.user_ids)
            events.append(encoded.events)
            external_ids |= collect_new_external_ids(table["item_id"], encoded.events["item"], seen_items)
            text_tables.append(table.select(text_columns))
        all_events = EncodedEvents(Ragged.of(users, np.int64).values, Ragged.of(events, EVENT).values, external_ids)
        return Dataset(all_events, pa.concat_tables(text_tables), updates)

    def deduplicate_events(self) -> Dataset:
        """Drop redelivered events. Impressions are kept, because a duplicate is only detectable within its list."""
        visitor_ids, visitor_indices = find_unique_ids(self.encoded.visitor_ids)
        keep_mask = self.encoded.impression_mask
        keep_mask[group_in_time_order(visitor_indices, self.encoded.events, len(visitor_ids))[0]] = True
        return self if keep_mask.all() else self.filter_events(keep_mask)

    @property
    def times(self) -> Array:
        return self.encoded.events["time"]

    def filter_events(self, keep_mask: Array) -> Dataset:
        texts = self.texts.filter(pa.array(keep_mask)) if self.texts.num_columns else self.texts
        return replace(self, encoded=self.encoded.select_rows(keep_mask), texts=texts)

    def decode_contexts(self, row_indices: Array) -> list[dict[str, Any]]:
        if "context" not in self.texts.column_names:
            return [{}] * len(row_indices)
        column = self.texts["context"]
        return [
            fold_field_names(msgspec.json.decode(column[row_index].as_py() or "{}"))
            for row_index in row_indices.tolist()
        ]

    def collect_external_ids(self) -> dict[int, str]:
        """Return the external id of each item of the log or the catalogue, by hashed id."""
        return self.encoded.external_ids | {
            hash_item_id(update.external_id): update.external_id for update in self.updates
        }

    def build_interaction_index(self, settings: GraphSettings) -> InteractionIndex:
        return InteractionIndex(self.encoded.visitor_ids, self.encoded.events, settings)

    @cached_property
    def _impression_index(self) -> ImpressionIndex:
        impressions = self.encoded.select_rows(self.encoded.impression_mask)
        return ImpressionIndex(impressions.visitor_ids, impressions.events)

    def build_store(
        self, interactions: InteractionIndex, drift: float = 0, external_ids: Mapping[int, str] | None = None
    ) -> OfflineStore:
        key = language, variant_field = interactions.settings.language, interactions.settings.variant_field
        if key not in self._catalogues:
            self._catalogues[key] = OfflineCatalogue(self.updates, get_stemmer(language), variant_field)
        return OfflineStore(interactions, self._catalogues[key], drift, external_ids, self._impression_index)
