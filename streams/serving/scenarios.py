"""Applies stored scenarios to requests."""

import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from cachetools import LRUCache

from ...models.errors import UserError
from ..data_directory import DataDirectory
from ..schema.decode import format_rejection_reason
from ..schema.requests import ParsedRequest, RequestParser
from ..schema.scenario import AFTER_CLICK_SCENARIO, Arm, Scenario
from ..schema.scenario_record import ScenarioRecord
from ..state.client.redis_state import RedisState
from ..state.client.state_config import StateMismatchError
from ..state.recovery.checkpoint_store import CheckpointStore, require_intact_catalogue
from ..state.scenarios import read_scenario
from .arm_assigner import assign_arms

CACHE_TTL_SECONDS = 0.5
MAX_CACHED_BYTES = 100_000_000


class _CacheEntry(NamedTuple):
    """A cached scenario, with the monotonic time at which it was last read from Redis."""

    read_at: float
    record: ScenarioRecord | None
    scenario: Scenario | None


def _estimate_bytes(entry: _CacheEntry) -> int:
    """Estimate the memory of `entry`.

    Parsed rules take about ten times the size of their JSON, and each arm may have its own arrays for the shared rules.
    """
    json_byte_count = len(entry.record.ordering_key[1]) if entry.record else 0
    return 1000 + json_byte_count * (10 + 2 * (len(entry.scenario.arms) if entry.scenario else 0))


class ScenarioResolver:
    """Reads scenarios from Redis, caches them and applies them to requests."""

    def __init__(self, state: RedisState) -> None:
        self._state = state
        self._parser = RequestParser(state.settings)
        self._cache: LRUCache[str, _CacheEntry] = LRUCache(MAX_CACHED_BYTES, _estimate_bytes)

    def apply_scenarios(self, requests: Sequence[ParsedRequest]) -> list[ParsedRequest | UserError]:
        """Return each of `requests` with its scenario applied, or the reason why it can't be served."""
        outcomes: list[ParsedRequest | UserError] = list(requests)
        indices_by_name: dict[str | None, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            if request.overrides is not None:
                indices_by_name[request.scenario].append(index)
        for name, indices in indices_by_name.items():
            group = [requests[index] for index in indices]
            try:
                scenario = self._get_scenario(name or AFTER_CLICK_SCENARIO, is_required=name is not None)
                arms = assign_arms(self._state, scenario, group) if scenario else repeat(None)
                group_outcomes = [
                    self.apply_arm(request, scenario, arm) for request, arm in zip(group, arms, strict=False)
                ]
            except StateMismatchError:
                raise
            except UserError as error:
                group_outcomes = [error] * len(group)
            for index, outcome in zip(indices, group_outcomes, strict=True):
                outcomes[index] = outcome
        return outcomes

    def apply_arm(
        self, request: ParsedRequest, scenario: Scenario | None, arm: Arm | None
    ) -> ParsedRequest | UserError:
        """Return `request` with the fields of `arm`, or the error if they are invalid together."""
        assert request.overrides is not None
        try:
            if scenario is None or arm is None:
                return self._parser.apply_preset(request, request.overrides)
            return self._parser.apply_preset(
                request._replace(scenario=scenario.name, experiment_id=scenario.experiment_id),
                arm.preset.merge_overrides(request.overrides),
                arm.name,
            )
        except UserError as error:
            return error

    def invalidate_scenario(self, name: str) -> None:
        """Expire the cached scenario `name`. Call this after saving it, so that the change applies at once."""
        if name in self._cache:
            self._cache[name] = self._cache[name]._replace(read_at=-CACHE_TTL_SECONDS)

    def _get_scenario(self, name: str, is_required: bool) -> Scenario | None:
        entry = self._cache.get(name)
        if (
            entry is None
            or time.monotonic() > entry.read_at + CACHE_TTL_SECONDS
            or (is_required and not entry.scenario)
        ):
            entry = self._reload_entry(name, entry, is_required)
            if entry.record or not is_required:  # unknown names from requests are not cached
                self._cache[name] = entry
        if is_required and not entry.scenario:
            raise UserError(f"there is no scenario {name!r}")
        return entry.scenario

    def _reload_entry(self, name: str, entry: _CacheEntry | None, is_required: bool) -> _CacheEntry:
        record = read_scenario(self._state, name)
        if entry and entry.record and (record is None or record.ordering_key <= entry.record.ordering_key):
            return entry._replace(read_at=time.monotonic())  # an older record in Redis means data loss
        if record is None and is_required:
            require_intact_catalogue(
                CheckpointStore(self._state).detect_data_loss({}, DataDirectory(self._state.settings.dir))
            )
        try:
            scenario = Scenario(record, self._parser) if record and record.body is not None else None
        except Exception as error:  # for example, an option of a --plugin that this process has not loaded
            raise UserError(f"scenario {name!r} can't be used here: {format_rejection_reason(error)}") from error
        return _CacheEntry(time.monotonic(), record, scenario)
