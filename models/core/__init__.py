"""Building blocks: arrays, hashing, sorting and time."""
