"""Restores the arms of running experiments' users from the lists in the event archive."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...streams.schema.experiments import group_by_scenario
from ...streams.state.client.redis_state import RedisState
from ...streams.state.histories.assignments import AssignmentStore
from .archive import Archive
from .sql import query_archive

ENTRIES_PER_WRITE = 5000
_ARMS_SQL = """
SELECT visitor, arg_min(arm, timestamp) FROM (
    SELECT unnest([user_key, session_key]) AS visitor, arm, timestamp FROM lists ANTI JOIN forgotten ON user_key = owner
    WHERE scenario = $scenario AND experiment = $experiment AND user_key != 0
) ANTI JOIN forgotten ON visitor = owner
WHERE visitor != 0 GROUP BY visitor
"""


def restore_assignments(state: RedisState, archive: Archive, send_heartbeat: Callable[[], None]) -> None:
    """Store the first arm of each user, and of each of their sessions. It replaces any arm assigned since the loss."""

    def copy_arms(scenario_name: str, experiment_id: int, db: Any) -> None:
        store = AssignmentStore(state, scenario_name, experiment_id)
        cursor = db.execute(_ARMS_SQL, {"scenario": scenario_name, "experiment": experiment_id})
        while rows := cursor.fetchmany(ENTRIES_PER_WRITE):
            store.write_arms(dict(rows), should_replace=True)
            send_heartbeat()

    for name, revisions in group_by_scenario(archive.data_directory.read_scenarios()).items():
        if (design := revisions[-1].get_design()) and design.id:
            query_archive(archive.data_directory.path, partial(copy_arms, name, design.id))
