"""Scenarios, experiment reports and batch recommendations, tested against running roles."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import urllib3
from click.testing import CliRunner
from harness import T0, wait_until
from local_servers import RedisServer
from role_system import RoleSystem

from swingstream.app.cli.main import cli
from swingstream.models.core.clock import get_wall_clock_ms
from swingstream.streams.config import Settings
from swingstream.streams.data_directory import DataDirectory
from swingstream.streams.schema.experiments import build_revision
from swingstream.streams.schema.requests import RequestParser
from swingstream.streams.state.scenarios import save_revision

HOME_SCENARIO = {"n": 4, "arms": {"a": {"share": 0.5}, "b": {"share": 0.5, "pin": [{"item_id": "x", "position": 1}]}}}


def invoke_cli(system, *arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), env=system.build_environment())


def test_experiment_is_served_reported_and_survives_redis_loss(kafka, tmp_path):
    with RedisServer(tmp_path) as redis, RoleSystem(tmp_path, kafka=kafka.address, redis=redis.url) as system:
        system.start_roles("ingest", "score", "serve", "train").send_records(
            "items", [{"item_id": name} for name in "uvwxyz"]
        )
        for invalid_body in ({"n": 0}, {"model": "dmr-9"}, [], b"{"):
            assert system.send_http_request("PUT", "/v1/scenarios/home", invalid_body).status == 400
        assert (
            system.send_http_request("GET", "/v1/scenarios/home").status
            == system.send_http_request("GET", "/v1/report?scenario=home").status
            == 404
        )
        assert system.send_http_request("PUT", "/v1/scenarios/home", HOME_SCENARIO).json() == HOME_SCENARIO
        system.wait_until_drained()

        results = [
            system.send_http_request("POST", "/v1/recommend", {"scenario": "home", "user_id": user_id}).json()
            for user_id in range(12)
        ]
        results += [system.request_via_kafka({"scenario": "home", "user_id": user_id}) for user_id in range(2)]
        assert [result["arm"] for result in results[-2:]] == [result["arm"] for result in results[:2]]
        arm_b_results = [result for result in results[:12] if result["arm"] == "b"]
        assert arm_b_results and all(result["items"][1]["item_id"] == "x" for result in arm_b_results)
        base_event = {"user_id": arm_b_results[0]["user_id"], "item_id": "x", "timestamp": get_wall_clock_ms()}
        events = [
            base_event | {"request_id": arm_b_results[0]["request_id"]},
            base_event | {"type": "purchase", "value": 12.5},
        ]
        system.send_records("events", events, events)

        def read_report_totals():
            arms = system.send_http_request("GET", "/v1/report?scenario=home").json()["arms"]
            return [sum(arm["lists"] for arm in arms.values()), *map(arms["b"].get, ("clicks", "orders", "revenue"))]

        wait_until(lambda: read_report_totals() == [14, 1, 1, 12.5])
        port = next(role["metrics_port"] for role in system.get_status()["roles"].values() if role["role"] == "ingest")
        metrics_text = (
            urllib3.request("GET", f"http://127.0.0.1:{port}/metrics").data
            + system.send_http_request("GET", "/metrics").data
        )
        for name, count in (("results", len(arm_b_results)), ("lists_shown", len(arm_b_results)), ("items_clicked", 1)):
            assert f'swingstream_scenario_{name}_total{{arm="b",scenario="home"}} {count}.0' in metrics_text.decode()

        redis.kill()
        assert system.send_http_request("PUT", "/v1/scenarios/home", {"n": 1}).status == 503
        assert (
            read_report_totals() == [14, 1, 1, 12.5]
            and "too early to tell b from a" in invoke_cli(system, "report", "home").stdout
        )
        redis.restart_server()
        system.state.connection.client.flushall()
        wait_until(
            lambda: system.send_http_request("GET", "/v1/scenarios").json() == {"scenarios": {"home": HOME_SCENARIO}}
        )
        assert "Finished" in invoke_cli(system, "scenarios", "--finish", "home", "--arm", "b").stdout
        assert "finished with b" in invoke_cli(system, "scenarios", "--experiments", "home").stdout
        result = system.send_http_request("POST", "/v1/recommend", {"scenario": "home", "user_id": "new"}).json()
        assert result["items"][1]["item_id"] == "x" and "arm" not in result
        assert read_report_totals() == [14, 1, 1, 12.5]
        assert system.send_http_request("DELETE", f"/v1/users?user_id={base_event['user_id']}").status == 200
        wait_until(lambda: read_report_totals()[1:] == [0, 0, 0])
        assert system.send_http_request("DELETE", "/v1/scenarios/home").status == 200
        wait_until(lambda: system.request_via_kafka({"scenario": "home"}).get("error") == "there is no scenario 'home'")


def test_stale_save_is_refused_and_revisions_are_restored(site):
    path = "/v1/scenarios/edited"

    def put_scenario(n, **headers):
        return site.send_http_request("PUT", path, {"n": n}, headers=headers)

    first_etag = put_scenario(1).headers["ETag"]
    assert site.send_http_request("GET", path).headers["ETag"] == first_etag
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda n: put_scenario(n, **{"If-Match": first_etag}), range(2, 8)))
    assert sorted(response.status for response in responses) == [200] + [412] * 5
    assert put_scenario(9, **{"If-None-Match": "*"}).status == 412
    assert site.send_http_request("DELETE", path, headers={"If-Match": first_etag}).status == 412

    latest, first = site.send_http_request("GET", f"{path}/revisions").json()["revisions"]
    assert latest["scenario"] == next(response.json() for response in responses if response.status == 200)
    assert "Restored" in invoke_cli(site, "scenarios", "--restore", "edited", "--revision", first["revision"]).stdout
    assert site.send_http_request("DELETE", path).json() == {"n": 1}
    assert len(invoke_cli(site, "scenarios", "--revisions", "edited").stdout.splitlines()) == 4


def test_save_that_misses_kafka_reaches_the_archive(site):
    record = save_revision(site.state, "unsent", lambda current: build_revision("unsent", None, current, T0))
    site.wait_for_archive()
    wait_until(lambda: record in DataDirectory(site.settings.dir).read_scenarios())


def test_exported_lists_appear_in_the_report(site, tmp_path):
    assert site.send_http_request("PUT", "/v1/scenarios/mail", HOME_SCENARIO).status == 200
    (tmp_path / "users.txt").write_text("\n".join(f"reader-{index}" for index in range(10)))
    invoke_cli(
        site, "recommend", "--users", tmp_path / "users.txt", "--scenario", "mail", "--out", tmp_path / "o.parquet"
    )
    rows = pq.read_table(tmp_path / "o.parquet").to_pylist()
    assert len({row["request_id"] for row in rows}) == 10
    site.send_records("events", {field: rows[0][field] for field in ("user_id", "item_id", "request_id")})
    site.wait_for_archive()
    arms = site.send_http_request("GET", "/v1/report?scenario=mail").json()["arms"]
    assert site.send_http_request("DELETE", "/v1/scenarios/mail").status == 200
    assert sum(arm["visitors"] for arm in arms.values()) == 10 and arms[rows[0]["arm"]]["clicks"] == 1


def test_scenarios_are_applied_from_file(site, tmp_path):
    scenarios_path = tmp_path / "scenarios.toml"
    scenarios_path.write_text('[cart]\nn = 2\npin = [{item_id = "elm-tent", until = 2099-01-01}]\n[wrong]\nn = 0\n')
    assert "scenario wrong" in str(invoke_cli(site, "scenarios", "--apply", scenarios_path).exception)
    assert "cart" not in json.loads(invoke_cli(site, "scenarios", "--json").stdout)
    scenarios_path.write_text(scenarios_path.read_text().replace("n = 0", "n = 1"))
    assert "Saved cart" in invoke_cli(site, "scenarios", "--apply", scenarios_path).stdout
    output = invoke_cli(site, "recommend", "--scenario", "cart", "--explain", "elm-tent").stdout
    assert re.search(r"scenario cart\n.* elm-tent  Elm Tent  \(pin\)\n.*\nelm-tent is at position 0", output), output

    scenarios = json.loads(invoke_cli(site, "scenarios", "--json").stdout)
    (tmp_path / "s.json").write_text(json.dumps({"cart": scenarios["cart"]}))
    output = invoke_cli(site, "scenarios", "--apply", tmp_path / "s.json", "--prune").stdout
    assert "Deleted wrong" in output and "Saved" not in output
    assert invoke_cli(site, "scenarios", "--delete", "cart").stdout == "Deleted cart.\n"


def test_recommend_command_has_option_for_every_request_field():
    assert set(RequestParser(Settings()).message_type.__struct_fields__) <= {
        option.name for option in cli.commands["recommend"].params
    }


def test_previewed_batch_recommendations_match_api_and_record_no_impressions(site, shop, tmp_path):
    site.wait_for_archive()
    users = sorted({event.user_id for event in shop.events} - {None})
    expected = site.send_http_request("POST", "/v1/recommend", {"user_id": users[1], "n": 3, "timestamp": T0}).json()[
        "items"
    ]
    (tmp_path / "users.txt").write_text("\n".join(users[:2] * 2))
    (tmp_path / "users.csv").write_text("email,User ID\n" + "".join(f"a@example.com,{user}\n" for user in users[:2]))
    for source in ("all", tmp_path / "users.txt", tmp_path / "users.csv"):
        initial_click_through = site.get_status()["click_through"]
        result = invoke_cli(
            site,
            "recommend",
            "--users",
            source,
            "--out",
            tmp_path / "out.parquet",
            "-n",
            3,
            "--timestamp",
            T0,
            "--preview",
        )
        assert result.exit_code == 0, result.exception
        rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
        assert {row["user_id"] for row in rows} >= set(users if source == "all" else users[:2])
        user_rows = [row for row in rows if row["user_id"] == users[1]]
        assert [(row["position"], row["item_id"]) for row in user_rows] == list(
            enumerate(item["item_id"] for item in expected)
        )
        assert user_rows[0]["title"].lower() == user_rows[0]["item_id"].replace("-", " ")
    assert len(rows) == 6 and site.get_status()["click_through"] == initial_click_through


def test_report_finds_scenario_that_is_not_yet_archived(site, tmp_path):
    (tmp_path / "history").mkdir()  # an event archive that has not received the scenario
    assert site.send_http_request("PUT", "/v1/scenarios/unarchived", HOME_SCENARIO).status == 200
    result = invoke_cli(site, "report", "unarchived", "--json", "--dir", tmp_path)
    assert site.send_http_request("DELETE", "/v1/scenarios/unarchived").status == 200
    assert list(json.loads(result.stdout)["arms"]) == ["a", "b"]
    assert "has no scenario 'absent'" in str(invoke_cli(site, "report", "absent", "--dir", tmp_path).exception)
