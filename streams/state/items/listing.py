"""Lists the catalogue's items in the order of their hashed ids."""

from collections.abc import Iterator

import numpy as np

from ....models.catalogue.attribute_columns import ITEM_ID_COLUMN, AttributeColumn
from ....models.catalogue.conditions import Conditions
from ....models.catalogue.entry import CATALOGUE_ONLY_ID, ItemAttributes
from ....models.core.clock import get_wall_clock_ms
from ....models.core.hashing import NO_ID, hash_item_id
from ....models.core.jit import Array
from ....models.core.ragged import Ragged
from ..client.codec import unpack_ids
from ..client.redis_state import RedisState
from .catalogue_writer import unpack_attributes

PAGE_SIZE = 1000
MAX_SCANNED_PAGES = 10  # per call of `find_catalogue_items`, which bounds the cost of a selective filter


def iter_catalogue_ids(state: RedisState, previous_id: int = NO_ID, page_size: int = PAGE_SIZE) -> Iterator[Array]:
    """Yield pages of the hashed ids above `previous_id` of the items that are in the catalogue and not deleted."""
    while True:
        start = b"(" + previous_id.to_bytes(8)
        replies = state.send_commands(
            [
                ("ZRANGE", state.get_key("catalogue", shard), start, "+", "BYLEX", "LIMIT", 0, page_size)
                for shard in state.shards
            ]
        )
        item_ids = np.sort(unpack_ids(b"".join(map(b"".join, replies))))
        if not len(item_ids):
            return
        # The page ends where the first shard with a full reply does.
        previous_id = min(
            (int.from_bytes(reply[-1]) for reply in replies if len(reply) == page_size), default=int(item_ids[-1])
        )
        yield item_ids[(item_ids <= previous_id) & (item_ids != hash_item_id(CATALOGUE_ONLY_ID))]


def find_catalogue_items(
    state: RedisState, conditions: Conditions | None, previous_id: int, limit: int
) -> tuple[Array, int | None]:
    """Return up to `limit` matching ids above `previous_id`, and the last id that was tested, or None at the end."""
    matching_ids = np.zeros(0, np.int64)
    page_size = -(-(PAGE_SIZE if conditions else limit + 1) // state.shards.count)
    for page_number, item_ids in enumerate(iter_catalogue_ids(state, previous_id, page_size), 1):
        if not len(item_ids):
            continue
        matching_ids = np.append(matching_ids, _select_matches(state, conditions, item_ids) if conditions else item_ids)
        if len(matching_ids) > limit:
            return matching_ids[:limit], int(matching_ids[limit - 1])
        if page_number >= MAX_SCANNED_PAGES:
            return matching_ids, int(item_ids[-1])
    return matching_ids, None


def _select_matches(state: RedisState, conditions: Conditions, item_ids: Array) -> Array:
    entries = [ItemAttributes(unpack_attributes(stored)) for stored in state.read_values("c:", item_ids)]

    def read_column(column: AttributeColumn) -> Ragged:
        return (
            Ragged(item_ids, np.arange(len(entries) + 1))
            if column == ITEM_ID_COLUMN
            else column.extract_values(entries)
        )

    matches = conditions.bind_anchor({}).matcher.match_items(read_column, len(entries), get_wall_clock_ms())
    return item_ids[matches[:, 0]]
