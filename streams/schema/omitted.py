"""Counts the events and fields that decoding skipped without rejecting a record."""

from collections import defaultdict


class OmissionCounts:
    """Counts of skipped events and ignored fields, by name."""

    __slots__ = ("ambiguities", "events", "fields", "skipped", "unparsed")

    def __init__(self) -> None:
        self.events: dict[str, int] = defaultdict(int)  # events that --event-type skips
        self.skipped: dict[str, int] = defaultdict(int)  # crawlers' events, and standard events without an interest
        self.fields: dict[str, int] = defaultdict(int)  # unknown fields, and optional fields with invalid values
        # Messages, by attribute name, about the first value that was stored as text instead of being interpreted.
        self.unparsed: dict[str, str] = {}
        self.ambiguities: dict[str, str] = {}  # the same, where a setting would determine the meaning

    def merge_counts(self, other: OmissionCounts) -> None:
        for name in ("events", "skipped", "fields"):
            for key, count in getattr(other, name).items():
                getattr(self, name)[key] += count
