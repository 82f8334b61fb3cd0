"""Watching a running service: metrics, recent predictions, drift, and the uploads that are kept for review."""
