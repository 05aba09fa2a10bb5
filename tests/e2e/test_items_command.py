"""`swingstream items` against running roles."""

import json

from click.testing import CliRunner
from harness import T0, wait_until
from live_site import InProcessSite
from role_system import RoleSystem
from state_checks import read_stored_item

from swingstream.app.cli.main import cli
from swingstream.streams.schema.event import Event


def test_feed_changes_are_sent_and_replacement_survives_a_rebuild(kafka, redis_url, tmp_path):
    def sync_feed(rows, *flags):
        (tmp_path / "feed.csv").write_text("id,title,sale price\n" + "\n".join(rows.split()))
        arguments = ["items", str(tmp_path / "feed.csv"), "--json", *flags]
        result = CliRunner().invoke(cli, arguments, env=system.build_environment())
        summary = json.loads(result.stdout or "{}")
        return [summary.get(outcome) for outcome in ("added", "changed", "deleted", "unchanged")], str(result.exception)

    def list_served_items():
        return sorted(InProcessSite(system.state).recommend_item_ids(anchors=["a"]))

    with RoleSystem(tmp_path, kafka=kafka.address, redis=redis_url) as system:
        system.start_roles("ingest", "train")
        system.send_events([Event(item, T0, None, str(session)) for session in range(5) for item in ("a", "c", "spam")])
        assert sync_feed("a,Tent,9 b,Mat, c,Pan,") == ([3, 0, 0, 0], "None")
        record_count = len(system.read_topic("items"))
        assert sync_feed("a,Tent,9 b,Mat, c,Pan,")[0] == [0, 0, 0, 3]
        assert sync_feed("a,Tent, b,Mat, d,Pot,", "--replace", "--dry-run")[0] == [1, 1, 1, 1]
        assert "would delete 2 of the catalogue's 3" in sync_feed("a,Tent,", "--replace")[1]
        assert len(system.read_topic("items")) == record_count
        counts, error = sync_feed("a,Tent, b,Mat, c,Pan,with,extra,cells", "--replace")
        assert counts == [0, 1, 0, 1] and "bad rows" in error
        assert read_stored_item(system.state, "a").attributes == {"title": "Tent"}
        wait_until(lambda: "spam" in list_served_items())

        assert sync_feed("a,Tent, b,Mat,", "--replace") == ([0, 0, 1, 2], "None")
        assert not {"c", "spam"}.intersection(list_served_items())
        assert sync_feed("a,Tent, b,Mat, c,Pan,")[0] == [1, 0, 0, 2]
        system.wait_for_archive()
        system.state.reset_state()
        wait_until(lambda: read_stored_item(system.state, "spam") and system.get_status()["rebuilding"] is False)
        assert "c" in list_served_items() and "spam" not in list_served_items()
