"""Migrates a state of an earlier format. Every step is idempotent, so the next process resumes an interrupted one."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress

from redis.exceptions import LockError

from ....models.catalogue.entry import to_updates
from ..client.codec import unpack_ids, unpack_item_metadata
from ..client.redis_state import RedisState
from ..client.state_config import STATE_FORMAT
from ..items.catalogue_writer import unpack_attributes, update_items
from .format_1 import PAGE_SIZE, get_unsharded_key, migrate_format_1

log = logging.getLogger(__name__)

LOCK_TIMEOUT_SECONDS = 20


def upgrade_state(state: RedisState) -> None:
    """Return once the state has the current format. The state's settings must equal this process's."""
    config_key, source_format_key = (get_unsharded_key(state, name) for name in ("shape", "upgrade"))
    stored_format = json.loads(state.run_command("GET", config_key) or state.state_config_json)["format"]
    if stored_format < STATE_FORMAT:
        state.run_command("SETNX", source_format_key, stored_format)
        state.run_command("SET", config_key, state.state_config_json)
    while state.run_command("EXISTS", source_format_key):
        lock_key = get_unsharded_key(state, "{upgrader}")
        lock = state.connection.client.lock(lock_key, timeout=LOCK_TIMEOUT_SECONDS, blocking_timeout=1)
        with suppress(LockError), lock:
            if source_format := state.run_command("GET", source_format_key):
                log.info("upgrading the state in Redis from format %s", source_format.decode())
                for shard in state.shards:  # this stops the roles of earlier releases
                    state.run_command("SET", state.get_key("shape", shard), state.state_config_json)
                for step in (migrate_format_1, _reindex_catalogue)[int(source_format) - 1 :]:
                    for _ in step(state):
                        lock.reacquire()
                state.run_command("UNLINK", source_format_key)
                log.info("the state is upgraded")


def _reindex_catalogue(state: RedisState) -> Iterator[None]:
    """Derive every item's metadata and index entries again from its attributes, which format 3 stores unchanged."""
    prefixes = {state.get_key("c:", shard) for shard in state.shards}
    for primary in state.connection.list_primaries():
        cursor = None
        while cursor != 0:
            cursor, keys = primary.scan(cursor or 0, get_unsharded_key(state, "{*}c:????????"), 2 * PAGE_SIZE)
            item_ids = unpack_ids(b"".join(key[-8:] for key in keys if key[:-8] in prefixes))
            external_ids = unpack_item_metadata(state.read_values("n:", item_ids)).external_ids or ()
            updates = [
                update
                for external_id, stored in zip(external_ids, state.read_values("c:", item_ids), strict=True)
                for update in (to_updates(external_id, unpack_attributes(stored)) if external_id else ())
            ]
            update_items(state, updates, should_reindex=True)
            yield
