import numpy as np
import pyarrow.parquet as pq
import pytest
from harness import T0
from live_site import InProcessSite

from swingstream.batch.archive.archive import Archive
from swingstream.batch.audience import write_audience
from swingstream.batch.backfill import backfill_events
from swingstream.models.core.hashing import hash_user_id
from swingstream.models.errors import UserError
from swingstream.streams.refresh.refresher import drain_stale_rows
from swingstream.streams.schema.event import Event
from swingstream.streams.schema.tables import to_event_table
from swingstream.streams.state.histories.writer import HistoryWriter


def test_audience_ranks_interested_users_without_buyers_dislikers_or_forgotten_ones(new_state, tmp_path):
    state, output_path = new_state(), tmp_path / "audience.parquet"
    InProcessSite(state, [{"item_id": size, "item_group_id": "tent"} for size in ("tent-2", "tent-4")])
    rows = [(None, f"visit-{index}", item, "click") for index in range(3) for item in ("tent-2", "stove")]
    rows += [
        *((user, None, "stove", "click") for user in ("related", "buyer", "disliker", "forgotten", "late-login")),
        ("viewer", None, "tent-2", "click"),
        ("unrelated", None, "sock", "click"),
        ("buyer", None, "tent-4", "purchase"),
        ("disliker", None, "tent", "dislike"),
        (None, "checkout", "tent-2", "purchase"),
        ("late-login", "checkout", "lamp", "impression"),
    ]
    events = [Event(item, T0 + index, user, session, kind) for index, (user, session, item, kind) in enumerate(rows)]
    backfill_events([to_event_table(events)], state, Archive(state.settings.dir))
    drain_stale_rows(state)
    HistoryWriter(state).erase_visitors(np.array([hash_user_id("forgotten")]))
    for user_count, expected_users in ((10, ["viewer", "related"]), (1, ["viewer"])):
        assert write_audience(state, ["tent-2"], user_count, output_path) == len(expected_users)
        assert pq.read_table(output_path)["user_id"].to_pylist() == expected_users
    with pytest.raises(UserError, match="'tnet' is neither"):
        write_audience(state, ["tnet"], 10, output_path)
