"""Reads JSON Lines and JSON arrays as chunks."""

import glob
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec

from ...streams.schema.decode import format_rejection_reason
from .bad_rows import BadRowTracker
from .chunk import RECORDS_PER_CHUNK, Chunk

# The group matches an escaped backslash or a complete surrogate pair.
_ESCAPE_PATTERN = re.compile(r"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)


def replace_lone_surrogates(text: str) -> str:
    """Replace the JSON escape of half a character, which truncating an emoji leaves, with U+FFFD."""
    return _ESCAPE_PATTERN.sub(lambda match: match[1] or "\ufffd", text) if "\\u" in text else text


def _decode_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # Python writes a missing number as NaN
        return msgspec.json.decode(json.dumps(json.loads(replace_lone_surrogates(text), parse_constant=lambda _: None)))


def read_json_document(path: Path, display_name: str, bad_rows: BadRowTracker) -> Iterator[Chunk]:
    """Read a JSON array, or concatenated objects, that may span many lines."""
    import duckdb

    with duckdb.connect() as db:
        rows = db.execute("SELECT json FROM read_json_objects(?, format = 'auto')", [glob.escape(str(path))])
        texts = (text for batch in iter(partial(rows.fetchmany, RECORDS_PER_CHUNK), []) for (text,) in batch)
        yield from decode_json_texts(texts, f"{display_name}, record", bad_rows)


def decode_json_texts(texts: Iterable[str], location: str, bad_rows: BadRowTracker) -> Iterator[Chunk]:
    """Decode each of `texts` as a record or an array of them. `location` precedes a text's number in messages."""

    def iter_numbered_records() -> Iterator[tuple[int, Any]]:
        for number, text in enumerate(texts, 1):
            try:
                value = _decode_json(text) if text.strip() else []
            except Exception as error:
                bad_rows.add(partial("{} {}".format, location, number), format_rejection_reason(error))
            else:
                yield from ((number, record) for record in (value if isinstance(value, list) else [value]))

    start_row = 0
    for batch in batched(iter_numbered_records(), RECORDS_PER_CHUNK, strict=False):
        yield Chunk(
            [record for _, record in batch],
            start_row,
            lambda row_index, offset=start_row, rows=batch: f"{location} {rows[row_index - offset][0]}",
        )
        start_row += len(batch)
