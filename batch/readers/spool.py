"""Stores a catalogue's rows in a temporary file, so that memory use is independent of the attributes' size."""

import os
from array import array
from collections.abc import Iterator
from functools import cached_property
from typing import IO

import msgspec

from ...models.catalogue.entry import ItemUpdate

_NO_ROW = -1


class UpdateSpool:
    """An append-only collection of updates by item id. Iteration yields the ids in the order of their first rows."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("q", [0])
        self._previous_rows = array("q")  # for each row, the index of the same item's previous row
        self._last_rows: dict[str, int] = {}

    def __contains__(self, external_id: str) -> bool:
        return external_id in self._last_rows

    def __iter__(self) -> Iterator[str]:
        return iter(self._last_rows)

    def __len__(self) -> int:
        return len(self._last_rows)

    @property
    def row_count(self) -> int:
        return len(self._previous_rows)

    def append_update(self, update: ItemUpdate) -> None:
        self._offsets.append(self._offsets[-1] + self._file.write(msgspec.json.encode(update[1:])))
        self._previous_rows.append(self._last_rows.get(update.external_id, _NO_ROW))
        self._last_rows[update.external_id] = len(self._previous_rows) - 1

    @cached_property
    def _flushed_descriptor(self) -> int:
        self._file.flush()
        return self._file.fileno()

    def read_updates(self, external_id: str) -> list[ItemUpdate]:
        """Return the item's updates in file order. No update may be appended afterwards."""
        updates = []
        row_index = self._last_rows[external_id]
        while row_index != _NO_ROW:
            start, stop = self._offsets[row_index], self._offsets[row_index + 1]
            updates.append(
                ItemUpdate(external_id, *msgspec.json.decode(os.pread(self._flushed_descriptor, stop - start, start)))
            )
            row_index = self._previous_rows[row_index]
        return updates[::-1]
