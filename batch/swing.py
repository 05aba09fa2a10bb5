"""Batch Swing, from a log to a Parquet file or from arrays of ids to a table."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..models.config import GraphSettings
from ..models.core.hashing import ITEM_NAMESPACE, USER_NAMESPACE
from ..models.core.hashmap import IdMap
from ..models.core.jit import Array
from ..models.core.ragged import Ragged, to_id_array
from ..models.core.records import EVENT
from ..models.errors import UserError
from ..models.graph.interaction_index import InteractionIndex
from ..streams.schema.tables import collect_new_external_ids, hash_column
from ..streams.system import write_file_atomically
from .dataset import Dataset
from .progress import show_progress
from .readers.columns import parse_id_column, parse_time_column

log = logging.getLogger(__name__)

PAIRS_SCHEMA = pa.schema([("item_id", pa.string()), ("neighbour_id", pa.string()), ("score", pa.float32())])


def iter_pair_tables(
    chunks: Iterable[tuple[Array, Ragged]],
    external_ids: Mapping[int, str],
    advance: Callable[[int], None] = lambda _: None,
) -> Iterator[pa.Table]:
    """Yield a table of (item, neighbour, score) with external ids for each of `chunks`."""
    id_map = IdMap(to_id_array(external_ids))
    external_id_array = pa.array(external_ids.values(), pa.string())
    for items, neighbours in chunks:
        id_columns = (np.repeat(items, neighbours.lengths), neighbours.values["item"])
        columns = [external_id_array.take(id_map.find_indices(hashed_ids)) for hashed_ids in id_columns]
        yield pa.table([*columns, np.ascontiguousarray(neighbours.values["score"])], schema=PAIRS_SCHEMA)
        advance(len(items))


def write_swing(tables: Iterable[pa.Table], output_path: Path, settings: GraphSettings) -> int:
    """Write every item's neighbours by descending score, and return the number of pairs."""
    with show_progress("Reading", None):
        dataset = Dataset.from_tables(tables, text_columns=())
        interactions = dataset.build_interaction_index(settings)
    log_events_outside_window(int(np.count_nonzero(dataset.times < interactions.compute_final_window_start())))
    with show_progress("Swing", len(interactions.item_ids)) as advance:
        return write_pairs(
            iter_pair_tables(interactions.iter_swing_lists(), dataset.encoded.external_ids, advance), output_path
        )


def log_events_outside_window(event_count: int) -> None:
    if event_count:
        log.info("%s events are older than --window, so similarity leaves them out", f"{event_count:,}")


def write_pairs(tables: Iterable[pa.Table], output_path: Path) -> int:
    """Write `tables` to `output_path` atomically, and return the number of pairs."""
    pair_count = 0
    with write_file_atomically(output_path) as temporary_path, pq.ParquetWriter(temporary_path, PAIRS_SCHEMA) as writer:
        for table in tables:
            writer.write_table(table)
            pair_count += len(table)
    return pair_count


def swing(users: Any, items: Any, timestamps: Any = None, **settings: Any) -> pa.Table:
    """Compute Swing over two arrays of ids. Return a table of `item_id`, `neighbour_id` (both text) and `score`.

    Without `timestamps`, the arrays are assumed to be in time order. `settings` are those of the `swing` command, such
    as `alpha2=0`; `window` is in milliseconds.
    """
    if len(users) != len(items) or (timestamps is not None and len(timestamps) != len(items)):
        raise UserError("users, items and timestamps must have the same length")
    user_texts, item_texts = (pa.chunked_array([parse_id_column(pa.array(ids))]) for ids in (users, items))
    if user_texts.null_count or item_texts.null_count:
        raise UserError("an id is missing, empty or too long")
    events = np.zeros(len(items), EVENT)
    events["item"], events["time"] = hash_column(item_texts, ITEM_NAMESPACE), np.arange(len(items))
    if timestamps is not None:
        times = parse_time_column(pa.array(timestamps), None)
        if times.null_count:
            raise UserError("a timestamp is missing, unreadable or more than a day ahead")
        events["time"] = times.to_numpy()
    interactions = InteractionIndex(hash_column(user_texts, USER_NAMESPACE), events, GraphSettings(**settings))
    return pa.concat_tables(
        iter_pair_tables(interactions.iter_swing_lists(), collect_new_external_ids(item_texts, events["item"], IdMap()))
    )
