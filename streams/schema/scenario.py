"""Parses scenarios: named presets of request fields, optionally with experiment arms that split the visitors."""

import re
from bisect import bisect_right
from collections.abc import Mapping
from hashlib import blake2b
from itertools import accumulate
from typing import Any, NamedTuple, get_args

import msgspec

from ...models.catalogue.conditions import AND_KEY
from ...models.core.hashing import NO_ID
from ...models.errors import UserError
from .requests import Preset, RequestParser
from .rule_limits import check_rule_limits
from .scenario_record import Metric, ScenarioRecord

AFTER_CLICK_SCENARIO = "after-click"  # if stored, this scenario applies to the results that follow clicks
MAX_ARMS, MAX_SCENARIO_BYTES = 20, 100_000
SHARE_SUM_TOLERANCE = 0.011  # lets three arms have 0.33 each
_NAME_PATTERN = re.compile(r"\w[\w .-]{0,63}")
_EXPERIMENT_FIELDS = ("arms", "control", "primary_metric")
_PER_REQUEST_FIELDS = ("request_id", "user_id", "session_id", "timestamp", "recent", "scenario", "explain", "lists")


class Arm(NamedTuple):
    """An experiment arm: its share of the visitors and its request fields."""

    name: str | None  # None if the scenario has no arms
    share: float
    preset: Preset


class Scenario:
    """A validated scenario. A scenario without arms has one unnamed arm."""

    def __init__(self, record: ScenarioRecord, parser: RequestParser) -> None:
        """Parse the body of `record`. Any exception means that its name or its body is invalid."""
        self.name = _validate_name(record.name, "a scenario")
        body = record.body or {}
        base_preset = _parse_preset(_select_request_fields(body), parser)
        arm_fields = body.get("arms") or {}
        if not isinstance(arm_fields, dict) or len(arm_fields) > MAX_ARMS:
            raise UserError(f"arms must be an object of at most {MAX_ARMS} arms, keyed by name")
        arms = [_parse_arm(arm, fields, base_preset, parser) for arm, fields in arm_fields.items()]
        self.arms = {arm.name: arm for arm in arms or [Arm(None, 1, base_preset)]}
        if abs((share_sum := sum(arm.share for arm in self.arms.values())) - 1) > SHARE_SUM_TOLERANCE:
            raise UserError(f"the arms' shares must add up to 1, not {share_sum:g} ({share_sum:.0%})")
        if body.get("control") not in (None, *record.active_arms):
            raise UserError(
                f"control must name an arm with a share above 0: {', '.join(record.active_arms) or 'there is none'}"
            )
        if body.get("primary_metric") not in (None, *get_args(Metric)):
            raise UserError(f"primary_metric must be one of {', '.join(get_args(Metric))}")
        # Validate each arm with placeholders, because a request can supply the anchors and candidates.
        placeholder_preset = Preset({"anchors": ["any"], "candidates": []}, {})
        for arm in self.arms.values():
            parser.apply_preset(parser.parse_request(b"{}"), placeholder_preset.merge_overrides(arm.preset))

        design = record.get_design()
        active_arms = [arm for arm in self.arms.values() if arm.share]
        self.experiment_id = design.id if design else 0
        self._control = self.arms[design.control] if design else active_arms[0]
        self._hashed_arms = [self.arms[name] for name in design.arms] if design else active_arms
        self._cumulative_shares = list(accumulate(arm.share for arm in self._hashed_arms))
        self._salt = (self.name + (design.salt if design else "")).encode()

    def hash_to_arm(self, visitor_id: int) -> Arm:
        """Return the arm into whose share `visitor_id` hashes, or the control for `NO_ID`."""
        if visitor_id == NO_ID:
            return self._control
        fraction = int.from_bytes(blake2b(visitor_id.to_bytes(8) + self._salt, digest_size=6).digest()) / 2**48
        return self._hashed_arms[bisect_right(self._cumulative_shares, fraction * self._cumulative_shares[-1])]


def validate_scenario(name: str, body: dict[str, Any], parser: RequestParser) -> None:
    """Raise an exception unless `body` can be saved as the scenario `name`."""
    if len(msgspec.json.encode(body)) > MAX_SCENARIO_BYTES:
        raise UserError(f"a scenario can have at most {MAX_SCENARIO_BYTES:,} bytes")
    Scenario(ScenarioRecord(name, 0, body), parser)
    # A scenario that is already stored is served even if it exceeds these limits.
    for arm_fields in (body.get("arms") or {"": {}}).values():
        check_rule_limits([body, arm_fields])


def adopt_arm(body: Mapping[str, Any], arm_name: str, parser: RequestParser) -> dict[str, Any]:
    """Return a scenario without arms that serves what the arm `arm_name` of the scenario `body` serves."""
    arms = body.get("arms") or {}
    if arm_name not in arms:
        raise UserError(
            f"arm must be one of {', '.join(arms)}, not {arm_name[:80]!r}" if arms else "the scenario has no arms"
        )
    fields = _select_request_fields(body)
    additive_fields = {option.name for option in parser.options if option.combine}
    for field, value in arms[arm_name].items():
        if field == "share" or value is None:
            continue
        base_value = fields.get(field) if field in additive_fields else None
        if base_value and isinstance(value, list):
            fields[field] = base_value + value
        elif base_value and field == "filter":
            fields[field] = (
                base_value | value if base_value.keys().isdisjoint(value) else {AND_KEY: [base_value, value]}
            )
        else:
            fields[field] = value
    return fields


def _select_request_fields(body: Mapping[str, Any]) -> dict[str, Any]:
    return {field: value for field, value in body.items() if field not in _EXPERIMENT_FIELDS}


def _validate_name(name: str, subject: str) -> str:
    if not _NAME_PATTERN.fullmatch(name):
        raise UserError(
            f"{name[:80]!r} can't name {subject}: use up to 64 letters, digits, spaces, dots, underscores and hyphens"
        )
    return name


def _parse_preset(fields: Mapping[str, Any], parser: RequestParser) -> Preset:
    for field in _PER_REQUEST_FIELDS:
        if field in fields:
            raise UserError(f"{field} belongs to one request, so a scenario can't have it")
    return parser.build_preset(msgspec.convert(fields, parser.list_type))


def _parse_arm(name: str, fields: Any, base_preset: Preset, parser: RequestParser) -> Arm:
    _validate_name(name, "an arm")
    share = fields.get("share") if isinstance(fields, dict) else None
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
        raise UserError(f"arm {name} needs a share from 0 to 1")
    try:
        arm_preset = _parse_preset({field: value for field, value in fields.items() if field != "share"}, parser)
    except ValueError as error:
        raise UserError(f"arm {name}: {error}") from error
    return Arm(name, share, base_preset.merge_overrides(arm_preset))
