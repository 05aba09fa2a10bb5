"""Record types of the structured arrays."""

import numpy as np

# A stored event. `dwell` is in seconds, or 0 if unknown.
# Viewed as four int64 values, events sort by time, item, session, type and dwell.
EVENT = np.dtype(
    [("time", "<i8"), ("item", "<i8"), ("session", "<i8"), ("role", "<u2"), ("dwell", "<u2"), ("type", "<i4")]
)
# An event's role in its visitor's history.
SUPERSEDED = 0  # an interest whose item was clicked again, or was evicted by newer items
HELD = 1  # the latest interest in an item that the visitor holds
NEGATIVE = 2  # hides its item from the visitor
REMEMBERED = 3  # an interest of a known user that contributes to no similarity row

# An item that was shown to a visitor.
IMPRESSION_RECORD = np.dtype([("time", "<i8"), ("item", "<i8")])

# An event in a request's behaviour sequence.
BEHAVIOUR = np.dtype([("time", "i8"), ("item", "i8"), ("type", "i4"), ("dwell", "u2"), ("in_session", "?")], align=True)

# An entry of an item's Swing or co-click list. As in association rules, `support` counts the users behind it.
NEIGHBOUR = np.dtype([("item", "<i8"), ("score", "<f4"), ("support", "<f4")])

# An item from which neighbours are recalled. `steps` is 1 for the visitor's last item, and 0 for an item that is not in
# their history.
TRIGGER = np.dtype([("item", "i8"), ("weight", "f4"), ("steps", "i4")])

# A candidate item. `channel` is the index of the channel that contributed most to its score.
# `relevance` is the fraction of the query's words in its title: 1 for the caller's candidates, 0 outside search.
CANDIDATE = np.dtype([("item", "i8"), ("trigger", "i8"), ("score", "f4"), ("relevance", "f4"), ("channel", "i8")])
