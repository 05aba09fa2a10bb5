"""Infers the scale of a log's ratings."""

import logging
from pathlib import Path

from ...models.catalogue.values import as_number
from ...models.errors import UserError
from ...streams.schema.event import FIVE_STAR_MIN_RATING
from ...streams.schema.field_mapping import FieldMapping
from .chunk import Chunk

log = logging.getLogger(__name__)

_MIN_RATINGS_BY_SCALE = {1: 1.0, 5: FIVE_STAR_MIN_RATING, 10: 5.0}


def infer_min_rating(path: Path, chunk: Chunk, mapping: FieldMapping) -> float | None:
    """Return the lowest rating that is an interest on the scale of `chunk`, or None if it has no ratings."""
    ratings = [rating for rating in map(as_number, chunk.iter_field_values(mapping, "rating")) if rating is not None]
    if not ratings:
        return None
    scale = next((scale for scale in _MIN_RATINGS_BY_SCALE if max(ratings) <= scale), None)
    if scale is None:
        raise UserError(
            f"{path}: rating goes up to {max(ratings):g}, so its scale is unknown. Give the lowest rating that is an "
            "interest with --min-rating, or --min-rating 0 if every one is"
        )
    min_rating = _MIN_RATINGS_BY_SCALE[scale]
    log.info("%s: a rating below %g of %g is a dislike. --min-rating changes that", path, min_rating, scale)
    return min_rating
