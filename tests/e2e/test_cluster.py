"""Behaviour specific to Redis Cluster. The state tests and `test_mixed_faults.py` also run on a cluster."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from harness import T0
from redis.crc import key_slot
from role_system import TrafficSystem
from state_checks import assert_equals_batch, generate_random_events, read_stored_item, scan_stored_keys

from swingstream.batch.archive.archive import Archive
from swingstream.batch.archive.erasure import ErasureJob
from swingstream.batch.archive.rebuild import rebuild_redis
from swingstream.batch.backfill import backfill_events
from swingstream.models.core.hashing import hash_user_id
from swingstream.models.core.ragged import to_id_array
from swingstream.models.errors import UserError
from swingstream.streams.refresh.refresher import drain_stale_rows
from swingstream.streams.schema.tables import to_event_table, to_events
from swingstream.streams.state.client.redis_state import RedisState
from swingstream.streams.state.client.retry import UnavailableError
from swingstream.streams.state.client.shards import ShardMap
from swingstream.streams.state.client.state_config import DEFAULT_CLUSTER_SHARD_COUNT
from swingstream.streams.state.histories.writer import HistoryWriter
from swingstream.streams.state.online_store import OnlineStore
from swingstream.streams.state.recovery.checkpoint_store import CheckpointStore
from swingstream.streams.state.recovery.pairing import pair_directory
from swingstream.streams.state.recovery.startup import open_state
from swingstream.streams.state.statistics.sizes import read_state_sizes


@pytest.mark.parametrize("shard", [0, 5])
@pytest.mark.parametrize("restore_point", ["empty", "snapshot"])
def test_new_process_detects_and_rebuilds_lost_shard(new_state, cluster_url, shard, restore_point):
    state = new_state(redis=cluster_url, max_items_per_user=5, window=600_000, clock_users=5)
    archive, client = Archive(state.settings.dir), state.connection.client
    pair_directory(state)
    early_events, late_events = generate_random_events(2000, 1), generate_random_events(2000, 2, start=T0 + 400_000)
    backfill_events([to_event_table(early_events)], state, archive)
    drain_stale_rows(state)

    def list_shard_keys():
        return [key for key in scan_stored_keys(state) if key.startswith(state.get_key("", shard))]

    snapshot = {key: client.dump(key) for key in list_shard_keys()} if restore_point != "empty" else {}
    backfill_events([to_event_table(late_events)], state, archive)
    HistoryWriter(state).erase_visitors(
        archive.add_forgotten_ids(to_id_array([hash_user_id(f"u{index}") for index in range(60)]))
    )
    ErasureJob(state, archive, lambda: None).run_step()
    drain_stale_rows(state)
    client.delete(*list_shard_keys())
    for key, value in snapshot.items():
        client.restore(key, 0, value)

    state = RedisState(state.settings)
    assert CheckpointStore(state).detect_data_loss({}, archive.data_directory)
    with pytest.raises(UnavailableError):
        OnlineStore(state).sync_caches()
    rebuild_redis(state, SimpleNamespace(fetch_ingest_checkpoints=dict), archive, lambda: None, lambda: None)
    drain_stale_rows(state)
    assert not CheckpointStore(state).detect_data_loss({}, archive.data_directory)
    expected = assert_equals_batch(state, [event for table in archive.iter_events() for event in to_events(table)])
    assert read_state_sizes(state).item_count == np.count_nonzero(expected.sketches[:, 0])


def test_system_migrates_from_single_redis_to_cluster(kafka, redis_url, cluster_url, tmp_path):
    with TrafficSystem(tmp_path, kafka=kafka.address, redis=redis_url) as system:
        system.start_roles("ingest", "train").send_records("items", {"item_id": "i1", "available": False})
        system.send_events(system.generate_traffic(1000))
        system.wait_for_archive()
        system.stop_roles("ingest", "train")
        events, prefix = system.events, system.settings.prefix
    with TrafficSystem(tmp_path, kafka=kafka.address, redis=cluster_url, prefix=prefix) as system:
        system.events = events
        system.start_roles("ingest", "refresh", "score", "train")
        with system.run_under_load():
            pass
        assert not read_stored_item(system.state, "i1").available
        assert all(primary.keys(f"{prefix}:*u:*") for primary in system.state.connection.list_primaries())


def test_wrong_url_scheme_or_shard_count_is_rejected(new_state, cluster_url):
    state = new_state(redis=cluster_url)
    open_state(state)
    with pytest.raises(UserError, match="built with --shards 12, but this command has --shards 6"):
        open_state(RedisState(replace(state.settings, shards=6)))
    with pytest.raises(UserError, match=r"redis\+cluster://"):
        open_state(new_state(redis=cluster_url.replace("+cluster", "").split(",")[0]))


@pytest.mark.parametrize("primary_count", [2, 3, 4, 6, 12])
def test_shards_are_evenly_distributed_over_equal_slot_ranges(primary_count):
    shards = ShardMap("p", DEFAULT_CLUSTER_SHARD_COUNT)
    primary_indices = [key_slot(shards.get_key("", shard)) * primary_count // 16384 for shard in shards]
    assert set(np.bincount(primary_indices)) == {DEFAULT_CLUSTER_SHARD_COUNT // primary_count}
