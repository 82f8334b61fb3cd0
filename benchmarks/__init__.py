"""Measurements, run by hand. See docs/performance.md."""
