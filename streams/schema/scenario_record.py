"""The stored form of one revision of a scenario."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

Metric = Literal["click_through", "orders_per_visitor", "revenue_per_visitor"]
DEFAULT_METRIC: Metric = "click_through"


class ExperimentDesign(Struct, frozen=True):
    """The parameters that are fixed when an experiment starts."""

    id: int  # the start time, which also marks its served lists; 0 if a record of version 1 started it
    arms: list[str]  # in the order in which they divide the hash range
    control: str
    primary_metric: Metric = DEFAULT_METRIC
    salt: str = ""


class ScenarioRecord(Struct):
    """A record of the internal `scenarios` topic. Among the records with one `name`, the latest applies."""

    name: str
    time: int  # also identifies the revision
    body: dict[str, Any] | None  # None deletes the scenario
    version: Literal[1, 2] = 1  # version 1 has none of the following fields
    design: ExperimentDesign | None = None
    winner: str | None = None  # the arm with which this revision finished an experiment

    @property
    def ordering_key(self) -> tuple[int, bytes]:
        """The key that orders the records of one scenario: the time, then the encoded body to break ties."""
        return self.time, msgspec.json.encode(self.body)

    @property
    def arms(self) -> dict[str, dict[str, Any]]:
        return (self.body or {}).get("arms") or {}

    @property
    def shares(self) -> dict[str, float]:
        return {name: arm["share"] for name, arm in self.arms.items()}

    @property
    def active_arms(self) -> list[str]:
        """The arms that get visitors."""
        return [name for name, share in self.shares.items() if share]

    @property
    def models(self) -> set[str]:
        return {fields["model"] for fields in (self.body or {}, *self.arms.values()) if fields.get("model")}

    def get_design(self) -> ExperimentDesign | None:
        """Return the design of the experiment that runs under this revision. In version 1, key order defines it."""
        if self.version == 1 and len(arms := self.active_arms) > 1:
            return ExperimentDesign(0, arms, control=arms[0])
        return self.design
