import csv
import http.client
import json
import socket
from contextlib import ExitStack, suppress
from urllib.parse import urlencode

import jsonschema
import psutil
import pytest
from click.testing import CliRunner
from harness import T0, wait_until
from openapi_spec_validator import validate

from swingstream.app.cli.main import cli
from swingstream.streams.schema.messages import MAX_RECORD_BYTES

UNUSUAL_IDS = ["A/V cables", "a:b", "{x}", "007", "NA", "商品", 2**63 + 1, "*", "a\x00b", "50% & more?#"]


def run_json_command(site, *arguments):
    result = CliRunner().invoke(
        cli, [*map(str, arguments), "--json"], env=site.build_environment(), catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def get_item_ids(result):
    return [item["item_id"] for item in result["items"]]


@pytest.mark.parametrize("input_method", ["http", "kafka", "replay", "backfill"])
def test_unusual_ids_round_trip_through_every_input_method(site, tmp_path, input_method):
    events = [
        {"user_id": f"{input_method}:{user}", "item_id": item, "timestamp": T0}
        for user in ("{a}", "商")
        for item in [*UNUSUAL_IDS, input_method]
    ]
    if input_method == "http":
        assert site.send_http_request("POST", "/v1/events", events).json() == {"accepted": len(events), "rejected": []}
    elif input_method == "kafka":
        site.send_records("events", events)
    else:
        with (tmp_path / "log.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([events[0], *(event.values() for event in events)])
        assert run_json_command(site, input_method, tmp_path / "log.csv")["events"] == len(events)
    site.wait_until_drained()
    assert sorted(get_item_ids(run_json_command(site, "similar", input_method))) == sorted(map(str, UNUSUAL_IDS))
    assert input_method in get_item_ids(run_json_command(site, "similar", UNUSUAL_IDS[-1]))
    request = {"anchors": [input_method], "n": 10, "user_id": 2**63 + 1, "model": "recall"}
    http_result, kafka_result = (
        site.send_http_request("POST", "/v1/recommend", request).json(),
        site.request_via_kafka(request),
    )
    assert http_result["items"] == kafka_result["items"] and http_result["user_id"] == "9223372036854775809"
    assert set(get_item_ids(http_result)) == set(map(str, UNUSUAL_IDS))


def test_catalogue_is_listed_and_unclear_input_is_reported(site, shop):
    def get_page(**parameters):
        return site.send_http_request("GET", f"/v1/items?{urlencode(parameters)}")

    parameters = {"filter": '{"brand": "Elm"}', "n": 3}
    pages = [get_page(**parameters).json()]
    while pages[-1]["cursor"]:
        pages.append(get_page(**parameters, cursor=pages[-1]["cursor"]).json())
    expected_ids = {item["item_id"] for item in shop.items if item["brand"] == "Elm"}
    assert expected_ids <= {item_id for page in pages for item_id in get_item_ids(page)} and len(pages[0]["items"]) == 3
    assert [get_page(**{name: "x"}).status for name in ("filter", "cursor", "itemid")] == [400] * 3

    event = {"item_id": "elm-tent", "session_id": "unclear", "timestamp": T0}
    events = [event | {"user_agent": "Googlebot/2.1"}, event | {"type": "teleport"}]
    assert site.send_http_request("POST", "/v1/events", events).json() == {"accepted": 1, "rejected": [], "skipped": 1}
    item = {"item_id": "unclear", "price": "on request", "stock": 0}
    assert "'on request'" in site.send_http_request("POST", "/v1/items", item).json()["warnings"][0]
    wait_until(lambda: site.get_status()["unknown_types"] == ["teleport"])


def test_cli_recommend_status_and_models_print_json(site):
    result = run_json_command(site, "recommend", "--recent", "elm-tent", "-n", 3, "--filter", '{"brand": "Elm"}')
    assert result["model"] == "dmr-1" and [item[:4] for item in get_item_ids(result)] == ["elm-"] * 3
    status = run_json_command(site, "status")
    assert status["kafka"] == site.settings.kafka and status["healthy"] and status["items"] >= 512
    assert sorted(heartbeat["role"] for heartbeat in status["roles"].values()) == [
        "ingest",
        "refresh",
        "score",
        "serve",
        "train",
    ]
    assert run_json_command(site, "models")["models"][0]["in_service"]


def test_invalid_element_is_reported_and_valid_elements_are_accepted(site):
    response = site.send_http_request(
        "POST", "/v1/events", [{"item_id": "a", "user_id": "partly", "timestamp": T0}, {"item_id": "http-orphan"}]
    )
    assert (response.status, response.json()["accepted"], response.json()["rejected"][0]["element"]) == (202, 1, 1)
    assert any("http-orphan" in rejection["input"] for _, rejection in site.read_topic("rejected"))


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "reason"),
    [
        ("POST", "/v1/events", b"{", 400, "truncated"),
        ("POST", "/v1/events", b" " * (MAX_RECORD_BYTES + 1), 413, "larger than"),
        ("POST", "/v1/items", {"item_id": 1, "available": "maybe"}, 400, "'maybe', but must be true"),
        ("POST", "/v1/recommend", {"n": 5000}, 400, "<= 1000"),
        ("POST", "/v1/recommend", b'{"context":' + b"[" * 50_000, 400, ""),
        ("POST", "/v1/recommend", {"model": "dmr-9"}, 400, "no model 'dmr-9'"),
        ("GET", "/v1/similar", None, 400, "item_id is missing"),
        ("GET", "/v1/similar?item_id=a&n=-1", None, 400, "n must be"),
        ("DELETE", "/v1/users", None, 400, "user_id is missing"),
        ("GET", "/v1/nothing", None, 404, "Not Found"),
    ],
    ids=range(10),
)
def test_invalid_request_returns_status_and_reason(site, method, path, body, status, reason):
    response = site.send_http_request(method, path, body)
    assert response.status == status and reason in response.json()["error"]


def test_response_lists_ignored_fields(site):
    event = {"userId": "cam", "session_id": "s9", "item_id": "elm-tent", "eventType": "impression", "dwell": -1}
    response = site.send_http_request("POST", "/v1/events", event | {"type": "impression"})
    assert (response.status, response.json()["ignored"]) == (202, ["dwell", "eventType", "userId"])


def test_unavailable_item_is_excluded_after_update_is_ingested(site):
    def get_item_presence():
        responses = (
            site.send_http_request("POST", "/v1/recommend", {"recent": ["elm-kettle"], "n": 1000}),
            site.send_http_request("GET", "/v1/similar?item_id=elm-kettle&n=200"),
        )
        return ["elm-kitchen-scale" in get_item_ids(response.json()) for response in responses]

    assert get_item_presence() == [True, True]
    # The second update has an older timestamp than the first, so it is ignored.
    site.send_http_request(
        "POST",
        "/v1/items",
        [
            {"item_id": "elm-kitchen-scale", "available": False},
            {"item_id": "elm-kitchen-scale", "available": True, "timestamp": T0},
        ],
    )
    wait_until(lambda: site.get_status()["lag"] == 0)
    assert get_item_presence() == [False, False]


def test_outlier_timestamps_do_not_change_trending_or_similarity_rows(site):
    def read_served_lists():
        site.wait_until_drained()
        return site.send_http_request("GET", "/v1/similar?item_id=elm-tent").json(), get_item_ids(
            site.send_http_request("POST", "/v1/recommend", {"model": "recall"}).json()
        )

    site.send_records(
        "events", [{"item_id": "filler", "user_id": "steady", "timestamp": T0 - index} for index in range(15)]
    )
    initial_lists = read_served_lists()
    outlier_events = [
        {"item_id": "stray", "user_id": f"stray{index}"} | timestamp_field
        for index, timestamp_field in enumerate([{"timestamp": 1}, {"timestamp": "2099-01-01"}, {}])
    ]
    site.send_records("events", outlier_events)
    assert read_served_lists() == initial_lists


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://shop.example"},
        {"Origin": "null"},
        {"Host": "rebound.example"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_cross_origin_reads_and_writes_are_forbidden(site, headers):
    for method, path in (("GET", "/v1/status"), ("POST", "/v1/events"), ("OPTIONS", "/v1/users")):
        response = site.send_http_request(method, path, headers=headers)
        assert response.status == 403 and "access-control-allow-origin" not in response.headers


def test_published_schemas_validate_topic_messages(site):
    validate(site.send_http_request("GET", "/openapi.json").json())
    site.send_records("events", b"?")
    site.request_via_kafka({"n": 0})
    site.request_via_kafka({"recent": ["elm-tent"]})
    for topic in ("events", "items", "results", "rejected"):
        validator = jsonschema.Draft202012Validator(site.send_http_request("GET", f"/schemas/{topic}.json").json())
        records = (
            wait_until(lambda topic=topic: site.read_topic(topic))
            if topic != "events"
            else [(None, {"item_id": 7, "session_id": "s"})]
        )
        for _, message in records[:1] + records[-20:] * (topic != "items"):
            validator.validate(message)
        assert not validator.is_valid({"user_id": []})


def test_http_and_ingest_validate_events_consistently(site):
    event = b'{"item_id":"elm-tent","user_id":"grower","timestamp":%d,%%b}' % T0
    assert site.send_http_request("POST", "/v1/events", event % f'"type":"{"ß" * 1000}"'.encode()).status == 400
    expanding_context = b'"context":{"a":[%b]}' % b",".join([b"1e9"] * 200_000)  # grows when it is re-encoded
    assert site.send_http_request("POST", "/v1/events", event % expanding_context).status == 202
    wait_until(lambda: site.send_http_request("GET", "/v1/users?user_id=grower").status == 200)


def test_pipelined_requests_get_responses_in_order(site):
    def build_request(request_id, *headers, **fields):
        body = json.dumps({"request_id": request_id, **fields}).encode()
        length_header = b"Content-Length: %d" % len(body)
        if b"Transfer-Encoding: chunked" in headers:
            length_header, body = (
                b"Accept: */*",
                b"3\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (body[:3], len(body) - 3, body[3:]),
            )
        return b"\r\n".join([b"POST /v1/recommend HTTP/1.1", b"Host: localhost", length_header, *headers, b"", body])

    with socket.create_connection(("127.0.0.1", site.settings.port), 30) as connection:
        response_stream = connection.makefile("rb")

        def send_pipelined(*requests):
            connection.sendall(b"".join(requests))
            for _ in requests:
                status = int(response_stream.readline().split()[1])
                body = response_stream.read(int(http.client.parse_headers(response_stream)["content-length"]))
                yield status, json.loads(body).get("request_id")

        assert list(send_pipelined(build_request("a"), build_request("b", n=0), build_request("c"))) == [
            (200, "a"),
            (400, None),
            (200, "c"),
        ]
        assert list(send_pipelined(build_request("d", n=0), build_request("e"))) == [(400, None), (200, "e")]
        assert list(send_pipelined(build_request("f", b"Transfer-Encoding: chunked"))) == [(200, "f")]
        assert list(send_pipelined(build_request("g" * 2 * MAX_RECORD_BYTES), build_request("h"))) == [
            (413, None),
            (200, "h"),
        ]
        assert list(send_pipelined(build_request("i", b"Origin: http://example.org"))) == [(403, None)]
        assert (
            list(send_pipelined(build_request("j", b"Connection: close"))) == [(200, "j")]
            and response_stream.read() == b""
        )


def test_partial_requests_time_out_and_use_bounded_memory(site):
    process, head = (
        psutil.Process(site.children["serve"].process.pid),
        b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\n",
    )
    initial_rss = process.memory_info().rss
    with ExitStack() as sockets:

        def send_partial_request(data):
            connection = sockets.enter_context(socket.create_connection(("127.0.0.1", site.settings.port), 30))
            with suppress(ConnectionError):
                connection.sendall(data)
            return connection

        slow_connection = send_partial_request(head)
        for _ in range(300):
            send_partial_request(head + b"Content-Length: 999999\r\n\r\n" + b" " * 900_000)
        assert site.send_http_request("POST", "/v1/recommend", {}).status == 200
        assert process.memory_info().rss < initial_rss + 150_000_000
        assert slow_connection.recv(1000).startswith(b"HTTP/1.1 408")


def test_stored_events_and_items_are_readable(site):
    events = [{"item_id": "elm-tent", "timestamp": T0}, {"item_id": "elm-whisk", "timestamp": T0 + 1, "type": "Liked"}]
    site.send_records("events", [event | {"user_id": "reader", "session_id": "reading"} for event in events])
    site.wait_until_drained()
    for query in ("user_id=reader", "session_id=reading"):
        stored_events = site.send_http_request("GET", f"/v1/users?{query}").json()["events"]
        assert [(event["item_id"], event["type"]) for event in stored_events] == [
            ("elm-whisk", "liked"),
            ("elm-tent", "click"),
        ]
    item = site.send_http_request("GET", "/v1/items?item_id=elm-tent").json()
    assert item["available"] and item["attributes"]["title"] == "Elm Tent" and item["visitors"] > 1
    assert [
        site.send_http_request("GET", path).status for path in ("/v1/users?user_id=no", "/v1/items?item_id=no")
    ] == [404, 404]


def test_anonymous_visitor_is_erased_by_session_id_not_user_id(site):
    events = [
        {"item_id": "elm-tent", "session_id": session_id, "timestamp": T0}
        for session_id in ("anonymous-1", "anonymous-2")
    ]
    site.send_records("events", events, {"session_id": "anonymous-1", "timestamp": "unreadable"})
    site.wait_until_drained()

    def find_session_data():
        rejected_page = site.send_http_request("GET", "/dashboard/rejected").data
        is_archived = any(event.session_id == "anonymous-1" for event in site.read_archived_events())
        return [
            site.send_http_request("GET", "/v1/users?session_id=anonymous-1").status == 200,
            b"anonymous-1" in rejected_page,
            is_archived,
        ]

    wait_until(lambda: site.wait_for_archive() or all(find_session_data()))
    mistaken_response = site.send_http_request("DELETE", "/v1/users?user_id=anonymous-2")
    assert mistaken_response.status == 404 and "is a session, not a user" in mistaken_response.json()["error"]
    result = run_json_command(site, "forget", "nobody", "--session", "anonymous-1", "--session", "anonymous-2")
    assert (result["forgotten"], result["unknown"]) == (["anonymous-1", "anonymous-2"], ["nobody"])
    wait_until(lambda: not any(find_session_data()))


def test_retry_without_timestamp_is_deduplicated_but_revisit_is_stored(site):
    for item in ("elm-tent", "elm-tent", "elm-whisk", "elm-tent", "elm-tent"):
        assert site.send_http_request("POST", "/v1/events", {"item_id": item, "session_id": "retrying"}).status == 202
    site.wait_until_drained()
    events = site.send_http_request("GET", "/v1/users?session_id=retrying").json()["events"]
    assert [event["item_id"] for event in events] == ["elm-tent", "elm-whisk", "elm-tent"]


def test_event_of_erased_visitor_is_rejected_with_reason(site):
    site.send_http_request("DELETE", "/v1/users?user_id=gone")
    event = {"item_id": "elm-tent", "user_id": "gone", "timestamp": T0}
    response = site.send_http_request("POST", "/v1/events", event)
    assert (response.status, response.json()["accepted"]) == (400, 0) and "forgotten" in response.json()["error"]
    result = site.send_http_request("POST", "/v1/events", [event | {"user_id": "staying"}, event]).json()
    assert (result["accepted"], [rejection["element"] for rejection in result["rejected"]]) == (1, [1])
    assert not any('"gone"' in rejection["input"] for _, rejection in site.read_topic("rejected"))
