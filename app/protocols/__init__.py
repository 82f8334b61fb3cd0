"""Adapters that let clients of other model servers use the same engine."""
