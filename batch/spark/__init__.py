"""Swing and backfill on Spark."""
