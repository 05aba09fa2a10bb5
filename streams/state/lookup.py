"""Looks up the stored data of individual visitors and items."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...models.core.hashing import NO_ID, hash_event_type, hash_session_id, hash_user_id
from ...models.core.jit import Array
from ...models.core.ragged import to_id_array
from ...models.graph.popularity import USER_COUNT_COLUMN
from ...models.query import Query
from ...models.store.item_table import ItemTable
from ..schema.event_names import is_unknown_type
from ..schema.messages import StoredEvent, StoredItem, StoredVisitor
from .client.codec import TOMBSTONE, unpack_item_metadata, unpack_rows
from .client.redis_state import RedisState
from .histories.outbox import get_login_keys
from .histories.reader import read_query_histories
from .histories.update import read_stored_histories
from .online_store import OnlineStore

MAX_EVENT_TYPES = 1000


class EventTypeNames:
    """The set of event type names. It is stored separately, because a stored event has only a hash of its type."""

    def __init__(self, state: RedisState) -> None:
        self._state = state

    def record_names(self, names: set[str]) -> None:
        names = names - self._state.settings.type_weights.keys() - {"click"}
        key = self._state.get_key("types")
        if names and self._state.run_command("SCARD", key) < MAX_EVENT_TYPES:
            self._state.run_command("SADD", key, *list(names)[:MAX_EVENT_TYPES])

    def _read_names(self) -> list[str]:
        return [name.decode() for name in self._state.run_command("SMEMBERS", self._state.get_key("types"))]

    def read_names_by_hash(self) -> dict[int, str]:
        names = ("click", *self._state.settings.type_weights, *self._read_names())
        return {hash_event_type(name): name for name in names}

    def read_unknown_names(self) -> list[str]:
        return sorted(name for name in self._read_names() if is_unknown_type(name, self._state.settings.type_weights))


def check_visitors_erased(state: RedisState, visitor_ids: Sequence[int]) -> list[bool]:
    """Return whether each visitor has a tombstone."""
    return [history == TOMBSTONE for history in read_stored_histories(state, to_id_array(visitor_ids))]


def check_visitors_stored(state: RedisState, visitor_ids: Sequence[int]) -> list[bool]:
    """Return whether each visitor has events or a tombstone."""
    return [history is not None for history in read_stored_histories(state, to_id_array(visitor_ids))]


def check_sessions_linked(state: RedisState, session_ids: Sequence[int]) -> list[bool]:
    """Return whether each session has events that were sent with a user_id, and so belong to that user."""
    keys = (
        get_login_keys(state, state.shards.get_shard(session_id), to_id_array([session_id]))[0]
        for session_id in session_ids
    )
    return state.send_commands(
        [("HEXISTS", key, session_id.to_bytes(8)[:7]) for key, session_id in zip(keys, session_ids, strict=True)]
    )


def read_stored_visitor(state: RedisState, user: str | None, session: str | None) -> StoredVisitor | None:
    """Return the events of `user`, or of `session` whether or not it is linked to a user, newest first."""
    histories, _ = read_query_histories(state, [Query(user=hash_user_id(user), session=hash_session_id(session))], b"")
    visitor_events, linked_user_events = histories.lists()
    events = np.concatenate(
        [visitor_events, linked_user_events[linked_user_events["session"] == hash_session_id(session)]]
    )
    if not len(events):
        return None
    events = events[np.argsort(events["time"], kind="stable")[::-1]]
    type_names = EventTypeNames(state).read_names_by_hash()
    session_numbers = {NO_ID: None}
    stored_events = [
        StoredEvent(
            item_id=external_id,
            timestamp=int(event["time"]),
            type=type_names.get(int(event["type"])),
            dwell=int(event["dwell"]) or None,
            session=session_numbers.setdefault(int(event["session"]), len(session_numbers)),  # type: ignore[arg-type]
        )
        for event, external_id in zip(events, _read_external_ids(state, events["item"]), strict=True)
    ]
    return StoredVisitor(user, session, stored_events)


def _read_external_ids(state: RedisState, item_ids: Array) -> Any:
    return unpack_item_metadata(state.read_values("n:", item_ids)).external_ids


def read_stored_items(state: RedisState, item_ids: Array) -> list[StoredItem]:
    """Return the items among the hashed `item_ids` that are in the catalogue or the window."""
    store = OnlineStore(state, ItemTable(0, 0))
    metadata = store.read_metadata(item_ids)
    user_counts = unpack_rows(state.read_values("r:", item_ids)).sketches[:, USER_COUNT_COLUMN].tolist()
    return [
        StoredItem(external_id, not is_unavailable, attributes.fields, user_count)
        for external_id, is_unavailable, attributes, user_count in zip(
            metadata.external_ids or (),
            metadata.is_unavailable,
            store.read_attributes(item_ids),
            user_counts,
            strict=True,
        )
        if external_id
    ]
