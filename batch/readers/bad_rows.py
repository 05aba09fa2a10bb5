"""Counts the rows that a reader rejected, and reports the first few."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping

from ...models.errors import UserError
from ...streams.schema.omitted import OmissionCounts

log = logging.getLogger(__name__)

MAX_REPORTED = 10
RowLocator = Callable[[], str]  # returns a row's location; lazy, because it may scan the file


def format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name[:60]!r} ({count:,})" for name, count in Counter(counts).most_common(MAX_REPORTED))


class BadRowTracker:
    """Counts rejected rows by reason, and dropped events and fields by name."""

    def __init__(self) -> None:
        self.reasons: Counter[str] = Counter()
        self.examples: list[str] = []
        self.omitted = OmissionCounts()

    @property
    def rejected_count(self) -> int:
        return self.reasons.total()

    def add(self, locate_row: RowLocator, reason: str, row_count: int = 1) -> None:
        self.reasons[re.sub(r"'.*'", "…", reason)] += row_count
        if len(self.examples) < MAX_REPORTED:
            self.examples.append(f"{locate_row()}: {reason}")

    def merge_counts(self, other: BadRowTracker) -> None:
        self.reasons += other.reasons
        self.examples = (self.examples + other.examples)[:MAX_REPORTED]
        self.omitted.merge_counts(other.omitted)

    def log_summary(self, source: str, valid_row_count: int) -> None:
        """Log what was dropped from `source`. Raise UserError if rows were rejected and `valid_row_count` is 0."""
        if self.omitted.events:
            log.info(
                "%s: skipped the events that --event-type has no type for: %s",
                source,
                format_counts(self.omitted.events),
            )
        if self.omitted.skipped:
            message = "%s: skipped crawlers' events, cancelled orders, and events that show no interest: %s"
            log.info(message, source, format_counts(self.omitted.skipped))
        for message in self.omitted.unparsed.values():
            log.warning("%s: %s", source, message)
        if self.omitted.fields:
            log.warning(
                "%s: dropped bad or nested values, and kept their rows: %s", source, format_counts(self.omitted.fields)
            )
        summary = "\n  ".join(
            [
                f"{source}: {self.rejected_count:,} bad row{'' if self.rejected_count == 1 else 's'} left out",
                *self.examples,
            ]
        )
        if self.rejected_count and not valid_row_count:
            raise UserError(f"{summary}\nNo row could be used.")
        if self.rejected_count:
            log.warning("%s", summary)
