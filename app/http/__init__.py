"""The `serve` role: the HTTP API and the dashboard."""
