"""The canonical spelling of event types and other names."""

from .text_cache import cache_short_texts


@cache_short_texts(1024)
def normalise_event_type(name: str) -> str:
    """Return the canonical form of `name`, so that an `Impression` event is not treated as an interest."""
    return name.strip().casefold() or "click"


@cache_short_texts(4096)
def normalise_name(name: str) -> str:
    """Return the case-folded letters and digits of `name`, so that `In stock?`, `inStock` and `in_stock` are equal."""
    return "".join(filter(str.isalnum, name.casefold()))
