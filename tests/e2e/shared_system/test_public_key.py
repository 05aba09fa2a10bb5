"""What a page can do with the public key, and the clients against a real server."""

import asyncio
import json
import re
import subprocess
import sys
import time
import warnings
from copy import copy
from dataclasses import replace

import httpx2
import jwt
import pytest
from harness import ROOT, require_program, wait_until

from swingstream.app.http.server import build_routes
from swingstream.app.local.processes import find_free_port
from swingstream.streams.schema.event import MESSAGE_FIELDS
from swingstream.streams.schema.requests import RequestParser
from swingstream_client import AsyncClient, Client, Request, SwingstreamError

API_KEY, ORIGIN = "a-key-that-is-long-enough-for-hs256", "https://shop.example"
PUBLIC_HEADERS = {"Authorization": "Bearer public", "Origin": ORIGIN}


@pytest.fixture(scope="module")
def server(site):
    """A second `serve` of the shared system, which has keys."""
    server = copy(site)
    server.children = {}
    limits = {"session_rate_limit": 5, "address_rate_limit": 12, "trusted_proxy": ("127.0.0.1",)}
    server.settings = replace(
        site.settings, port=find_free_port(), api_key=API_KEY, public_key="public", allow_origin=(ORIGIN,), **limits
    )
    server.start_roles("serve2").url = f"http://127.0.0.1:{server.settings.port}"
    scenario = {"n": 3, "fields": ["title"], "boost": [{"where": {"margin": 1}, "by": 2}]}
    server.send_http_request("PUT", "/v1/scenarios/public", scenario, headers={"Authorization": f"Bearer {API_KEY}"})
    yield server
    site.send_http_request("DELETE", "/v1/scenarios/public")
    server.stop_roles("serve2")


def post_public(server, route, body, **headers):
    return server.send_http_request("POST", f"/v1/{route}", body, headers=PUBLIC_HEADERS | headers)


def test_only_listed_routes_and_fields_are_open_to_the_public_key(server):
    routes = build_routes(server.state, server.cluster, None, None, None)[0]
    paths = [re.sub(r"\{.*?\}", "public", route.path) for route in routes]
    open_routes = {
        (method, path)
        for path in paths
        for method in ("GET", "HEAD", "POST", "PUT", "DELETE")
        for query, headers in (("", PUBLIC_HEADERS), ("?key=public", {}))
        if server.send_http_request(
            method,
            path + query,
            {"scenario": "public"} if method == "POST" and path == "/v1/recommend" else None,
            headers=headers,
        ).status
        != 403
    }
    assert len(paths) > 25 and open_routes == {("POST", "/v1/events"), ("POST", "/v1/recommend")}

    def find_open_fields(route, names, build_body):
        return {
            name
            for name in names
            if post_public(server, route, build_body({name: ""}), **{"X-Forwarded-For": "192.0.2.9"}).status != 403
        }

    names = RequestParser(server.settings).message_type.__struct_fields__
    list_fields = {"scenario", "anchors", "recent", "exclude", "query"}
    assert find_open_fields("recommend", names, lambda field: field | {"scenario": "public"}) == list_fields | {
        "session_id",
        "lists",
    }
    assert find_open_fields("recommend", names, lambda field: {"scenario": "public", "lists": [field]}) == list_fields
    assert find_open_fields("events", MESSAGE_FIELDS, lambda field: field) == {
        *("item_id", "session_id", "timestamp", "type", "dwell", "request_id", "context", "user_agent"),
        *("value", "order_id", "currency", "quantity", "price", "rating"),
    }
    assert [
        post_public(server, "recommend", body).status for body in ({}, {"lists": [{"scenario": "public"}, {}]})
    ] == [403] * 2


def test_public_result_has_only_the_scenarios_attributes_and_origins_are_checked(server):
    request = {"scenario": "public", "session_id": "s", "recent": ["elm-tent"]}
    response = post_public(server, "recommend", request)
    assert response.headers["Access-Control-Allow-Origin"] == ORIGIN and "warnings" not in response.json()
    assert {(*item["attributes"], item["trigger"]) for item in response.json()["items"]} == {("title", None)}
    assert post_public(server, "recommend", request, Origin="https://other.example").status == 403
    assert post_public(server, "recommend", request, Authorization=f"Bearer {API_KEY}").status == 403
    preflight = {
        "Origin": ORIGIN,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    assert server.send_http_request("OPTIONS", "/v1/recommend", headers=preflight).status == 200


def test_only_a_valid_token_names_a_user(server):
    def get_user(token):
        response = post_public(server, "recommend", {"scenario": "public", "user_token": token})
        return response.json().get("user_id", response.status)

    now = time.time()
    assert get_user(Client(server.url, API_KEY).create_user_token(7)) == "7"
    with warnings.catch_warnings(action="ignore"):
        invalid_tokens = [
            *(jwt.encode({"sub": "7"} | claims, API_KEY) for claims in ({}, {"exp": now - 60}, {"exp": now + 10**6})),
            jwt.encode({"sub": "7", "exp": now + 60}, "public"),
            jwt.encode({"sub": "7", "exp": now + 60}, None, "none"),
            "text",
            ["list"],
        ]
    assert list(map(get_user, invalid_tokens)) == [401] * len(invalid_tokens)


def test_events_are_limited_by_session_and_by_forwarded_address(server):
    def send_events(session, count, address, event_type="remove_from_cart"):
        events = [{"item_id": "elm-tent", "session_id": session, "type": event_type}] * count
        return post_public(server, "events", events, **{"X-Forwarded-For": f"10.9.9.9, {address}"})

    assert [send_events("one", 4, address).status for address in ("192.0.2.1", "192.0.2.2")] == [202, 429]
    responses = [send_events(f"many-{index}", 5, f"2001:db8::{index}") for index in range(3)]
    assert [response.status for response in responses] == [202, 202, 429] and int(responses[2].headers["Retry-After"])
    assert send_events("many-2", 5, "192.0.2.3").status == 202


def test_public_key_cannot_refund_an_order(server):
    order = {"item_id": "elm-tent", "order_id": "1", "session_id": "stranger"}
    refunds = [{"type": "Order Refunded"}, {"type": "return"}, {"quantity": -1}, {"value": -5}]
    statuses = [
        post_public(server, "events", order | refund, **{"X-Forwarded-For": "192.0.2.7"}).status for refund in refunds
    ]
    assert statuses == [403] * len(refunds)


def test_python_clients_send_and_recommend(server):
    assert Request.__annotations__.keys() == set(RequestParser(server.settings).message_type.__struct_fields__)

    async def fetch_page():
        async with AsyncClient(server.url, API_KEY, timeout=30) as client:
            assert (await client.send_items({"item_id": "elm-tent", "colour": "green"})).accepted == 1
            return await client.recommend(user_id="python", lists=[{"n": 2}, {"scenario": "public", "explain": True}])

    with Client(server.url, api_key=API_KEY, timeout=30) as client:
        accepted = client.send_events(
            {"user_id": "python", "item_id": item} for item in ("elm-tent", "", "elm-lantern")
        )
        assert (accepted.accepted, accepted.rejected[0].element) == (2, 1)
        wait_until(lambda: any(item.trigger for item in client.recommend(user_id="python").items))
        first, second = asyncio.run(fetch_page()).lists
        assert len(first.items) == 2 and second.items[0].attributes["title"] and second.explain[0].sentence
        assert client.get_similar_items("elm-tent", 1)[0].score > 0
        client.forget_user("python")
        with pytest.raises(SwingstreamError, match="unknown field `size`") as error:
            client.recommend(size=3)
        assert error.value.status_code == 400


def test_python_client_retries_with_the_same_timestamps(server):
    client = Client(server.url, API_KEY)
    send_request, bodies = client._http.request, []

    def time_out_once(**options):
        bodies.append(options["content"])
        response = send_request(**options)
        if len(bodies) == 1:
            raise httpx2.ReadTimeout("the response was lost")
        return response

    client._http.request = time_out_once
    assert client.send_events({"session_id": "retried", "item_id": "elm-tent"}).accepted == 1
    assert len(bodies) == 2 and bodies[0] == bodies[1] and b"timestamp" in bodies[0]


def test_packages_work_outside_the_checkout(server, site, tmp_path):
    def run_command(*arguments):
        return subprocess.run(arguments, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    uv, offline_options = (
        ROOT / ".uv/bin/uv",
        ("--python", sys.executable, "--no-build-isolation", "--offline", "--quiet"),
    )
    run_command("git", "init", "--quiet", "source")
    for git_arguments in (
        ("add", "--all"),
        ("-c", "user.name=test", "-c", "user.email=", "commit", "--quiet", "-m", "test"),
    ):
        run_command("git", "--git-dir", "source/.git", "--work-tree", ROOT, *git_arguments)
    git_url = f"git+file://{tmp_path}/source"
    run_command("git", "-C", "source", "checkout", "--quiet", ".")
    run_command(uv, "build", "--wheel", "source/clients/python", "--out-dir", ".", *offline_options)
    run_command(
        uv,
        "pip",
        "install",
        "--no-deps",
        "--no-cache",
        "--target",
        "packages",
        git_url,
        *tmp_path.glob("*.whl"),
        *offline_options,
    )
    source_files = run_command("git", "-C", "source", "ls-files", "app", "batch", "streams", "models").split()
    assert [name for name in source_files if not (tmp_path / "packages/swingstream" / name).exists()] == []
    script = f"""
import sys
sys.path.insert(0, "packages")
from swingstream_client import Client
print(len(Client({server.url!r}, {API_KEY!r}, timeout=30).recommend(n=2).items), "numpy" in sys.modules)
"""
    assert (
        run_command(sys.executable, "-c", script) == "2 False\n"
        and (tmp_path / "packages/swingstream_client/py.typed").exists()
    )

    run_command(require_program("npm"), "install", "--prefix", ".", "--offline", "--no-audit", git_url)
    token = Client(server.url, API_KEY).create_user_token("javascript")
    script = f"""
import {{ Client }} from "swingstream-client";
const errors = [], onError = (error) => errors.push(error.status);
const client = new Client("{server.url}", {{ publicKey: "public", userToken: "{token}", timeout: 30000, onError }});
const list = await client.recommend({{ scenario: "public" }});
const send = fetch;
globalThis.fetch = (...request) => send(...request).then(() => Promise.reject());
client.trackImpressions(list);
client.track(undefined);
client.trackClick(list, list.items[0].item_id);
const outcomes = [await client.flush()]; // the server has the events, but its answer is lost
globalThis.fetch = send;
outcomes.push(await client.flush());
client.userToken = "expired";
const next = await client.recommend({{ scenario: "public" }});
console.log(JSON.stringify([list.items[0].item_id, next.items.map((item) => item.item_id), outcomes, errors]));
"""
    clicked_id, next_ids, outcomes, errors = json.loads(run_command("node", "--input-type=module", "-e", script))
    assert clicked_id not in next_ids and (outcomes, errors) == ([False, True], [None, 400, 401])
    site.wait_until_drained()
    events = site.send_http_request("GET", "/v1/users?user_id=javascript").json()["events"]
    assert [(event["item_id"], event["type"]) for event in events] == [(clicked_id, "click")]
