"""The request's `pin`: inserts items at fixed positions. Pinned items must still pass the filters."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.hashing import hash_item_id
from ..core.ids import parse_external_id
from ..core.jit import Array
from ..core.ragged import Ragged, to_id_array
from ..core.records import CANDIDATE
from ..errors import UserError
from ..pipeline.batch import Batch, Offers, Recalled
from ..pipeline.options import get_rule_time
from ..pipeline.stage import Channel, Reranker, Stage
from ..query import Option, Query
from ..store.base import FeatureStore
from .period import Period

MAX_PINS = 100


class Pin(NamedTuple):
    """An item and its result position, from 0, during `period`."""

    position: int
    item_id: int
    external_id: str
    period: Period


def _parse_pin(rule: Mapping[str, Any]) -> Pin:
    period, position = Period.from_rule(rule, "pin", "item_id", "position"), rule.get("position", 0)
    external_id = parse_external_id(rule["item_id"], "pin") if type(rule.get("item_id")) in (str, int, float) else None
    if external_id is None:
        raise UserError("pin: item_id is missing")
    if type(position) is not int or position < 0:
        raise UserError("pin: position must be a non-negative integer")
    return Pin(position, hash_item_id(external_id), external_id, period)


def _sort_pins(pins: Iterable[Pin]) -> list[Pin]:
    return sorted(pins, key=lambda pin: pin.position)


PIN = Option(
    "pin",
    list[dict[str, Any]],
    "Each has item_id, position, and perhaps from and until.",
    lambda rules: _sort_pins(map(_parse_pin, rules)),
    MAX_PINS,
    combine=lambda earlier, later: _sort_pins(earlier + later),
)


def get_pinned_positions(query: Query) -> dict[int, int]:
    """Return the position of each active pin by item id, in ascending order of position."""
    now = get_rule_time(query)
    positions: dict[int, int] = {}
    candidate_ids = set(query.candidates)
    for position, item_id, _, period in query.options.get(PIN, ()):
        if position < query.n and period.contains_time(now) and (not query.only_candidates or item_id in candidate_ids):
            positions.setdefault(item_id, position)
    return positions


def _collect_pinned_positions(batch: Batch) -> list[dict[int, int]]:
    """Return `get_pinned_positions` for each query. Call it through `batch.shared`."""
    return [get_pinned_positions(query) if PIN in query.options else {} for query in batch.queries]


class PinChannel(Channel):
    """Recalls the pinned items. Like the caller's candidates, they need no query word or order with an anchor."""

    name = "pin"
    option = PIN
    tasks = Stage.tasks
    weight = 100.0  # so that the variant filter keeps the pinned variant
    min_weight = None
    from_caller = True

    def recall(self, batch: Batch) -> Offers:
        pins = batch.shared(_collect_pinned_positions)
        pinned_ids = Ragged.from_ids(pins)
        item_indices = batch.store.load_item_metadata(pinned_ids.values)
        return Offers(pinned_ids.filter_values(batch.store.item_table.is_known[item_indices]))

    def warnings(self, store: FeatureStore, query: Query) -> list[str]:
        pins = PIN.of(query)
        item_indices = store.load_item_metadata(to_id_array(pin.item_id for pin in pins))
        known_flags = store.item_table.is_known[item_indices].tolist()
        return [
            f"pin: there is no item {pin.external_id!r}"
            for pin, is_known in zip(pins, known_flags, strict=True)
            if not is_known
        ]


class PinReranker(Reranker):
    """Moves the pinned items that passed the filters to their positions."""

    name = "pin"
    option = PIN
    needs_whole_list = False

    def rerank(self, batch: Batch, recalled: Recalled, lists: list[Array]) -> None:
        passing_pins = recalled.candidates.filter_values(
            recalled.passed & (recalled.ranks[:, recalled.channel_number(self.name)] > 0)
        )
        for query_index, (pinned_candidates, positions) in enumerate(
            zip(passing_pins.lists(), batch.shared(_collect_pinned_positions), strict=True)
        ):
            if len(pinned_candidates):
                lists[query_index] = _insert_pins(
                    pinned_candidates, lists[query_index], positions, batch.queries[query_index].n
                )


def _insert_pins(pinned_candidates: Array, ranking: Array, positions: Mapping[int, int], result_length: int) -> Array:
    """Insert `pinned_candidates` into `ranking` at `positions`.

    Of two pins with the same position, the later comes second. Each takes the score of the item that it precedes.
    """
    item_ids = ranking["item"][: result_length + len(pinned_candidates)].tolist()
    pinned_indices = {
        item_id: len(item_ids) + index for index, item_id in enumerate(pinned_candidates["item"].tolist())
    }
    order = [index for index, item_id in enumerate(item_ids) if item_id not in pinned_indices]
    scores = ranking["score"][order].tolist() or [0.0]
    candidates = np.frombuffer(
        bytearray().join([ranking[: len(item_ids)].tobytes(), pinned_candidates.tobytes()]), CANDIDATE
    )
    position = -1
    for inserted_count, item_id in enumerate(pinned_id for pinned_id in positions if pinned_id in pinned_indices):
        position = max(positions[item_id], position + 1)
        order.insert(position, pinned_indices[item_id])
        candidates["score"][pinned_indices[item_id]] = scores[min(position - inserted_count, len(scores) - 1)]
    return candidates.take(order)
