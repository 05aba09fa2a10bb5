"""Runs the local stack and the demo through the CLI."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import psutil
import pyarrow.csv
import pyarrow.parquet as pq
import urllib3
from browser import open_browser
from harness import ROOT, require_program, wait_until
from playwright.sync_api import expect

from swingstream.app.http.client import ApiClient
from swingstream.app.local.processes import ChildProcess, find_free_port, wait_for_children
from swingstream.streams.config import Settings
from swingstream.streams.schema.tables import to_event_table
from swingstream.streams.state.client.redis_state import RedisState
from swingstream.streams.state.statistics.sizes import read_state_sizes

CLI_COMMAND = [sys.executable, "-m", "swingstream.app"]


def start_stack(directory, *flags):
    child = ChildProcess("up", [*CLI_COMMAND, "up", *flags], directory, cwd=directory)
    child.log_path.write_text("")
    wait_for_children(lambda: "swingstream is up" in child.log_path.read_text(), [child], "starting")
    return child


def stop_stack(child, signal_number):
    descendants = psutil.Process(child.process.pid).children(recursive=True)
    child.process.send_signal(signal_number)
    assert child.process.wait(90) == (0 if signal_number != signal.SIGKILL else -9)
    assert not [
        process for process in psutil.wait_procs(descendants, 30)[1] if process.status() != psutil.STATUS_ZOMBIE
    ]


def run_doc_examples(page, heading, directory, port):
    """Run the code examples under `heading`, except servers and installs. Return their stdout."""
    section = (
        re.split(r"^#+ ", (ROOT / page).read_text().split(f"# {heading}\n")[1], flags=re.M)[0]
        if heading
        else (ROOT / page).read_text()
    )
    env, output = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}, ""
    env["PYTHONPATH"] = str(ROOT / "clients/python")
    commands = {
        "sh": ["bash", "-euo", "pipefail", "-c"],
        "python": [sys.executable, "-c"],
        "js": [require_program("node"), "--input-type=module", "-e"],
    }
    for language, code in re.findall(r"```(sh|python|js)\n(.*?)```", section, re.S):
        if not re.search(r"^(make|swingstream up|source) ", code.replace("\n", " \n"), re.M):
            result = subprocess.run(
                [*commands[language], code.replace(":8080", f":{port}")],
                cwd=directory,
                env=env,
                capture_output=True,
                text=True,
            )
            assert result.returncode == 0, f"{code}\n{result.stdout}{result.stderr}"
            output += result.stdout
    return output


def test_doc_examples_run_and_up_restarts_roles_and_persists_state(tmp_path, shop, monkeypatch):
    port = find_free_port()
    log = to_event_table(shop.events[-3000:]).select(["user_id", "session_id", "item_id", "timestamp", "type"])
    pyarrow.csv.write_csv(log.rename_columns(["customer", "visit", "sku", "time", "type"]), tmp_path / "clicks.csv")
    pyarrow.csv.write_csv(
        pyarrow.Table.from_pylist(shop.items).rename_columns({"item_id": "sku"}), tmp_path / "products.csv"
    )

    def send_get_request(path):
        headers = {"Authorization": f"Bearer {os.environ.get('SWINGSTREAM_API_KEY')}"}
        return urllib3.request("GET", f"http://127.0.0.1:{port}{path}", headers=headers, retries=False)

    stack = start_stack(tmp_path, "--port", port, "--source-topic", "not-yet-there")
    try:
        listening_ips = [
            connection.laddr.ip
            for process in psutil.Process(stack.process.pid).children(True)
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        ]
        assert len(listening_ips) >= 8 and set(listening_ips) <= {"127.0.0.1", "::ffff:127.0.0.1"}
        second_stack = subprocess.run([*CLI_COMMAND, "up", "--port", "0"], cwd=tmp_path, capture_output=True, text=True)
        assert second_stack.returncode == 2 and "another stack" in second_stack.stderr

        assert '"channel":"coclick"' in run_doc_examples("README.md", "Use it", tmp_path, port)
        output = run_doc_examples("docs/tutorial.md", None, tmp_path, port)
        assert run_doc_examples("docs/recipes.md", None, tmp_path, port).count('"items":[') == 17
        assert "items for" in run_doc_examples("docs/scenarios.md", None, tmp_path, port)
        assert all(phrase in output for phrase in ("What real time buys", "Published dmr-", "Ranked by dmr-")), output
        assert pq.read_metadata(tmp_path / "neighbours.parquet").num_rows and (tmp_path / "report.html").exists()

        def get_healthy_pids():
            return {
                heartbeat["role"]: heartbeat["pid"]
                for heartbeat in send_get_request("/v1/status").json()["roles"].values()
                if heartbeat["alive"] and not heartbeat["problems"]
            }

        killed_pid = get_healthy_pids()["refresh"]
        os.kill(killed_pid, signal.SIGKILL)
        wait_until(
            lambda: (
                get_healthy_pids().get("refresh", killed_pid) != killed_pid
                and send_get_request("/healthz").status == 200
            )
        )
        assert re.search(r"^swingstream_events_total [1-9]", send_get_request("/metrics").data.decode(), re.M)
        wait_until(lambda: (status := send_get_request("/v1/status").json())["lag"] == status["stale_rows"] == 0)
        initial_state = (
            send_get_request("/v1/similar?item_id=elm-tent").json(),
            send_get_request("/v1/status").json()["kafka"],
        )
        assert initial_state[0]["items"]
        run_doc_examples("docs/operations.md", "Backup and restore", tmp_path, port)
        shutil.copytree(tmp_path / "swingstream-data", tmp_path / "copy", ignore=shutil.ignore_patterns("kafka", ".*"))
        subprocess.run([*CLI_COMMAND, "reset", "--yes", "--dir", "copy"], cwd=tmp_path, check=True)
        assert send_get_request("/v1/similar?item_id=elm-tent").json() == initial_state[0]
        stop_stack(stack, signal.SIGINT)

        monkeypatch.setenv("SWINGSTREAM_API_KEY", "k" * 64)
        stack = start_stack(
            tmp_path,
            "--port",
            port,
            "--public-key",
            "shop",
            "--no-public-purchases",
            "--allow-origin",
            "https://shop.example",
        )
        status = send_get_request("/v1/status").json()
        assert (send_get_request("/v1/similar?item_id=elm-tent").json(), status["kafka"]) == initial_state
        assert status["model"].startswith("dmr-") and not status["rebuilding"]
        shutil.copy(ROOT / "clients/js/swingstream.js", tmp_path)
        output = run_doc_examples("docs/guide.md", None, tmp_path, port)
        assert all(phrase in output for phrase in ("0 deleted", "is at position 0", "alternatives [", "dearer")), output
        assert "{'title': " in run_doc_examples("docs/clients.md", None, tmp_path, port)
        stop_stack(stack, signal.SIGKILL if sys.platform == "linux" else signal.SIGTERM)
    finally:
        stack.stop()


def check_example_shop(origin, api_url):
    """A click changes the next list, and one just before the page unloads still reaches the report."""

    def read_report_clicks():
        report = urllib3.request("GET", f"{api_url}/v1/report?scenario=alternatives").json()
        return sum(arm["clicks"] for arm in report["arms"].values())

    with open_browser() as browser:
        page = browser.new_page()
        page.goto(f"{origin}/examples/shop.html?api={api_url}")
        first_card = page.locator("#home a").first
        first_link = first_card.get_attribute("href")
        first_card.click()
        expect(page.locator("#alternatives a")).to_have_count(4)
        links = [link.get_attribute("href") for link in page.locator("main a").all()]
        assert first_link not in links and len(set(links)) == len(links) > 8
        page.locator("#alternatives a").first.click()
        page.goto("about:blank")
        wait_until(lambda: read_report_clicks() == 1)


def test_demo_prints_ranked_results_and_new_item_and_stops_on_sigterm(tmp_path):
    page_server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=ROOT))
    Thread(target=page_server.serve_forever, daemon=True).start()
    origin = f"http://127.0.0.1:{page_server.server_port}"
    demo = ChildProcess("demo", [*CLI_COMMAND, "demo", "--port", 0, "--allow-origin", origin], tmp_path, cwd=tmp_path)
    try:
        wait_for_children(lambda: "Dashboard: http://127.0.0.1:" in demo.log_path.read_text(), [demo], "the demo")
        url = re.search(r"Dashboard: (\S+)", demo.log_path.read_text())[1]

        def read_report_arms():
            return urllib3.request("GET", f"{url}/v1/report?scenario=home").json()["arms"].values()

        wait_until(lambda: all(arm["clicks"] for arm in read_report_arms()))
        check_example_shop(origin, url)
        stop_stack(demo, signal.SIGTERM)
    finally:
        page_server.shutdown()
        demo.stop()
    output = demo.log_path.read_text()
    assert output.count("ranked by dmr-1") == 3 and "from Elm Espresso Machine" in output
    assert re.search(r"Alternatives to Elm Camera:\n  \w+ Camera ", output) and re.search(
        r"any click:\n  \w+ Camp ", output
    )
    assert re.search(r"Bought with .*:\n  \w", output)
    assert re.search(r"number \d+ among the Swing neighbours of Elm Tent", output)


def test_commands_use_external_services_passed_to_up(tmp_path, kafka, redis_url):
    (tmp_path / "log.csv").write_text("user_id,item_id,timestamp\nu,a,1600000000\n")
    (tmp_path / "swingstream.toml").write_text('prefix = "own"\nwithout_role = ["score", "refresh", "ingest"]')
    state = RedisState(Settings(redis=redis_url, prefix="own"))
    stop_stack(start_stack(tmp_path, "--port", 0, "--kafka", kafka.address, "--redis", redis_url), signal.SIGINT)
    subprocess.run([*CLI_COMMAND, "backfill", "log.csv"], cwd=tmp_path, check=True)
    assert read_state_sizes(state).user_count == 1


def test_up_starts_on_data_from_earlier_kafka_and_redis_versions(tmp_path):
    directory, port = tmp_path / "swingstream-data", find_free_port()
    shutil.copytree(ROOT / "tests/formats/2", directory)
    shutil.unpack_archive(directory / "servers.tar.xz", directory)
    expected, client = json.loads((directory / "expected.json").read_text()), ApiClient(Settings(port=port))
    stack = start_stack(tmp_path, "--port", port, "--prefix", "format2", "--without-role", "score")
    try:
        assert client.call_api("GET", "/v1/scenarios")["scenarios"] == expected["scenarios"]
        client.call_api("POST", "/v1/events", {"item_id": "elm-tent", "user_id": "returning"})
        wait_until(lambda: "events" in client.send_request("GET", "/v1/users", user_id="returning"))
        status = client.call_api("GET", "/v1/status")
        assert (status["model"], status["problems"], status["gaps"]) == ("dmr-1", [], [])
        # This count is stored only in the Redis snapshot.
        assert status["click_through"][0]["clicked"] == expected["click_through"][0]["clicked"] > 0
        assert "reading it from the beginning" not in (directory / "logs/ingest.log").read_text()
    finally:
        stack.stop()
