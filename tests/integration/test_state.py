"""The Redis state, driven in this process against a real Redis."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain, permutations
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pytest
import redis
from harness import T0, wait_until
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from local_servers import RedisServer, TcpProxy
from state_checks import (
    assert_equals_batch,
    generate_random_events,
    read_external_ids,
    read_stored_item,
    run_until_crash,
    scan_stored_keys,
)

from swingstream.batch.dataset import Dataset
from swingstream.models.catalogue.entry import MAX_INDEXED_VALUES, ItemUpdate
from swingstream.models.catalogue.tokenizer import parse_search_text
from swingstream.models.core.clock import DAY_MS, HOUR_MS, MAX_TIME_MS, get_wall_clock_ms
from swingstream.models.core.hashing import hash_item_id, hash_session_id, hash_user_id, term_key
from swingstream.models.core.ragged import to_id_array
from swingstream.models.core.records import CANDIDATE
from swingstream.models.errors import UserError
from swingstream.models.executor.pipeline import Pipeline
from swingstream.models.query import Query
from swingstream.streams.checkpoints import OffsetRange
from swingstream.streams.refresh.refresher import Refresher, drain_stale_rows
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import encode_events, to_event_table
from swingstream.streams.serving.recommender import Recommender
from swingstream.streams.state.client.codec import unpack_histories
from swingstream.streams.state.client.redis_state import RedisState
from swingstream.streams.state.histories.cache import HistoryCache
from swingstream.streams.state.histories.outbox import redeliver_messages
from swingstream.streams.state.histories.update import read_stored_histories
from swingstream.streams.state.histories.writer import HistoryWriter
from swingstream.streams.state.items.catalogue_writer import update_items
from swingstream.streams.state.items.row_writer import publish_invalidations
from swingstream.streams.state.online_store import OnlineStore
from swingstream.streams.state.recovery.checkpoint_store import CheckpointStore
from swingstream.streams.state.recovery.startup import open_state
from swingstream.streams.state.stale_rows import RowLease
from swingstream.streams.state.statistics.attribution import (
    MAX_TRACKED_MODELS,
    read_click_through_counts,
    record_impressions,
)
from swingstream.streams.state.statistics.memory import read_memory_usage
from swingstream.streams.state.statistics.sizes import count_stale_rows, read_state_sizes

SMALL_LIMITS = {
    "max_items_per_user": 4,
    "max_users_per_item": 5,
    "neighbours": 3,
    "max_events_per_user": 3,
    "clock_users": 3,
    "window": 12_000,
    "memory": 20_000,
}


@pytest.fixture(params=["one redis", "cluster"])
def new_state(request, new_state):
    """Run every test against a single Redis server and against a Redis Cluster."""
    return partial(new_state, redis=request.getfixturevalue("cluster_url")) if request.param == "cluster" else new_state


def read_key_contents(state, key):
    client = state.connection.client
    readers = {
        b"hash": lambda: chain.from_iterable(client.hgetall(key).items()),
        b"zset": lambda: client.zrange(key, 0, -1),
        b"list": lambda: client.lrange(key, 0, -1),
        b"string": lambda: [client.get(key)],
    }
    return b"".join(readers.get(client.type(key), list)())


def expire_leases(state):
    for key in (state.get_key("leased", shard) for shard in state.shards):
        for item in state.run_command("ZRANGE", key, 0, -1):
            state.run_command("ZADD", key, 0, item)


@hypothesis_settings(
    max_examples=50, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    seed=st.integers(0, 10**6),
    steps=st.lists(
        st.sampled_from(
            ["add", "add", "add", "repeat", "lease", "resume", "crash", "refresh", "expire", "kill", "deliver", "late"]
        ),
        min_size=10,
        max_size=40,
    ),
)
def test_stream_equals_batch_under_crashes_and_redelivery(new_state, seed, steps):
    state, rng = new_state(**SMALL_LIMITS), random.Random(seed)
    writer, events = HistoryWriter(state), generate_random_events(120, seed, users=9, items=9, span=30)
    for event in rng.sample(events, 25):
        event.type = rng.choice(["dislike", "remove_from_cart"])
    for event in rng.sample(events, 40):
        event.type = "purchase"
    sent_events, stalled_leases, stalled_refresher, refresher = [], [], Refresher(state), Refresher(state)
    delayed_commands = []
    for step in steps:
        if step == "add":
            writer.add_events(
                encode_events(event_batch := events[len(sent_events) : len(sent_events) + rng.randint(1, 9)])
            )
            sent_events += event_batch
        elif step == "kill":  # a process crashes, and Kafka redelivers its events
            event_batch = encode_events(events[len(sent_events) : len(sent_events) + 9])
            action = rng.choice(
                [
                    partial(writer.add_events, event_batch),
                    writer.expire_events,
                    partial(refresher.refresh_batch, "later"),
                ]
            )
            delayed_commands.append(run_until_crash(state, rng.randrange(7), action))
            expire_leases(state)
            writer.add_events(event_batch)
            sent_events += events[len(sent_events) : len(sent_events) + 9]
        elif step == "late" and delayed_commands:  # the process was only paused, so its commands arrive late
            state.send_commands(
                [command for command in delayed_commands.pop(0) if getattr(command, "name", "") != "lease_rows"]
            )
        elif step == "deliver":
            redeliver_messages(state, min_age_ms=0)
        elif step == "repeat":
            writer.add_events(encode_events(rng.sample(sent_events, min(len(sent_events), 5))))
        elif step == "lease":  # a refresher reads, then stalls
            lease = RowLease(state, rng.choice(["urgent", "later"]), 0, limit=4)
            stalled_leases.append((lease, stalled_refresher.compute_rows(lease, lambda: None)))
            expire_leases(state)
        elif step in ("resume", "crash") and stalled_leases:
            lease, rows = stalled_leases.pop(rng.randrange(len(stalled_leases)))
            if step == "resume":
                lease.commit_rows(rows)
        elif step == "refresh":
            refresher.refresh_batch("later", max_row_count=5)
        elif step == "expire":
            writer.expire_events()
    while writer.expire_events() + redeliver_messages(state, min_age_ms=0) + refresher.refresh_batch("later"):
        pass
    for lease, rows in stalled_leases:
        assert lease.commit_rows(rows) == 0
    assert count_stale_rows(state) == 0
    assert_equals_batch(state, sent_events)
    assert_equals_batch(state, [event for event in sent_events if event.type in ("click", "cart", "purchase")])
    # The stored histories equal those of the complete log, in any order of delivery.
    interactions = Dataset.from_tables([to_event_table(sent_events)]).build_interaction_index(state.settings)
    visitor_ids = np.unique(encode_events(sent_events).visitor_ids)
    expected = interactions.stored_histories.get_histories(
        visitor_ids, MAX_TIME_MS, interactions.compute_final_window_start()
    )
    assert unpack_histories(read_stored_histories(state, visitor_ids)).values.tolist() == expected.values.tolist()
    assert not scan_stored_keys(state, "[qo]:*")
    state.reset_state()


@pytest.mark.parametrize("log_state", ["complete", "overflowed", "last read entry lost"])
def test_history_cache_never_misses_invalidation(new_state, log_state):
    state, user_ids = new_state(), to_id_array([hash_user_id("ann")])
    writer, history_cache, log_key = (
        HistoryWriter(state),
        HistoryCache(state, 10_000),
        state.get_key("history_changes", int(state.shards.get_shard(user_ids[0]))),
    )
    writer.add_events(encode_events([Event("a", T0, "ann")]))
    history_cache.apply_invalidations()
    assert len(history_cache.read_histories(user_ids, lambda: None).values) == 1
    last_read_id = state.connection.client.xrange(log_key)[-1][0]
    writer.add_events(encode_events([Event("b", T0, "ann")]))
    for index in range(700 if log_state == "overflowed" else 2):
        writer.add_events(encode_events([Event("a", T0 + index, "ann", type="dislike")]))
    if log_state == "last read entry lost":
        state.connection.client.xdel(log_key, last_read_id)
    history_cache.apply_invalidations()
    assert len(history_cache.read_histories(user_ids, lambda: None).values) == 2


def test_concurrent_writers_on_same_users_lose_no_events(new_state):
    state, events = new_state(max_items_per_user=20), generate_random_events(6000, users=12)

    def write_events(writer_events):
        for start in range(0, len(writer_events), 50):
            HistoryWriter(state).add_events(encode_events(writer_events[start : start + 50]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_events, [events[index::4] for index in range(4)]))
    drain_stale_rows(state)
    assert_equals_batch(state, events)


def test_expiry_leaves_no_orphaned_keys(new_state):
    late_events = [Event("new", T0 + 10**9, f"late{index}", f"visit{index}") for index in range(3)]
    used_state, fresh_state = new_state(**SMALL_LIMITS), new_state(**SMALL_LIMITS)
    for state, batches in (
        (used_state, [generate_random_events(500, span=10), late_events]),
        (fresh_state, [late_events]),
    ):
        for events in batches:
            HistoryWriter(state).add_events(encode_events(events))
            drain_stale_rows(state)
    # A key that ends in an id belongs to a visitor, an item or a group of them.
    keys = [{key.partition(b":")[2] for key in scan_stored_keys(state, "?:*")} for state in (used_state, fresh_state)]
    assert (
        keys[0] == keys[1]
        and read_external_ids(used_state) == ["new"]
        and read_state_sizes(used_state) == read_state_sizes(fresh_state) == (3, 1, 0, 0, 0)
    )
    assert all(len(read_key_contents(used_state, key)) <= 8 for key in scan_stored_keys(used_state, "busy*"))


def test_bot_history_and_hot_item_stay_bounded(new_state):
    state = new_state()
    events = [Event(f"i{index % 5000}", T0 + index // 50_000, "bot") for index in range(100_000)]
    events += [Event(item, T0 + index, f"u{index}") for index in range(3000) for item in ("hit", f"i{index % 7}")]
    HistoryWriter(state).add_events(encode_events(events))
    drain_stale_rows(state)
    assert_equals_batch(state, events)
    assert len(state.read_values("u:", to_id_array([hash_user_id("bot")]))[0]) <= 12 * 500


def test_erased_user_and_sessions_stay_erased_after_redelivery(new_state):
    state, other_events = new_state(), generate_random_events(400, users=20)
    erased_events = [
        Event("i1", T0, None, "before-login"),
        Event("i2", T0 + 1, "gone", "before-login"),
        Event("i3", T0 + 2, "gone"),
    ]
    later_events = [Event("i1", T0 + 3, None, "next-visit"), Event("i2", T0 + 4, "gone", "next-visit")]
    writer = HistoryWriter(state)
    writer.add_events(encode_events(other_events + erased_events))
    drain_stale_rows(state)
    writer.erase_visitors(to_id_array([hash_user_id("gone")]))
    writer.add_events(encode_events(erased_events + later_events))
    drain_stale_rows(state)
    assert_equals_batch(state, other_events)
    queries = [
        Query(user=hash_user_id("gone")),
        Query(session=hash_session_id("before-login")),
        Query(session=hash_session_id("next-visit")),
    ]
    assert not len(OnlineStore(state).read_histories(queries).values)
    erased_ids = [key.to_bytes(8) for query in queries for key in (query.user, query.session) if key]
    for key in scan_stored_keys(state):
        assert not any(visitor in read_key_contents(state, key) for visitor in erased_ids), key


def test_repeated_click_counts_but_redelivered_click_does_not(new_state):
    state = new_state()
    for events in (
        [Event("a", T0, "u")],
        [Event("a", T0, "u", dwell=4)],
        [Event("a", T0 + 1, "u"), Event("a", T0, "u")],
    ):
        HistoryWriter(state).add_events(encode_events(events))
    history = OnlineStore(state).read_histories([Query(user=hash_user_id("u"))]).values
    assert history[["time", "dwell"]].tolist() == [(T0, 4), (T0 + 1, 0)]


def test_role_with_mismatched_state_config_is_rejected(new_state):
    state = new_state()
    open_state(state)
    mismatched_state = RedisState(replace(state.settings, window=3_600_000))
    for action in (
        lambda: open_state(mismatched_state),
        lambda: HistoryWriter(mismatched_state).add_events(encode_events([Event("a", T0, "u")])),
        lambda: OnlineStore(mismatched_state).sync_caches(),
    ):
        with pytest.raises(UserError, match=r"built with --window 2592000s, but this command has --window 3600s"):
            action()
    mismatched_state.reset_state()
    open_state(mismatched_state)


def test_offset_gap_is_detected_as_data_loss(new_state):
    state = new_state()
    for offset_range in (OffsetRange(0, 5), OffsetRange(3, 9)):
        HistoryWriter(state).add_events(encode_events([]), {"events:a:0": offset_range})
    assert not CheckpointStore(state).find_lost_streams({"events:a:0": 9})
    HistoryWriter(state).add_events(encode_events([]), {"events:a:0": OffsetRange(12, 15)})
    assert CheckpointStore(state).find_lost_streams({"events:a:1": 1}).keys() == {
        "events:a:0",
        "events:a:1",
        "catalogue",
    }


@pytest.mark.parametrize(
    "graph_settings",
    [{}, {"window": 6 * 3_600_000, "clock_users": 20, "max_users_per_item": 6, "max_items_per_user": 5}],
)
def test_online_features_equal_offline_features(new_state, shop, shop_dataset, trained, graph_settings, monkeypatch):
    monkeypatch.setattr("swingstream.streams.state.online_store.INDEX_REFRESH_SECONDS", 0)
    state, sent_count = new_state(**graph_settings), 0
    update_items(state, shop_dataset.updates)
    offline = shop_dataset.build_store(shop_dataset.build_interaction_index(state.settings))
    pipelines = [Pipeline(store, state.settings) for store in (OnlineStore(state), offline)]
    for stop in (3000, 3040, 6000):
        now = shop.events[stop].timestamp // 10_000 * 10_000
        stop_index = sum(event.timestamp < now for event in shop.events)
        HistoryWriter(state).add_events(encode_events(shop.events[sent_count:stop_index]))
        drain_stale_rows(state)
        offline.advance_to(now)
        sent_count, queries = (
            stop_index,
            [Query(time=now - 1), Query(time=now - 1, search=parse_search_text("elm tent"))],
        )
        for event in shop.events[stop_index - 200 : stop_index + 20 : 4]:
            queries.append(
                Query(
                    user=hash_user_id(event.user_id),
                    session=hash_session_id(event.session_id),
                    time=now,
                    allow_seen=True,
                )
            )
            queries.append(Query(session=hash_session_id(event.session_id), time=now))
        live, logged = (pipeline.prepare_batch(queries, trained.ranker) for pipeline in pipelines)
        np.testing.assert_equal(*((prepared.shortlist.items, prepared.shortlist.ranks) for prepared in (live, logged)))
        np.testing.assert_equal((live.behaviours, live.candidates), (logged.behaviours, logged.candidates))
        assert np.count_nonzero(live.candidates.dense.std(axis=(0, 1))) > 35


def test_erasure_does_not_move_watermark_back(new_state):
    state = new_state(**SMALL_LIMITS)
    HistoryWriter(state).add_events(encode_events([Event("a", T0 + index, f"u{index}") for index in range(3)]))
    HistoryWriter(state).erase_visitors(to_id_array([hash_user_id("u0")]))
    assert state.read_window_start() == T0 - SMALL_LIMITS["window"]


def test_future_timestamps_expire_no_visitors(new_state):
    state, now = new_state(window=HOUR_MS), get_wall_clock_ms()
    valid_events = generate_random_events(2000, users=700, span=600, start=now - 700_000)
    future_events = [Event("i1", now + 23 * HOUR_MS, None, f"fast{index}") for index in range(600)]
    for events in (valid_events[:1000], future_events, valid_events[1000:]):
        HistoryWriter(state).add_events(encode_events(events))
        drain_stale_rows(state)
    assert_equals_batch(state, valid_events + future_events)
    assert_equals_batch(state, valid_events + future_events, since=0)
    store = OnlineStore(state)
    HistoryWriter(state).add_events(encode_events(future_events))
    store.sync_caches()
    assert now - 700_000 <= store.traffic_time <= now - 100_000


def test_large_item_has_bounded_indexes_and_incremental_updates(new_state):
    state = new_state()
    for number in range(6):
        lists = {f"list {number}-{index}": list(range(10_000)) for index in range(16)}
        update_items(state, [ItemUpdate("a", [number], lists | {"colour": "red", "price": 1})])

    def count_index_writes():
        stats = [primary.info("commandstats") for primary in state.connection.list_primaries()]
        return sum(
            command_stats.get(f"cmdstat_{name}", {"calls": 0})["calls"]
            for command_stats in stats
            for name in ("zadd", "zrem")
        )

    initial_count = count_index_writes()
    update_items(state, [ItemUpdate("a", [9], {"price": 2})])
    assert count_index_writes() - initial_count == 3  # the old and new price, and the catalogue's ids
    assert len(scan_stored_keys(state, "t:*")) <= MAX_INDEXED_VALUES + 1 + 6 * 16 + 1  # and one for each rare name
    assert OnlineStore(state).popular([term_key("colour", "red")], 5)[0].tolist() == [hash_item_id("a")]


def test_oversized_item_drops_oldest_attributes(new_state):
    state = new_state()
    updates = [ItemUpdate("a", [index + 1], {f"text {index}": "x" * 990_000}) for index in range(10)]
    update_items(state, [ItemUpdate("a", [0], {"available": False}), *updates])
    assert list(read_stored_item(state, "a").attributes) == ["available", *(f"text {index}" for index in range(2, 10))]


def test_click_through_is_tracked_for_latest_models_only(new_state):
    state = new_state()
    for number in range(MAX_TRACKED_MODELS + 5):
        time.sleep(0.002)
        for model in (f"dmr-{number}", "recall"):
            record_impressions(
                state,
                {(model, None, None): [(f"{model} {number}", np.zeros(1, CANDIDATE))]},
                ["swing"],
            )
    assert {row["model"] for row in read_click_through_counts(state)} == {
        "recall",
        *(f"dmr-{index}" for index in range(6, 25)),
    }


def test_writer_reconnects_when_primary_becomes_replica(new_state, tmp_path):
    with (
        RedisServer(tmp_path / "a") as old_primary,
        RedisServer(tmp_path / "b") as new_primary,
        TcpProxy(old_primary.port) as proxy,
    ):
        state = new_state(redis=f"redis://127.0.0.1:{proxy.port}")
        HistoryWriter(state).add_events(encode_events([Event("a", T0, "u")]))
        redis.Redis(port=old_primary.port).replicaof("127.0.0.1", new_primary.port)
        proxy.target = new_primary.port  # like a DNS change, this does not affect open connections
        writer_thread = Thread(
            target=HistoryWriter(state).add_events, args=(encode_events([Event("b", T0, "v")]),), daemon=True
        )
        writer_thread.start()
        wait_until(
            lambda: redis.Redis(port=new_primary.port).exists(state.get_key("u:") + hash_user_id("v").to_bytes(8)), 20
        )


def test_type_weight_signs_are_part_of_state_config(new_state):
    state = new_state(type_weight={"Skip": -2})
    open_state(state)
    open_state(RedisState(replace(state.settings, type_weight={"skip": -1, "cart": 9})))
    with pytest.raises(UserError, match="with --type-weight skip=-1, but this command has --type-weight skip=1"):
        open_state(RedisState(replace(state.settings, type_weight={})))


def test_hot_item_users_stay_exact_through_splits_moves_and_expiry(new_state, monkeypatch):
    monkeypatch.setattr("swingstream.streams.state.items.item_users.USER_UPDATES_PER_READ", 300)
    state, sent_events = new_state(window=1000 * 1000, clock_users=5, max_users_per_item=300), []
    for round_index in range(6):
        sent_events += generate_random_events(
            3000, round_index, users=4000, items=3, span=900, start=T0 + 300_000 * round_index
        )
        for start in range(len(sent_events) - 3000, len(sent_events), 500):
            HistoryWriter(state).add_events(encode_events(sent_events[start : start + 500]))
        drain_stale_rows(state)
        assert assert_equals_batch(state, sent_events).sketches[:, 0].max() > 600


def test_deleted_item_keeps_only_tombstone_in_any_update_order(new_state):
    updates = [
        ItemUpdate("a", [1], {"title": "Old Tent", "price": 5}),
        ItemUpdate("a", [2], {"deleted": True}),
        ItemUpdate("a", [3], {"deleted": False, "colour": "red"}),
    ]
    for order in permutations(updates):
        state = new_state()
        for update in order:
            update_items(state, [update])
        assert read_stored_item(state, "a").attributes == {"deleted": False, "colour": "red"}
    update_items(state, [ItemUpdate("a", [4], {"deleted": True})])
    assert sorted(key.partition(b"}")[2][:2] for key in scan_stored_keys(state, "?:*")) == [b"c:", b"n:"]
    assert not scan_stored_keys(state, "added") and not read_stored_item(state, "a").available


def test_idle_recommender_keeps_cache_through_many_invalidations(new_state, monkeypatch):
    state = new_state()
    update_items(state, [ItemUpdate("kept", [1], {})])
    recommender, health = Recommender(state), SimpleNamespace(details={}, faults={})
    recommender.report_health(health)
    recommender.store.load_item_metadata(to_id_array([hash_item_id("kept")]))
    for index in range(5000):
        publish_invalidations(state, to_id_array([index + 1]), to_id_array(()))
        if index % 2000 == 0:
            recommender.report_health(health)
    recommender.store.sync_caches()
    assert recommender.store.item_table.get_external_ids(to_id_array([hash_item_id("kept")])) == ["kept"]


def test_memory_forecast_covers_full_window(new_state):
    state = new_state(clock_users=10)
    assert read_memory_usage(state).needed is None
    HistoryWriter(state).add_events(encode_events(generate_random_events(30_000, users=5000, span=3 * DAY_MS // 1000)))
    primaries = state.connection.list_primaries()
    memory = read_memory_usage(state)
    assert 40 * 270_000 * 0.95 < memory.needed - memory.used < 120 * 270_000 * 1.05 and memory.days_left is None
    try:
        for primary in primaries:
            primary.config_set("maxmemory", int(primary.info("memory")["used_memory"] * (1 + 3e6 / memory.used)))
        assert 2 < read_memory_usage(state).days_left < 9
    finally:
        for primary in primaries:
            primary.config_set("maxmemory", 0)
