"""Assigns the visitors of a batch to arms, so that a visitor keeps their arm when they log in.

An anonymous session's arm is the hash of its id. A user takes the arm of the session in which they first appear, and
keeps it on every device. That session then belongs to them, so another user in it gets the hash of their own id.
"""

from collections.abc import Sequence
from contextlib import suppress

from ...models.core.hashing import NO_ID
from ..schema.requests import ParsedRequest
from ..schema.scenario import Arm, Scenario
from ..state.client.redis_state import RedisState
from ..state.client.retry import TRANSIENT_ERRORS
from ..state.histories.assignments import AssignmentStore
from ..state.lookup import check_visitors_erased


def assign_arms(state: RedisState, scenario: Scenario, requests: Sequence[ParsedRequest]) -> list[Arm]:
    """Return the arm of each of `requests`. New assignments are stored, except those of previews."""
    if not scenario.experiment_id:
        return [scenario.hash_to_arm(request.query.user or request.query.session) for request in requests]
    store = AssignmentStore(state, scenario.name, scenario.experiment_id)
    visitor_ids = {visitor_id for request in requests for visitor_id in (request.query.user, request.query.session)}
    known_arms = store.read_arms(list(visitor_ids - {NO_ID}))
    new_arms: dict[int, str] = {}
    arms = []
    for request in requests:
        user, session = request.query.user, request.query.session
        unclaimed_session = NO_ID if session in known_arms else session
        known_name = known_arms.get(user or session)
        arm = scenario.arms[known_name] if known_name else scenario.hash_to_arm(unclaimed_session or user)
        arms.append(arm)
        if user and arm.name and request.should_record_impressions:
            entries = {} if known_name else {user: arm.name}
            if unclaimed_session and (entries or scenario.hash_to_arm(session) is not arm):
                entries[session] = arm.name
            known_arms |= entries
            new_arms |= entries
    if new_arms:
        with suppress(*TRANSIENT_ERRORS):  # a Redis that is out of memory must still serve requests
            erased_flags = check_visitors_erased(state, list(new_arms))
            entry_flags = zip(new_arms.items(), erased_flags, strict=True)
            store.write_arms(dict(entry for entry, is_erased in entry_flags if not is_erased))
    return arms
