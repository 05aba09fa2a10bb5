"""The experiment report, built from event archives of simulated visitors."""

import shutil

import pytest
from harness import ROOT, T0
from simulated_experiment import ARMS

from swingstream.batch.archive.archive import COMPACTION_FILE_COUNT, Archive, RetentionCutoffs, drop_forgotten_events
from swingstream.batch.archive.erasure import ErasureJob
from swingstream.batch.experiments.report import ReportQuery, store_final_reports
from swingstream.batch.experiments.report import build_report as build_query_report
from swingstream.models.core.clock import DAY_MS, MINUTE_MS
from swingstream.models.core.hashing import hash_request_id, hash_session_id, hash_user_id
from swingstream.models.core.ragged import to_id_array
from swingstream.models.errors import UserError
from swingstream.streams.config import Settings
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.experiments import build_revision
from swingstream.streams.schema.messages import ServedList
from swingstream.streams.schema.scenario_record import ScenarioRecord
from swingstream.streams.schema.tables import to_event_table, to_events


def build_report(directory, since=None, until=None, name="home", **parameters):
    query = ReportQuery(name, since=since, until=until, **parameters)
    return build_query_report(Settings(dir=directory, history_age=100_000 * DAY_MS), query)


def get_arm_counts(report):
    return {
        arm: [totals[name] for name in ("visitors", "lists", "clicks", "orders", "revenue")]
        for arm, totals in report["arms"].items()
    }


def make_served_list(arm, user, session, request, time=T0, scenario="home"):
    return ServedList(time, scenario, arm, hash_user_id(user), hash_session_id(session), hash_request_id(request))


@pytest.fixture
def archive(tmp_path):
    directory = tmp_path / "a=[b]*"
    shutil.copytree(ROOT / "tests/formats/1/history", directory / "history")
    archive = Archive(directory)
    archive.data_directory.add_scenarios([ScenarioRecord("home", 0, {"arms": ARMS})])
    lists = [
        make_served_list("a", "ann", "s1", "r1"),
        make_served_list("a", "ann", "s2", "r2", T0 + DAY_MS),
        make_served_list("b", None, "s3", "r3"),
    ]
    lists += [make_served_list("b", "bob", "s4", "r4"), make_served_list("a", "eve", "s5", "r5", scenario="other")]

    def make_value_event(item, time, user, session, value, event_type="purchase"):
        return Event(item, T0 + time, user, session, event_type, value=value)

    events = [
        Event("x", T0 + 1, "ann", "s1", request_id="r1"),
        Event("x", T0 + 2, "ann", "s1", "cart", request_id="r1", value=99),  # the same item
        Event("y", T0 + 3, "ann", "s1", request_id="r1"),
        Event("z", T0 + 4, "ann", "s1", "dislike", request_id="r1"),
        Event("z", T0, None, "s3", "impression", request_id="r3"),
        Event("z", T0 + 5, "eve", "s5", request_id="r5"),
        make_value_event("early", -1, "ann", "s1", 1000),
        *(make_value_event(item, MINUTE_MS, "ann", "s1", 10) for item in "xy"),  # one order
        make_value_event("z", 2 * DAY_MS, "ann", "another device", 5),
        make_value_event("x", 3 * DAY_MS, "ann", None, 10, "refund"),
        make_value_event("x", MINUTE_MS, "logs in at the till", "s3", 7),
        make_value_event("x", MINUTE_MS, None, "s4", None),
        make_value_event("x", MINUTE_MS, "eve", "s5", 500),
    ]
    for _ in range(2):  # everything is delivered twice
        archive.add_lists(lists)
        archive.add_events(*drop_forgotten_events(to_event_table(events), archive))
    return archive


def test_report_counts_events_per_arm_after_first_served_list(archive):
    report = build_report(archive.data_directory.path)
    assert get_arm_counts(report) == {"a": [1, 2, 2, 2, 15], "b": [2, 2, 0, 2, 7]}
    assert (report["verdict"], report["warnings"]) == ("too early", [])
    assert get_arm_counts(build_report(archive.data_directory.path, until="2020-09-13"))["a"] == [1, 1, 2, 1, 20]
    assert build_report(archive.data_directory.path, until="20200913") == build_report(
        archive.data_directory.path, until="2020-09-13"
    )
    assert get_arm_counts(build_report(archive.data_directory.path, until="20991231")) == get_arm_counts(report)
    assert get_arm_counts(build_report(archive.data_directory.path, "2020-09-14", "2099-01-01")) == {
        "a": [1, 1, 0, 1, 5],
        "b": [0] * 5,
    }
    with pytest.raises(UserError, match="no scenario 'hme'"):
        build_report(archive.data_directory.path, name="hme")


def test_forgotten_user_is_removed_from_report_and_files(archive, new_state):
    archive.add_forgotten_ids(to_id_array([hash_user_id("ann")]))
    assert get_arm_counts(build_report(archive.data_directory.path)) == {"a": [0] * 5, "b": [2, 2, 0, 2, 7]}
    ErasureJob(new_state(), archive, lambda: None).run_step()
    assert not any(
        hash_user_id("ann") in archive.read_user_and_session_ids(path)[0] for path in archive.list_files("lists")
    )


def test_format_1_files_are_compacted_with_newer_files(archive):
    (old_path,) = archive.data_directory.path.glob("history/events/backfill*")
    old_path.rename(old_path.with_name("stream-0.parquet"))
    initial_count = archive.count_events()
    for index in range(COMPACTION_FILE_COUNT):
        archive.add_events(*drop_forgotten_events(to_event_table([Event("a", T0 + index, "u", value=1)]), archive))
    archive.compact_files()
    values = [event.value for table in archive.iter_events() for event in to_events(table)]
    assert (
        len(archive.list_files("events")) == 4
        and len(values) == initial_count + COMPACTION_FILE_COUNT
        and values.count(1) == COMPACTION_FILE_COUNT
    )


class ArchivedScenario:
    """Writes a scenario's revisions, lists and events to an event archive. Times are minutes after `T0`."""

    def __init__(self, directory):
        self.directory, self.archive, self.record, self.list_count = directory, Archive(directory), None, 0

    def save(self, minute, body, winner=None):
        self.record = build_revision("home", body, self.record, T0 + minute * MINUTE_MS, winner)
        self.archive.data_directory.add_scenarios([self.record])
        return str(self.record.time)

    def serve(self, minute, arm, user=None, session=None):
        self.list_count += 1
        served_list = make_served_list(arm, user, session, str(self.list_count), T0 + minute * MINUTE_MS)
        served_list.experiment = self.record.design.id if self.record.design else 0
        self.archive.add_lists([served_list])

    def add_events(self, *events):
        """Each event is (minute, type, item, value), and optionally a dict of further fields."""
        table = to_event_table(
            [
                Event(item, T0 + minute * MINUTE_MS, type=event_type, value=value, **{"user_id": "ann"} | dict(*fields))
                for minute, event_type, item, value, *fields in events
            ]
        )
        self.archive.add_events(*drop_forgotten_events(table, self.archive))


@pytest.fixture
def scenario(tmp_path):
    return ArchivedScenario(tmp_path)


def test_each_experiment_counts_only_its_own_period(scenario, tmp_path):
    scenario.save(0, {"n": 5})
    scenario.serve(1, None, "ann")
    first_id = scenario.save(100, {"arms": ARMS})
    scenario.serve(101, "a", "ann")
    scenario.save(150, {"n": 6, "arms": dict(reversed(ARMS.items()))})
    scenario.serve(151, "a", "ann")
    second_id = scenario.save(200, {"arms": ARMS | {"b": {"share": 0.5, "n": 3}}})
    scenario.serve(201, "b", "ann")
    scenario.save(300, {"arms": {"b": {"share": 1}}})
    scenario.serve(301, "b", "ann")
    scenario.add_events(*((minute, "purchase", "x", minute) for minute in (2, 102, 202, 302)))

    first, latest = build_report(tmp_path, experiment=first_id), build_report(tmp_path)
    assert get_arm_counts(first) == {"a": [1, 2, 0, 1, 102], "b": [0] * 5} and first["end"] == int(second_id)
    assert get_arm_counts(latest) == {"a": [0] * 5, "b": [1, 1, 0, 1, 202]} and latest["experiment"] == second_id
    assert get_arm_counts(build_report(tmp_path, experiment="all")) == {"all": [1, 5, 0, 4, 608]}
    with pytest.raises(UserError, match="no experiment '7'"):
        build_report(tmp_path, experiment="7")

    expiry_time = T0 + DAY_MS
    store_final_reports(Settings(dir=tmp_path), lambda: None, expiry_time)
    scenario.archive.remove_expired_rows(RetentionCutoffs(expiry_time, expiry_time))
    assert not scenario.archive.list_files("lists")
    assert (build_report(tmp_path, experiment=first_id), build_report(tmp_path)) == (first, latest)


def test_visitor_counts_once_after_login_and_is_left_out_if_in_two_arms(scenario, tmp_path):
    scenario.save(0, {"arms": ARMS})
    for minute, served in enumerate(
        [("a", None, "s1"), ("a", "ann", "s1"), ("a", "ann", "s2"), ("a", None, "s3"), ("b", None, "s4")], 1
    ):
        scenario.serve(minute, *served)
    scenario.add_events(
        *((9, "click", "x", None, {"user_id": "bob", "session_id": session}) for session in ("s3", "s4"))
    )
    report = build_report(tmp_path)
    assert get_arm_counts(report) == {"a": [1, 3, 0, 0, 0], "b": [0] * 5}
    assert report["warnings"] == ["1 visitor was seen in two arms, and left out of the comparison."]


@pytest.mark.parametrize(("share", "expected_count"), [(0.5, 2), (0.9, 1)])
def test_uneven_split_leaves_out_visitors_who_were_assigned_twice(scenario, tmp_path, share, expected_count):
    scenario.save(0, {"arms": {"a": {"share": share}, "b": {"share": 1 - share}}})
    visitors = [(None, "s1"), ("ann", "s1"), (None, "s2"), ("ann", "s2"), (None, "s3"), ("bob", "s3"), ("bob", "s4")]
    for minute, visitor in enumerate(visitors, 1):
        scenario.serve(minute, "a", *visitor)
    report = build_report(tmp_path)
    assert (report["arms"]["a"]["visitors"], len(report["warnings"])) == (expected_count, 2 - expected_count)


ORDER_1, ORDER_2 = {"order_id": "1"}, {"order_id": "2"}


@pytest.mark.parametrize(
    ("events", "expected_orders", "expected_revenue"),
    [
        (
            [(1, "purchase", "x", 30), (60, "purchase", "y", 100), (70, "return", "y", 100), (80, "refund", "y", 100)],
            2,
            30,
        ),
        ([(-9, "purchase", "x", 100), (1, "purchase", "x", 30), (70, "refund", "x", 100)], 1, 30),
        ([(1, "purchase", "x", 30), (70, "refund", "y", 100)], 1, 30),
        ([(1, "purchase", "x", 30), (70, "refund", "x", -10), (80, "refund", "x", 5)], 1, 15),
        ([(1, "purchase", "x", 30), (70, "refund", "x", 30), (80, "refund", "x", 30)], 1, 0),
        ([(1, "purchase", "x", 30, {"quantity": 3}), (70, "return", "x", None, {"quantity": -1})], 1, 20),
        ([(1, "purchase", "x", 30), (70, "purchase", "x", -10)], 1, 20),
        (
            [(1, "purchase", "x", 30, ORDER_1), (2, "purchase", "x", 30, ORDER_1), (3, "purchase", "x", 5, ORDER_2)],
            2,
            35,
        ),
        (
            [(-9, "purchase", "x", 30, ORDER_1), (1, "purchase", "x", 30, ORDER_2), (9, "refund", "x", 30, ORDER_1)],
            1,
            30,
        ),
        ([(1, "purchase", "x", 30, ORDER_2), (9, "refund", "x", 30, ORDER_1)], 1, 30),
        ([(1, "purchase", "x", 30, ORDER_1), (9, "refund", "fee", 20, ORDER_1 | {"user_id": "back office"})], 1, 10),
        ([(1, "purchase", "x", 30, {"currency": "USD"}), (9, "refund", "x", 20, {"currency": "JPY"})], 1, 30),
    ],
)
def test_refund_counts_once_and_only_against_its_purchase(
    scenario, tmp_path, events, expected_orders, expected_revenue
):
    scenario.save(0, {"arms": ARMS})
    scenario.serve(0, "a", "ann")
    scenario.add_events(*events)
    assert get_arm_counts(build_report(tmp_path))["a"][3:] == [expected_orders, expected_revenue]


def test_currencies_are_never_summed(scenario, tmp_path):
    scenario.save(0, {"arms": ARMS})
    scenario.serve(0, "a", "ann")
    purchases = [(1, 60, "USD"), (2, 10_000, "JPY"), (99, 40, "USD")]
    scenario.add_events(*((minute, "purchase", "x", value, {"currency": code}) for minute, value, code in purchases))
    report = build_report(tmp_path)
    assert (report["currency"], report["arms"]["a"]["revenue"]) == ("USD", 100) and "JPY" in report["warnings"][0]
    assert report["arms"]["a"]["revenue_by_currency"] == {"USD": 100, "JPY": 10_000}
    assert build_report(tmp_path, currency="jpy")["arms"]["a"]["revenue_per_visitor"]["value"] == 10_000
