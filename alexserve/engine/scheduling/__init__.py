"""Queues and threads that batch work across requests. Nothing here knows about images or models."""
