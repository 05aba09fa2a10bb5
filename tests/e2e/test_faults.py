"""Faults under load. After automatic recovery, the state equals the batch result and every request has a result."""

import signal
import sys
import time

import psutil
import pyarrow.parquet as pq
import pytest
import redis
from harness import T0, wait_until
from local_servers import KafkaServer, RedisServer
from role_system import RoleSystem, TrafficSystem
from state_checks import generate_random_events, read_external_ids

from swingstream.app.local.downloads import find_redis_server
from swingstream.app.local.processes import ChildProcess, find_free_port
from swingstream.batch.archive.archive import Archive
from swingstream.batch.backfill import backfill_events, backfill_items
from swingstream.models.core.clock import MINUTE_MS
from swingstream.models.core.hashing import hash_user_id
from swingstream.models.core.ragged import to_id_array
from swingstream.streams.config import ROLES
from swingstream.streams.registry import ModelRegistry
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.item import validate_item
from swingstream.streams.schema.tables import to_event_table


class HttpMonitoredSystem(TrafficSystem):
    """A TrafficSystem that reads its health and metrics through the HTTP API."""

    def get_health_problems(self):
        response = self.send_http_request("GET", "/healthz")
        assert response.json()["healthy"] == (response.status == 200)
        return "; ".join(response.json()["problems"])

    def read_metric(self, name):
        lines = self.send_http_request("GET", "/metrics").data.decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name))


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faults")
    with RedisServer(directory) as redis_server, KafkaServer(directory) as kafka:
        yield redis_server, kafka, directory


@pytest.fixture(scope="module")
def system(servers):
    redis_server, kafka, directory = servers
    with HttpMonitoredSystem(directory, kafka=kafka.address, redis=redis_server.url) as system:
        yield system.start_roles(*ROLES)


@pytest.fixture(autouse=True)
def assert_healthy_after_test(request):
    yield
    if "system" in request.fixturenames:
        system = request.getfixturevalue("system")
        assert all(child.is_running for child in system.children.values())
        system.wait_until_healthy()


def test_state_recovers_after_workers_are_killed(system):
    with system.run_under_load():
        # Kill the workers while `refresh` holds row leases.
        wait_until(lambda: system.state.connection.client.zcard(system.state.get_key("leased")))
        for role in ROLES[:-1]:
            system.children[role].wait_and_kill(0)
        wait_until(lambda: all(f"{role}: not running" in system.get_health_problems() for role in ROLES[:-1]))
        assert (
            system.read_metric('swingstream_lag_records{consumer="ingest"}')
            > 0
            == system.read_metric("swingstream_healthy")
        )
        system.restart_exited_roles()


def test_state_is_consistent_when_replicas_join_pause_and_leave(system):
    replica_names = ("ingest2", "refresh2", "score2", "train2")
    with system.run_under_load():
        system.start_roles(*replica_names)
        system.children["refresh"].process.send_signal(signal.SIGSTOP)
        time.sleep(3)
        system.children["refresh"].process.send_signal(signal.SIGCONT)
        system.stop_roles(*replica_names)


@pytest.mark.parametrize("outage_seconds", [3, pytest.param(30, marks=pytest.mark.soak)])
def test_roles_recover_from_redis_outage(system, servers, outage_seconds):
    with system.run_under_load():
        servers[0].child.stop()
        assert (
            "Redis" in system.get_health_problems()
            and system.send_http_request("POST", "/v1/recommend", {}).status == 503
        )
        time.sleep(outage_seconds)
        servers[0].restart_server()


def test_roles_recover_from_redis_out_of_memory(system):
    with system.run_under_load():
        system.state.connection.client.config_set("maxmemory", 1)
        wait_until(lambda: "memory" in system.get_health_problems())
        time.sleep(2)
        system.state.connection.client.config_set("maxmemory", 0)


def test_roles_recover_from_kafka_restart(system, servers):
    with system.run_under_load():
        servers[1].child.stop()
        assert "Kafka does not answer" in system.get_health_problems()
        assert system.send_http_request("POST", "/v1/recommend", {}).status == 200
        assert (
            system.send_http_request(
                "POST", "/v1/events", {"item_id": "i1", "user_id": "u1", "type": "impression"}
            ).status
            == 503
        )
        servers[1].restart_server()


@pytest.mark.parametrize("restore_point", ["from an older snapshot", "empty"])
def test_redis_is_rebuilt_after_data_loss(system, servers, restore_point):
    server, snapshot, archive = servers[0], servers[2] / "redis/dump.rdb", Archive(system.settings.dir)
    backfilled_id, streamed_id = f"backfilled {restore_point}", f"streamed {restore_point}"
    with system.run_under_load():
        system.state.connection.client.save()
        backfill_items(
            [validate_item({"item_id": backfilled_id, "title": restore_point}, [1, 0], None)], system.state, archive
        )
        backfill_events([to_event_table(system.generate_traffic(500, users=2000))], system.state, archive)
        system.send_records(
            "items", {"item_id": streamed_id, "title": restore_point}, {"item_id": "i1", "available": False}
        )
        time.sleep(2)
        server.kill()
        if restore_point == "empty":
            snapshot.unlink()
        server.restart_server()
        wait_until(
            lambda: (
                system.children["train"].log_path.read_text().count("Redis is rebuilt")
                > getattr(system, "rebuild_count", 0)
            )
        )
    system.rebuild_count = system.children["train"].log_path.read_text().count("Redis is rebuilt")
    assert {item["item_id"] for item in system.request_via_kafka({"query": restore_point})["items"]} == {
        backfilled_id,
        streamed_id,
    }
    assert "i1" not in {item["item_id"] for item in system.request_via_kafka({"n": 1000})["items"]}


def test_erasure_applies_to_archive_and_survives_rebuild(system):
    archive, now = Archive(system.settings.dir), T0 + 20 * len(system.events)
    system.send_events(system.generate_traffic())  # advances the watermark past the old events
    old_events = [Event("i2", T0 - 10**9, "leaver", "long-ago"), Event("i3", T0 - 10**9, None, "long-ago")]
    backfill_events([to_event_table(old_events)], system.state, archive)
    recent_events = [
        Event("private", now, None, "tonight"),
        Event("i2", now + 1, "leaver", "tonight"),
        Event("i3", now + 2, "leaver"),
        *(Event("i4", now + 3, user, None, "impression") for user in ("leaver", "stayer")),
    ]
    system.send_events(recent_events)
    system.wait_until_drained()
    assert system.send_http_request("DELETE", "/v1/users?user_id=leaver").status == 200

    def find_archived_rows():
        with archive.acquire_lock():
            rows = [
                row
                for path in archive.list_files("events")
                for row in pq.read_table(path, columns=["user_id", "session_id"]).to_pylist()
            ]
        return [row for row in rows if row["user_id"] == "leaver" or row["session_id"] in ("long-ago", "tonight")]

    wait_until(lambda: not find_archived_rows())
    for _ in range(2):
        with system.run_under_load():
            system.send_events(recent_events)  # simulates redelivery
        assert "private" not in read_external_ids(system.state)
        system.state.connection.client.flushall()
        system.wait_until_drained()
    assert not find_archived_rows()
    impression_lists = system.state.read_values("i:", to_id_array(map(hash_user_id, ("leaver", "stayer"))))
    assert list(map(bool, impression_lists)) == [False, True]


def test_trainer_killed_during_publish_leaves_previous_model_active(tmp_path, trained):
    registry = ModelRegistry(tmp_path)
    registry.publish_model(*trained)
    script = f"""
import os, pathlib
from swingstream.streams.registry import ModelRegistry
registry = ModelRegistry(pathlib.Path({str(tmp_path)!r}))
os.fsync = lambda _: os.kill(os.getpid(), 9)
registry.publish_model(registry.load_model("dmr-1", "cpu"), {{}})
"""
    assert ChildProcess("trainer", [sys.executable, "-c", script], tmp_path).process.wait() == -9
    assert (registry.list_versions(), registry.get_active_version(), registry.publish_model(*trained)) == (
        ["dmr-1"],
        "dmr-1",
        "dmr-2",
    )


def test_roles_recover_from_sentinel_failover(kafka, tmp_path):
    port = find_free_port()
    with (
        RedisServer(tmp_path / "a", "--repl-diskless-sync-delay", 0) as primary,
        RedisServer(tmp_path / "b", "--replicaof", "127.0.0.1", primary.port) as replica,
    ):
        wait_until(lambda: redis.Redis(port=replica.port).info("replication")["master_link_status"] == "up")
        lines = [
            f"port {port}",
            "bind 127.0.0.1",
            f"sentinel monitor main 127.0.0.1 {primary.port} 1",
            "sentinel down-after-milliseconds main 1000",
        ]
        (tmp_path / "sentinel.conf").write_text("\n".join(lines) + "\n")
        sentinel = ChildProcess("sentinel", [find_redis_server(), tmp_path / "sentinel.conf", "--sentinel"], tmp_path)
        try:
            wait_until(lambda: "+slave" in sentinel.log_path.read_text())
            with HttpMonitoredSystem(
                tmp_path, kafka=kafka.address, redis=f"redis+sentinel://127.0.0.1:{port}/main"
            ) as system:
                system.start_roles(*ROLES[:-1])
                with system.run_under_load():
                    # Stop replication first, so that the failover loses writes whose offsets are committed.
                    redis.Redis(port=replica.port).config_set("masterauth", "wrong")
                    redis.Redis(port=primary.port).client_kill_filter(_type="replica")
                    time.sleep(2.5)
                    primary.kill()
                    wait_until(lambda: "Redis is rebuilt" in system.children["train"].log_path.read_text())
                assert system.state.connection.client.info("server")["tcp_port"] == replica.port
        finally:
            sentinel.stop()


def measure_memory_mib(system):
    rss_by_role = {name: psutil.Process(child.process.pid).memory_info().rss for name, child in system.children.items()}
    return {
        name: size >> 20
        for name, size in (
            rss_by_role | {"redis": system.state.connection.client.info("memory")["used_memory"]}
        ).items()
    }


def test_overload_causes_lag_with_bounded_memory(system):
    initial_memory = measure_memory_mib(system)
    system.children["ingest"].process.send_signal(signal.SIGSTOP)
    system.send_events(system.generate_traffic(200_000), 1000)
    assert system.get_status()["lag"] >= 200
    with system.run_under_load():
        system.children["ingest"].process.send_signal(signal.SIGCONT)
    assert all(size < initial_memory[name] + 300 for name, size in measure_memory_mib(system).items()), (
        initial_memory,
        measure_memory_mib(system),
    )


@pytest.mark.soak
def test_memory_stabilises_within_thirty_minutes(kafka, redis_url, tmp_path):
    """User, session and item ids keep changing, so only expiry bounds the size of the state."""
    with RoleSystem(
        tmp_path, kafka=kafka.address, redis=redis_url, window=2 * MINUTE_MS, attribution=MINUTE_MS
    ) as system:
        system.start_roles(*ROLES)
        start_time, samples = time.monotonic(), []
        for second in range(30 * 60):
            events = generate_random_events(100, second, users=100, items=100, span=1, start=T0 + 1000 * second)
            for event in events:
                event.item_id += f"-{second // 60}"
                event.user_id, event.session_id = (
                    event.user_id and f"{event.user_id}-{second // 10}",
                    f"{event.session_id}-{second // 10}",
                )
            system.send_events(events)
            system.send_records("requests", {"session_id": events[0].session_id})
            assert system.send_http_request("POST", "/v1/recommend", {"session_id": events[0].session_id}).status == 200
            if second % 60 == 59:
                samples.append(measure_memory_mib(system))
                print(f"minute {len(samples)}, MiB: {samples[-1]}", flush=True)
            time.sleep(max(start_time + second + 1 - time.monotonic(), 0))
        for name in samples[0]:
            assert (
                max(sample[name] for sample in samples[20:])
                <= 1.05 * max(sample[name] for sample in samples[10:20]) + 1
            ), name
