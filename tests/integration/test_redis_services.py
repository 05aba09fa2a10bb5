"""Redis as managed services run it: TLS, URL options, ACLs, request limits and slot migration."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import redis
from harness import ROOT, T0, wait_until
from live_site import InProcessSite
from local_servers import RedisCluster, RedisServer
from redis.crc import key_slot
from secure_services import build_redis_tls_options, create_certificates, get_denied_commands, read_redis_acl
from state_checks import assert_equals_batch, generate_random_events, read_stored_item

from swingstream.app.local.downloads import find_redis_server
from swingstream.app.local.processes import ChildProcess, find_free_port, is_listening
from swingstream.models.core.hashing import hash_item_id, hash_session_id
from swingstream.models.core.ragged import to_id_array
from swingstream.models.query import Query
from swingstream.streams.refresh.refresher import drain_stale_rows
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import encode_events
from swingstream.streams.state.client import redis_state
from swingstream.streams.state.client.cluster_client import SlotMigratingError
from swingstream.streams.state.client.connection import RedisConnection
from swingstream.streams.state.client.retry import call_with_retry
from swingstream.streams.state.client.splitting import MAX_OPERANDS
from swingstream.streams.state.histories.reader import read_query_histories
from swingstream.streams.state.histories.writer import HistoryWriter
from swingstream.streams.state.items.online_catalogue import OnlineCatalogue
from swingstream.streams.state.recovery.checkpoint_store import CheckpointStore
from swingstream.streams.state.recovery.resync import sync_shards
from swingstream.streams.state.recovery.startup import open_state
from swingstream.streams.state.statistics.memory import read_memory_usage

ARGUMENT_LIMIT = 3999


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Start a Redis Cluster of two primaries, whose slots the tests may move."""
    with RedisCluster(tmp_path_factory.mktemp("migration"), primary_count=2, replicas=False) as cluster:
        yield cluster


@pytest.mark.parametrize("scheme", ["rediss", "rediss+cluster", "rediss+sentinel"])
def test_tls_accepts_private_ca_and_url_options_are_typed(tmp_path, scheme):
    certificates, port, path = create_certificates(tmp_path), find_free_port(), ""
    options = build_redis_tls_options(certificates, port)
    if scheme == "rediss+cluster":
        options += ["--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-port", find_free_port()]
    with ExitStack() as stack:
        server = stack.enter_context(RedisServer(tmp_path, *options))
        if scheme == "rediss+cluster":
            redis.Redis(port=server.port).execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        if scheme == "rediss+sentinel":
            config_file = tmp_path / "sentinel.conf"
            config_file.write_text(
                f"port 0\nbind 127.0.0.1\ntls-replication yes\nsentinel monitor main 127.0.0.1 {port} 1\n"
                "user watcher on >password +sentinel|masters\n"
            )
            port, path = find_free_port(), "/main"
            command = [find_redis_server(), config_file, "--sentinel", *build_redis_tls_options(certificates, port)]
            stack.callback(ChildProcess("sentinel", command, tmp_path).stop)
            wait_until(lambda: is_listening(port))
        login = "sentinel_username=watcher&sentinel_password=password&" if path else ""

        def connect_client(host, query):
            connection = RedisConnection(f"{scheme}://{host}:{port}{path}?{login}{query}")
            assert connection.send_commands([("PING",)]) == [True]
            return connection.list_primaries()[0].connection_pool.connection_kwargs

        trust_ca = f"ssl_ca_certs={certificates.ca}"
        assert connect_client("127.0.0.1", f"{trust_ca}&socket_timeout=1.5")["socket_timeout"] == 1.5
        assert connect_client("localhost", f"{trust_ca}&ssl_check_hostname=false")["ssl_check_hostname"] is False
        with pytest.raises(redis.ConnectionError):
            connect_client("127.0.0.1", "")
        with pytest.raises(redis.ConnectionError):
            connect_client("127.0.0.1", f"{trust_ca}&ssl_include_verify_flags=VERIFY_X509_STRICT")
        if scheme != "rediss+cluster":  # its client replaces "localhost" by 127.0.0.1, which the certificate names
            with pytest.raises(redis.ConnectionError):
                connect_client("localhost", trust_ca)


def test_documented_acl_lists_every_command_in_source():
    source = "".join(path.read_text() for path in (ROOT / "streams/state").rglob("*") if path.suffix in (".py", ".lua"))
    commands = {name.lower() for name in re.findall(r"""\(\s*["']([A-Z]+)["'][,)]""", source)}
    assert {"zadd", "mget"} <= commands <= {rule.removeprefix("+") for rule in read_redis_acl("", "")}


def test_retries_log_server_error_message(new_state, caplog):
    state, commands = new_state(), iter([("NOSUCHCOMMAND",), ("NOSUCHCOMMAND",), ("PING",)])
    assert call_with_retry(lambda: state.run_command(*next(commands)))
    assert "unknown command 'NOSUCHCOMMAND'" in caplog.text


def test_server_without_memory_info_is_usable(new_state, monkeypatch):
    monkeypatch.setattr(redis.Redis, "info", lambda *_: {"redis_version": "7.1"})
    state = new_state()
    open_state(state)
    assert read_memory_usage(state) is None


def test_large_inputs_stay_within_argument_limit_and_documented_acl(new_state, servers, monkeypatch):
    for node in servers.nodes:
        node.client.execute_command("ACL", "SETUSER", "shop", *read_redis_acl("large", "password"))
    state = new_state(redis=servers.url.replace("://", "://shop:password@"), prefix="large", shards=1)
    argument_counts, packed_key_counts, send_commands = [], [], state.connection.send_commands

    def record_requests(commands):
        argument_counts.extend(map(len, commands))
        scripts = [command[1:3] for command in commands if command[0] == "EVAL"]
        packed_key_counts.extend(key_count for text, key_count in scripts if "unpack_strings" in text)
        return send_commands(commands)

    monkeypatch.setattr(state.connection, "send_commands", record_requests)
    open_state(state)
    names = [f"i{index}" for index in range(4200)]
    item_ids = to_id_array(map(hash_item_id, names))
    events = [Event(name, T0, f"u{index}", f"s{index}") for index, name in enumerate(names)]
    items = [
        {"item_id": name, "title": "tent"} | {f"a{index}_{column}": column for column in range(25)}
        for index, name in enumerate(names[:200])
    ]
    site = InProcessSite(state, items, events)
    sync_shards(state, lambda: None)
    drain_stale_rows(state)
    assert_equals_batch(state, events)
    assert [
        metadata[-len(name) :].decode()
        for metadata, name in zip(state.read_guarded_values("n:", item_ids), names, strict=True)
    ] == names

    catalogue = OnlineCatalogue(state)
    assert catalogue.has_attribute("a0_0") and catalogue.has_attribute("a199_24", "number")
    assert len(catalogue.read_newest_items(5000)) == len(names)
    terms = np.arange(5000, 0, -1)  # the last is the term of every item
    assert catalogue.count_term_items(terms).tolist() == [0] * 4999 + [len(items)]
    assert len(catalogue.popular(terms, 10)[-1]) == 10
    histories, _ = read_query_histories(
        state, [Query(session=hash_session_id(event.session_id)) for event in events], b""
    )
    assert histories.values["item"].tolist() == item_ids.tolist()

    results = site.recommender.recommend_batch(
        [site.parser.parse_request(b'{"n": 1, "request_id": %d}' % index) for index in range(1100)]
    )
    site.recommender.impressions.record_served_results(results)
    assert state.run_command("HLEN", state.get_key("shown")) == len(results)
    assert max(packed_key_counts, default=0) < MAX_OPERANDS  # every call so far declared all its keys

    # Replacing 1,024 numeric attributes is one atomic write with more keys than the limit.
    for group in "xy":
        site.upsert_items(
            *({"item_id": "i0"} | {f"{group}{part}_{column}": 7 for column in range(250)} for part in range(5))
        )
    assert len(read_stored_item(state, "i0").attributes) >= 1024
    assert [len(catalogue.read_ranges("number", name)) for name in ("x4_0", "y4_0")] == [0, 1]

    assert max(packed_key_counts) == MAX_OPERANDS

    state.reset_state()
    assert max(argument_counts) <= ARGUMENT_LIMIT
    assert not set().union(*(get_denied_commands(node.client) for node in servers.nodes))


def test_requests_are_served_during_key_by_key_slot_migration(new_state, servers, shop, monkeypatch):
    state = new_state(redis=servers.url, shards=1)
    site = InProcessSite(state, shop.items, shop.events[:1500])
    site.add_click("elm-tent", "ann", "logged-in")
    requests = [
        {"user_id": "ann"},
        {"session_id": "logged-in"},
        {"anchors": ["elm-tent"], "filter": {"price": {"lt": 100}}},
        {"query": "tent"},
        {},
    ]
    expected_lists = [site.recommend_item_ids(**request) for request in requests]
    assert all(expected_lists)
    queries = [Query(session=hash_session_id("logged-in"))]
    expected_invalidations, expected_checkpoints = (
        read_query_histories(state, queries, b"")[1],
        CheckpointStore(state).get_applied_checkpoints(),
    )
    uncached_site = InProcessSite(state)
    uncached_site.recommender.store.sync_caches()

    source, slot, target = servers.find_slot_owner(state.get_key("")), key_slot(state.get_key("")), servers.add_node()
    servers.wait_for_convergence()
    wait_until(lambda: b"cluster_state:ok" in target.run_cluster_command("INFO"))
    target.run_cluster_command("SETSLOT", slot, "IMPORTING", source.id)
    source.run_cluster_command("SETSLOT", slot, "MIGRATING", target.id)
    source.client.migrate(
        "127.0.0.1", target.port, source.run_cluster_command("GETKEYSINSLOT", slot, 100_000)[::2], 0, 5000
    )

    assert [uncached_site.recommend_item_ids(**request) for request in requests] == expected_lists
    assert (read_query_histories(state, queries, b"")[1], CheckpointStore(state).get_applied_checkpoints()) == (
        expected_invalidations,
        expected_checkpoints,
    )
    with monkeypatch.context() as patch, pytest.raises(SlotMigratingError):
        patch.setattr(redis_state, "MIGRATION_TIMEOUT_SECONDS", 0)
        state.run_script("check_shard")

    monkeypatch.setattr(redis_state, "MIGRATION_TIMEOUT_SECONDS", 60)
    with ThreadPoolExecutor() as executor:
        source.client.config_resetstat()
        update = executor.submit(site.upsert_items, {"item_id": expected_lists[0][0], "available": False})
        wait_until(lambda: source.client.info("errorstats").get("errorstat_TRYAGAIN", {"count": 0})["count"] > 3)
        servers.migrate_key_slot(state.get_key(""), target)
        update.result()
    assert expected_lists[0][0] not in uncached_site.recommend_item_ids(**requests[0])
    assert not CheckpointStore(state).find_lost_streams()


def test_reads_and_writes_continue_during_atomic_slot_migration(new_state, servers):
    state = new_state(redis=servers.url, shards=1)
    events = generate_random_events(1000)
    site = InProcessSite(state, events=events)
    source, slot = servers.find_slot_owner(state.get_key("")), key_slot(state.get_key(""))
    target = next(node for node in servers.nodes if node is not source)
    target.run_cluster_command("MIGRATION", "IMPORT", slot, slot)

    def send_traffic():
        new_events = generate_random_events(20, len(events))
        HistoryWriter(state).add_events(encode_events(new_events))
        events.extend(new_events)
        drain_stale_rows(state)
        assert site.recommend_item_ids(recent=["i1"])
        return servers.find_slot_owner(state.get_key("")) is target

    wait_until(send_traffic)
    send_traffic()
    assert_equals_batch(state, events)
    assert not CheckpointStore(state).find_lost_streams()
