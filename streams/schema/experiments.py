"""Derives a scenario's experiments from its revisions. An experiment lasts while its arms stay the same."""

import json
from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b
from itertools import groupby
from typing import Any, NamedTuple

from .scenario_record import DEFAULT_METRIC, ExperimentDesign, Metric, ScenarioRecord

MAX_REVISIONS = 100  # per scenario, besides those that start or end an experiment


class Experiment(NamedTuple):
    """One experiment of a scenario. Times are epoch milliseconds."""

    design: ExperimentDesign
    record: ScenarioRecord  # the first revision
    end: int | None  # None while it runs
    winner: str | None  # the arm with which it was finished

    @property
    def start(self) -> int:
        return self.design.id or self.record.time

    @property
    def id(self) -> str:
        return str(self.start)

    @property
    def shares(self) -> dict[str, float]:
        """The share of each arm that gets visitors, with the control first."""
        shares = self.record.shares
        return {arm: shares[arm] for arm in sorted(shares, key=self.design.control.__ne__) if shares[arm]}

    def to_json_object(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "start": self.start,
            "end": self.end,
            "primary_metric": self.design.primary_metric,
            "control": self.design.control,
            "arms": self.record.arms,
            "winner": self.winner,
        }


def build_revision(
    name: str, body: dict[str, Any] | None, previous: ScenarioRecord | None, now: int, winner: str | None = None
) -> ScenarioRecord:
    """Return the revision that follows `previous`. It continues the running experiment unless `body` changes that."""
    time = max(now, previous.time + 1 if previous else 1)  # another replica's clock may be ahead
    record = ScenarioRecord(name, time, body, version=2, winner=winner)
    if body is None or len(record.active_arms) < 2:
        return record
    primary_metric, control = body.get("primary_metric") or DEFAULT_METRIC, body.get("control")
    design = previous.get_design() if previous and previous.arms == record.arms else None
    is_continued = design and design.primary_metric == primary_metric and control in (None, design.control)
    record.design = design if is_continued else _create_design(record, control, primary_metric)
    return record


def _create_design(record: ScenarioRecord, control: str | None, primary_metric: Metric) -> ExperimentDesign:
    """Return a design whose assignment depends on the arms' content, and not on how their JSON is written.

    The salt reshuffles the visitors when the arms change, so that no arm inherits the effects of an earlier one.
    """
    contents = {arm: _canonicalise_json(record.arms[arm]) for arm in record.active_arms}
    salt = blake2b("".join(sorted(contents.values())).encode(), digest_size=8).hexdigest()
    arms = sorted(contents, key=lambda arm: (contents[arm], arm))
    default_control = next((arm for arm in contents if arm.casefold() == "control"), record.active_arms[0])
    return ExperimentDesign(record.time, arms, control or default_control, primary_metric, salt)


def _canonicalise_json(value: Mapping[str, Any]) -> str:
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)


def sort_revisions(records: Iterable[ScenarioRecord]) -> list[ScenarioRecord]:
    """Return the distinct `records`, oldest first."""
    unique_records = {(record.ordering_key, record.name): record for record in records}
    return [unique_records[key] for key in sorted(unique_records)]


def _iter_experiment_runs(revisions: Iterable[ScenarioRecord]) -> Iterator[list[ScenarioRecord]]:
    """Yield the runs of consecutive `revisions` that belong to one experiment, or to none."""

    def get_experiment_key(record: ScenarioRecord) -> object:
        design = record.get_design()
        return design and (design.id, [(arm, record.shares[arm]) for arm in design.arms])

    return (list(run) for _, run in groupby(revisions, get_experiment_key))


def list_experiments(revisions: Iterable[ScenarioRecord]) -> list[Experiment]:
    """Return the experiments in one scenario's `revisions`, newest first."""
    first_records = [run[0] for run in _iter_experiment_runs(sort_revisions(revisions))]
    experiments = [
        Experiment(design, record, successor and successor.time, successor and successor.winner)
        for record, successor in zip(first_records, [*first_records[1:], None], strict=False)
        if (design := record.get_design())
    ]
    return experiments[::-1]


def group_by_scenario(records: Iterable[ScenarioRecord]) -> dict[str, list[ScenarioRecord]]:
    """Return the distinct revisions of each scenario, oldest first."""
    revisions_by_name: dict[str, list[ScenarioRecord]] = {}
    for record in sort_revisions(records):
        revisions_by_name.setdefault(record.name, []).append(record)
    return revisions_by_name


def trim_revisions(records: Iterable[ScenarioRecord]) -> list[ScenarioRecord]:
    """Return each scenario's latest `MAX_REVISIONS`, and the earlier ones that start or end an experiment."""
    return sort_revisions(
        record
        for revisions in group_by_scenario(records).values()
        for record in (*(run[0] for run in _iter_experiment_runs(revisions)), *revisions[-MAX_REVISIONS:])
    )
