"""Moved to `alexserve.model.console`."""

from alexserve.model.console import show_messages

__all__ = ["show_messages"]
