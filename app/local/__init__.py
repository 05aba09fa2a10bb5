"""The local stack of `swingstream up`."""
