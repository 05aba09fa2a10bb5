"""Stored scenarios, as the code that Kafka and HTTP share applies them."""

from collections import Counter
from itertools import permutations

import pytest
from harness import T0
from live_site import InProcessSite
from local_servers import RedisServer

from swingstream.batch.archive.archive import Archive
from swingstream.batch.archive.assignments import restore_assignments
from swingstream.models.core.hashing import hash_user_id
from swingstream.models.core.ragged import to_id_array
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.experiments import MAX_REVISIONS, build_revision, list_experiments, trim_revisions
from swingstream.streams.schema.requests import build_click_request
from swingstream.streams.schema.scenario import AFTER_CLICK_SCENARIO, Scenario, adopt_arm, validate_scenario
from swingstream.streams.schema.scenario_record import ScenarioRecord
from swingstream.streams.state.client.retry import TRANSIENT_ERRORS
from swingstream.streams.state.histories.writer import HistoryWriter
from swingstream.streams.state.scenarios import read_scenario, read_scenario_bodies, save_revision, store_scenarios

ITEMS = [{"item_id": f"{colour}-{size}", "colour": colour, "size": size} for colour in "rgb" for size in range(4)]


@pytest.fixture
def site(new_state, monkeypatch):
    monkeypatch.setattr("swingstream.streams.serving.scenarios.CACHE_TTL_SECONDS", 0)
    return InProcessSite(new_state(), ITEMS)


def save_scenario(site, name, body, time=1):
    store_scenarios(site.state, [ScenarioRecord(name, time, body)])


def test_request_overrides_arm_and_scenario_but_filters_combine(site):
    arms = {"only": {"share": 1, "n": 3, "filter": {"size": {"lt": 3}}}}
    save_scenario(site, "home", {"n": 9, "filter": {"colour": ["r", "g"]}, "pin": [{"item_id": "g-2"}], "arms": arms})
    result = site.get_result(scenario="home")
    assert (result.scenario, result.arm, len(result.items), result.items[0].item_id) == ("home", "only", 3, "g-2")
    assert sorted(site.recommend_item_ids(scenario="home", n=9, filter={"colour": ["g", "b"], "size": {"gt": 0}})) == [
        "g-1",
        "g-2",
    ]
    assert len(site.recommend_item_ids(scenario="home", n=20, filter={})) == 6
    assert site.recommend_item_ids(scenario="home", pin=[])[0] == "g-2"

    save_scenario(site, "cart", {"strategy": "together", "allow_seen": True})
    assert site.get_result(scenario="cart").error == "the strategy together needs anchors"
    site.add_click("r-0")
    assert "r-0" in site.recommend_item_ids(scenario="cart", strategy="next", session_id="visit")
    assert "r-0" not in site.recommend_item_ids(scenario="cart", strategy="next", session_id="visit", allow_seen=False)


def test_exclusions_boosts_and_pins_combine_across_scenario_arm_and_request(site):
    def make_rules(colour, position):
        boost = {"where": {"colour": colour, "size": 1}, "by": 100 / 2**position}
        return {"exclude": [f"{colour}-0"], "boost": [boost], "pin": [{"item_id": f"{colour}-3", "position": position}]}

    save_scenario(site, "home", make_rules("r", 0) | {"arms": {"only": {"share": 1} | make_rules("g", 1)}})
    items = site.recommend_item_ids(scenario="home", **make_rules("b", 2))
    assert items[:6] == ["r-3", "g-3", "b-3", "r-1", "g-1", "b-1"] and sorted(items[6:]) == ["b-2", "g-2", "r-2"]
    assert site.recommend_item_ids(scenario="home", exclude=[], boost=[], pin=[]) == site.recommend_item_ids(
        scenario="home"
    )


def test_stored_scenario_over_rule_limits_is_still_served(site):
    body = {"filter": {f"a{index}": {"ne": 1} for index in range(20)}}
    body["arms"] = {"only": {"share": 1, "max_per": {f"b{index}": 1 for index in range(20)}}}
    with pytest.raises(ValueError, match="name 40 attributes; the limit is 32"):
        validate_scenario("old", body, site.parser)
    save_scenario(site, "old", body)
    assert len(site.recommend_item_ids(scenario="old")) == 12


def test_latest_scenario_record_wins_in_any_order(site):
    assert site.get_result(scenario="home").error == "there is no scenario 'home'"
    save_scenario(site, "home", {"n": 2}, time=2)
    save_scenario(site, "home", {"n": 1}, time=1)
    assert len(site.recommend_item_ids(scenario="home")) == 2
    save_scenario(site, "home", None, time=3)
    save_scenario(site, "home", {"n": 2}, time=2)
    assert site.get_result(scenario="home").error and read_scenario_bodies(site.state) == {}


def test_click_result_uses_after_click_scenario(site):
    def get_click_result():
        return site.recommender.recommend_batch([build_click_request(Event("r-0", T0, "ann"))])[0]

    assert (len(get_click_result().items), get_click_result().scenario) == (12, None)
    save_scenario(site, AFTER_CLICK_SCENARIO, {"n": 2})
    assert (len(get_click_result().items), get_click_result().scenario) == (2, AFTER_CLICK_SCENARIO)
    assert len(site.recommender.impressions.take_served_lists()) == 2


EVEN_ARMS = {"arms": {"a": {"share": 0.5}, "b": {"share": 0.5}}}


def start_experiment(state, body=EVEN_ARMS, name="home"):
    return save_revision(state, name, lambda current: build_revision(name, body, current, T0))


def list_hashed_arms(site, name, body, count=200):
    scenario = Scenario(build_revision(name, body, None, T0), site.parser)
    return [scenario.hash_to_arm(hash_user_id(str(index))).name for index in range(count)]


def test_assignment_is_proportional_and_independent_across_scenarios_and_experiments(site):
    body = {"arms": {"a": {"share": 0.2}, "off": {"share": 0}, "b": {"share": 0.8}}}
    changed_body = {"arms": body["arms"] | {"b": {"share": 0.8, "n": 3}}}
    expected = {("a", "a"): 400, ("a", "b"): 1600, ("b", "a"): 1600, ("b", "b"): 6400}
    for other in (("other", body), ("one", changed_body)):
        pairs = zip(list_hashed_arms(site, "one", body, 10_000), list_hashed_arms(site, *other, 10_000), strict=True)
        assert Counter(pairs) == pytest.approx(expected, abs=120)


def test_assignment_and_control_do_not_depend_on_json_key_order(site):
    arms = {"control": {"share": 0.5}, "2": {"share": 0.25, "explore": 0.0, "n": 3}, "x": {"share": 0.25}}
    expected = list_hashed_arms(site, "home", {"arms": arms})
    for entries in permutations((arms | {"2": {"n": 3, "explore": 0, "share": 0.25}}).items()):
        assert list_hashed_arms(site, "home", {"arms": dict(entries)}) == expected
        assert build_revision("home", {"arms": dict(entries)}, None, T0).design.control == "control"


def test_visitor_keeps_arm_at_login_on_other_devices_and_after_data_loss(site):
    record, archive = start_experiment(site.state), Archive(site.state.settings.dir)

    def get_arms(**prefixes):
        visitors = ({field: f"{prefix}{index}" for field, prefix in prefixes.items()} for index in range(30))
        return [site.get_result(scenario="home", **visitor).arm for visitor in visitors]

    expected = get_arms(session_id="phone")
    assert set(expected) == {"a", "b"}
    assert get_arms(user_id="u", session_id="phone") == get_arms(user_id="u", session_id="laptop") == expected
    assert get_arms(user_id="u") == get_arms(session_id="laptop") == expected

    archive.data_directory.add_scenarios([record])
    archive.add_lists(site.recommender.impressions.take_served_lists())
    site.state.delete_keys(b"*s:*")
    assert get_arms(user_id="u") != expected
    restore_assignments(site.state, archive, lambda: None)
    assert get_arms(user_id="u") == get_arms(session_id="laptop") == expected


def test_users_who_share_a_session_id_are_assigned_separately_and_erased(site):
    start_experiment(site.state)
    arms = {site.get_result(scenario="home", user_id=user, session_id="mailer").arm for user in range(20)}
    assert arms == {"a", "b"}
    HistoryWriter(site.state).erase_visitors(to_id_array(hash_user_id(str(user)) for user in range(20)))
    site.get_result(scenario="home", user_id=0)
    assert len(site.state.connection.client.keys(site.state.get_key("s:*"))) == 1  # the session


@pytest.mark.parametrize("arm_filter", [{"size": {"gt": 0}}, {"colour": ["g", "b"]}, {}])
def test_finished_scenario_serves_what_its_arm_served(site, arm_filter):
    arm = {"share": 1, "n": 5, "filter": arm_filter, "exclude": ["g-1"], "pin": [{"item_id": "g-3"}], "max_per": {}}
    body = {"n": 2, "filter": {"colour": ["r", "g"]}, "exclude": ["g-2"], "max_per": {"colour": 1}, "arms": {"b": arm}}
    save_scenario(site, "running", body)
    save_scenario(site, "finished", adopt_arm(body, "b", site.parser))
    assert site.recommend_item_ids(scenario="finished") == site.recommend_item_ids(scenario="running") != []


def test_old_revisions_are_trimmed_but_no_experiment_is_lost():
    revisions = [None]
    bodies = [EVEN_ARMS, EVEN_ARMS | {"n": 1}, EVEN_ARMS | {"primary_metric": "orders_per_visitor"}]
    for body in (*bodies, *({"n": n} for n in range(1, 2 * MAX_REVISIONS))):
        revisions.append(build_revision("home", body, revisions[-1], T0))
    trimmed = trim_revisions(revisions[1:])
    assert len(trimmed) == MAX_REVISIONS + 3
    assert [(experiment.start, experiment.end) for experiment in list_experiments(trimmed)] == [
        (T0 + 2, T0 + 3),
        (T0, T0 + 2),
    ]


def test_save_that_fails_or_arrives_late_has_no_effect(new_state, tmp_path, monkeypatch):
    with RedisServer(tmp_path) as redis:
        state = new_state(redis=redis.url)
        record = start_experiment(state)
        state.connection.client.config_set("maxmemory", 1)
        with pytest.raises(TRANSIENT_ERRORS):
            start_experiment(state, {"n": 1})
        state.connection.client.config_set("maxmemory", 0)

        monkeypatch.setattr("swingstream.streams.state.scenarios.SAVE_DEADLINE_MS", -1000)
        attempts = [build_revision("home", {"n": 2}, record, T0)]
        with pytest.raises(IndexError):  # a second attempt shows that Redis refused the first
            save_revision(state, "home", lambda _: attempts.pop())
        assert read_scenario(state, "home") == record
