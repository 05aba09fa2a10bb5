"""Reads the item indexes in Redis. Each shard indexes its own items, so a lookup queries every shard."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ....models.catalogue.content import CONTENT_TERM
from ....models.catalogue.entry import RangeKind
from ....models.core.clock import get_wall_clock_ms
from ....models.core.jit import Array
from ....models.core.ragged import Ragged, to_id_array
from ....models.graph.popularity import INDEXED_RANKS, MAX_CLOCK_SKEW_MS, POOL_SIZE_PER_RANK, SKETCH_RANKS
from ....models.store.catalogue_index import NEW_ITEM, RANGE, CatalogueIndex
from ..client.codec import encode_id_keys, unpack_lists
from ..client.redis_state import RedisState
from ..client.scripts import ScriptCall
from .catalogue_writer import ALIAS_ATTRIBUTE_ID, hash_attribute

PAGE_SIZE = 2000  # Redis is single-threaded, so a full index is read in pages
_POPULARITY_ENTRY = np.dtype([("rank", "u1"), ("item", ">i8")])
_TIME_ENTRY = np.dtype([("rank", ">f8"), ("item", ">i8")])


class OnlineCatalogue(CatalogueIndex):
    """The catalogue index that serving uses."""

    def __init__(self, state: RedisState) -> None:
        self._state, self._shards = state, state.shards
        self.stem, self.variant_field = state.stem, state.settings.variant_field

    def read_content(self, item_ids: Array) -> Ragged:
        return unpack_lists([value or b"" for value in self._state.read_values("v:", item_ids)], CONTENT_TERM)

    def count_term_items(self, terms: Array) -> Array:
        scripts = [
            ScriptCall("count_terms", shard, self._shards.get_keys("t:", shard, terms)) for shard in self._shards
        ]
        return np.array(self._state.send_commands(scripts), np.int64).sum(axis=0)

    def read_posting_lists(self, terms: Array) -> list[Array]:
        """Return each term's posting list. Short lists are read in page-sized batches, and long ones are scanned."""
        counts, lists = self.count_term_items(terms), [to_id_array(())] * len(terms)
        short_indices = np.flatnonzero((counts > 0) & (counts <= PAGE_SIZE))
        pages = counts[short_indices].cumsum() // PAGE_SIZE
        for page in np.unique(pages):
            indices = short_indices[pages == page]
            for index, item_ids in zip(indices.tolist(), self.popular(terms[indices], 2 * PAGE_SIZE), strict=True):
                lists[index] = item_ids
        for index in np.flatnonzero(counts > PAGE_SIZE).tolist():
            lists[index] = self._scan_posting_list(int(terms[index]))
        return lists

    def _scan_posting_list(self, term: int) -> Array:
        entries = np.frombuffer(self._scan_all_shards(b"t:" + term.to_bytes(8), "ZSCAN"), _POPULARITY_ENTRY)
        return np.unique(entries["item"].astype(np.int64))

    def read_ranges(self, kind: RangeKind, name: str) -> Array:
        return np.frombuffer(self._scan_all_shards(b"a:" + hash_attribute(name, kind).to_bytes(8), "HSCAN"), RANGE)

    def _scan_all_shards(self, key_name: bytes, command: str) -> bytes:
        return b"".join(scan_key(self._state, shard, key_name, command) for shard in self._shards)

    def has_attribute(self, name: str, kind: RangeKind | None = None) -> bool:
        return self._has_attribute_id(hash_attribute(name, kind))

    def has_aliases(self) -> bool:
        return self._has_attribute_id(ALIAS_ATTRIBUTE_ID)

    def _has_attribute_id(self, attribute_id: int) -> bool:
        return bool(self._state.run_command("SISMEMBER", self._state.get_key("attributes"), attribute_id.to_bytes(8)))

    def read_title_words(self, prefix: str, limit: int) -> list[str]:
        bounds = b"[" + prefix.encode(), b"(" + prefix.encode() + b"\xff"
        replies = self._state.send_commands(
            [
                ("ZRANGE", self._state.get_key("words", shard), *bounds, "BYLEX", "LIMIT", 0, limit)
                for shard in self._shards
            ]
        )
        return sorted({word.decode() for reply in replies for word in reply})[:limit]

    def popular(self, terms: Array, limit: int) -> list[Array]:
        shard_limit = self._shards.compute_shard_limit(limit)
        scripts = [
            ScriptCall("read_popular", shard, self._shards.get_keys("t:", shard, terms), [shard_limit])
            for shard in self._shards
        ]
        return [
            entries["item"].astype(np.int64)
            for entries in _merge_top_items(self._state.send_commands(scripts), _POPULARITY_ENTRY, limit)
        ]

    def get_trending_candidates(self, before: int) -> Array:
        names = [f"busy{rank + 1}" for rank in range(len(INDEXED_RANKS))]
        # An item whose latest event is dated after `before` may still have earlier users.
        lists = self._read_latest_items(names, before, POOL_SIZE_PER_RANK) + self._read_latest_items(
            names[:1], "+inf", POOL_SIZE_PER_RANK
        )
        return np.concatenate([ranked["item"] for ranked in lists]).astype(np.int64)

    def read_recently_busy_items(self, since: int) -> Array:
        """Return some of the items that have had at least 16 users since the time `since`."""
        names = [f"busy{index + 1}" for index in np.flatnonzero(SKETCH_RANKS[INDEXED_RANKS] >= 16)]
        lists = self._read_latest_items(names, get_wall_clock_ms() + MAX_CLOCK_SKEW_MS, POOL_SIZE_PER_RANK)
        return np.unique(
            np.concatenate([entries["item"][entries["rank"] >= since] for entries in lists]).astype(np.int64)
        )

    def read_newest_items(self, limit: int) -> Array:
        (entries,) = self._read_latest_items(["added"], get_wall_clock_ms() + MAX_CLOCK_SKEW_MS, limit)
        new_items = np.zeros(len(entries), NEW_ITEM)
        new_items["item"], new_items["added"] = entries["item"], entries["rank"]
        shard_groups = self._shards.group_by_shard(new_items["item"])
        commands = [
            ("HMGET", self._state.get_key("explored", shard), *encode_id_keys(new_items["item"][indices]))
            for shard, indices in shard_groups
        ]
        for (_, indices), counts in zip(shard_groups, self._state.send_commands(commands), strict=True):
            new_items["explored"][indices] = [int(count or 0) for count in counts]
        return new_items

    def _read_latest_items(self, key_names: Sequence[str], max_time: int | str, limit: int) -> list[Array]:
        """Return, for each sorted set in `key_names`, the `limit` items with the latest times up to `max_time`."""
        args = max_time, self._shards.compute_shard_limit(limit)
        scripts = [
            ScriptCall("read_latest", shard, [self._state.get_key(key_name, shard) for key_name in key_names], args)
            for shard in self._shards
        ]
        return _merge_top_items(self._state.send_commands(scripts), _TIME_ENTRY, limit)


def _merge_top_items(replies: Sequence[Sequence[bytes]], dtype: np.dtype, limit: int) -> list[Array]:
    """Merge the shards' parts of each list in Redis's descending order, and keep the first `limit` entries."""
    lists = (np.frombuffer(b"".join(parts), dtype) for parts in zip(*replies, strict=True))
    return [
        entries if len(replies) == 1 else entries[np.lexsort((entries["item"], entries["rank"]))[::-1][:limit]]
        for entries in lists
    ]


def scan_key(state: RedisState, shard: int, key_name: bytes, command: str) -> bytes:
    """Return the concatenated members of a sorted set (ZSCAN) or values of a hash (HSCAN). Duplicates may occur."""
    cursor, pages = None, []
    while cursor != b"0":
        script = ScriptCall(
            "read_index", shard, [state.get_key("", shard) + key_name], (command, cursor or 0, PAGE_SIZE)
        )
        cursor, page = state.send_commands([script])[0]
        pages.append(page)
    return b"".join(pages)


def record_explored_items(state: RedisState, item_ids: Array) -> None:
    """Increment each item's count of results in which `explore` has placed it."""
    counts = Counter(item_ids.tolist()).items()
    state.send_commands(
        [
            ("HINCRBY", state.get_key("explored", state.shards.get_shard(item_id)), item_id.to_bytes(8), count)
            for item_id, count in counts
        ]
    )
