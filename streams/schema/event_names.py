"""The event names of GA4, Segment, Snowplow, Shopify and similar trackers, and the type that each one means."""

import re
from collections.abc import Container, Sequence

from ...models.config import IMPRESSION, PURCHASE
from ...models.core.text_cache import cache_short_texts
from ...models.core.type_names import normalise_name

SKIPPED = "(skipped)"  # an event that shows no new interest in its items
VIEW, RATING = "(view)", "(rating)"  # interests of weight 1, which keep their own names
_ITEM, _CART, _WISHLIST = "(?:products?|items?)?", "(?:shopping)?(?:cart|basket|bag)", "(?:wishlist|favou?rites?)"
_ADD, _REMOVE, _VIEW = "add(?:ed)?", "(?:remov|delet)ed?", "view(?:ed|s)?"
# The patterns match names without case and punctuation, so `addToCart` and `Add to cart` are `addtocart`.
_NAME_PATTERNS = {
    "cart": rf"{_ITEM}{_ADD}{_ITEM}(to)?{_CART}|{_CART}(s|{_ITEM}{_ADD}{_ITEM})?|productadded"
    "|wishlistproductaddedtocart|(begin|start|initiate)checkout|checkoutstarted",
    "remove_from_cart": rf"{_ITEM}{_REMOVE}{_ITEM}(from)?{_CART}|{_CART}{_ITEM}{_REMOVE}{_ITEM}|productremoved",
    PURCHASE: rf"(ecommerce|inapp)?{_ITEM}(purchase[ds]?|buy|bought|order(s|ed)?|transaction){_ITEM}"
    "|(order|checkout|purchase)(completed?|placed)|(completed?|placed?)(order|checkout|payment)"
    "|orders?(created?|paid)",
    "refund": rf"(orders?|purchase)?{_ITEM}(refund(s|ed)?|cancel(l?ed|lation)?)(order|created?)?",
    "return": rf"(order)?{_ITEM}return(s|ed)?",
    "dislike": rf"{_ITEM}(dislike[ds]?|thumbs?down|downvoted?|votedown){_ITEM}",
    "not_interested": "notinterested|uninterested",
    "hide": rf"{_ITEM}(hide|hidden|dismiss(ed)?){_ITEM}",
    IMPRESSION: rf"{_ITEM}(impressions?|shown|display(ed)?)|viewitemlist|{_ITEM}list({_VIEW}|filtered)|collectionviewed"
    rf"|view(searchresults|promotion)|promo(tion)?{_VIEW}",
    SKIPPED: rf"{_ITEM}{_REMOVE}{_ITEM}(from)?{_WISHLIST}|{_WISHLIST}{_REMOVE}|un(like|favou?rite)d?"
    rf"|view{_CART}|{_CART}({_VIEW}|shared)|checkout(step\w*|progress|\w+infosubmitted)|add(payment|shipping)info"
    r"|paymentinfo(entered|submitted)|orderupdated|trnserror|coupon\w+|search(submitted)?|productssearched|pageping",
    RATING: rf"{_ITEM}(rat(e|ed|ing|ings)|review(ed|s)?){_ITEM}",
    VIEW: rf"{_ITEM}(detail|page|screen|content)?({_VIEW}|click(ed|s)?|select(ed)?){_ITEM}(details?|content)?"
    rf"|(list|promo|promotion)click(ed)?|selectpromotion|{_ITEM}({_ADD}{_ITEM}to)?{_WISHLIST}({_ADD})?"
    rf"|{_ITEM}(share|like)d?|thumbs?up|upvoted?|read|play|watch|bookmark",
}


@cache_short_texts(1024)
def _find_meaning(name: str) -> str | None:
    key = normalise_name(name)
    return next((meaning for meaning, pattern in _NAME_PATTERNS.items() if re.fullmatch(pattern, key)), None)


def resolve_event_type(name: str, weighted_types: Container[str]) -> str:
    """Return the built-in type that `name` means, or `SKIPPED`. A name in `weighted_types` is a type of its own."""
    meaning = None if name in weighted_types else _find_meaning(name)
    return name if meaning in (None, VIEW, RATING) else meaning


def is_rating_type(name: str) -> bool:
    return _find_meaning(name) == RATING


def is_void_order(status: str) -> bool:
    """Return whether an order with this status, in any shop system's spelling, was never paid or was paid back."""
    return bool(re.fullmatch("(wc)?(cancell?ed|refunded|failed|voided|trash|checkoutdraft)", normalise_name(status)))


def is_unknown_type(name: str, weighted_types: Container[str]) -> bool:
    """Return whether `name` has the weight 1 only because neither a setting nor a tracker defines it."""
    return name not in weighted_types and _find_meaning(name) is None


def describe_unknown_types(names: Sequence[str]) -> str:
    return (
        f"unknown types count as clicks: {', '.join(repr(name[:60]) for name in names[:10])}. "
        "Give each a weight with --type-weight NAME=WEIGHT; 0 ignores it, and -1 hides the item"
    )
