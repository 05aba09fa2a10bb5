import json
import signal

import pytest
from browser import open_browser
from harness import wait_until
from local_servers import RedisServer
from playwright.sync_api import expect
from role_system import RoleSystem

MARKUP = "<b>x</b>"
SVG_IMAGE = '<svg xmlns="http://www.w3.org/2000/svg" width="8" height="8"/>'


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, site):
    page, errors, origin = browser.new_page(), [], f"http://127.0.0.1:{site.settings.port}"
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(origin) or errors.append(request.url))
    page.goto(origin)
    yield page
    assert not errors and not page.locator("b").count()
    page.close()


def test_click_reranks_list_and_session_page_shows_triggers(page):
    expect(page.locator("#recommended li").first).to_contain_text("popular right now")
    page.fill("#search", "elm tent")
    page.locator("#shelf button", has_text="Elm Tent").click()
    expect(page.locator("#recommended")).to_contain_text("because you clicked Elm Tent")
    expect(page.locator("#ranked-by")).to_have_text("ranked by dmr-1")
    page.click("nav >> text=Session")
    expect(page.locator("#triggers")).to_contain_text("Elm Tent")
    expect(page.locator("#attention")).to_contain_text("100%")
    expect(page.locator("#channels h2")).to_contain_text(["swing", "coclick", "match", "trending"])


def test_markup_is_escaped_and_neighbours_update_live(page, site):
    site.send_records("items", {"item_id": MARKUP, "title": MARKUP, MARKUP: MARKUP})
    site.send_records("events", MARKUP.encode())
    site.wait_until_drained()
    page.fill("#search", "x")
    page.locator("#shelf button", has_text=MARKUP).click()
    page.locator("#trail a", has_text=MARKUP).click()
    expect(page.locator("#item-title")).to_have_text(MARKUP)
    expect(page.locator("#neighbours")).to_contain_text("No neighbours")
    site.send_records(
        "events",
        [
            {"item_id": item, "user_id": user, "timestamp": 1_600_000_000}
            for item in (MARKUP, "elm-apron")
            for user in "pq"
        ],
    )
    expect(page.locator("#neighbours")).to_contain_text("Elm Apron")
    page.click("nav >> text=Health")
    expect(page.locator("#rejected")).to_contain_text(MARKUP)
    expect(page.locator("#models")).to_contain_text("in service")
    expect(page.locator("#plots svg")).to_have_count(6)


def test_editor_builds_and_keeps_every_kind_of_rule(page, site):
    page.goto(f"{page.url.partition('#')[0]}#scenarios?name=rules")
    page.fill("#preview-anchor", "elm-lantern")
    filter_form = page.locator("#rules > .rules").last
    for name, operator in (("price", "gt"), ("brand", "exists")):
        filter_form.locator("> button").click()
        filter_form.locator("> .condition [aria-label=Attribute]").last.fill(name)
        filter_form.locator("> .condition [aria-label=Operator]").last.select_option(operator)
    filter_form.locator("> .condition [aria-label=Operand]").first.select_option("anchor")
    for name, value in (("item_id", "alder-tent"), ("brand", "Elm")):
        filter_form.get_by_role("button", name="Add an alternative").click()
        filter_form.locator(".alternative [aria-label=Attribute]").last.fill(name)
        filter_form.locator(".alternative [aria-label=Value]").last.fill(value)
    page.get_by_role("button", name="Add a number or age boost").click()
    page.get_by_label("Attribute, such as margin").fill("price")
    page.get_by_label("Attributes in results").fill("title, price")
    expect(page.locator("#previewed li").first).to_contain_text("multiplied its odds by")
    page.click("#save")
    expect(page.locator("#scenario-state")).to_have_text("saved")
    expected_filter = {
        "price": {"gt": {"anchor": "price"}},
        "brand": {"exists": True},
        "$or": [{"item_id": {"in": "alder-tent"}}, {"brand": {"in": "Elm"}}],
    }
    scenario = {"filter": expected_filter, "boost": [{"field": "price", "power": 0.5}], "fields": ["title", "price"]}
    assert site.send_http_request("GET", "/v1/scenarios/rules").json() == scenario
    filter_form.locator(".alternative [aria-label=Value]").last.fill("Fir")
    page.get_by_label("Effect").select_option("half_life")
    expected_filter["$or"][1]["brand"]["in"], scenario["boost"] = "Fir", [{"field": "price", "half_life": "7d"}]
    wait_until(lambda: json.loads(page.input_value("#source")) == scenario)
    page.click("#discard")
    site.send_http_request("DELETE", "/v1/scenarios/rules")


def test_pages_fit_mobile_viewport(page):
    page.set_viewport_size({"width": 360, "height": 700})
    for tab, content_selector in (
        ("Try it", "#shelf button"),
        ("Item", "#neighbours li"),
        ("Session", "#channels li"),
        ("Scenarios", "#scenario-names > *"),
        ("Health", "#roles td"),
    ):
        page.click(f"nav >> text={tab}")
        expect(page.locator(content_selector).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_browsing_writes_no_events_or_impressions(page, site):
    def read_counters():
        status = site.get_status()
        return (
            status["click_through"],
            status["users"],
            site.cluster.fetch_offsets(site.cluster.list_partitions([site.settings.get_topic_name("events")])),
        )

    site.wait_until_drained()
    initial_counters = read_counters()
    page.fill("#search", "zzz")
    expect(page.locator("#shelf")).to_contain_text("No such item")
    for title in ("Elm Tent", "Elm Lantern"):
        page.fill("#search", title)
        page.locator("#shelf button", has_text=title).click()
    expect(page.locator("#trail a")).to_have_count(2)
    assert not {"Elm Tent", "Elm Lantern"} & set(page.locator("#recommended button").all_inner_texts())
    page.click("nav >> text=Session")
    expect(page.locator("#triggers li")).to_have_count(2)
    page.fill("#session-form [name=user_id]", "nobody")
    page.click("#session-form button")
    expect(page.locator("#triggers")).to_have_text("Nothing is stored about this visitor.")
    assert read_counters() == initial_counters


def test_search_reflects_catalogue_updates_and_matches_titles(page, site):
    site.send_records(
        "items", {"item_id": "blank", "title": " ", "x" * 50: "its value"}, {"item_id": "long", "title": "Kite " * 300}
    )
    page.fill("#search", "kite")
    expect(page.locator("#shelf button")).to_have_count(1)
    assert page.locator("#shelf button").bounding_box()["height"] < 150
    site.send_records("items", {"item_id": "long", "available": False})
    expect(page.locator("#shelf button")).to_contain_text("unavailable")

    page.set_viewport_size({"width": 360, "height": 700})
    page.click("nav >> text=Item")
    for search_text, selector, expected_text in (
        ("elm tent", "#strategies", "Bought together"),
        ("tents", "#item-matches", "Tent"),
        ("kite shop", "#item-matches", "No such item"),
        ("kite", "#item-matches", "unavailable"),
        ("zzz", "#item-matches", "No such item"),
        ("blank ", "#item-title", "blank"),
    ):
        page.fill("#item-form input", search_text)
        page.click("#item-form button")
        expect(page.locator(selector)).to_contain_text(expected_text)
        expect(page.locator(selector)).to_be_visible()
    assert page.locator("#item-fields dd", has_text="its value").bounding_box()["width"] > 100


def test_delayed_redraw_keeps_typed_text(page):
    expect(page.locator("#shelf button").first).to_be_visible()
    pending_routes = []
    page.route("**/dashboard/preview", lambda route: pending_routes.append(route))
    with page.expect_request("**/dashboard/preview"):
        page.click("nav >> text=Item")
    page.fill("#item-form input", "tents")
    page.unroute_all()
    expect(page.locator("#strategies")).to_contain_text("Bought together")
    expect(page.locator("#item-form input")).to_have_value("tents")


def test_item_pinned_in_browser_is_served(page, site):
    page.click("nav >> text=Scenarios")
    page.fill("#scenario-form input", "front page")
    page.click("#scenario-form button")
    expect(page.locator("#scenario-name")).to_have_text("front page")
    page.click("text=Add a pin")
    page.get_by_label("Item's id, or title").fill("willow-flash")
    page.get_by_label("Position, from 0").fill("1")
    for brand in ("Willow", "Elm", "Alder, Birch"):
        page.click("#rules > .rules > button:text('Add a condition')")
        page.get_by_label("Attribute").last.fill("brand")
        page.get_by_label("Value").last.fill(brand)
    expect(page.locator("#previewed li").nth(1)).to_contain_text("Willow Flash")
    assert site.send_http_request("GET", "/v1/scenarios/front page").status == 404
    page.on("dialog", lambda dialog: dialog.accept())
    page.click("#save")
    expect(page.locator("#scenario-state")).to_have_text("saved")

    served_ids = [
        item["item_id"] for item in site.request_via_kafka({"scenario": "front page", "user_id": "visitor"})["items"]
    ]
    assert served_ids[1] == "willow-flash" and {item.split("-")[0] for item in served_ids} == {"willow", "elm"}
    site.wait_for_archive()
    expect(page.locator("#arm-plots svg")).to_have_count(3)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.click("#delete")
    expect(page.locator("#scenario-names")).to_contain_text("No scenarios yet")


def open_scenario(page, site, name, body):
    assert site.send_http_request("PUT", f"/v1/scenarios/{name}", body).status == 200
    page.evaluate("name => location.hash = `scenarios?name=${name}`", name)
    expect(page.locator("#scenario-name")).to_have_text(name)
    expect(page.locator("#scenario-state")).to_have_text("saved")


def test_experiment_is_started_read_and_finished_without_json(page, site):
    page.on("dialog", lambda dialog: dialog.accept())
    open_scenario(page, site, "trial", {"n": 4})
    page.click("text=Add arms")
    page.get_by_label("Arm's name").last.fill("2")
    page.get_by_label("Primary metric").select_option("orders_per_visitor")
    for share_input, percent in zip(page.get_by_label("Share in percent").all(), ("60", "40"), strict=True):
        share_input.fill(percent)
    page.click("text=Add a pin")
    page.get_by_label("Item's id, or title").fill("willow-flash")
    expect(page.locator("#preview-by")).to_contain_text("arm 2")
    expect(page.locator("#previewed li").first).to_contain_text("Willow Flash")
    page.click("text=Save and start the experiment")
    expect(page.locator("#report-experiment")).to_contain_text("running")

    page.locator("#arm").select_option("")
    users_by_arm = {
        site.send_http_request("POST", "/v1/recommend", {"scenario": "trial", "user_id": user}).json()["arm"]: user
        for user in map(str, range(20))
    }
    for arm, user in users_by_arm.items():
        page.fill("#preview-user", user)
        expect(page.locator("#preview-by")).to_contain_text(f"arm {arm}")
    site.wait_for_archive()
    expect(page.locator("#arm-plots svg")).to_have_count(3)
    expect(page.locator("#verdict")).to_contain_text("too early to tell 2 from control in orders per visitor")

    page.locator("#winner").select_option("2")
    page.click("#finish")
    expect(page.locator("#report-experiment")).to_contain_text("finished with 2")
    expect(page.locator("#verdict")).to_contain_text("ended too early")
    assert site.send_http_request("GET", "/v1/scenarios/trial").json() == {
        "n": 4,
        "pin": [{"item_id": "willow-flash", "position": 0}],
    }
    page.locator("#revisions button").last.click()
    expect(page.locator("#revisions li")).to_have_count(4)
    page.click("#delete")
    expect(page.locator("#scenario-names")).not_to_contain_text("trial")


def test_edits_survive_another_editor_invalid_json_and_navigation(page, site):
    open_scenario(page, site, "other", {})
    open_scenario(page, site, "shared", {"n": 4})
    page.get_by_label("Length").fill("7")
    page.click("text=Add a pin")
    page.get_by_label("Item's id, or title").fill("Elm Tent")
    expect(page.locator("#previewed li").first).to_contain_text("Elm Tent")
    their_pin = {"item_id": "elm-lantern", "position": 1}
    site.send_http_request("PUT", "/v1/scenarios/shared", {"n": 5, "strategy": "new", "pin": [their_pin]})
    expect(page.locator("#their-changes")).to_contain_text('strategy: "new"')
    expect(page.locator("#their-changes")).to_contain_text("You both changed n: your edit replaces theirs")
    expect(page.locator("#save")).to_be_disabled()
    page.click("#merge-mine")

    page.once("dialog", lambda dialog: dialog.dismiss())  # an open dialog would block the click that caused it
    with page.expect_event("dialog"):
        page.click("#scenario-names >> text=other")
    page.click("#save")
    expect(page.locator("#scenario-state")).to_have_text("saved")
    assert site.send_http_request("GET", "/v1/scenarios/shared").json() == {
        "n": 7,
        "strategy": "new",
        "pin": [their_pin, {"item_id": "elm-tent", "position": 0}],
    }

    page.click("summary")
    page.fill("#source", "{")
    expect(page.locator("#scenario-state")).to_have_text("not saved")
    page.click("#discard")
    expect(page.locator("#scenario-state")).to_have_text("saved")
    page.goto("about:blank")
    for name in ("other", "shared"):
        site.send_http_request("DELETE", f"/v1/scenarios/{name}")


def test_session_page_shows_final_list_dates_dislikes_and_safe_links(page, site):
    page_url = f"http://127.0.0.1:{site.settings.port}/livez"
    page.route("**/picture.svg", lambda route: route.fulfill(content_type="image/svg+xml", body=SVG_IMAGE))
    site.send_records(
        "items",
        {"item_id": "pictured", "url": page_url, "image_url": f"{page_url}/picture.svg"},
        {"item_id": "scripted", "url": "javascript:alert(1)", "image_url": "data:image/png,x"},
    )
    events = [{"item_id": item, "user_id": "picky", "type": "dislike"} for item in ("pictured", "scripted")]
    events.append({"item_id": "elm-tent", "user_id": "earlier"})
    site.send_records("events", [event | {"timestamp": 1_600_000_000} for event in events])
    page.click("nav >> text=Session")
    page.fill("#session-form [name=user_id]", "picky ")
    page.click("#session-form button")
    expect(page.locator("#negatives li")).to_have_count(2)
    expect(page.locator("#negatives img")).to_have_js_property("naturalWidth", 8)
    expect(page.locator("#negatives .shop-link")).to_have_attribute("href", page_url)

    page.fill("#session-form [name=user_id]", "earlier")
    page.click("#session-form button")
    expect(page.locator("#attention")).to_contain_text("2020")
    served = site.send_http_request("POST", "/v1/recommend", {"user_id": "earlier", "n": 10}).json()["items"]
    expect(page.locator("#final-list li").first).to_have_attribute("data-key", served[0]["item_id"])
    site.send_records("items", [{"item_id": item, "deleted": True} for item in ("pictured", "scripted")])


def test_empty_pages_suggest_command_and_health_page_reports_outages(browser, kafka, tmp_path):
    settings = {"without_role": ("refresh", "score", "train"), "dashboard_events": True}
    with (
        RedisServer(tmp_path) as redis,
        RoleSystem(tmp_path, kafka=kafka.address, redis=redis.url, **settings) as system,
    ):
        system.start_roles("ingest", "serve")
        page = browser.new_page()
        for tab in ("item", "session", "scenarios", "health", "try"):
            page.goto(f"http://127.0.0.1:{system.settings.port}/#{tab}")
            expect(page.locator(f"#{tab} code").first).to_contain_text("swingstream ")
        system.send_records("events", {"item_id": "no-catalogue", "user_id": "u"})
        page.fill("#search", "no-catalogue")
        page.click("#shelf button")
        wait_until(lambda: len(system.read_topic("events")) == 2)
        page.click("nav >> text=Health")
        expect(page.locator("#state")).to_contain_text("healthy")

        system.children["serve"].process.send_signal(signal.SIGSTOP)
        expect(page.locator("#state")).to_have_text("Does not answer")
        system.children["serve"].process.send_signal(signal.SIGCONT)
        redis.kill()
        expect(page.locator("#plots h2", has_text="Lag")).to_contain_text("unknown")
        expect(page.locator("#state")).to_have_text("needs attention")
        page.close()
