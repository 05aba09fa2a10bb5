"""The `swingstream` command."""
