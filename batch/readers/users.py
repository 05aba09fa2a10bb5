"""Reads a file of users: a table with a user_id column, or one id on each line."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...models.errors import UserError
from ...streams.config import ReadSettings
from ...streams.schema.event import parse_nullable_id
from ...streams.schema.field_mapping import FieldMapping
from .bad_rows import BadRowTracker
from .chunk_reader import ChunkReader
from .files import find_files


def read_users(source: str | Path, settings: ReadSettings) -> list[str]:
    """Return the distinct user ids of `source`, in file order."""
    chunk_reader = ChunkReader(
        replace(settings, header=settings.header or ("user_id",)), FieldMapping(settings), BadRowTracker(), "user_id"
    )

    def iter_user_ids() -> Iterator[str | None]:
        for chunk in (chunk for path in find_files(source) for chunk in chunk_reader.iter_chunks(path)):
            for record, _ in chunk.iter_records():
                user = chunk_reader.mapping.map_fields(record)[0].get("user_id") if isinstance(record, dict) else record
                yield parse_nullable_id(user, "user_id")

    users = list(dict.fromkeys(filter(None, iter_user_ids())))
    chunk_reader.bad_rows.log_summary(str(source), len(users))
    if not users:
        raise UserError(f"{source} names no user. If it has a column of them, name it with --column user_id=NAME")
    return users
